"""Small dense algebra that is cheap over a batch, and a root finder for a few unknowns."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .compiler import total

#: Up to this size plain arithmetic vectorises over a batch, where LAPACK makes a call for each.
MOST_WRITTEN_OUT = 9

# Squared residuals of equations scaled to order one: rounding, and ten digits.
_EXACT, _SOLVED = 1e-30, 1e-20
_CAREFUL_STEPS, _MOST_STEPS = 30, 80


def inverse(matrix: Array) -> Array:
    """Gauss–Jordan elimination with partial pivoting, written out."""
    n = len(matrix)
    table, place = jnp.hstack([matrix, jnp.eye(n)]), np.arange(n)[:, None]
    for k in range(n):
        chosen = place == k + jnp.argmax(jnp.abs(table[k:, k]))
        pivot = total(jnp.where(chosen, table, 0))
        table, pivot = jnp.where(chosen, table[k], table), pivot / pivot[k]
        table = jnp.where(place == k, pivot, table - table[:, k, None] * pivot)
    return table[:, n:]


def solver(matrix: Array) -> Callable[[Array], Array]:
    """The function b ↦ matrix⁻¹ b."""
    if len(matrix) <= MOST_WRITTEN_OUT // 2:  # Beyond this, compiling costs more than it saves.
        return functools.partial(jnp.matmul, inverse(matrix))
    return functools.partial(jax.scipy.linalg.lu_solve, jax.scipy.linalg.lu_factor(matrix))


def times(matrix: Array, right: Array) -> Array:
    """The matrix product. Written as a sum, a small one fuses with its neighbours."""
    if matrix.shape[1] >= MOST_WRITTEN_OUT:
        return matrix @ right
    terms = [jnp.multiply.outer(matrix[:, k], right[k]) for k in range(len(right))]
    return functools.reduce(jnp.add, terms)


def damped_inverse(jacobian: Array, damping: Array) -> Array:
    """(J'J + damping·I)⁻¹ J', which tends to the pseudo-inverse."""
    q, r = jnp.linalg.qr(jnp.vstack([jacobian, jnp.sqrt(damping) * jnp.eye(jacobian.shape[1])]))
    return jax.scipy.linalg.solve_triangular(r, q[: len(jacobian)].T)


class _Iterate(NamedTuple):
    point: Array
    trial: Array
    miss: Array
    jacobian: Array
    residual: Array
    damping: Array
    steps: Array


def find_root(equations: Callable[[Array], Array], start: Array) -> tuple[Array, Array]:
    """A zero by Levenberg–Marquardt, and whether it is one. The Jacobian may be singular.

    Where the equations differ greatly in size, steps that must lower the residual crawl along a
    curved valley. So the later steps are Newton's, which no scaling affects.
    """
    linearised = jax.jacfwd(lambda z: (equations(z),) * 2, has_aux=True)

    def advance(last: _Iterate) -> _Iterate:
        jacobian, residual = linearised(last.trial)
        newton = last.steps >= _CAREFUL_STEPS
        better = residual @ residual < jnp.where(newton, jnp.inf, last.miss)
        point, miss, jacobian, residual = jax.tree.map(
            functools.partial(jnp.where, better),
            (
                last.trial,
                residual @ residual,
                jnp.nan_to_num(jacobian, posinf=0, neginf=0),
                residual,
            ),
            (last.point, last.miss, last.jacobian, last.residual),
        )
        damping = jnp.maximum(last.damping * jnp.where(better, 0.1, 10), 1e-24)
        damping = jnp.where(newton & better, 1e-24, damping)
        step = damped_inverse(jacobian, damping) @ residual
        trial = point - step / jnp.maximum(newton * jnp.abs(step).max(), 1)
        return _Iterate(point, trial, miss, jacobian, residual, damping, last.steps + 1)

    rows = len(jax.eval_shape(equations, start))
    blank = jnp.zeros((rows, len(start))), jnp.zeros(rows)
    last = jax.lax.while_loop(
        lambda last: (last.miss > _EXACT) & (last.steps < _MOST_STEPS),
        advance,
        _Iterate(start, start, jnp.array(jnp.inf), *blank, jnp.array(0.1), jnp.array(0)),
    )
    return last.point, last.miss < _SOLVED
