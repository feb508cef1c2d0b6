"""A controller that acts at a fixed rate, and holds its action in between."""

import equinox as eqx
import jax.numpy as jnp

from ipijax.tracing.types import Array, Flag, Scalar

# A time within this share of a period of a sample is that sample's, but for rounding.
_ROUNDING = 1e-6


class Sampling(eqx.Module):
    """The sample time, and how to integrate across one.

    Attributes:
        parts: The steps that one held action needs.
        stiff: Whether those are implicit.
    """

    time: Scalar
    parts: int = eqx.field(static=True, default=1)
    stiff: bool = eqx.field(static=True, default=False)

    def whole(self, durations: Array) -> Array:
        """Each rounded up to a whole number of samples."""
        return self.time * jnp.maximum(jnp.ceil(durations / self.time - _ROUNDING), 1)

    def nearest(self, durations: Array) -> Array:
        """Each rounded to the nearest whole number of samples, and at least one."""
        return self.whole(durations - self.time / 2)


def next_sample(t: Array, period: Scalar) -> tuple[Flag, Scalar]:
    """Whether a sample is due at this time, and when the one after it is."""
    count = jnp.floor(t / period + _ROUNDING)
    return t / period - count < _ROUNDING, (count + 1) * period
