"""The value that users get: a critic, perhaps after a look along the closed loop."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from ipijax.critics.boundary import Boundary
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
# A run is over if its last step, repeated as often again, would add less than this share of ∫|R|.
_OVER = 0.03


class _Run(NamedTuple):
    x: State
    weight: Scalar
    earned: Scalar
    absolute: Scalar
    last: Scalar
    broken: Flag


class Anchored(eqx.Module):
    """A value moved by a constant to meet the boundary condition, if its goal is known."""

    value: Value
    boundary: Boundary

    def __call__(self, x: State) -> Scalar:
        goal, level = self.boundary.goal.state, self.boundary.level
        if (track := self.boundary.goal.track) is not None:
            goal, _, level, *_ = track.at(x)
        excess = self.value(goal) - level
        return self.value(x) - jnp.where(self.boundary.fixes_slope, excess, 0)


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

    def _simulated(self, x: State) -> Scalar:
        plant, steps = self.plant, self.horizon.steps
        h = plant.held(plant.time_left(x, self.horizon.duration) / steps)
        midway = np.eye(len(x))[-1] * (plant.timed and not plant.sampling) * h / 2

        def advance(now: _Run, _: None) -> tuple[_Run, None]:
            u = self.policy(now.x - midway)
            end, earned, keep = held_step(plant, now.x, u, h, self.stiff)
            broken = plant.constraints is not None and plant.constraints(end).min() < 0
            earned *= now.weight
            sums = now.earned + earned, now.absolute + jnp.abs(earned)
            moved = _Run(end, now.weight * keep, *sums, earned, now.broken | broken)
            # Where a step meets NaN, the critic takes over.
            going = jnp.isfinite(earned + jnp.sum(end))
            return jax.tree.map(lambda a, b: jnp.where(going, a, b), moved, now), None

        none = jnp.zeros(())
        start = _Run(x, jnp.ones(()), none, none, none, jnp.array(False))
        run = jax.lax.scan(advance, start, length=steps)[0]
        fitted = run.earned + jnp.where(run.weight > 0, run.weight * self.critic(run.x), 0)
        if plant.constraints is None:
            return fitted
        # Beyond a constraint the critic holds the barrier's cost, so the run must speak for itself.
        over = (run.weight == 0) | (jnp.abs(steps * run.last) <= _OVER * run.absolute)
        return jnp.where(run.broken, jnp.where(over, run.earned, jnp.nan), fitted)
