"""The value that users get: a critic, perhaps after a look along the closed loop."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from ..flow.field import held_step
from ..flow.solvers import march
from ..methods.base import Policy
from ..methods.plan import Horizon
from ..problem.box import Box
from ..problem.plant import Plant
from .derivatives import first_order_only

Value = Callable[[Array], Array]

_SLOPE_STEPS = 2000
# A state this many half-widths beyond a region counts as on its face.
_ON_THE_FACE = 1e-3


class Confined(eqx.Module):
    """A value that is NaN beyond the region where it was fitted, since no fit is true there."""

    value: Value
    region: Box

    def __call__(self, x: Array) -> Array:
        beyond = jnp.abs(x - self.region.nearest(x)) > _ON_THE_FACE * self.region.radius
        return self.value(x) * jnp.where(beyond.any(), jnp.nan, 1.0)


class LookingAhead(eqx.Module):
    """Equation (21) over a long window: the closed loop's return, plus the critic at its end.

    Its slope in the state is the critic's.
    """

    critic: Value
    plant: Plant
    policy: Policy
    horizon: Horizon
    stiff: bool = eqx.field(static=True)

    def __call__(self, x: Array) -> Array:
        fitted = self.critic(x)
        return stop_gradient(self)._simulated(stop_gradient(x)) + (fitted - stop_gradient(fitted))

    def _simulated(self, x: Array) -> Array:
        h = self.horizon.duration / self.horizon.steps
        keep = jnp.exp(-self.plant.discount_rate * h)

        def advance(now: tuple[Array, Array, Array], _: None) -> tuple[Any, None]:
            x, weight, so_far = now
            end, earned = held_step(self.plant, x, self.policy(x), h, self.stiff)
            # Where a step meets NaN, the critic takes over.
            going = jnp.isfinite(earned + jnp.sum(end))
            moved = end, weight * keep, so_far + weight * earned
            return jax.tree.map(lambda a, b: jnp.where(going, a, b), moved, now), None

        start = x, jnp.ones(()), jnp.zeros(())
        end, weight, earned = jax.lax.scan(advance, start, length=self.horizon.steps)[0]
        return earned + weight * self.critic(end)


class SimulatedSlopes(eqx.Module):
    """A value whose first derivatives in the problem's numbers are found along the closed loop.

    It serves critics that cannot be differentiated, or are too rough for that to mean much.

    Attributes:
        switching: Whether the policy may jump. The derivative is then ∫ exp(−ρt) ∂H/∂p dt with the
            critic's slope as the costate, and otherwise that of the simulation itself.
    """

    value: Value
    critic: Value
    plant: Plant
    policy: Policy
    time_scale: Array
    stiff: bool = eqx.field(static=True)
    switching: bool = eqx.field(static=True)

    def __call__(self, x: Array) -> Array:
        return stop_gradient(self.value)(x) + first_order_only(SimulatedSlopes._return, self, x)

    def _return(self, x: Array) -> Array:
        rate = self.plant.discount_rate
        duration = stop_gradient(1 / jnp.maximum(rate / 10, 1 / (200 * self.time_scale)))
        return (self._by_costate if self.switching else self._by_path)(x, duration)

    def _by_path(self, x: Array, duration: Array) -> Array:
        plant, rate = self.plant, self.plant.discount_rate

        def field(t: Array, y: Array) -> Array:
            x, u = y[:-1], self.policy(y[:-1])
            return jnp.append(plant.dynamics(x, u), jnp.exp(-rate * t) * plant.reward(x, u))

        end = march(jax.checkpoint(field), jnp.append(x, 0.0), duration, _SLOPE_STEPS, self.stiff)[
            -1
        ]
        x = end[:-1]
        resting = plant.reward(x, self.policy(x)) / jnp.where(rate > 0, rate, 1)
        remainder = jnp.where(rate > 0, resting, stop_gradient(self.critic)(x))
        return end[-1] + jnp.exp(-rate * duration) * remainder

    def _by_costate(self, x: Array, duration: Array) -> Array:
        h, critic = duration / _SLOPE_STEPS, stop_gradient(self.critic)
        keep = jnp.exp(-self.plant.discount_rate * h)

        def advance(x: Array, _: None) -> tuple[Array, Array]:
            end, earned = held_step(self.plant, x, self.policy(x), h, self.stiff)
            return stop_gradient(end), earned + keep * critic(end)

        terms = jax.lax.scan(jax.checkpoint(advance), x, length=_SLOPE_STEPS)[1]
        weights = stop_gradient(keep) ** jnp.arange(float(_SLOPE_STEPS))
        # What follows is taken to go on like the last tenth.
        remainder = stop_gradient(jnp.where(keep < 1, weights[-1] * keep / (1 - keep), 0))
        return weights @ terms + remainder * jnp.mean(terms[-_SLOPE_STEPS // 10 :])
