"""Judging a coarse grid's policy in the shape of a finer one."""

import dataclasses

import jax
from jaxtyping import PyTree

from ipijax.critics import Grid
from ipijax.critics.improvement.policies import Tabled
from ipijax.search.attempt import Attempt, BySimulation, Task
from ipijax.tracing.arrays import chunked_map
from ipijax.tracing.compiler import compiled
from ipijax.tracing.types import (
    Array,
    Policy,
    States,
)


@compiled
def _actions(policy: Policy, states: States) -> Array:
    return chunked_map(policy, states)


@dataclasses.dataclass
class AsIfOn(BySimulation):
    """Judges a coarse table of actions as the same function on a finer grid.

    That grid comes next, and so finds the closed loop compiled, which is a fifth of a first call.
    """

    grid: Grid

    def __call__(self, task: Task, found: Attempt) -> Attempt:
        def finer(part: PyTree) -> PyTree:
            if not isinstance(part, Tabled):
                return part
            basis = found.method.basis.subdivided(self.grid)
            table = basis.project(lambda states: _actions(part, states), basis.knots[0])
            return Tabled(basis, table, part.limits)

        policy = jax.tree.map(finer, found.policy, is_leaf=lambda part: isinstance(part, Tabled))
        return super().__call__(task, found._replace(policy=policy))
