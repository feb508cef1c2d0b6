"""Closed-loop paths, followed until their returns converge or are seen not to.

Time is cut into segments that grow geometrically, so that fast and slow plants take equally few.
A return has converged when a segment adds next to nothing to ∫ exp(−ρt)|R| dt, or when the path
rests and the remainder is that of resting. No fitted value plays a part: it is what the paths test.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import span
from ..compiler import compiled_with
from ..problem.plant import Plant
from .field import closed_loop_rates
from .solvers import Rodas3, Tsitouras

#: The ends of the segments, in units of the plant's time scale.
SEGMENT_ENDS = 2.0 ** (np.arange(-6, 66) / 2)

MOST_STEPS = 16_000
_STEPS_IN_PLACE = 1024  # A path that chatters in place this long does so to its segment's end.
_STEPS_TO_SETTLE = 200  # The most that are spent to see paths rest, once every return is known.
_STEPS_ASTRAY = 1000  # The most that are spent once an undiscounted path is astray and losing.
_ASTRAY, _FAR = 100, 1e40  # Half-widths of the box.
# A switching policy would shrink the step for ever, yet steps of this share of the time scale
# follow it well. They chatter about the switch, by less than _CHATTER half-widths.
_SHORTEST_STEP, _CHATTER = 1 / 256, 5e-3
_LATE = 1000  # Time scales, after which a cost that still grows is no slow transient.
# Near the box no step moves more half-widths than this, or it could leap a small rewarded set.
_STRIDE = 0.1
_STILL = 1e-4  # Half-widths moved in a segment.


class Outcome(enum.IntEnum):
    """What became of a path's return."""

    FINITE = 0
    UNBOUNDED = enum.auto()
    ESCAPES = enum.auto()
    INFINITE_COST = enum.auto()
    UNDEFINED = enum.auto()
    UNDECIDED = enum.auto()


class Paths(NamedTuple):
    """P paths.

    Attributes:
        returns: (P,) discounted returns; −∞ unless the outcome is finite.
        outcomes: (P,) each an `Outcome`.
        settled: (P,) whether the path came to rest.
        ends: (P, n) the last states.
        states: (T + 1, P, n) the start, and the state after each segment.
        weights: (T + 1, P) the discounted time that each of those states stands for.
        earned: (T + 1, P) the return if the reward stayed as it was in that segment, or without a
            discount ceased there.
        blur: (P,) how much of the return may be an effect of chatter about the last state.
    """

    returns: Array
    outcomes: Array
    settled: Array
    ends: Array
    states: Array
    weights: Array
    earned: Array
    blur: Array

    def settling_times(self, time_scale: Array, share: float) -> Array:
        """(P,) when all but this share of each return's variation is over."""
        left = jnp.where(self.weights > 0, jnp.abs(self.earned - self.returns), 0)[1:]
        open_ = (self.weights[1:] > 0) & ~(left < share * left.max(0))
        last = jnp.max(open_ * np.arange(1, len(left) + 1)[:, None], axis=0)
        return time_scale * jnp.asarray(SEGMENT_ENDS)[jnp.minimum(last, len(left) - 1)]


class _Path(NamedTuple):
    y: Array  # The state, the return, and the return of |R|.
    step: Array
    outcome: Array
    forced: Array  # Whether the last segment took steps of the shortest length.
    earned: Array
    blur: Array
    added: Array  # What the last segment added to the return of |R|.
    shrinking: Array  # Whether that was less than the one before added.
    quiet: Array  # Successive segments that changed the return by next to nothing.
    converged: Array
    settled: Array


class _Loop(NamedTuple):
    paths: _Path
    states: Array
    earned: Array
    live: Array
    segment: Array
    going: Array
    steps: Array
    steps_astray: Array
    steps_to_settle: Array


@compiled_with("stiff", "policy_axis")
def follow(
    plant: Plant,
    policy: Callable[[Array], Array],
    starts: Array,
    time_scale: Array,
    accuracy: Any,
    least_scale: Any,
    most_steps: Any,
    stiff: bool,
    policy_axis: int | None = None,
) -> Paths:
    """Follow the policy from each start. With ``policy_axis=0`` each start has its own.

    ``accuracy`` is a share of the returns' spread, or of ``least_scale`` if that is more.
    """
    (count, n), rate, box = starts.shape, plant.discount_rate, plant.states
    times, distance = time_scale * jnp.append(0.0, SEGMENT_ENDS), jax.vmap(box.distance)
    cross = functools.partial(
        _cross, plant, Rodas3() if stiff else Tsitouras(), time_scale, accuracy
    )

    def advance(loop: _Loop) -> _Loop:
        paths, k = loop.paths, loop.segment
        usable = paths.outcome == Outcome.FINITE
        returns = jnp.where(usable, paths.y[:, n], paths.y[jnp.argmax(usable), n])
        # The median keeps a few runaway paths from making the others' rewards look small.
        scale = jnp.minimum(span(returns), 10 * jnp.median(jnp.where(usable, paths.y[:, -1], 0)))
        scale = jnp.maximum(jnp.where(scale > 0, scale, span(returns)), least_scale)
        moving = usable & ~(paths.converged & (paths.settled | (distance(paths.y[:, :n]) > _FAR)))
        astray = jnp.where(loop.steps_astray > 0, _STEPS_ASTRAY - loop.steps_astray, most_steps)
        budget = jnp.minimum(most_steps - loop.steps, astray)
        paths, steps = jax.vmap(cross, (policy_axis, 0, 0, None, None, None, None))(
            policy, paths, moving, times[k], times[k + 1], scale, budget
        )
        decided = jnp.all(paths.converged | (paths.outcome != Outcome.FINITE))
        lost = (rate == 0) & ~paths.converged & (distance(paths.y[:, :n]) > _ASTRAY)
        hopeless = jnp.any(lost & (paths.y[:, n] < 0)) & (policy_axis is None)
        live = moving & ~paths.converged & (paths.outcome == Outcome.FINITE)
        return _Loop(
            paths=paths,
            states=loop.states.at[k + 1].set(paths.y[:, :n]),
            earned=loop.earned.at[k + 1].set(paths.earned),
            live=loop.live.at[k + 1].set(live),
            segment=k + 1,
            going=moving.any() & (k + 1 < len(SEGMENT_ENDS)),
            steps=loop.steps + steps.max(),
            steps_astray=loop.steps_astray + hopeless * steps.max(),
            steps_to_settle=loop.steps_to_settle + decided * steps.max(),
        )

    def unfinished(loop: _Loop) -> Array:
        within = (loop.steps < most_steps) & (loop.steps_astray < _STEPS_ASTRAY)
        return loop.going & within & (loop.steps_to_settle < _STEPS_TO_SETTLE)

    zeros, none, never = jnp.zeros(count), jnp.zeros(count, int), jnp.zeros(count, bool)
    y, step = jnp.pad(starts, ((0, 0), (0, 2))), zeros + time_scale / 16
    first = _Loop(
        _Path(y, step, none, never, zeros, zeros, zeros, never, none, never, never),
        jnp.tile(starts, (len(times), 1, 1)),
        jnp.zeros((len(times), count)),
        jnp.zeros((len(times), count), bool).at[0].set(True),
        *map(jnp.array, (0, True, 0, 0, 0)),
    )
    loop = jax.lax.while_loop(unfinished, advance, first)

    paths, reached = loop.paths, times[loop.segment]
    # A return diverges if it grows ever faster, late or far away. Any other open end says nothing.
    late = ((rate == 0) | (rate * reached > 10)) & (reached > _LATE * time_scale)
    diverges = ~paths.shrinking & (late | (distance(paths.y[:, :n]) > _ASTRAY))
    endless = jnp.where(paths.y[:, n] > 0, Outcome.UNBOUNDED, Outcome.INFINITE_COST)
    open_ = (paths.outcome == Outcome.FINITE) & ~paths.converged
    outcomes = jnp.where(open_, jnp.where(diverges, endless, Outcome.UNDECIDED), paths.outcome)
    finite = outcomes == Outcome.FINITE
    return Paths(
        returns=jnp.where(finite, paths.earned, -jnp.inf),
        outcomes=outcomes,
        settled=paths.settled & finite,
        ends=paths.y[:, :n],
        states=loop.states,
        weights=loop.live * (jnp.asarray(jnp.gradient(times)) * jnp.exp(-rate * times))[:, None],
        earned=loop.earned,
        blur=paths.blur,
    )


class _Stepping(NamedTuple):
    t: Array
    y: Array
    step: Array
    outcome: Array
    forced: Array
    steps: Array
    marked_t: Array  # Where the path was at the last multiple of _STEPS_IN_PLACE.
    marked_y: Array


def _cross(
    plant: Plant,
    solver: Any,
    time_scale: Array,
    accuracy: Any,
    policy: Callable[[Array], Array],
    path: _Path,
    moving: Array,
    begin: Array,
    end: Array,
    scale: Array,
    budget: Array,
) -> tuple[_Path, Array]:
    """Carry one path across one segment with adaptive steps. Also returns their number."""
    box = plant.states
    n = box.size

    def field(t: Any, y: Array) -> Array:
        velocity, reward = closed_loop_rates(plant, policy, t, y[:n])
        return jnp.concatenate([velocity, jnp.stack([reward, jnp.abs(reward)])])

    def attempt(now: _Stepping) -> _Stepping:
        t, y, later = now.t, now.y, jnp.minimum(now.t + now.step, end)
        new, error, slope = solver.advance(field, t, y, later - t)
        size = jnp.maximum(jnp.abs(box.offset(y[:n], box.centre)), box.radius)
        in_state = jnp.max(jnp.abs(error[:n]) / size)
        in_return = jnp.abs(error[n]) / (scale + (new[-1] - y[-1]) + 1e-6 * y[-1] + 1e-300)
        finite = jnp.isfinite(new).all() & jnp.isfinite(error).all()
        excess = jnp.where(finite, jnp.maximum(in_state, in_return) / accuracy, jnp.inf)
        shortest = jnp.where(finite & (in_state < _CHATTER / 2), _SHORTEST_STEP * time_scale, 0)
        accepted = (excess <= 1) | (now.step <= shortest)
        # Across a switch Euler's rule is the better: it slides as Filippov's solution does, where
        # the stages of a high-order rule stray far to either side.
        euler = y + (later - t) * slope
        slides = (excess > 1) & (jnp.max(jnp.abs(euler - new)[:n] / size) < 4 * _CHATTER)
        new = jnp.where(slides, euler, new)
        growth = jnp.clip(0.9 * excess ** (-1 / solver.degree), 0.2, 5)
        step = jnp.maximum(growth * (later - t), shortest)
        step = jnp.where(accepted & (later == end), jnp.maximum(now.step, step), step)
        speed = jnp.max(jnp.abs(slope[:n]) / box.radius)
        longest = jnp.maximum(_STRIDE / (speed + 1e-300), shortest)
        step = jnp.where((box.distance(y[:n]) < 2) & finite, jnp.minimum(step, longest), step)

        distance = jnp.max(jnp.abs(box.normalise(y[:n])))
        stuck = jnp.where(distance > 10, Outcome.ESCAPES, Outcome.UNDEFINED)
        outcome = jnp.where(step < 1e-12 * (time_scale + t), stuck, now.outcome)
        runaway = jnp.where(y[n] > 0, Outcome.UNBOUNDED, Outcome.INFINITE_COST)
        t, y = jnp.where(accepted, later, t), jnp.where(accepted, new, y)
        mark = (now.steps + 1) % _STEPS_IN_PLACE == 0
        stays = mark & (jnp.max(jnp.abs(y - now.marked_y)[:n] / box.radius) < _CHATTER)
        stays &= (step <= 8 * shortest) & (t - now.marked_t > 2 * time_scale)
        rate = jnp.maximum(plant.discount_rate, 1e-100 / time_scale)
        again = -jnp.expm1(-rate * (end - t)) / jnp.expm1(rate * (t - now.marked_t))
        y = jnp.where(stays & (np.arange(n + 2) >= n), y + again * (y - now.marked_y), y)
        return _Stepping(
            t=jnp.where(stays | (distance > _FAR), end, t),
            y=y,
            step=step,
            outcome=jnp.where((distance > _FAR) & ~path.converged, runaway, outcome),
            forced=now.forced | (step <= 8 * shortest),
            steps=now.steps + 1,
            marked_t=jnp.where(mark, t, now.marked_t),
            marked_y=jnp.where(mark, y, now.marked_y),
        )

    def unfinished(now: _Stepping) -> Array:
        return moving & (now.t < end) & (now.outcome == Outcome.FINITE) & (now.steps < budget)

    start = _Stepping(
        begin, path.y, path.step, path.outcome, jnp.array(False), jnp.array(0), begin, path.y
    )
    last = jax.lax.while_loop(unfinished, attempt, start)
    arrived = path._replace(y=last.y, step=last.step, outcome=last.outcome, forced=last.forced)
    weighed = _weighed(plant, policy, path, arrived, begin, end, time_scale, 10 * accuracy, scale)
    whole = moving & (last.t >= end)
    return jax.tree.map(functools.partial(jnp.where, whole), weighed, arrived), last.steps


def _weighed(
    plant: Plant,
    policy: Callable[[Array], Array],
    before: _Path,
    path: _Path,
    begin: Array,
    end: Array,
    time_scale: Array,
    tolerance: Array,
    scale: Array,
) -> _Path:
    """The path after a whole segment, with what that shows of its return and its rest."""
    box, n, rate, length = plant.states, plant.states.size, plant.discount_rate, end - begin
    x, gained, added = path.y[:n], path.y[n] - before.y[n], path.y[-1] - before.y[-1]
    shift = jnp.max(jnp.abs(x - before.y[:n]) / box.radius)
    # Once the return is known, stillness need not be told from the jitter of long steps.
    least = jnp.where(before.converged, 10 * _STILL, _STILL)
    still = shift * jnp.maximum(1, 10 * time_scale / length) < least
    chatters = path.forced & (shift < _CHATTER) & (length > time_scale / 2)

    # Without a discount, the solver's chatter or jitter about a zero of the reward costs nothing.
    reach = jnp.where(path.forced, _CHATTER, 10 * tolerance)
    near = x + reach * box.radius * np.vstack([np.zeros(n), np.eye(n), -np.eye(n)])
    probes = jax.vmap(plant.reward, (0, None))(near, policy(x))
    variation = jnp.nanmax(probes) - jnp.nanmin(probes)
    free = (rate == 0) & (chatters | still) & (added <= length * variation)
    y = jnp.where(free & (np.arange(n + 2) >= n), before.y, path.y)
    negligible = free | (added <= tolerance * scale)

    earned = y[n] + jnp.where((rate > 0) & ~negligible, gained / jnp.expm1(rate * length), 0)
    # Chatter blurs the mean reward of a segment by about the share of it that one step takes.
    slack = jnp.where(chatters, jnp.maximum(tolerance, _SHORTEST_STEP / 8), tolerance)
    rests = (rate > 0) & (still | chatters) & (jnp.abs(earned - before.earned) <= slack * scale)
    quiet = jnp.where(negligible | rests, before.quiet + 1, 0)
    faded = (rate * end > 7) | still | chatters | (quiet >= 6)
    # A path that earned nothing for a while may only have been on its way, unless the discount has
    # made all that follows count for nothing.
    closed = before.converged & (rate * begin > 7)
    kept = closed | (before.converged & (quiet > 0))
    return path._replace(
        y=y,
        earned=jnp.where(closed & ~negligible, before.earned, earned),
        blur=path.forced * variation * jnp.where(rate > 0, 1 / rate, 4 * time_scale),
        added=added,
        shrinking=added < 0.99 * before.added,
        quiet=quiet,
        converged=kept | ((quiet >= 2) & faded & (end > 4 * time_scale)),
        settled=still | (chatters & (quiet >= 2)),
    )
