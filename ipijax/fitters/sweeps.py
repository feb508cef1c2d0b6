"""Evaluation on a grid by sweeps of the Bellman equations: modified policy iteration.

See Puterman and Shin, "Modified policy iteration algorithms for discounted Markov decision
problems" (1978). A sweep averages values with positive weights, so no error can grow.
"""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..bases import Grid
from .rows import Equations, Fitter

#: The rounds that suffice from a coarser answer, or from that of a like problem.
RESUMED_ROUNDS = 14
_CLOSING_ROUNDS = 2


class Sweeps(Fitter):
    """Each sweep carries the value back by one window, so the horizon grows from zero.

    Attributes:
        rounds: The length of the schedule.
        sweeps: The most in a round. Early rounds make fewer, since their policy changes most.
        level: The value to start from: that of resting at the goal.
    """

    rounds: Any
    sweeps: Any
    level: Any

    scheduled: ClassVar[bool] = True
    switching: ClassVar[bool] = True

    def memory(self, basis: Grid, unknowns: int) -> float:
        n = basis.domain.size
        return 8.0 * unknowns * (2**n + 8 * n + 6 * int(self.rounds))

    def long_window(self, basis: Grid) -> float:
        return 0.25

    def closing(self, rounds: Array) -> Array:
        """Whether the next round leaves the value alone, and only settles the actions."""
        return rounds >= self.rounds - _CLOSING_ROUNDS

    def begin(self, basis: Grid, critic: Any, states: Array) -> tuple[Any, Any]:
        return critic + (critic == 0).all() * self.level, np.array(0)

    def resumed(self, basis: Grid) -> Self:
        return dataclasses.replace(self, rounds=np.array(RESUMED_ROUNDS))

    def fit(self, basis: Grid, equations: Equations, previous: Any, viscosity: Array) -> Any:
        raise TypeError("A Grid is fitted over many rounds, not in one.")

    def advance(
        self, basis: Grid, equations: Equations, previous: Any, viscosity: Array, progress: Array
    ) -> tuple[Array, Array]:
        rows, previous = jax.lax.stop_gradient((equations.bellman, previous))
        cells, keep = jax.vmap(basis.locate)(rows.points[:, 1]), -rows.weights[:, 1, 0]
        cells = cells._replace(ends=())

        def sweep(_: Any, values: Array) -> Array:
            return rows.target + keep * jax.vmap(basis.interpolate, (None, 0))(values, cells)

        share = jnp.minimum(2 * (progress + 1) / self.rounds, 1) * ~self.closing(progress)
        count = jnp.ceil(share * self.sweeps).astype(int)
        return jax.lax.fori_loop(0, count, sweep, previous[:, 0])[:, None], progress + 1
