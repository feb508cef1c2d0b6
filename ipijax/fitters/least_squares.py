"""Ridge least squares, equations (D.4) and (D.5), streamed in chunks."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from ipijax.critics import Basis
from ipijax.critics.rows import Rows
from ipijax.interfaces.fitter import Equations, Fitter
from ipijax.tracing.arrays import chunked_map, in_chunks
from ipijax.tracing.compiler import total
from ipijax.tracing.devices import gathered, spread
from ipijax.tracing.linalg import back_substitute, cholesky, cholesky_solve, inverse, triangle
from ipijax.tracing.types import (
    Array,
    Parameters,
    Scalar,
)

# A Gram matrix resolves no ridge below this; smaller ones need QR, which suits few unknowns.
_LEAST_GRAM_RIDGE = 1e-14
_MOST_QR_UNKNOWNS = 800
_CHUNK_ENTRIES = 2**21


class LeastSquares(Fitter):
    """Minimises the summed squares of the residuals.

    Attributes:
        ridge: The weight on the squared weights, as a share of the Gram matrix's mean diagonal.
    """

    ridge: float = eqx.field(static=True)

    def memory(self, basis: Basis, unknowns: int) -> float:
        return 8.0 * (5 * unknowns**2 + 6 * _CHUNK_ENTRIES)

    def fit(
        self, basis: Basis, equations: Equations, previous: Parameters, viscosity: Scalar
    ) -> Array:
        return self._solve(basis, equations, previous, refine=True)

    def step(
        self,
        basis: Basis,
        equations: Equations,
        previous: Parameters,
        viscosity: Scalar,
        progress: PyTree,
    ) -> tuple[Array, PyTree]:
        # A round can live with the rounding of the Gram matrix, unless that raised its ridge.
        return self._solve(basis, equations, previous, self.ridge < _LEAST_GRAM_RIDGE), progress

    def _solve(
        self, basis: Basis, equations: Equations, previous: Parameters, refine: bool
    ) -> Array:
        groups = (equations.bellman, *equations.constraints)
        mask = basis.active(equations.action_degrees)
        system = _System(
            basis, groups, equations.boundary, _Unknowns(previous.shape, mask), equations.mesh
        )
        fixed = jax.lax.stop_gradient(system)
        by_qr = self.ridge < _LEAST_GRAM_RIDGE and system.unknowns.count <= _MOST_QR_UNKNOWNS
        solution, moves, factor, shift = (fixed.by_qr if by_qr else fixed.by_gram)(self.ridge)
        if refine and not by_qr:
            ridge = shift * min(self.ridge / _LEAST_GRAM_RIDGE, 1)
            solution -= cholesky_solve(factor, fixed.gradient(solution) + ridge * solution)
        vector = _differentiable(not by_qr, system, solution, factor, shift)
        return system.unknowns.unpack(system.pinned(vector, moves))


class _Unknowns:
    """Which of the (N, K) weights are fitted, as a vector with the output as its slow index."""

    def __init__(self, shape: tuple[int, int], mask: np.ndarray | None):
        self.shape = shape
        self.index = None if mask is None else np.flatnonzero(mask)
        self.count = shape[0] * shape[1] if self.index is None else len(self.index)

    def pack(self, design: Array) -> Array:
        flat = design.reshape(-1, design.shape[-1])
        return flat if self.index is None else flat[self.index]

    def unpack(self, vector: Array) -> Array:
        if self.index is not None:
            vector = jnp.zeros(self.shape[0] * self.shape[1]).at[self.index].set(vector)
        return vector.reshape(self.shape[::-1]).T


class _System(eqx.Module):
    basis: Basis
    groups: tuple[Rows, ...]
    boundary: Rows
    unknowns: _Unknowns = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True)

    def pinned(self, vector: Array, moves: Array) -> Array:
        """The least costly change that meets the boundary rows exactly.

        Without a discount, the slightest offset of the equilibrium has infinite cost.
        """
        design = self._design(self.boundary)
        coupling = design.T @ moves + 1e-10 * jnp.eye(design.shape[1])
        return vector - moves @ (inverse(coupling) @ (vector @ design))

    def by_gram(self, ridge: float) -> tuple[Array, ...]:
        """The solution, the moves that `pinned` needs, the Cholesky factor and the ridge's size."""
        count = self.unknowns.count
        sums = self.basis.gram(self.groups) if self.mesh is None else None
        if sums is None:
            sums = jnp.zeros((count, count)), jnp.zeros(count)
            for rows in self.groups:
                sums = self._stream(_add_to_gram, sums, rows)
        (gram, moment), pins = sums, self._design(self.boundary)
        # Read by index and before any reshape, the diagonal costs no pass over memory.
        diagonal = 2 * tuple(np.indices(gram.shape[: gram.ndim // 2]))
        shift = max(ridge, _LEAST_GRAM_RIDGE) * jnp.mean(gram[diagonal])
        # Written out, a few outer products fuse with the sum; a matrix product would not.
        few = pins.shape[1] <= 8
        pinning = total(pins.T[:, :, None] * pins.T[:, None, :]) if few else pins @ pins.T
        normal = gram.reshape(count, count) + pinning + shift * jnp.eye(count)
        # The transpose costs nothing and spares a copy, since LAPACK stores by columns.
        factor = cholesky(normal.T)
        solved = cholesky_solve(factor, jnp.column_stack([moment, pins]))
        return solved[:, 0], solved[:, 1:], factor, shift

    def by_qr(self, ridge: float) -> tuple[Array, ...]:
        """As `by_gram`, without squaring the condition number."""
        count = self.unknowns.count
        table: Array = jnp.zeros((count + 1, count + 1))
        for rows in self.groups:
            table = self._stream(_add_to_triangle, table, rows)
        shift = max(ridge, 1e-28) * jnp.sum(table[:, :-1] ** 2) / count
        pins = self._design(self.boundary)
        design = jnp.hstack([pins, jnp.sqrt(shift) * jnp.eye(count)])
        table = _add_to_triangle(table, design, jnp.pad(self.boundary.target, (0, count)))
        upper = table[:-1, :-1]
        solution = back_substitute(upper, table[:-1, -1])
        return solution, cholesky_solve(upper.T, pins), upper.T, shift

    def gradient(self, vector: Array) -> Array:
        """Ψ'(Ψw − b), with no design matrix and no features kept beyond a chunk."""

        def loss(vector: Array) -> Array:
            critic = self.unknowns.unpack(vector)
            residual = jax.checkpoint(lambda row: row.residual(self.basis, critic))
            residuals = [chunked_map(residual, g.batch) for g in (*self.groups, self.boundary)]
            return jnp.sum(jnp.concatenate(residuals) ** 2) / 2

        return jax.grad(loss)(vector)

    def trace(self) -> Array:
        """The summed squares of the design matrix."""

        @jax.checkpoint
        def square(row: Rows) -> Array:
            features, weights = row.factors(self.basis)
            return jnp.sum((features @ features.T) * (weights @ weights.T))

        return sum(jnp.sum(chunked_map(square, rows.batch)) for rows in self.groups)  # type: ignore[return-value]

    def _design(self, rows: Rows) -> Array:
        return self.unknowns.pack(rows.design(self.basis))

    def _stream(self, add: Callable[[Any, Array, Array], Any], sums: PyTree, rows: Rows) -> PyTree:
        width = self.basis.count * max(rows.weights.shape[1:])
        chunk = max(_CHUNK_ENTRIES // width, min(self.unknowns.count, 1024))
        chunk *= self.mesh.size if self.mesh else 1

        def advance(sums: PyTree, part: Any) -> tuple[PyTree, None]:
            rows, keep = spread(part, self.mesh)
            sums = add(sums, self._design(rows) * keep[None, :], rows.target * keep)
            return gathered(sums, self.mesh), None

        return jax.lax.scan(advance, sums, in_chunks(rows.batch, chunk))[0]


def _add_to_gram(sums: tuple[Array, Array], design: Array, target: Array) -> tuple[Array, Array]:
    return sums[0] + design @ design.T, sums[1] + jnp.sum(design * target[None, :], axis=1)


def _add_to_triangle(table: Array, design: Array, target: Array) -> Array:
    return triangle(jnp.vstack([table, jnp.vstack([design, target]).T]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(
    ridged: bool, system: _System, solution: Array, factor: Array, shift: Array
) -> Array:
    """The solution, with derivatives that reuse the factor and never touch the Gram matrix."""
    return solution


@_differentiable.defjvp
def _differentiable_jvp(ridged: bool, primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    # For any fixed w₀, the solution is w₀ − G⁻¹g(w₀), where g is the gradient of the objective
    # and G its Hessian. This is an identity in the system, so differentiating it is right to
    # every order; G enters through products only, and its inverse is the factor in hand.
    system, start, factor, shift = primals

    def solution(system: _System) -> Array:
        ridge = shift
        if ridged:  # The ridge follows the mean diagonal.
            trace = system.trace()
            ridge = shift * trace / jax.lax.stop_gradient(trace)

        def gradient(vector: Array) -> Array:
            return system.gradient(vector) + ridge * vector

        at_start, hessian = jax.linearize(gradient, start)
        step = jax.lax.custom_linear_solve(
            hessian, at_start, lambda _, b: cholesky_solve(factor, b), symmetric=True
        )
        return start - step + jax.lax.stop_gradient(step)

    return jax.jvp(solution, (system,), (tangents[0],))
