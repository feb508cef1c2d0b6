"""How much error in the gain, delay, or error in the plant's numbers a closed loop stands.

Each is found by bisection on the nonlinear loop, with the controller as it was designed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.core.slopes import Loop
from ipijax.flow.delay import delayed
from ipijax.flow.field import held_step
from ipijax.flow.paths import Paths
from ipijax.problem.sampling import next_sample
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import Array, Flag, Scalar, State, States
from ipijax.verdict.bench import Bench

_STARTS = 32
# A run lasts this many times as long as the slowest start takes to arrive, and must be at the goal
# for its last quarter. A loop near its margin is slow, so a shorter run would understate that.
_PATIENCE, _LAST_SHARE = 12, 0.25
_STEPS_IN_A_TIME_SCALE, _FEWEST_STEPS, _MOST_STEPS = 8, 2**12, 2**14
# Sizes from the first to the second power of two are searched, to about 1%.
_LEAST, _MOST, _HALVINGS = -11.0, 4.0, 10


class Change(NamedTuple):
    """What differs from the design.

    Attributes:
        gain: The share by which the feedback is too strong.
        delay: The time by which each action is late.
        numbers: What is added to each number in ``args``.
    """

    gain: Scalar
    delay: Scalar
    numbers: Array


class _Runs(NamedTuple):
    """The starts, where their paths end as designed, the length of a step, and the tolerance."""

    starts: States
    ends: States
    step: Scalar
    within: Scalar


def greatest_multiples(
    bench: Bench, loop: Loop, feeds: Array, changes: Change, caps: Array, within: float
) -> np.ndarray:
    """For each of a batch of changes, the multiple of it at which some path first misses the goal.

    It is infinite if the loop stands the cap, or sixteen times the change if that is less.
    ``feeds`` says which state stands for which of the numbers.
    """
    paths: Paths = jax.device_get(bench.follow(loop.policy))
    plant, time_scale = bench.plant, bench.units.time
    usable = np.flatnonzero(paths.kept & (paths.settled | paths.ended))
    if not len(usable):
        raise ValueError("No path of this closed loop comes to rest or ends, so it has no margins.")
    chosen = np.resize(usable, _STARTS)
    arrival = np.asarray(paths.arrival_times(plant.states, time_scale, within))[chosen].max()
    duration = (
        plant.states.high[-1] * 1.001 if plant.timed else _PATIENCE * max(arrival, time_scale)
    )
    wanted = _STEPS_IN_A_TIME_SCALE * duration / time_scale
    steps = int(np.clip(2 ** np.ceil(np.log2(wanted)), _FEWEST_STEPS, _MOST_STEPS))
    step = duration / steps
    if plant.sampling is not None:  # Samples must fall on steps.
        period = plant.sampling.time
        step = period / np.floor(period / step) if period >= step else plant.held(step)
    runs = _Runs(paths.states[0, chosen], paths.ends[chosen], np.array(step), np.array(within))
    return np.asarray(_bisected(loop, feeds, runs, changes, caps, steps))


@compiled_with("steps")
def _bisected(
    loop: Loop, feeds: Array, runs: _Runs, changes: Change, caps: Array, steps: int
) -> Array:
    def reaches(change: Change, power: Scalar) -> Flag:
        scaled = jax.tree.map(lambda part: 2**power * part, change)
        each = jax.vmap(lambda x, end: _reaches(loop, feeds, runs, scaled, x, end, steps))
        return jnp.all(each(runs.starts, runs.ends))

    def halve(ends: PyTree, first: Flag) -> tuple[PyTree, None]:
        middle = jnp.where(first, ends[1], (ends[0] + ends[1]) / 2)
        stands = jax.vmap(reaches)(changes, middle)
        return (jnp.where(stands, middle, ends[0]), jnp.where(stands, ends[1], middle)), None

    top = jnp.minimum(jnp.log2(caps), _MOST)
    first = jnp.full(len(top), _LEAST), top
    stood = jax.lax.scan(halve, first, np.arange(_HALVINGS + 1) == 0)[0][0]
    return jnp.where(stood >= top, jnp.inf, jnp.where(stood > _LEAST, 2**stood, 0))


class _Run(NamedTuple):
    x: State
    asked: jax.Array
    away: Scalar
    ended: Flag


def _reaches(
    loop: Loop, feeds: Array, runs: _Runs, change: Change, start: State, end: State, steps: int
) -> Flag:
    """Whether the path reaches the target, or else stays near where it was designed to end."""
    plant, h, box = loop.plant.with_numbers(change.numbers), runs.step, loop.plant.states
    unknown, resting = feeds @ change.numbers, loop.resting_action(end)
    # Holding an action over a step delays it by half of one already.
    late = change.delay / h - (0 if plant.sampling else 0.5)

    def advance(now: _Run, k: Array) -> tuple[_Run, None]:
        u = resting + (1 + change.gain) * (loop.policy(now.x) - resting)
        if plant.sampling is not None:
            due = next_sample(k * h, plant.sampling.time)[0]
            u = jnp.where(due, u, now.asked[k - 1])
        asked, u = delayed(now.asked, k, plant.limit(u), late)
        reached, _, keep = held_step(plant, now.x + unknown, u, h, loop.stiff)
        x = jnp.where(now.ended, now.x, reached - unknown)
        away = box.distance(x, end)
        counted = k >= (steps - 1 if plant.timed else (1 - _LAST_SHARE) * steps)
        away = jnp.where(counted, jnp.maximum(now.away, away), 0)
        return _Run(x, asked, away, now.ended | (keep == 0)), None

    first = _Run(start, jnp.zeros((steps, plant.actions.size)), jnp.zeros(()), jnp.array(False))
    run = jax.lax.scan(advance, first, np.arange(steps))[0]
    arrived = plant.targeted and run.ended & (run.x[-1] > h if plant.timed else True)
    return arrived | (run.away <= runs.within)
