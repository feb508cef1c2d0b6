"""A fitted policy beyond the region where it was fitted."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.problem.box import Box
from ipijax.tracing.arrays import clip, scatter
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Array,
    Policy,
    State,
)


class Continued(eqx.Module):
    """The fitted action at the nearest point of the region, less a gain on the rest of the way.

    A fit may do anything outside its region: a polynomial soon changes sign, and bumps fade away.
    """

    fitted: Policy
    region: Box
    gain: Array
    limits: Box

    def __call__(self, x: State) -> Array:
        inside = self.region.nearest(x)
        u = self.fitted(inside) - self.gain @ (x - inside)
        return clip(u, self.limits.low, self.limits.high)


@compiled_with(light=True)
def mean_gain(policy: Policy, region: Box) -> Array:
    """The gain of the affine law that is nearest to the policy over the region.

    Where an action's effect changes sign, the gains of the two signs cancel.
    """
    half = 2 * scatter(max(64, 4 * region.size), region.size) - 1
    points = np.vstack([half, -half])
    actions = jax.vmap(lambda z: policy(region.centre + region.radius * z))(points)
    return -jnp.nan_to_num(np.linalg.pinv(points) @ actions).T / region.radius[None, :]
