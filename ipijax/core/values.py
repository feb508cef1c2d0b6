"""The value that users get: a critic, perhaps after a look along the closed loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import PyTree

from ipijax.flow.field import held_step
from ipijax.interfaces.plan import Horizon
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.types import (
    Array,
    Flag,
    Policy,
    Scalar,
    State,
    Value,
)

# A state this many half-widths beyond a region counts as on its face.
_ON_THE_FACE = 1e-3


class Confined(eqx.Module):
    """A value that is NaN beyond the region where it was fitted, since no fit is true there."""

    value: Value
    region: Box

    def __call__(self, x: State) -> Scalar:
        return self.value(x) * jnp.where(is_beyond(self.region, x), jnp.nan, 1.0)


def is_beyond(region: Box, x: State) -> Flag:
    return jnp.any(jnp.abs(x - region.nearest(x)) > _ON_THE_FACE * region.radius)


class LookingAhead(eqx.Module):
    """Equation (21) over a long window: the closed loop's return, plus the critic at its end.

    Its slope in the state is the critic's.
    """

    critic: Value
    plant: Plant
    policy: Policy
    horizon: Horizon
    stiff: bool = eqx.field(static=True)

    def __call__(self, x: State) -> Array:
        fitted = self.critic(x)
        return stop_gradient(self)._simulated(stop_gradient(x)) + (fitted - stop_gradient(fitted))

    def _simulated(self, x: State) -> Array:
        h = self.plant.time_left(x, self.horizon.duration) / self.horizon.steps

        def advance(now: tuple[Array, Array, Array], _: None) -> tuple[PyTree, None]:
            x, weight, so_far = now
            end, earned, keep = held_step(self.plant, x, self.policy(x), h, self.stiff)
            # Where a step meets NaN, the critic takes over.
            going = jnp.isfinite(earned + jnp.sum(end))
            moved = end, weight * keep, so_far + weight * earned
            return jax.tree.map(lambda a, b: jnp.where(going, a, b), moved, now), None

        start = x, jnp.ones(()), jnp.zeros(())
        end, weight, earned = jax.lax.scan(advance, start, length=self.horizon.steps)[0]
        return earned + jnp.where(weight > 0, weight * self.critic(end), 0)
