"""Looking for a policy whose return has no upper bound.

Policy iteration finds a solution of the optimality equation on the box. If the reward grows without
bound somewhere, running away there may beat it, and no evidence from the box would show that.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.flow.paths import MOST_STEPS, follow
from ipijax.flow.segment import Outcome, Precision
from ipijax.problem.plant import Plant
from ipijax.search.survey import Survey
from ipijax.tracing.arrays import scatter
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Array,
    State,
)

_POLICIES = 256


class _Affine(eqx.Module):
    offset: Array
    gain: Array

    def __call__(self, x: State) -> Array:
        return self.offset + self.gain @ x


class _Limited(eqx.Module):
    affine: _Affine
    low: Array
    high: Array

    def __call__(self, x: State) -> Array:
        return jnp.clip(self.affine(x), self.low, self.high)


def is_unbounded(plant: Plant, scales: Survey) -> bool:
    """Whether the return of one of many affine policies grows without bound."""
    if not _reward_may_pay_for_ever(plant, scales):
        return False
    box, action_range, generator = plant.states, scales.action_range, np.random.default_rng(0)
    sizes = 2.0 ** generator.uniform(-3, 6, (2, _POLICIES, 1))
    offsets = (
        sizes[0] * action_range.radius * generator.standard_normal((_POLICIES, action_range.size))
    )
    gains = (
        generator.standard_normal((_POLICIES, action_range.size, box.size)) * sizes[1, ..., None]
    )
    gains *= action_range.radius[:, None] / box.radius * ~np.array(box.periodic)
    limits = (np.tile(end, (_POLICIES, 1)) for end in (plant.actions.low, plant.actions.high))
    policies = _Limited(_Affine(action_range.centre + offsets - gains @ box.centre, gains), *limits)
    starts = box.at(scatter(_POLICIES, box.size))
    precision = Precision(scales.units.time, np.array(1e-4), np.zeros(()))
    paths = follow(plant, policies, starts, precision, np.array(MOST_STEPS), False, policy_axis=0)
    return bool(np.any(np.asarray(paths.outcomes) == Outcome.UNBOUNDED))


@compiled_with(light=True)
def _reward_may_pay_for_ever(plant: Plant, scales: Survey) -> Array:
    """Whether the reward keeps rising along some ray, or is positive with no discount."""
    n = plant.states.size
    rays = 2 * scatter(512, n + scales.action_range.size) - 1
    rays = np.vstack(
        [rays, rays * (np.arange(rays.shape[1]) < n), rays * (np.arange(rays.shape[1]) >= n)]
    )

    def reward(z: Array) -> Array:
        u = plant.limit(scales.action_range.centre + scales.action_range.radius * z[n:])
        return plant.reward(plant.states.centre + plant.states.radius * z[:n], u)

    near, far, farther = jax.lax.map(lambda k: jax.vmap(reward)(k * rays), jnp.array([1, 1e3, 1e6]))
    rising = (farther > far + scales.units.reward) & (far > jnp.nanmax(near))
    return rising.any() | ((plant.discount_rate == 0) & (near > 1e-9 * scales.units.reward).any())
