"""Closed-loop paths, followed until their returns converge or are seen not to.

Time is cut into segments that grow geometrically, so that fast and slow plants take equally few.
No fitted value plays a part: it is what the paths test.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from ipijax.flow.convergence import Path, weighed, with_end
from ipijax.flow.segment import Outcome, Precision, Reached, cross
from ipijax.flow.stepping import FAR, Edges, Pace
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import span
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import Array, Count, Flag, Policy, Scalar, States

#: The ends of the segments, in units of the plant's time scale.
SEGMENT_ENDS = 2.0 ** (np.arange(-6, 66) / 2)
#: Enough for 60 time scales of the shortest steps, or for thousands of a smooth loop's.
MOST_STEPS = 16_000

_STEPS_TO_SETTLE = 200  # The most that are spent to see paths rest, once every return is known.
_STEPS_TO_BE_SAFE = 2000  # The same with constraints, which no discount makes count for less.
_ROUNDING = 1e-6  # Of a constraint's spread: a path that rests on an edge oversteps it by this.
_STEPS_ASTRAY = 1000  # The most that are spent once an undiscounted path is astray and losing.
_ASTRAY = 100  # Half-widths of the box, beyond which no useful path goes.
_LATE = 1000  # Time scales, after which a cost that still grows is no slow transient.
_FADED = 10  # Time constants of the discount, after which it hides no growth.


class Paths(NamedTuple):
    """P paths over T segments.

    Attributes:
        returns: The discounted returns; −∞ unless the outcome is finite.
        outcomes: Each an `Outcome`.
        settled: Whether the path came to rest.
        ends: The last states.
        states: The start, and the state after each segment.
        weights: The discounted time that each of those states stands for.
        earned: The return if the reward stayed as it was in that segment, or without a discount
            ceased there.
        blur: How much of the return may be an effect of chatter about the last state.
        ended: Whether the run reached its target or its horizon.
        margins: The least of the constraints. A path is cut off where it breaks one.
    """

    returns: Float[Array, " P"]
    outcomes: Int[Array, " P"]
    settled: Bool[Array, " P"]
    ends: Float[Array, "P n"]
    states: Float[Array, "T+1 P n"]
    weights: Float[Array, "T+1 P"]
    earned: Float[Array, "T+1 P"]
    blur: Float[Array, " P"]
    ended: Bool[Array, " P"]
    margins: Float[Array, " P"]

    @property
    def kept(self) -> Bool[Array, " P"]:
        """Which paths break no constraint."""
        return self.outcomes != Outcome.VIOLATES

    @property
    def admissible(self) -> Flag:
        """Whether there are such paths, and all of them have finite returns."""
        return self.kept.any() & ((self.outcomes == Outcome.FINITE) == self.kept).all()

    def arrival_times(self, box: Box, time_scale: Scalar, near: float) -> Float[Array, " P"]:
        """When each of those comes within so many half-widths of its last state for good."""
        apart = jax.vmap(jax.vmap(box.offset), (0, None))(self.states, self.ends)
        away = (jnp.abs(apart) > near * box.radius[None, None, :]).any(axis=2)
        return _after_last(away[1:] & self.kept[None, :], time_scale)

    def settling_times(self, time_scale: Scalar, share: float) -> Float[Array, " P"]:
        """When all but this share of each return's variation is over."""
        left = jnp.where(self.weights > 0, jnp.abs(self.earned - self.returns), 0)[1:]
        open_ = (self.weights[1:] > 0) & ~(left < share * left.max(0))
        return _after_last(open_ & self.kept[None, :], time_scale)


def _after_last(open_: Bool[Array, "T P"], time_scale: Scalar) -> Float[Array, " P"]:
    last = jnp.max(open_ * np.arange(1, len(open_) + 1)[:, None], axis=0)
    return time_scale * jnp.asarray(SEGMENT_ENDS)[jnp.minimum(last, len(open_) - 1)]


class _Loop(NamedTuple):
    paths: Path
    states: jax.Array
    earned: jax.Array
    live: jax.Array
    segment: Count
    going: Flag
    steps: Count
    steps_astray: Count
    steps_to_settle: Count


@compiled_with("stiff", "policy_axis")
def follow(
    plant: Plant,
    policy: Policy,
    starts: States,
    precision: Precision,
    most_steps: Count,
    stiff: bool,
    policy_axis: int | None = None,
) -> Paths:
    """Follow the policy from each start. With ``policy_axis=0`` each start has its own.

    The accuracy is a share of the returns' spread, or of the precision's scale if that is more.
    """
    count, rate, time_scale = len(starts), plant.discount_rate, precision.time_scale
    times, distance = time_scale * jnp.append(0.0, SEGMENT_ENDS), jax.vmap(plant.states.distance)
    edges, to_settle = Edges(plant, np.zeros(1)), _STEPS_TO_SETTLE
    if plant.constraints is not None:
        rounding = _ROUNDING * jnp.nanstd(jax.vmap(plant.constraints)(starts), axis=0)
        edges, to_settle = Edges(plant, rounding), _STEPS_TO_BE_SAFE
    most_steps, most_astray = most_steps * precision.patience, _STEPS_ASTRAY * precision.patience

    def advance(loop: _Loop) -> _Loop:
        paths, k = loop.paths, loop.segment
        usable = paths.outcome == Outcome.FINITE
        done = paths.converged & (paths.settled | paths.ended | (distance(paths.x) > FAR))
        moving = usable & ~done
        astray = jnp.where(loop.steps_astray > 0, most_astray - loop.steps_astray, most_steps)
        budget = moving * jnp.minimum(most_steps - loop.steps, astray)
        scaled = precision._replace(scale=jnp.maximum(_scale(paths, usable), precision.scale))
        segment = functools.partial(_segment, edges, times[k], times[k + 1], scaled, stiff)
        paths, steps = jax.vmap(segment, (policy_axis, 0, 0))(policy, paths, budget)
        open_ = ~paths.converged & (paths.outcome == Outcome.FINITE)
        lost = (rate == 0) & ~paths.converged & (distance(paths.x) > _ASTRAY) & (paths.so_far < 0)
        return _Loop(
            paths=paths,
            states=loop.states.at[k + 1].set(paths.x),
            earned=loop.earned.at[k + 1].set(paths.earned),
            live=loop.live.at[k + 1].set(moving & open_),
            segment=k + 1,
            going=moving.any() & (k + 1 < len(SEGMENT_ENDS)),
            steps=loop.steps + steps.max(),
            steps_astray=loop.steps_astray + (lost.any() & (policy_axis is None)) * steps.max(),
            steps_to_settle=loop.steps_to_settle + ~open_.any() * steps.max(),
        )

    def unfinished(loop: _Loop) -> Flag:
        within = (loop.steps < most_steps) & (loop.steps_astray < most_astray)
        return loop.going & within & (loop.steps_to_settle < to_settle * precision.patience)

    held = None if precision.hold is None else jnp.zeros((count, plant.actions.size))
    first = _Loop(
        jax.vmap(Path.at, (0, None))(starts, time_scale / 16)._replace(action=held),
        jnp.tile(starts, (len(times), 1, 1)),
        jnp.zeros((len(times), count)),
        jnp.zeros((len(times), count), bool).at[0].set(True),
        *map(jnp.array, (0, True, 0, 0, 0)),
    )
    loop = jax.lax.while_loop(unfinished, advance, first)

    paths, reached = loop.paths, times[loop.segment]
    # A return diverges if it grows ever faster, late or far away. Any other open end says nothing.
    late = ((rate == 0) | (rate * reached > _FADED)) & (reached > _LATE * time_scale)
    diverges = ~paths.shrinking & (late | (distance(paths.x) > _ASTRAY))
    open_ = (paths.outcome == Outcome.FINITE) & ~paths.converged
    undecided = jnp.where(diverges, _endless(paths.so_far), Outcome.UNDECIDED)
    outcomes = jnp.where(open_, undecided, paths.outcome)
    finite = outcomes == Outcome.FINITE
    return Paths(
        returns=jnp.where(finite, paths.earned, -jnp.inf),
        outcomes=outcomes,
        settled=paths.settled & finite,
        ends=paths.x,
        states=jnp.where((times <= reached)[:, None, None], loop.states, paths.x[None]),
        weights=loop.live * (jnp.asarray(jnp.gradient(times)) * jnp.exp(-rate * times))[:, None],
        earned=jnp.where((times <= reached)[:, None], loop.earned, paths.earned[None]),
        blur=paths.blur,
        ended=paths.ended,
        margins=paths.margin,
    )


def _scale(paths: Path, usable: Array) -> Scalar:
    """The returns' spread. The median keeps a few runaways from making the others look small."""
    spread = span(jnp.where(usable, paths.so_far, paths.so_far[jnp.argmax(usable)]))
    scale = jnp.minimum(spread, 10 * jnp.median(jnp.where(usable, paths.absolute, 0)))
    return jnp.where(scale > 0, scale, spread)


def _endless(so_far: Array) -> Array:
    return jnp.where(so_far > 0, Outcome.UNBOUNDED, Outcome.INFINITE_COST)


def _segment(
    edges: Edges,
    begin: Scalar,
    end: Scalar,
    precision: Precision,
    stiff: bool,
    policy: Policy,
    path: Path,
    budget: Count,
) -> tuple[Path, Count]:
    """The path after one more segment, and the steps that it took."""
    plant, margin = edges.plant, jnp.minimum(path.margin, edges.margins(path.x).min())
    pace = Pace(path.step, jnp.array(False), jnp.array(False), jnp.array(0), margin)
    start = Reached(begin, path.x, path.so_far, path.absolute, pace, path.action)
    last, outcome = cross(edges, policy, start, end, precision, budget, stiff)
    runaway = (plant.states.distance(last.x) > FAR) & ~path.converged
    outcome = jnp.where(runaway, _endless(last.earned), outcome)
    moved = path._replace(
        x=last.x,
        so_far=last.earned,
        absolute=last.absolute,
        step=last.pace.step,
        outcome=jnp.where(budget > 0, outcome, path.outcome),
        forced=last.pace.forced,
        margin=last.pace.margin,
        action=last.action,
    )
    judged = weighed(plant, policy, path, moved, begin, end, precision)
    moved = jax.tree.map(functools.partial(jnp.where, last.t >= end), judged, moved)
    return with_end(plant, moved, last.t), last.pace.steps
