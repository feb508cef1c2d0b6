"""The callables that users get: lists and batches in, compiled, safe to close over."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ipijax.tracing.arrays import CHUNK, chunked_map, clip
from ipijax.tracing.checks import as_floats, is_traced, require_x64
from ipijax.tracing.compiler import compiled
from ipijax.tracing.ranges import Ranges, refuse_unknown
from ipijax.tracing.types import (
    Array,
    Numbers,
    Scalar,
)


@compiled
def _apply(single: Callable[..., Array], *points: Array) -> Array:
    def checked(*point: Array) -> Array:
        # A search over actions would turn a dead sensor's NaN into an action.
        result, dead = single(*point), jnp.isnan(jnp.concatenate(point)).any()
        return result & ~dead if result.dtype == bool else jnp.where(dead, jnp.nan, result)

    batch = jnp.broadcast_shapes(*(point.shape[:-1] for point in points))
    if not batch:
        return checked(*points)
    flat = [jnp.broadcast_to(p, (*batch, p.shape[-1])).reshape(-1, p.shape[-1]) for p in points]
    out = chunked_map(checked, *flat, chunk=4 * CHUNK)
    return out.reshape(*batch, *out.shape[1:])


class StateFunction(eqx.Module):
    """A function of a state, or of a state and an action, with any leading batch axes.

    Attributes:
        single: The function of one point, a pytree with array leaves.
        states: The length of a state.
        actions: The length of an action, if the function takes one.
        horizon: If set, the function also takes the time, and ``single`` takes the state with the
            time to go appended.
        ranges: If set, it takes these parameters as keywords. ``single`` takes them after the
            state, and before the time to go.
    """

    single: Callable[..., Array]
    states: int = eqx.field(static=True)
    actions: int | None = eqx.field(static=True, default=None)
    horizon: Scalar | None = None
    ranges: Ranges | None = None
    batch_marker: Array = eqx.field(default_factory=lambda: np.zeros(()))

    def __call__(
        self, x: Numbers, u: Numbers | None = None, t: Numbers | None = None, **parameters: Numbers
    ) -> Array:
        require_x64()
        if np.ndim(self.batch_marker):
            raise ValueError(
                f"This is a batch of {np.shape(self.batch_marker)} solutions. Query it under vmap: "
                "jax.vmap(lambda s: s.value(x))(solutions)."
            )
        if self.horizon is not None and t is None:
            u, t = None, 0.0 if u is None else u
        if t is not None and self.horizon is None:
            raise TypeError("This function takes no time, since its problem has no horizon.")
        if (u is None) != (self.actions is None):
            raise TypeError("This function takes " + ("(x)." if u is not None else "(x, u)."))
        points = [_points(x, self.states, "state")]
        if self.ranges is None:
            refuse_unknown(parameters, ())
        if self.actions is not None:
            return _apply(self.single, *points, _points(u, self.actions, "action"))
        points += [] if self.ranges is None else self.ranges.chosen(parameters)
        points += [] if self.horizon is None else [_times(t, self.horizon)]
        return _apply(_Joined(self.single, self.horizon), *points)

    @property
    def parameters(self) -> tuple[str, ...]:
        """The keywords that it takes beside the time."""
        return () if self.ranges is None else self.ranges.names

    # jax.jit hashes the callable that it is given, and arrays have no hash.
    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"StateFunction({type(self.single).__name__}, states={self.states})"


class _Joined(eqx.Module):
    single: Callable[..., Array]
    horizon: Scalar | None

    def __call__(self, *parts: Array) -> Array:
        if self.horizon is not None:
            parts = *parts[:-1], self.horizon - clip(parts[-1], 0.0, self.horizon)
        return self.single(jnp.concatenate(parts))


def _times(value: Numbers | None, horizon: Scalar) -> Array:
    """Compiled code cannot refuse a time, and holds it at the nearer end."""
    t = as_floats(value, "t")
    if not is_traced((t, horizon)) and np.any(np.abs(2 * t / horizon - 1) > 1 + 1e-9):
        raise ValueError(f"t must lie between 0 and the horizon, {horizon}, but is {t}.")
    return t[..., None]


def _points(value: Numbers | None, length: int, name: str) -> Array:
    points = as_floats(value, f"The {name}")
    if points.ndim == 0 and length == 1:
        return points.reshape(1)
    if points.shape[-1:] != (length,):
        raise ValueError(
            f"The {name} has shape {points.shape}, but its last axis must have length {length}."
        )
    return points
