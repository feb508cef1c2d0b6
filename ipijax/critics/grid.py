"""Multilinear interpolation between the nodes of a tensor grid."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ipijax.critics.basis import Basis
from ipijax.critics.critic import Fitting, Use, next_size
from ipijax.problem.box import Box
from ipijax.tracing.arrays import clip, lattice
from ipijax.tracing.checks import as_counts, per_axis
from ipijax.tracing.types import (
    Array,
    State,
)

#: No cell may be narrower than the mean over this, so that one look-up finds any state's cell.
MOST_GRADING = 12


class Cell(NamedTuple):
    """A state's cell: its lowest node's number, and on each axis the share crossed and its ends."""

    node: Array
    shares: tuple[Array, ...]
    ends: tuple[tuple[Array, Array], ...] = ()


class Grid(Basis):
    """Values at the nodes of a grid, interpolated linearly along each axis.

    Interpolation never overshoots, so policy iteration on a grid cannot diverge, whatever kinks or
    jumps the problem has. Beyond the domain the nearest value holds.

    Args:
        size: The number of nodes on each axis, at least 5: one number, or one for each.

    Attributes:
        knots: The nodes' coordinates on each axis. A periodic axis has both of its ends.
        lookup: For each axis, the cell in which each of many equal bins begins.
    """

    size: int | tuple[int, ...] = eqx.field(
        static=True, converter=lambda s: as_counts(s, "size", 5)
    )
    knots: Any = eqx.field(default=None, kw_only=True, repr=False)
    lookup: Any = eqx.field(default=None, kw_only=True, repr=False)

    local: ClassVar[bool] = True
    compact: ClassVar[bool] = True
    #: By the number of states, the sizes that are worth trying in turn.
    sizes: ClassVar[dict[int, tuple[int, ...]]] = {
        1: (2049,),
        2: (341, 601, 1001),
        3: (49, 73, 109),
    }

    def default_fitter(self, use: Use) -> Fitting:
        return Fitting.SWEEPS if use.own_samples else Fitting.LEAST_SQUARES

    def finer(self, states: int) -> Self | None:
        size = next_size(self.size, self.sizes.get(states, ()))
        return None if size is None else type(self)(size)

    @property
    def shape(self) -> tuple[int, ...]:
        return per_axis(self.size, self.domain.size, "The size of Grid")

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def corners(self) -> list[int]:
        """What each corner of a cell adds to the number of its lowest node."""
        sides = itertools.product((0, 1), repeat=len(self.shape))
        return [int(np.ravel_multi_index(side, self.shape)) for side in sides]

    def place(self, domain: Box, for_actions: bool = False) -> Self:
        sizes = per_axis(self.size, domain.size, "The size of Grid")
        shares = [np.linspace(0, 1, size) for size in sizes]
        knots = tuple((1 - s) * domain.low[k] + s * domain.high[k] for k, s in enumerate(shares))
        return dataclasses.replace(self, domain=domain, knots=knots, lookup=_lookup(shares))

    def graded(self, knots: Sequence[np.ndarray]) -> Self:
        """The placed grid with its nodes moved along each axis, the two ends staying."""
        shares = [(axis - axis[0]) / np.ptp(axis) for axis in knots]
        return dataclasses.replace(self, knots=tuple(knots), lookup=_lookup(shares))

    def subdivided(self, finer: Self) -> Self:
        """A grid of the finer one's size that has all of these nodes, and so the same functions."""
        knots = []
        for axis, size in zip(self.knots, finer.place(self.domain).shape, strict=True):
            kept = np.round(np.linspace(0, size - 1, len(axis)))
            knots.append(np.interp(np.arange(size), kept, axis))
        return finer.place(self.domain).graded(knots)

    def locate(self, x: State) -> Cell:
        """The cell that holds the domain's nearest point to x."""
        box, node, shares, ends = self.domain, jnp.zeros((), jnp.int32), [], []
        x = clip(box.wrap(x), box.low, box.high)
        for k, (knots, lookup) in enumerate(zip(self.knots, self.lookup, strict=True)):
            place = (x[k] - box.low[k]) * (len(lookup) / (2 * box.radius[k]))
            cell = entry(lookup, place.astype(jnp.int32))
            cell = jnp.minimum(cell + (x[k] >= entry(knots, cell + 1)), len(knots) - 2)
            below, above = entry(knots, cell), entry(knots, cell + 1)
            shares.append((x[k] - below) / (above - below))
            ends.append((below, above))
            node = node * len(knots) + cell
        return Cell(node, tuple(shares), tuple(ends))

    def interpolate(self, values: Array, cell: Cell) -> Array:
        """The value in a cell, given those at the nodes along the first axis."""
        return blend([entry(values, cell.node + corner) for corner in self.corners], cell.shares)

    def combine(self, weights: Array, x: State) -> Array:
        return self.interpolate(weights, self.locate(x))

    def features(self, x: State) -> Array:
        cell, nodes = self.locate(x), jnp.arange(self.count)
        return blend([1.0 * (nodes == cell.node + corner) for corner in self.corners], cell.shares)

    def project(self, function: Callable[[Array], Array], points: Array) -> Array:
        return function(lattice(self.knots))


def entry(table: Any, index: Array) -> Array:
    """``table[index]``, without the cost of allowing for negative indices."""
    return jnp.asarray(table).at[index].get(mode="clip", wrap_negative_indices=False)


def blend(corners: list[Array], shares: Sequence[Array]) -> Array:
    """Interpolate between a cell's corners, which are listed with the last axis fastest."""
    for share in reversed(shares):
        corners = [a + share * (b - a) for a, b in zip(corners[::2], corners[1::2], strict=True)]
    return corners[0]


def _lookup(shares: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    bins = [np.linspace(0, 1, MOST_GRADING * len(axis), endpoint=False) for axis in shares]
    cells = (np.searchsorted(axis, b, "right") - 1 for axis, b in zip(shares, bins, strict=True))
    return tuple(cell.astype(np.int32) for cell in cells)
