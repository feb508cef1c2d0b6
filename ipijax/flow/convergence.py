"""Whether a path's return has converged, and whether the path has come to rest.

A return has converged when segments add next to nothing to ∫ exp(−ρt)|R| dt, or when the path rests
and the remainder is that of resting.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.flow.segment import Precision
from ipijax.flow.stepping import CHATTER, SHORTEST_STEP
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import directions
from ipijax.tracing.types import (
    Action,
    Count,
    Flag,
    Policy,
    Scalar,
    State,
)

# A path is still if it moves fewer half-widths than this in a segment, or in ten time scales.
_STILL = 1e-4
# A segment gathers the errors of about this many steps.
_GATHERED = 10
# After this many of its time constants, the discount leaves a thousandth of any later reward.
_FADED = 7
# Quiet segments in a row: for a path that rests, and for one that moves, which span a factor of 8.
_QUIET_AT_REST, _QUIET_MOVING = 2, 6
# In time scales: before this a path may only be getting under way.
_UNDER_WAY = 4


class Path(NamedTuple):
    """One path at the end of a segment.

    Attributes:
        so_far, absolute: The returns of R and of |R| until now.
        step: The length of step to try next.
        forced: Whether the last segment took steps of the shortest length.
        earned: The return, with the remainder of a reward that stays as it is.
        blur: How much of it may be an effect of chatter.
        added: What the last segment added to the return of |R|.
        shrinking: Whether that was less than the one before added.
        quiet: Successive segments that changed the return by next to nothing.
        ended: Whether the run has ended.
        margin: The least of the constraints so far.
        action: The action that is held, if there is a sample time.
    """

    x: State
    so_far: Scalar
    absolute: Scalar
    step: Scalar
    outcome: Count
    forced: Flag
    earned: Scalar
    blur: Scalar
    added: Scalar
    shrinking: Flag
    quiet: Count
    converged: Flag
    settled: Flag
    ended: Flag
    margin: Scalar
    action: Action | None = None

    @staticmethod
    def at(x: State, step: Scalar) -> "Path":
        zero, none, no = jnp.zeros(()), jnp.zeros((), int), jnp.array(False)
        return Path(
            x, zero, zero, step, none, no, zero, zero, zero, no, none, no, no, no, zero + jnp.inf
        )


def with_end(plant: Plant, path: Path, t: Scalar) -> Path:
    """The path with its whole return, if the run has ended at this time."""
    if plant.ending is None:
        return path
    earned = path.so_far + jnp.exp(-plant.discount_rate * t) * plant.ending.paid(path.x)
    yes = jnp.array(True)
    ended = path._replace(earned=earned, converged=yes, settled=~yes, ended=yes, blur=0 * t)
    ends = plant.ending.over(path.x) & ~path.ended
    return jax.tree.map(lambda a, b: jnp.where(ends, a, b), ended, path)


def weighed(
    plant: Plant,
    policy: Policy,
    before: Path,
    path: Path,
    begin: Scalar,
    end: Scalar,
    precision: Precision,
) -> Path:
    """The path after a whole segment, with what that shows of its return and its rest."""
    box, rate, length = plant.states, plant.discount_rate, end - begin
    time_scale, tolerance, scale = (
        precision.time_scale,
        _GATHERED * precision.accuracy,
        precision.scale,
    )
    under_way = _UNDER_WAY * jnp.maximum(
        time_scale, 0 if precision.hold is None else precision.hold
    )
    gained, added = path.so_far - before.so_far, path.absolute - before.absolute
    shift = jnp.max(jnp.abs(path.x - before.x) / box.radius)
    # Once the return is known, stillness need not be told from the jitter of long steps.
    least = jnp.where(before.converged, 10 * _STILL, _STILL)
    still = shift * jnp.maximum(1, 10 * time_scale / length) < least
    chatters = path.forced & (shift < CHATTER) & (length > time_scale / 2)

    # Without a discount, the solver's chatter or jitter about a zero of the reward costs nothing.
    reach = jnp.where(path.forced, CHATTER, 10 * tolerance)
    near = path.x + reach * box.radius * np.vstack([np.zeros(box.size), directions(box.size)])
    probes = jax.vmap(plant.reward, (0, None))(near, policy(path.x))
    variation = jnp.nanmax(probes) - jnp.nanmin(probes)
    free = (rate == 0) & (chatters | still) & (added <= length * variation)
    so_far = jnp.where(free, before.so_far, path.so_far)
    negligible = free | (added <= tolerance * scale)

    earned = so_far + jnp.where((rate > 0) & ~negligible, gained / jnp.expm1(rate * length), 0)
    # Chatter blurs the mean reward of a segment by about the share of it that one step takes.
    slack = jnp.where(chatters, jnp.maximum(tolerance, SHORTEST_STEP / 8), tolerance)
    rests = (rate > 0) & (still | chatters) & (jnp.abs(earned - before.earned) <= slack * scale)
    quiet = jnp.where(negligible | rests, before.quiet + 1, 0)
    faded = (rate * end > _FADED) | still | chatters
    faded |= (quiet >= _QUIET_MOVING) & (plant.ending is None)  # An end may yet pay.
    # A path that earned nothing for a while may only have been on its way, unless the discount has
    # made all that follows count for nothing.
    closed = before.converged & (rate * begin > _FADED)
    kept = closed | (before.converged & (quiet > 0))
    return path._replace(
        so_far=so_far,
        absolute=jnp.where(free, before.absolute, path.absolute),
        earned=jnp.where(closed & ~negligible, before.earned, earned),
        blur=path.forced * variation * jnp.where(rate > 0, 1 / rate, _UNDER_WAY * time_scale),
        added=added,
        shrinking=added < 0.99 * before.added,
        quiet=quiet,
        converged=kept | ((quiet >= _QUIET_AT_REST) & faded & (end > under_way)),
        settled=still | (chatters & (quiet >= _QUIET_AT_REST)),
    )
