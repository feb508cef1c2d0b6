"""Bellman equations as linear conditions on a critic."""

from typing import Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.tracing.compiler import total
from ipijax.tracing.types import (
    Array,
    Parameters,
    State,
)


class Evaluable(Protocol):
    """What a row asks of any critic."""

    def apply(self, weights: Parameters, x: State) -> Array: ...

    def slope(self, weights: Parameters, x: State) -> State: ...


class Featured(Protocol):
    """What a row asks of a critic that is linear in its weights."""

    def features(self, x: State) -> Array: ...

    def table(self, points: Array) -> Array: ...


class Rows(eqx.Module):
    """One condition on a critic C with K outputs, or a batch of them along a leading axis:

        Σⱼ C(points[j])·weights[j] + Σⱼ ∇C₀(points[j])·directions[j] = target.

    Attributes:
        points: (J, n).
        weights: (J, K).
        target: A number.
        directions: (J, n), or ``None`` if no gradient enters.
        grid: For a batch whose first points run over a grid, each repeated equally often: the
            axes of that grid.
    """

    points: Array
    weights: Array
    target: Array
    directions: Array | None = None
    grid: tuple[Array, ...] | None = None

    @property
    def batch(self) -> "Rows":
        """The rows alone, every leaf with the batch as its leading axis."""
        return Rows(self.points, self.weights, self.target, self.directions)

    def residual(self, basis: Evaluable, critic: Parameters) -> Array:
        """The left side less the target, for one row."""
        left = jnp.sum(jax.vmap(basis.apply, (None, 0))(critic, self.points) * self.weights)
        if self.directions is not None:
            left += jnp.sum(jax.vmap(basis.slope, (None, 0))(critic, self.points) * self.directions)
        return left - self.target

    def factors(self, basis: Featured) -> tuple[Array, Array]:
        """F of shape (J, N) and A of shape (J, K), such that one row's design is A'F."""
        if self.directions is None:
            return jax.vmap(basis.features)(self.points), self.weights
        features, along = jax.jvp(jax.vmap(basis.features), (self.points,), (self.directions,))
        first = jnp.eye(1, self.weights.shape[1])
        return jnp.vstack([features, along.sum(0)]), jnp.vstack([self.weights, first])

    def design(self, basis: Featured) -> Array:
        """The coefficients of the weights in a batch of R rows, of shape (K, N, R)."""

        def table(points: Array) -> Array:
            return basis.table(points.swapaxes(0, 1)).swapaxes(0, 1)

        design = total(self.weights.transpose(1, 2, 0)[:, :, None] * table(self.points)[:, None])
        if self.directions is None:
            return design
        along = total(jax.jvp(table, (self.points,), (self.directions,))[1])
        return design + np.eye(len(design), 1)[:, :, None] * along[None]
