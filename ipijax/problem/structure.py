"""Ways to declare the structure of dynamics and rewards."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ipijax.problem.penalties import Penalty
from ipijax.tracing.types import (
    Action,
    Array,
    State,
)


class _Parted(eqx.Module):
    """A callable whose arrays, if it has any, are leaves, and whose other parts are static."""

    arrays: Any
    others: Any = eqx.field(static=True)

    def __call__(self, *inputs: Any) -> Any:
        return eqx.combine(self.arrays, self.others)(*inputs)


def as_pytree(function: Any, name: str) -> Any:
    """A callable whose leaves are all arrays, from a plain function or such as a network."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, not {function!r}.")
    if all(eqx.is_array(leaf) for leaf in jax.tree.leaves(function)):
        return function
    return _Parted(*eqx.partition(function, eqx.is_array))


class Decomposed(eqx.Module):
    """Dynamics ``drift(x, args) + coupling(x, u, args)``, equation (25).

    ``drift=None`` says that the drift is unknown; the problem is then solved from logs.
    """

    drift: Callable[..., Array] | None
    coupling: Callable[..., Array]

    def __init__(self, drift: Callable[..., Array] | None, coupling: Callable[..., Array]):
        self.drift = None if drift is None else as_pytree(drift, "drift")
        self.coupling = as_pytree(coupling, "coupling")

    def driven(self, x: State, u: Action, args: PyTree) -> Array:
        """f_c(x, u), the part of the dynamics that depends on the action."""
        return _shaped(self.coupling(x, u, args), x.shape, "coupling(x, u, args)")

    def __call__(self, x: State, u: Action, args: PyTree) -> Array:
        if self.drift is None:
            raise ValueError("The drift is unknown, so these dynamics cannot be simulated.")
        return _shaped(self.drift(x, args), x.shape, "drift(x, args)") + self.driven(x, u, args)


class ControlAffine(Decomposed):
    """Dynamics ``drift(x, args) + coupling(x, args) @ u``, equation (27).

    ``drift=None`` says that the drift is unknown; the problem is then solved from logs.
    """

    def driven(self, x: State, u: Action, args: PyTree) -> Array:
        return _shaped(self.coupling(x, args), (*x.shape, *u.shape), "coupling(x, args)") @ u


class Separable(eqx.Module):
    """The reward ``state_reward(x, args) − penalty(u)``, equation (29)."""

    state_reward: Callable[..., Array]
    penalty: Penalty

    def __init__(self, state_reward: Callable[..., Array], penalty: Penalty):
        if not isinstance(penalty, Penalty):
            raise TypeError(
                f"penalty must be a QuadraticPenalty or a SaturatingPenalty, not {penalty!r}. "
                "For any other penalty, give the reward as a plain function of (x, u, args)."
            )
        self.state_reward = as_pytree(state_reward, "state_reward")
        self.penalty = penalty

    def __call__(self, x: State, u: Action, args: PyTree) -> Array:
        return jnp.asarray(self.state_reward(x, args)) - self.penalty(u)


def _shaped(value: Array, shape: tuple[int, ...], name: str) -> Array:
    value = jnp.asarray(value, float)
    if value.shape != shape:
        raise ValueError(f"{name} must return shape {shape}, but returned shape {value.shape}.")
    return value
