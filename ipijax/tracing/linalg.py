"""Dense algebra that is cheap and safe over a batch, and a root finder for a few unknowns."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.tracing.compiler import total
from ipijax.tracing.types import (
    Array,
)

#: Up to this size plain arithmetic vectorises over a batch, where LAPACK makes a call for each.
MOST_WRITTEN_OUT = 9

# Squared residuals of equations scaled to order one: rounding, and ten digits.
_EXACT, _SOLVED = 1e-30, 1e-20
_CAREFUL_STEPS, _MOST_STEPS = 30, 80

_F = TypeVar("_F", bound=Callable[..., PyTree])


def singly(function: _F) -> _F:
    """The function, taking one matrix at a time under ``vmap`` on the CPU. It has no derivatives.

    In jaxlib 0.10.2 a batched LAPACK call waits for the thread pool that it runs in, so two at once
    hang a machine of two cores for ever. The matrix is the first argument.
    """
    mapped = jax.custom_batching.custom_vmap(function)

    @mapped.def_vmap
    def rule(size: int, batched: list[bool], *operands: Array) -> tuple[PyTree, PyTree]:
        if batched[0]:
            pairs = zip(operands, batched, strict=True)
            whole = [a if b else jnp.broadcast_to(a, (size, *a.shape)) for a, b in pairs]
            results = jax.lax.map(lambda row: mapped(*row), whole)
        else:
            results = singly(jax.vmap(function, [0 if b else None for b in batched]))(*operands)
        return results, jax.tree.map(lambda _: True, results)

    def call(*operands: Array) -> PyTree:
        chosen = mapped if jax.default_backend() == "cpu" else function
        return chosen(*jax.lax.stop_gradient(operands))

    return cast(_F, call)


cholesky = singly(lambda matrix: jax.lax.linalg.cholesky(matrix, symmetrize_input=False))
cholesky_solve = singly(lambda lower, right: jax.scipy.linalg.cho_solve((lower, True), right))
#: The R of a QR factorisation.
triangle = singly(lambda matrix: jnp.linalg.qr(matrix, mode="r"))
back_substitute = singly(lambda upper, right: jax.scipy.linalg.solve_triangular(upper, right))


def eliminate(table: Array, pivot: Callable[[Array, int], tuple[Array, Array]]) -> Array:
    """A⁻¹B from [A B], by Gauss–Jordan elimination, written out.

    ``pivot(table, k)`` gives the table with its rows in the order to use, and row k's divisor.
    """
    place = np.arange(len(table))[:, None]
    for k in range(len(table)):
        table, divisor = pivot(table, k)
        row = (table[k] / divisor)[None, :]
        table = jnp.where(place == k, row, table - table[:, k, None] * row)
    return table[:, len(table) :]


def written_inverse(matrix: Array) -> Array:
    """The inverse in plain arithmetic, with partial pivoting."""
    place = np.arange(len(matrix))[:, None]

    def largest(table: Array, k: int) -> tuple[Array, Array]:
        chosen = place == k + jnp.argmax(jnp.abs(table[k:, k]))
        row = total(jnp.where(chosen, table, 0))
        return jnp.where(place == k, row, jnp.where(chosen, table[k], table)), row[k]

    return eliminate(jnp.hstack([matrix, jnp.eye(len(matrix))]), largest)


@jax.custom_jvp
def inverse(matrix: Array) -> Array:
    """The inverse of a well-conditioned matrix."""
    if len(matrix) <= MOST_WRITTEN_OUT // 2:  # Beyond this, compiling costs more than it saves.
        return written_inverse(matrix)
    return singly(lambda a: jnp.linalg.inv(a))(matrix)


inverse.defjvps(lambda change, result, _: -times(result, times(change, result)))


def ridged_solve(gram: Array, right: Array) -> Array:
    """gram⁻¹ right, with just the ridge that lets a singular Gram matrix be factorised."""
    gram += (1e-12 * jnp.trace(gram) / len(gram) + 1e-100) * jnp.eye(len(gram))
    lower = cholesky(gram)
    return jax.lax.custom_linear_solve(
        lambda x: gram @ x, right, lambda _, b: cholesky_solve(lower, b), symmetric=True
    )


def times(matrix: Array, right: Array) -> Array:
    """The matrix product. Written as a sum, a small one fuses with its neighbours."""
    if matrix.shape[1] >= MOST_WRITTEN_OUT:
        return matrix @ right
    terms = [jnp.multiply.outer(matrix[:, k], right[k]) for k in range(len(right))]
    return functools.reduce(jnp.add, terms)


def damped_solve(jacobian: Array, right: Array, damping: Array) -> Array:
    """(J'J + damping·I)⁻¹ J' right, which tends to the least-squares solution of least norm."""
    n, columns = jacobian.shape[1], right.reshape(len(right), -1)
    ridge = jnp.sqrt(damping) * jnp.eye(n, n + columns.shape[1])
    table = triangle(jnp.vstack([jnp.hstack([jacobian, columns]), ridge]))
    return back_substitute(table[:n, :n], table[:n, n:]).reshape(n, *right.shape[1:])


def convex_part(bend: Array) -> Array:
    """Axes along which the cost curves down, as at the bottom of a swing, are taken as flat."""
    convex = jnp.diagonal(bend) > 0
    return jnp.where(convex[:, None] & convex[None, :], bend, 0)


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

    optimistix's version has no such steps, and takes 0.46 s to compile where this takes 0.15 s,
    several times in each first call.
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
        step = damped_solve(jacobian, residual, damping)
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
