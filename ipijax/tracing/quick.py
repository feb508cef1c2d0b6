"""Sines that vectorise. XLA's own are one library call each, and half of a mechanism's time."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.tracing.types import (
    Array,
)


@jax.custom_jvp
def _sine(x: Array) -> Array:
    """Taylor's series over the nearest half turn, which is true to 1e-11."""
    turns = jnp.round(x / np.pi)
    angle = (x - turns * np.pi) * (1 - 2 * (turns - 2 * jnp.floor(turns / 2)))
    series = 0.0 * angle
    for k in range(7, -1, -1):
        series = series * angle**2 + (-1) ** k / math.factorial(2 * k + 1)
    return angle * series


def _cosine(x: Array) -> Array:
    return _sine(x + np.pi / 2)


_sine.defjvps(lambda tangent, _, x: tangent * _cosine(x))

#: Stand-ins, by the name of the operation.
QUICK: dict[str, Callable[..., Array]] = {"sin": _sine, "cos": _cosine}
