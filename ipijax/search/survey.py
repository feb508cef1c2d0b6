"""The scales of a problem, measured from its functions, so that no choice depends on units."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.problem.barrier import Barrier, find_barrier
from ipijax.problem.box import Box
from ipijax.problem.goal import Goal, Units, find_goal
from ipijax.problem.modes import Modes
from ipijax.problem.plant import Plant
from ipijax.problem.regulator import Regulator, find_regulator
from ipijax.problem.sampling import Sampling
from ipijax.tracing.arrays import numbers, rms, scatter
from ipijax.tracing.checks import constant, is_traced
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Array,
    Scalar,
)

# Beyond these ratios of times an implicit solver is the faster for adaptive paths, and for the
# few long steps of the trajectory optimiser.
_STIFF_RATIO, _TWO_SPEED_RATIO = 200, 20
# Across a sample, steps of this many time scales are true to about 1e-4. There are at most so many.
_STEP_IN_A_SAMPLE, _MOST_PARTS = 0.25, 64
_SIZES = 2.0 ** np.arange(-50, 51)
_UNDERIVABLE = {
    ("custom_vjp", "custom_lin"): "a function with only a reverse rule (jax.custom_vjp)",
    ("callback",): "a callback",
}


class Survey(NamedTuple):
    """What probing the problem shows.

    Attributes:
        action_range: The finite range of actions that matter.
        units: Typical sizes. The time is that of the fastest motion.
        slow_time: The time of the slowest motion, or the discount's if that is shorter.
        goal: The equilibrium at which the reward is stationary, if there is one.
        best_reward: The reward there if no state has more, and otherwise NaN.
        regulator: LQR at the best steady state, if it was asked for.
        barrier: The cost that keeps policies clear of the constraints.
        modes: The coordinates in which to optimise paths.
    """

    action_range: Box
    units: Units
    slow_time: Array
    goal: Goal
    best_reward: Array
    regulator: Regulator | None
    barrier: Barrier
    modes: Modes = Modes()

    def describe(self) -> str:
        """The findings in words."""
        times = f"time scales {float(self.units.time):.3g} to {float(self.slow_time):.3g}"
        if self.regulator is None or not self.regulator.steady:
            return times
        gain = "with" if self.regulator.exists else "without"
        return f"{times}; best steady state {numbers(self.goal.state)}, {gain} a Riccati gain"

    @property
    def level(self) -> Scalar:
        """The value of resting at the best steady state, or zero if that was not sought."""
        return np.zeros(()) if self.regulator is None else self.regulator.level

    @property
    def stiffness(self) -> float:
        """The slowest time over the fastest, as far as it is known."""
        return 1.0 if is_traced(self) else float(self.slow_time / self.units.time)

    @property
    def stiff(self) -> bool:
        return self.stiffness > _STIFF_RATIO

    @property
    def two_speed(self) -> bool:
        return self.stiffness > _TWO_SPEED_RATIO


def survey(plant: Plant, regulate: bool = False) -> Survey:
    """Measure the scales. They are rounded, so only the action limits give them derivatives."""
    fixed, kept, regulate = constant(plant), regulate, regulate or plant.ranges is not None
    with _named_if_underivable():
        (low, high), units, slow_time, guess, most = _probe(
            dataclasses.replace(fixed, sampling=None)
        )
        regulator = find_regulator(fixed, guess, units) if regulate else None
        goal = find_goal(fixed, guess, units) if regulator is None else regulator.goal
        barrier = Barrier()
        if plant.constraints is not None:
            rests = (goal.found if regulator is None else regulator.steady) & (not plant.ending)
            barrier = find_barrier(fixed, units, goal.everywhere, rests)
            regulator = regulator and find_regulator(barrier.soften(fixed), guess, units)
            goal = goal if regulator is None else regulator.goal
    if plant.ending is not None:
        goal = _at_the_end(fixed, goal, guess)
    action_range = _within(low, high, plant.actions)
    best = _peak(fixed, goal, most, units)
    return Survey(action_range, units, slow_time, goal, best, regulator if kept else None, barrier)


def with_parts(plant: Plant) -> Plant:
    """The plant with as many steps across a sample as its motion needs."""
    if plant.sampling is None:
        return plant
    with _named_if_underivable():
        _, units, slow_time, *_ = _probe(constant(dataclasses.replace(plant, sampling=None)))
    period, fast, slow = map(float, (constant(plant.sampling.time), units.time, slow_time))
    stiff = slow > _TWO_SPEED_RATIO * fast and period > 4 * fast
    needed = (
        max(period / slow / _STEP_IN_A_SAMPLE, 4) if stiff else period / fast / _STEP_IN_A_SAMPLE
    )
    needed *= 8 if plant.linear_quadratic else 1  # Nothing else limits its accuracy.
    parts = min(2 ** max(int(np.ceil(np.log2(needed))), 0), _MOST_PARTS)
    return dataclasses.replace(plant, sampling=Sampling(plant.sampling.time, parts, stiff))


@compiled_with(light=True)
def _at_the_end(plant: Plant, steady: Goal, guess: Goal) -> Goal:
    """Where accuracy pays most in a run that ends. It is no place to rest."""
    assert plant.ending is not None
    state = (
        plant.ending.inside(plant.states) if plant.targeted else plant.states.nearest(steady.state)
    )
    state = jnp.asarray(state).at[-1].set(0) if plant.timed else state
    return Goal(state, guess.action, jnp.array(False))


@contextlib.contextmanager
def _named_if_underivable() -> Iterator[None]:
    """JAX's own errors for a missing derivative name neither the function nor the remedy."""
    try:
        yield
    except (TypeError, ValueError, NotImplementedError) as error:
        for words, cause in _UNDERIVABLE.items():
            if any(word in str(error) for word in words):
                raise TypeError(
                    f"The dynamics or the reward use {cause}, and the solver needs their forward "
                    "derivatives. Write that part with jax.numpy, or give it a jax.custom_jvp rule."
                ) from error
        raise


@compiled_with(light=True)
def _within(low: Array, high: Array, limits: Box) -> Box:
    return Box(jnp.maximum(low, limits.low), jnp.minimum(high, limits.high))


@compiled_with(light=True)
def _peak(plant: Plant, goal: Goal, most: Array, units: Units) -> Array:
    top, found = plant.reward(goal.state, goal.action), goal.found
    if goal.track is not None:  # It must be the same for all values of the parameters.
        along = jax.vmap(goal.track.at)(goal.everywhere)
        found &= jnp.ptp(jax.vmap(plant.reward)(along.state, along.action)) < 1e-6 * units.reward
    return jnp.where(found & (top >= most), top, jnp.nan)


@compiled_with(light=True)
def _probe(plant: Plant) -> tuple[Any, Units, Array, Goal, Array]:
    """The actions' ends before limits, the scales, a guess of the goal and the most reward seen."""
    n, limits = plant.states.size, plant.actions
    shares = np.vstack([np.full(n + limits.size, 0.5), scatter(63, n + limits.size, seed=3)])
    x = jax.vmap(plant.states.at)(shares[:, :n])
    centre = _cheapest_action(plant)
    reach = _reach(plant, x, centre)
    action_range = _within(centre - reach, centre + reach, limits)

    u = jax.vmap(action_range.at)(shares[:, n:])
    fast, slow = rates(plant, x, u)
    rewards = jax.vmap(plant.reward)(x, u)
    spread = _finite(jnp.std(rewards))
    if plant.ending is not None:  # Then a constant reward matters too, and so does the last.
        paid = _finite(jnp.std(jax.vmap(plant.ending.paid)(x))) * slow
        spread = jnp.max(jnp.stack([spread, paid, plant.targeted * jnp.abs(rewards).min()]))
    units = Units(1 / fast, action_range.radius, jnp.where(spread > 0, spread, 1))
    best = jnp.argmax(jax.vmap(plant.reward, (0, None))(x, centre))
    guess = Goal(x[best], centre, jnp.array(False))
    ends = centre - reach, centre + reach
    return ends, units, 1 / slow, guess, rewards.max() - 1e-9 * units.reward


def _finite(values: Array) -> Array:
    return jnp.nan_to_num(values, posinf=0, neginf=0)


def _cheapest_action(plant: Plant) -> Array:
    """The action that the reward alone prefers; failing that, the middle or end of the limits."""
    low, high = plant.actions.low, plant.actions.high
    slope = jax.grad(lambda u: plant.reward(plant.states.centre, u))

    def newton(u: Array, _: None) -> tuple[Array, Array]:
        curvature = jnp.diagonal(jax.jacfwd(slope)(u))
        step = jnp.where(curvature < 0, -slope(u) / curvature, jnp.nan)
        return plant.limit(u + _finite(step)), step

    peak, steps = jax.lax.scan(newton, plant.limit(jnp.zeros(len(low))), length=8)
    converged = jnp.abs(steps[-1]) <= 1e-2 * jnp.abs(steps[0])
    ends = jnp.stack([low, high])
    fallback = _finite(ends).sum(0) / jnp.maximum(jnp.isfinite(ends).sum(0), 1)
    return jnp.where(converged, peak, fallback)


def _reach(plant: Plant, x: Array, centre: Array) -> Array:
    """For each action, the change that costs as much as the states do.

    Where the reward cannot tell, it is the whole of a finite range, or else the change that moves
    the state as fast as it drifts.
    """
    m, few = len(centre), x[:8]
    reward = jax.vmap(plant.reward, (0, None))
    moves = _SIZES[:, None, None, None] * np.stack([np.eye(m), -np.eye(m)])
    probes = jax.vmap(lambda move: plant.limit(centre + move))(moves.reshape(-1, m))

    def least(effects: Array, needed: Array) -> Array:
        enough = (_finite(effects).reshape(-1, 2, m).max(1) >= needed) & (needed > 0)
        return jnp.min(jnp.where(enough, _SIZES[:, None], jnp.inf), axis=0)

    costs = jax.vmap(lambda u: jnp.mean(jnp.abs(reward(few, u) - reward(few, centre))))(probes)
    rewards = reward(x, centre)
    reach = least(costs, _finite(jnp.std(rewards - rewards[0])))
    limited = jnp.isfinite(plant.actions.high - plant.actions.low)
    if plant.dynamics is not None:

        def velocity(u: Array) -> Array:
            return jax.vmap(lambda x: plant.dynamics(x, u) / plant.states.radius)(few)

        pushes = jax.vmap(lambda u: rms(velocity(u) - velocity(centre), 0).max())(probes)
        drift = jnp.maximum(_finite(rms(velocity(centre), 0).max()), plant.discount_rate)
        reach = jnp.where(jnp.isfinite(reach) | limited, reach, least(pushes, drift))
    return jnp.where(jnp.isfinite(reach) | limited, reach, 1.0)


def rates(plant: Plant, x: Array, u: Array) -> tuple[Array, Array]:
    """How fast the fastest and the slowest state change, in half-widths of the box."""
    if plant.dynamics is None:
        return jnp.ones(()), jnp.ones(())
    radius = plant.states.radius
    speeds = rms(_finite(jax.vmap(plant.dynamics)(x, u)), 0) / radius

    def spectral_radius(x: Array, u: Array) -> Array:
        matrix = _finite(jax.jacfwd(plant.dynamics)(x, u)) * radius[None, :] / radius[:, None]
        size = jnp.linalg.norm(matrix) + 1e-300
        return size * jnp.linalg.norm(jnp.linalg.matrix_power(matrix / size, 8)) ** (1 / 8)

    radii = jnp.sort(jax.vmap(spectral_radius)(x[:16], u[:16]))
    fast = jnp.max(jnp.stack([speeds.max(), radii[-2], plant.discount_rate]))
    fast = jnp.where(fast > 0, fast, 1.0)
    # Nothing that is slower than the discount or the clock has time to matter.
    least = jnp.maximum(plant.discount_rate, plant.timed * speeds[-1])
    speeds = speeds[: len(speeds) - plant.timed]
    slow = jnp.maximum(jnp.min(jnp.where(speeds > 1e-12 * fast, speeds, fast)), least)
    return _rounded(fast), _rounded(slow)


def _rounded(value: Array) -> Array:
    return 2 ** (jnp.round(4 * jnp.log2(value)) / 4)
