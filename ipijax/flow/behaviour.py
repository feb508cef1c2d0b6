"""Behaviour policies μ(t, x, u) of section 4: what acts during a window that starts with u."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ipijax.problem.plant import Plant
from ipijax.problem.tracing import trace_policy
from ipijax.tracing.checks import as_floats, optional_floats
from ipijax.tracing.types import (
    Action,
    Array,
    Scalar,
    State,
    UserFunction,
)


class Held(eqx.Module):
    """μ(t, x, u) = u: the starting action is held."""

    def bind(self, plant: Plant) -> Self:
        return self

    def __call__(self, t: Array, x: State, u: Action) -> Array:
        return u


class Probing(eqx.Module):
    """μ(t, x, u) = π(x) + (u − π(x))·exp(−decay·t) + Σⱼ amplitudes[j]·sin(frequencies[j]·t).

    The result is held within the action limits.

    Args:
        policy: π; by default the feasible action nearest zero.
        decay: The rate at which the starting offset dies away.
        amplitudes: One number, or one action, for each sinusoid.
        frequencies: Their angular frequencies.
    """

    policy: UserFunction | None = eqx.field(static=True, default=None)
    decay: Scalar = eqx.field(default=1.0, converter=optional_floats)
    amplitudes: Array = eqx.field(default=(), converter=lambda a: as_floats(a, "amplitudes"))
    frequencies: Array = eqx.field(default=(), converter=lambda f: as_floats(f, "frequencies"))
    traced: Any = eqx.field(default=None, kw_only=True, repr=False)

    def __check_init__(self) -> None:
        if self.frequencies.ndim != 1 or self.amplitudes.shape[:1] != self.frequencies.shape:
            raise ValueError(
                "Probing needs a list of frequencies and one amplitude for each, not shapes "
                f"{self.frequencies.shape} and {self.amplitudes.shape}."
            )

    def bind(self, plant: Plant) -> Self:
        """The behaviour with its policy traced."""
        if self.amplitudes.shape[1:] not in ((), (1,), (plant.actions.size,)):
            raise ValueError(
                f"Probing's amplitudes have shape {self.amplitudes.shape}, but each must be one "
                f"number or have the action's shape ({plant.actions.size},)."
            )
        return dataclasses.replace(self, traced=trace_policy(self.policy, plant))

    def __call__(self, t: Array, x: State, u: Action) -> Array:
        base = self.traced(x)
        amplitudes = (
            self.amplitudes[:, np.newaxis] if self.amplitudes.ndim == 1 else self.amplitudes
        )
        waves = jnp.sin(self.frequencies * t) @ amplitudes
        return base + (u - base) * jnp.exp(-self.decay * t) + waves
