"""A fitted policy, completed by the Riccati gain where a fit is least to be trusted."""

import dataclasses
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.critics.improvement.continued import Continued, mean_gain
from ipijax.problem.box import Box
from ipijax.problem.regulator import Regulator
from ipijax.tracing.arrays import clip, directions, scatter
from ipijax.tracing.checks import constant, is_traced
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Array,
    Policy,
    Scalar,
    State,
)

#: The greatest distance from the goal at which LQR takes over, in half-widths of the box.
WIDE_HANDOVER = 1 / 8

# Distances from the goal at which to compare the two policies.
_RADII = WIDE_HANDOVER * 2.0 ** -np.arange(18.0)
# LQR's loss goes as the square of its error, so within this share it costs little.
_AGREEMENT = 0.3


class Regulated(eqx.Module):
    """The Riccati gain near the goal, and the fitted policy elsewhere.

    Any fit misplaces its equilibrium a little, which without a discount costs for ever.

    Attributes:
        radius: Within this many half-widths of the goal the regulator acts alone, and beyond
            twice that not at all. Infinity gives clipped LQR.
        region: Where the fitted policy is trusted.
        held: Under a derivative, the fitted policy without its derivatives. The hand-over then
            adds none of its own, and those of the fit stay true near the goal.
    """

    fitted: Policy
    regulator: Regulator
    radius: Scalar
    region: Box
    held: Policy | None = None

    def __call__(self, x: State) -> Array:
        return jax.lax.cond(
            self.radius < jnp.inf, lambda x: self._blended(x), lambda x: self.regulator(x), x
        )

    def _blended(self, x: State) -> Array:
        regulator, u = self.regulator.near(x), self.fitted(x)
        box, limits = regulator.states, regulator.actions
        squared = jnp.sum((box.offset(x, regulator.state) / box.radius) ** 2)
        share = clip((4 - squared / jnp.maximum(self.radius**2, 1e-100)) / 3, 0.0, 1.0)
        share = jnp.where(self.radius > 0, share, 0)
        if self.held is not None:
            return clip(u + share * (regulator(x) - self.held(x)), limits.low, limits.high)
        return jnp.where(share == 1, regulator(x), u + share * (regulator(x) - u))

    def alone(self) -> Self:
        """Clipped LQR, in a form that shares this policy's compiled programs."""
        return dataclasses.replace(self, radius=np.array(np.inf))


def unregulated(policy: Policy, regulator: Regulator) -> Regulated:
    """The policy exactly as it is, with the regulator beside it as a rival."""
    box = regulator.states
    return Regulated(
        policy, regulator, np.zeros(()), Box(np.full(box.size, -np.inf), np.inf, box.periodic)
    )


def regulated(
    fitted: Policy, regulator: Regulator, region: Box, radius: Scalar | None = None
) -> Regulated:
    """The policy handed over to the regulator at this radius, or where the two agree best.

    Beyond the region it goes on with the Riccati gain, or if there is none with its own.
    """
    best, gain = _joints(*constant((fitted, regulator, region)))
    whole = Continued(fitted, region, gain, regulator.actions)
    radius = best if radius is None else clip(radius * regulator.exists, 0.0, regulator.reach)
    return Regulated(
        whole, regulator, radius, region, constant(whole) if is_traced(fitted) else None
    )


@compiled_with(light=True)
def _joints(fitted: Policy, regulator: Regulator, region: Box) -> tuple[Array, Array]:
    """The radius of the hand-over, and the gain beyond the region."""
    own = mean_gain(fitted, region)
    gain = jnp.where(regulator.exists, regulator.steers * regulator.gain, own)
    track = regulator.track
    if track is None:
        radius = _handover(fitted, regulator, region.size)
    else:
        each = jax.vmap(lambda goal: _handover(fitted, regulator.near(goal), track.own))
        radius = each(track.goals(8)).max()
    return jnp.minimum(radius, regulator.reach), gain


def _handover(fitted: Policy, regulator: Regulator, own: int) -> Array:
    """Closer in, the fit's error parts the two policies; further out, the plant's nonlinearity."""
    box = regulator.states
    slanted = 2 * scatter(4, own) - 1
    slanted /= np.linalg.norm(slanted, axis=1, keepdims=True)
    moves = _RADII[:, None, None] * np.vstack([directions(own), slanted, -slanted])
    moves = np.pad(moves, ((0, 0), (0, 0), (0, box.size - own)))
    states = regulator.state + box.radius * moves.reshape(-1, box.size)
    ours, theirs = jax.vmap(fitted)(states), jax.vmap(regulator.unclipped)(states)
    size = jnp.linalg.norm(regulator.gain * box.radius, axis=1) + 1e-300
    gaps, feedback = (
        jnp.linalg.norm(((u - theirs) / size).reshape(len(_RADII), -1), axis=1)
        for u in (ours, regulator.action)
    )
    gaps = jnp.nan_to_num(gaps / feedback, nan=jnp.inf)
    close = jnp.where(gaps <= jnp.minimum(1.25 * gaps.min(), _AGREEMENT), _RADII, 0).max()
    # A gap of one is that of no feedback: with more, the policy does not make for this goal.
    least = jnp.where(gaps < 1, _RADII, jnp.inf).min()
    return jnp.where(regulator.exists & (gaps.min() < 1), jnp.maximum(close / 2, least), 0)
