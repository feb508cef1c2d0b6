"""Solving many problems at once."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ipijax.api.solution import Solution
from ipijax.api.solve import solve
from ipijax.methods import Method
from ipijax.problem.problem import Problem
from ipijax.tracing.checks import require_x64
from ipijax.tracing.devices import automatic, gathered, spread


def sweep(
    problems: Problem | Sequence[Problem],
    method: Method,
    *,
    mesh: Mesh | None = None,
    **options: Any,
) -> Solution:
    """Solve a batch of problems that differ only in their numbers, with a verdict for each.

    This is ``jax.vmap`` of `solve` with ``throw=False``, so one failure spoils no other. Query the
    result under ``vmap``, as in ``jax.vmap(lambda s: s.value(x))(solutions)``, or take out
    ``solutions[i]``. Where no admissible policy was found the value is NaN.

    Args:
        problems: A list of problems with the same functions, or one problem whose every leaf has
            a leading batch axis, as ``jax.vmap(make_problem)(numbers)`` gives.
        method: ``solution.method`` of a typical problem, or a recipe.
        mesh: Devices to divide the problems among.
        options: Further arguments of `solve`.
    """
    require_x64()
    # A network in args has its activation as a leaf, which cannot be stacked or mapped over.
    problems, others = eqx.partition(problems, eqx.is_array)
    if not isinstance(problems, Problem):
        if not problems or not eqx.tree_equal(*others):
            raise ValueError(
                "A sweep needs one or more problems that share their functions and differ only in "
                "numbers. Define the functions once, and put what varies in args."
            )
        problems, others = jax.tree.map(lambda *leaves: jnp.stack(leaves), *problems), others[0]
    assert isinstance(problems, Problem)
    if np.ndim(problems.discount_rate) != 1:
        raise ValueError("sweep needs a list of problems, or one whose leaves have a batch axis.")
    count, mesh = len(problems.discount_rate), automatic(mesh)

    @jax.vmap
    def each(numbers: Problem) -> Solution:
        return _voided(solve(eqx.combine(numbers, others), method, throw=False, **options))

    return each(problems) if mesh is None else _collect(each(_deal(problems, mesh)), mesh, count)


def _voided(solution: Solution) -> Solution:
    """Give NaN for the value of an inadmissible policy, whose fit may look better than any."""
    void = jnp.where(jnp.isfinite(solution.error), 0, jnp.nan)
    value = jax.tree.map(lambda x: x + void if eqx.is_inexact_array(x) else x, solution.value)
    return dataclasses.replace(solution, value=value)


@functools.partial(jax.jit, static_argnums=1)
def _deal(problems: Problem, mesh: Mesh) -> Problem:
    """Repeat the last problem until every device has as many."""

    def padded(leaf: jax.Array) -> jax.Array:
        return jnp.concatenate([leaf, jnp.repeat(leaf[-1:], -len(leaf) % mesh.size, axis=0)])

    return spread(jax.tree.map(padded, problems), mesh)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _collect(solutions: Solution, mesh: Mesh, count: int) -> Solution:
    return gathered(jax.tree.map(lambda leaf: leaf[:count], solutions), mesh)
