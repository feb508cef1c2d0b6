"""Gaussian radial basis functions on a grid of centres."""

import math
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.critics.basis import Basis
from ipijax.critics.rows import Rows
from ipijax.critics.tensor_gram import Products, tensor_gram
from ipijax.problem.box import Box
from ipijax.tracing.arrays import Points, kron, over_axes
from ipijax.tracing.checks import as_counts, optional_floats, per_axis
from ipijax.tracing.compiler import total
from ipijax.tracing.types import (
    Array,
    State,
)


class Gaussians(Basis):
    """exp(−Σ precision·(x − centre)²), with centres evenly spaced over the domain.

    Args:
        size: The number of centres on each axis: one number, or one for each.
        precision: One number, or one for each axis. By default it follows the spacing.
        seamless: On a periodic axis, whether the bumps go round the circle. If not, the state is
            only wrapped into the box, as in the paper, and the critic may jump at the seam.
    """

    size: int | tuple[int, ...] = eqx.field(
        static=True, converter=lambda s: as_counts(s, "size", 2)
    )
    precision: Array = eqx.field(default=None, converter=optional_floats)
    seamless: bool = eqx.field(static=True, default=True)

    local: ClassVar[bool] = True

    @property
    def shape(self) -> tuple[int, ...]:
        return per_axis(self.size, self.domain.size, "The size of Gaussians")

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def features(self, x: State) -> Array:
        return kron(self._factors(x))

    def table(self, points: Array) -> Array:
        return kron(self._factors(jnp.moveaxis(points, -1, 0)))

    def combine(self, weights: Array, x: State) -> Array:
        # Contract one axis at a time, so that the N features are never formed.
        first, *rest = self._factors(x)
        table = first @ weights.reshape(len(first), -1)
        for factor in rest:
            table = total(factor[:, None] * table.reshape(len(factor), -1))
        return table

    def at(self, weights: Array, points: Points) -> Array:
        if points.grid is None:
            return super().at(weights, points)
        matrices = [self._factor(k, z) for k, z in enumerate(points.grid)]
        return over_axes(weights.reshape(*self.shape, -1), matrices).reshape(-1, weights.shape[1])

    def gram(self, groups: Sequence[Rows]) -> tuple[Array, Array] | None:
        for rows in groups:
            if rows.grid is None or rows.directions is not None or rows.points.shape[1] > 2:
                return None
        axes = range(len(self.shape))
        factors = [partial(self._factor, k) for k in axes]
        return tensor_gram(factors, [self._products(k) for k in axes], groups)

    def _factors(self, x: State) -> list[Array]:
        return [self._factor(axis, x[axis]) for axis in range(len(self.shape))]

    def _circular(self, axis: int) -> bool:
        return self.seamless and self.domain.periodic[axis]

    def _layout(self, axis: int) -> tuple[Array, Array]:
        """The spacing of the centres, and the precision in units of that spacing."""
        spacing = 2 * self.domain.radius[axis] / (self.shape[axis] - (not self._circular(axis)))
        if self.precision is None:
            return spacing, jnp.array(0.5)
        return spacing, jnp.broadcast_to(self.precision, len(self.shape))[axis] * spacing**2

    def _position(self, axis: int, coordinate: Array) -> Array:
        """How many spacings the coordinate lies above the first centre."""
        line = Box(self.domain.low[axis], self.domain.high[axis], self.domain.periodic[axis])
        wrapped = line.wrap(coordinate[..., None])[..., 0]
        return (wrapped - self.domain.low[axis]) / self._layout(axis)[0]

    def _factor(self, axis: int, coordinate: Array) -> Array:
        """One axis's bumps, along a new first axis."""
        count, position = self.shape[axis], self._position(axis, coordinate)
        if self._circular(axis):
            # The chord to each centre. As a matrix product it takes one sine and one cosine, which
            # XLA would otherwise recompute for every feature.
            angle, centres = np.pi / count * position, np.pi / count * np.arange(count)
            turns = count / np.pi * np.column_stack([np.cos(centres), -np.sin(centres)])
            offset = jnp.tensordot(turns, jnp.stack([jnp.sin(angle), jnp.cos(angle)]), 1)
        else:
            offset = position[None] - np.arange(float(count)).reshape(-1, *[1] * position.ndim)
        return jnp.exp(-self._layout(axis)[1] * offset**2)

    def _products(self, axis: int) -> Products:
        """Bump i times bump j is a narrower bump at their midpoint, scaled by their distance."""
        count, sharpness = self.shape[axis], self._layout(axis)[1]
        i, j = np.indices((count, count))
        if self._circular(axis):
            return Products.of_pairs(lambda z: self._factor(axis, z), count)

        def midpoints(coordinate: Array) -> Array:
            offset = self._position(axis, coordinate) - np.arange(2 * count - 1) / 2
            return jnp.exp(-2 * sharpness * offset**2)

        return Products(jax.vmap(midpoints), i + j, jnp.exp(-sharpness / 2 * (i - j) ** 2.0))
