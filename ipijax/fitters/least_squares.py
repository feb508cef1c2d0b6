"""Ridge least squares, equations (D.4) and (D.5), streamed in chunks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve
from jax.sharding import Mesh

from ..arrays import chunked_map, in_chunks, opaque
from ..bases import Basis
from ..compiler import total
from ..devices import gathered, spread
from .rows import Equations, Fitter, Rows

# A Gram matrix resolves no ridge below this; smaller ones need QR, which suits few unknowns.
_LEAST_GRAM_RIDGE = 1e-14
_MOST_QR_UNKNOWNS = 800
_CHUNK_ENTRIES = 2**21


class LeastSquares(Fitter):
    """Minimises the summed squares of the residuals.

    Attributes:
        ridge: The weight on the squared weights, as a share of the Gram matrix's mean diagonal.
        structured: Whether to use the basis's own Gram matrix where it has one.
    """

    ridge: float = eqx.field(static=True)
    structured: bool = eqx.field(static=True, default=True)

    def memory(self, basis: Basis, unknowns: int) -> float:
        return 8.0 * (5 * unknowns**2 + 6 * _CHUNK_ENTRIES)

    def fit(self, basis: Basis, equations: Equations, previous: Any, viscosity: Array) -> Array:
        groups = (equations.bellman, *equations.constraints)
        mask = basis.active(equations.action_degrees)
        system = _System(
            basis, groups, equations.boundary, _Unknowns(previous.shape, mask), equations.mesh
        )
        fixed = jax.lax.stop_gradient(system)
        by_qr = self.ridge < _LEAST_GRAM_RIDGE and system.unknowns.count <= _MOST_QR_UNKNOWNS
        solution = fixed.by_qr(self.ridge) if by_qr else fixed.by_gram(self.ridge, self.structured)
        vector = _differentiable(not by_qr, system, *solution)
        vector = jax.lax.cond(
            system.is_pinned, lambda *a: system.pinned(*a), lambda w, _: w, vector, solution[1]
        )
        return system.unknowns.unpack(vector)


class _Unknowns:
    """Which of the (N, K) weights are fitted, as a vector with the output as its slow index."""

    def __init__(self, shape: tuple[int, int], mask: np.ndarray | None):
        self.shape = shape
        self.index = None if mask is None else np.flatnonzero(mask)
        self.count = shape[0] * shape[1] if self.index is None else len(self.index)

    def pack(self, design: Array) -> Array:
        return design.reshape(-1) if self.index is None else design.reshape(-1)[self.index]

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

    @property
    def is_pinned(self) -> Array:
        return jnp.any(self.boundary.weights != 0)

    def pinned(self, vector: Array, factor: Array) -> Array:
        """The least costly change that meets the boundary rows exactly.

        Without a discount, the slightest offset of the equilibrium has infinite cost.
        """
        design = self._design(self.boundary)
        moves = jax.lax.stop_gradient(cho_solve((factor.T, True), design))
        coupling = design.T @ moves + 1e-10 * jnp.eye(design.shape[1])
        return vector - moves @ jnp.linalg.solve(coupling, vector @ design)

    def by_gram(self, ridge: float, structured: bool) -> tuple[Array, Array, Array]:
        """The solution, an upper factor of the normal matrix, and the shift on its diagonal."""
        count = self.unknowns.count
        gram, moment = jnp.zeros((count, count)), jnp.zeros(count)
        for rows in self.groups:
            fast = self.basis.gram(rows) if structured and self.mesh is None else None
            if fast is None:
                gram, moment = self._stream(_add_to_gram, (gram, moment), rows)
            else:
                gram, moment = gram + fast, moment - self._gradient(jnp.zeros(count), [rows])
        shift = max(ridge, _LEAST_GRAM_RIDGE) * jnp.trace(gram) / count
        pins = self._design(self.boundary).T
        # Written out, a few outer products fuse with the sum; a matrix product would not.
        gram += total(pins[:, :, None] * pins[:, None, :]) if len(pins) <= 8 else pins.T @ pins
        # The transposes cost nothing and spare two copies, since LAPACK stores by columns.
        factor = jax.lax.linalg.cholesky(
            (gram + shift * jnp.eye(count)).T, symmetrize_input=False
        ).T
        solution = cho_solve((factor.T, True), moment)
        if ridge < _LEAST_GRAM_RIDGE:  # One step of refinement takes out the larger ridge's bias.
            solution -= cho_solve((factor.T, True), self.gradient(solution))
        return solution, factor, shift

    def by_qr(self, ridge: float) -> tuple[Array, Array, Array]:
        """As `by_gram`, without squaring the condition number."""
        count = self.unknowns.count
        triangle = jnp.zeros((count + 1, count + 1))
        for rows in self.groups:
            triangle = self._stream(_add_to_triangle, triangle, rows)
        shift = max(ridge, 1e-28) * jnp.sum(triangle[:, :-1] ** 2) / count
        design, target = self._design(self.boundary), self.boundary.target
        design = jnp.hstack([design, jnp.sqrt(shift) * jnp.eye(count)])
        triangle = _add_to_triangle(triangle, design, jnp.pad(target, (0, count)))
        upper = triangle[:-1, :-1]
        return jax.scipy.linalg.solve_triangular(upper, triangle[:-1, -1]), upper, shift

    def gradient(self, vector: Array) -> Array:
        """Ψ'(Ψw − b), with no design matrix."""
        return self._gradient(vector, [*self.groups, self.boundary])

    def trace(self) -> Array:
        """The summed squares of the design matrix."""

        def square(row: Rows) -> Array:
            features, weights = row.factors(self.basis)
            return jnp.sum((features @ features.T) * (weights @ weights.T))

        return sum(jnp.sum(chunked_map(square, rows.batch)) for rows in self.groups)  # type: ignore[return-value]

    def _gradient(self, vector: Array, groups: Sequence[Rows]) -> Array:
        def loss(vector: Array) -> Array:
            critic = opaque(self.unknowns.unpack(vector))
            residuals = [
                chunked_map(lambda r: r.residual(self.basis, critic), g.batch) for g in groups
            ]
            return jnp.sum(jnp.concatenate(residuals) ** 2) / 2

        return jax.grad(loss)(vector)

    def _design(self, rows: Rows) -> Array:
        """Features along the first axis, which is the faster layout for XLA's products."""
        return jax.vmap(lambda row: self.unknowns.pack(row.design(self.basis)), out_axes=1)(rows)

    def _stream(self, add: Callable[[Any, Array, Array], Any], sums: Any, rows: Rows) -> Any:
        width = self.basis.count * max(rows.weights.shape[1:])
        chunk = max(_CHUNK_ENTRIES // width, min(self.unknowns.count, 1024))
        chunk *= self.mesh.size if self.mesh else 1

        def advance(sums: Any, part: Any) -> tuple[Any, None]:
            rows, keep = spread(part, self.mesh)
            sums = add(sums, self._design(rows) * keep[None, :], rows.target * keep)
            return gathered(sums, self.mesh), None

        return jax.lax.scan(advance, sums, in_chunks(rows.batch, chunk))[0]


def _add_to_gram(sums: tuple[Array, Array], design: Array, target: Array) -> tuple[Array, Array]:
    return sums[0] + design @ design.T, sums[1] + jnp.sum(design * target[None, :], axis=1)


def _add_to_triangle(triangle: Array, design: Array, target: Array) -> Array:
    return jnp.linalg.qr(jnp.vstack([triangle, jnp.vstack([design, target]).T]), mode="r")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(
    ridged: bool, system: _System, solution: Array, factor: Array, shift: Array
) -> Array:
    """The solution, with derivatives that reuse the factor and never touch the Gram matrix."""
    return solution


@_differentiable.defjvp
def _differentiable_jvp(ridged: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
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
            hessian, at_start, lambda _, b: cho_solve((factor.T, True), b), symmetric=True
        )
        return start - step + jax.lax.stop_gradient(step)

    return jax.jvp(solution, (system,), (tangents[0],))
