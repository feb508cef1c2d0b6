"""Boxes of states and of actions."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ipijax.tracing.arrays import clip
from ipijax.tracing.checks import as_floats, is_traced
from ipijax.tracing.types import (
    Array,
    Numbers,
    State,
)


class Box(eqx.Module):
    """The points between ``low`` and ``high``.

    As a problem's ``states`` it is where the answer must be right; paths may leave it. As its
    ``actions`` it is a hard limit, and may be infinite on either side.

    Args:
        low: The lower end of each axis.
        high: The upper end of each axis.
        periodic: Whether ``high`` is the same point as ``low``: one flag, or one for each axis.
    """

    low: Array
    high: Array
    periodic: tuple[bool, ...] = eqx.field(static=True)

    def __init__(self, low: Numbers, high: Numbers, periodic: Numbers = False):
        self._set(as_floats(low, "Box's low"), as_floats(high, "Box's high"), periodic)

    def _set(self, low: Array, high: Array, periodic: Numbers) -> None:
        if max(low.ndim, high.ndim) > 1 or (low.ndim and high.ndim and low.shape != high.shape):
            raise ValueError(
                f"A Box needs low and high of one shape (n,), not {low.shape} and {high.shape}."
            )
        zeros = np.zeros(low.shape or high.shape or (1,))
        if zeros.size == 0:
            raise ValueError("The Box is empty: it needs at least one axis.")
        flags = np.asarray(periodic)
        if flags.shape not in ((), zeros.shape) or not np.isin(flags, (0, 1)).all():
            raise ValueError(
                f"periodic must be one flag or have shape {zeros.shape}, a flag for each axis, "
                f"not {periodic!r}."
            )
        self.low, self.high = low + zeros, high + zeros
        self.periodic = tuple(bool(flag) for flag in np.broadcast_to(flags, zeros.shape))
        self.check()

    def check(self) -> None:
        """Raise if the box is known to be empty."""
        if not is_traced(self) and not np.all(np.asarray(self.low) < np.asarray(self.high)):
            raise ValueError(
                f"The Box is empty: low {self.low} must be below high {self.high} on every axis."
            )

    @property
    def size(self) -> int:
        """The number of axes."""
        return len(self.periodic)

    @property
    def centre(self) -> Array:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> Array:
        """Half the width of each axis."""
        return (self.high - self.low) / 2

    def at(self, unit: Array) -> Array:
        """The points at the given shares of the way from ``low`` to ``high``."""
        return (1 - unit) * self.low + unit * self.high

    def wrap(self, x: State) -> Array:
        """Bring periodic axes into the box. Both ends stay where they are."""
        if not any(self.periodic):
            return x
        width = self.high - self.low
        turns = jnp.round((x - self.centre) / width * (1 - 1e-12))
        return x - np.array(self.periodic, float) * turns * width

    def offset(self, x: State, origin: Array) -> Array:
        """x − origin, the short way round on periodic axes."""
        if not any(self.periodic):
            return x - origin
        width = self.high - self.low
        return x - origin - np.array(self.periodic, float) * jnp.round((x - origin) / width) * width

    def nearest(self, x: State) -> Array:
        """The nearest point of the box. Periodic axes stay as they are."""
        return jnp.where(np.array(self.periodic), x, clip(x, self.low, self.high))

    def distance(self, x: State, origin: State | None = None) -> Array:
        """Half-widths from the origin, or else the centre, on the axis where that is most."""
        return jnp.max(
            jnp.abs(self.offset(x, self.centre if origin is None else origin)) / self.radius
        )

    def normalise(self, x: State) -> Array:
        """Coordinates in which the box is [-1, 1] on every axis."""
        return (x - self.centre) / self.radius

    def __repr__(self) -> str:
        return f"Box({self.low}, {self.high}, periodic={list(self.periodic)})"
