"""Tensor-product cubic B-splines."""

import functools
import math
from collections.abc import Callable
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ipijax.critics.basis import Basis
from ipijax.critics.critic import Fitting, Use, next_size
from ipijax.tracing.arrays import clip, kron, lattice, over_axes
from ipijax.tracing.checks import as_counts, per_axis
from ipijax.tracing.compiler import total
from ipijax.tracing.types import (
    Array,
    Scalar,
    State,
)


class Splines(Basis):
    """Cubic B-splines on evenly spaced knots, periodic where the box is.

    They are local, so they can follow the kinks that optimal values have. Beyond the domain they
    continue in a straight line.

    Args:
        size: The number of splines on each axis, at least 6: one number, or one for each.
    """

    size: int | tuple[int, ...] = eqx.field(
        static=True, converter=lambda s: as_counts(s, "size", 6)
    )

    local: ClassVar[bool] = True
    compact: ClassVar[bool] = True
    #: By the number of states, the sizes that are worth trying in turn.
    sizes: ClassVar[dict[int, tuple[int, ...]]] = {
        1: (256, 1024),
        2: (88, 176, 260, 512, 1024),
        3: (24, 40, 64, 96),
    }

    def default_fitter(self, use: Use) -> Fitting:
        return Fitting.COLLOCATION if use.own_samples else Fitting.LEAST_SQUARES

    def finer(self, states: int) -> Self | None:
        size = next_size(self.size, self.sizes.get(states, ()))
        return None if size is None else type(self)(size)

    @property
    def shape(self) -> tuple[int, ...]:
        return per_axis(self.size, self.domain.size, "The size of Splines")

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def cells(self) -> np.ndarray:
        return np.array(self.shape) - 3 * ~np.array(self.domain.periodic)

    @property
    def knots(self) -> tuple[Array, ...]:
        """The knots of each axis; a periodic axis has its seam once."""
        box = self.domain
        shares = [np.arange(c + (not p)) / c for c, p in zip(self.cells, box.periodic, strict=True)]
        return tuple((1 - s) * box.low[k] + s * box.high[k] for k, s in enumerate(shares))

    def features(self, x: State) -> Array:
        index, values = self.stencil(x)
        return jnp.zeros(self.count).at[index].add(values)

    def combine(self, weights: Array, x: State) -> Array:
        index, values = self.stencil(x)
        return total(values[:, None] * weights[index])

    def slope(self, weights: Array, x: State) -> Array:
        index, values, slopes = self._local(self.domain.nearest(x))
        near = weights[:, 0][index]
        partials = [kron([*values[:k], slopes[k], *values[k + 1 :]]) for k in range(len(values))]
        return jnp.stack([total(partial * near) for partial in partials])

    def stencil(self, x: State) -> tuple[Array, Array]:
        """The indices and values of the 4ⁿ features that are not zero at x."""
        index, values, _ = self._local(x)
        return index, kron(values)

    def project(self, function: Callable[[Array], Array], points: Array) -> Array:
        return self.interpolate(function(lattice(self.knots)))

    def interpolate(self, values: Array, smoothing: Scalar | float = 0.0) -> Array:
        """The weights of the spline through values at the knots.

        With ``smoothing`` 1 the weights are the values themselves, so the spline is a local
        average that cannot overshoot; 0 is exact interpolation.
        """
        pairs = map(_interpolators, self.cells.tolist(), self.domain.periodic)
        matrices = [
            ((1 - smoothing) * exact + smoothing * averaging).T for exact, averaging in pairs
        ]
        table = over_axes(values.reshape(*map(len, self.knots), -1), matrices)
        return table.reshape(self.count, *values.shape[1:])

    def _local(self, x: State) -> tuple[Array, list[Array], list[Array]]:
        index = jnp.zeros(1, jnp.int32)
        values, slopes = [], []
        for axis, (cells, size) in enumerate(zip(self.cells.tolist(), self.shape, strict=True)):
            density = cells / (2 * self.domain.radius[axis])
            position = (x[axis] - self.domain.low[axis]) * density
            if self.domain.periodic[axis]:
                cell = jnp.floor(position)
                t, beyond = position - cell, 0.0
                first = (cell - cells * jnp.floor(cell / cells)).astype(jnp.int32)
                near = first + np.arange(4, dtype=np.int32)
                near = jnp.where(near >= size, near - size, near)
            else:
                within = clip(position, 0.0, float(cells))
                cell = jnp.minimum(jnp.floor(within), cells - 1)
                t, beyond = within - cell, position - within
                near = cell.astype(jnp.int32) + np.arange(4, dtype=np.int32)
            a, b, c, d = _CUBICS
            slope = b + t * (2 * c + t * 3 * d)
            values.append(a + t * (b + t * (c + t * d)) + beyond * slope)
            slopes.append(slope * density)
            index = (index[:, None] * size + near[None, :]).reshape(-1)
        return index, values, slopes


# Row k holds the coefficient of t^k in each of the four splines that cover a cell.
_CUBICS = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


@functools.lru_cache(maxsize=16)
def _interpolators(cells: int, periodic: bool) -> tuple[np.ndarray, np.ndarray]:
    """Two maps from values at the knots to weights: the exact one and the averaging one."""
    if periodic:
        eye = np.eye(cells)
        at_knots = sum(share * np.roll(eye, k, axis=1) for k, share in enumerate(_CUBICS[0]))
        return np.linalg.inv(at_knots), np.roll(eye, 1, axis=0)
    at_knots = sum(share * np.eye(cells + 1, cells + 3, k) for k, share in enumerate(_CUBICS[0]))
    not_a_knot = np.diff(np.eye(cells + 3), 4, axis=0)[[0, -1]]
    exact = np.linalg.inv(np.vstack([at_knots, not_a_knot]))[:, :-2]
    eye = np.eye(cells + 1)
    return exact, np.vstack([2 * eye[0] - eye[1], eye, 2 * eye[-1] - eye[-2]])
