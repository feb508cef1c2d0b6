"""Closed-loop paths, followed until their returns converge or are seen not to.

Time is cut into segments that grow geometrically, so that fast and slow plants take equally few.
A return has converged when a segment adds next to nothing to ∫ exp(−ρt)|R| dt. The fitted value
plays no part in that: it is what the paths are to test.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import span
from ..compiler import compiled_with
from ..problem.plant import Plant
from ..windows.solvers import Rodas3, Tsitouras
from .result import Code

#: The ends of the segments, in units of the plant's time scale.
SEGMENT_ENDS = 2.0 ** (np.arange(-6, 66) / 2)
_MOST_STEPS = 6000
_STEPS_TO_SETTLE = 200
_LEASH = 1000  # The most steps once an undiscounted path is astray and losing.
_ASTRAY, _FAR = 100, 1e40


class Paths(NamedTuple):
    """P paths.

    Attributes:
        returns: (P,) discounted returns.
        codes: (P,) success, or why the return is not finite.
        settled: (P,) whether the path came to rest.
        states: (T + 1, P, n) the start, and the state after each segment.
        weights: (T + 1, P) the discounted time that each of those states stands for.
    """

    returns: Array
    codes: Array
    settled: Array
    states: Array
    weights: Array


class _Path(NamedTuple):
    y: Array  # The state, the return, and the return of |R|.
    step: Array
    code: Array
    quiet: Array  # Successive segments that added next to nothing.
    converged: Array
    settled: Array


@compiled_with("stiff", "policy_axis")
def follow(
    plant: Plant,
    policy: Callable[[Array], Array],
    starts: Array,
    time_scale: Array,
    accuracy: Any,
    stiff: bool,
    policy_axis: int | None = None,
) -> Paths:
    """Follow the policy from each start. With ``policy_axis=0`` each start has its own."""
    (count, n), rate = starts.shape, plant.discount_rate
    times = time_scale * jnp.append(0.0, SEGMENT_ENDS)
    cross = functools.partial(
        _cross, plant, Rodas3() if stiff else Tsitouras(), time_scale, accuracy
    )

    def advance(loop: tuple) -> tuple:
        paths, states, live, k, spent, leash, spare = loop
        usable = paths.code == Code.SUCCESS
        returns = jnp.where(usable, paths.y[:, n], paths.y[jnp.argmax(usable), n])
        # The median keeps a few runaway paths from making the others' rewards look small.
        scale = jnp.minimum(span(returns), 10 * jnp.median(jnp.where(usable, paths.y[:, -1], 0)))
        scale = jnp.where(scale > 0, scale, span(returns))
        far = _distance(plant, paths.y[:, :n]) > _FAR
        moving = usable & ~(paths.converged & (paths.settled | far))
        budget = jnp.minimum(_MOST_STEPS - spent, jnp.where(leash < _LEASH, leash, _MOST_STEPS))
        arrived, steps = jax.vmap(cross, (policy_axis, 0, 0, None, None, None, None))(
            policy, paths, moving, times[k], times[k + 1], scale, budget
        )
        added = arrived.y[:, -1] - paths.y[:, -1]
        quiet = jnp.where(added <= 10 * accuracy * scale, paths.quiet + 1, 0)
        shift = jnp.max(jnp.abs(arrived.y - paths.y)[:, :n] / plant.states.radius[None, :], axis=1)
        speed = shift * jnp.maximum(1, 10 * time_scale / (times[k + 1] - times[k]))
        still = speed < 1e-4
        chatters = (shift < 5e-3) & (times[k + 1] - times[k] > 5 * time_scale) & (quiet >= 2)
        faded = (rate * times[k + 1] > 7) | still | (quiet >= 6)
        converged = paths.converged | ((quiet >= 2) & faded & (times[k + 1] > 4 * time_scale))
        settled = jnp.where(moving, still | chatters, paths.settled)
        paths = arrived._replace(quiet=quiet, converged=converged, settled=settled)
        decided = jnp.all(converged | (paths.code != Code.SUCCESS))
        astray = (rate == 0) & ~converged & (_distance(plant, paths.y[:, :n]) > _ASTRAY)
        hopeless = jnp.any(astray & (paths.y[:, n] < 0)) & (policy_axis is None)
        return (
            paths,
            states.at[k + 1].set(paths.y[:, :n]),
            live.at[k + 1].set(moving & ~converged & (paths.code == Code.SUCCESS)),
            jnp.where(jnp.any(moving), k + 1, len(SEGMENT_ENDS)),
            spent + steps.max(),
            leash - jnp.where(hopeless, steps.max(), 0),
            spare - jnp.where(decided, steps.max(), 0),
        )

    def unfinished(loop: tuple) -> Array:
        k, spent, leash, spare = loop[3:]
        return (k < len(SEGMENT_ENDS)) & (spent < _MOST_STEPS) & (leash > 0) & (spare > 0)

    zeros, never = jnp.zeros(count, int), jnp.zeros(count, bool)
    first = _Path(
        jnp.pad(starts, ((0, 0), (0, 2))),
        jnp.full(count, time_scale / 16),
        zeros,
        zeros,
        never,
        never,
    )
    states = jnp.tile(starts, (len(times), 1, 1))
    live = jnp.zeros((len(times), count), bool).at[0].set(True)
    loop: Any = (first, states, live, *map(jnp.array, (0, 0, _LEASH, _STEPS_TO_SETTLE)))
    paths, states, live, reached, *_ = jax.lax.while_loop(unfinished, advance, loop)

    returns = paths.y[:, n]
    # Out of steps before the discount could bite says nothing; any other open end is divergence.
    early = (rate > 0) & (rate * times[reached] < 10) | (times[reached] < 100 * time_scale)
    early &= _distance(plant, paths.y[:, :n]) < _ASTRAY
    endless = jnp.where(
        early, Code.UNDECIDED, jnp.where(returns > 0, Code.UNBOUNDED, Code.INFINITE_COST)
    )
    codes = jnp.where((paths.code == Code.SUCCESS) & ~paths.converged, endless, paths.code)
    weights = live * (jnp.asarray(jnp.gradient(times)) * jnp.exp(-rate * times))[:, None]
    return Paths(returns, codes, paths.settled & (codes == Code.SUCCESS), states, weights)


def _distance(plant: Plant, x: Array) -> Array:
    """How many half-widths each state is from the box's centre."""
    box = plant.states
    return jnp.max(jnp.abs(jax.vmap(lambda x: box.normalise(box.wrap(x)))(x)), axis=-1)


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

    def field(t: Any, y: Array, _: None) -> Array:
        u = policy(y[:n])
        reward = jnp.exp(-plant.discount_rate * t) * plant.reward(y[:n], u)
        return jnp.concatenate([plant.dynamics(y[:n], u), jnp.stack([reward, jnp.abs(reward)])])

    term = diffrax.ODETerm(field)

    def attempt(state: tuple) -> tuple:
        t, y, step, code, count = state
        later = jnp.minimum(t + step, end)
        new, error = solver.step(term, t, later, y, None, None, False)[:2]
        size = jnp.maximum(jnp.abs(box.wrap(y[:n]) - box.centre), box.radius)
        in_state = jnp.max(jnp.abs(error[:n]) / size)
        in_return = jnp.abs(error[n]) / (scale + (new[-1] - y[-1]) + 1e-6 * y[-1] + 1e-300)
        finite = jnp.isfinite(new).all() & jnp.isfinite(error).all()
        excess = jnp.where(finite, jnp.maximum(in_state, in_return) / accuracy, jnp.inf)
        # A policy that switches would shrink the step for ever, yet short steps follow it well.
        shortest = jnp.where(finite & (in_state < 3e-3), time_scale / 128, 0)
        accepted = (excess <= 1) | (step <= shortest)
        growth = jnp.clip(0.9 * excess ** (-1 / solver.order(term)), 0.2, 5)
        proposed = jnp.maximum(growth * (later - t), shortest)
        step = jnp.where(accepted & (later == end), jnp.maximum(step, proposed), proposed)

        distance = jnp.max(jnp.abs(box.normalise(y[:n])))
        stalled = step < 1e-12 * (time_scale + t)
        runaway = jnp.where(y[n] > 0, Code.UNBOUNDED, Code.INFINITE_COST)
        code = jnp.where(stalled, jnp.where(distance > 10, Code.ESCAPES, Code.UNDEFINED), code)
        code = jnp.where((distance > _FAR) & ~path.converged, runaway, code)
        t = jnp.where(distance > _FAR, end, jnp.where(accepted, later, t))
        return t, jnp.where(accepted, new, y), step, code, count + 1

    def unfinished(state: tuple) -> Array:
        return moving & (state[0] < end) & (state[3] == Code.SUCCESS) & (state[4] < budget)

    start = (begin, path.y, path.step, path.code, jnp.array(0))
    _, y, step, code, count = jax.lax.while_loop(unfinished, attempt, start)
    return path._replace(y=y, step=step, code=code), count
