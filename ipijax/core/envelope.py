"""Derivatives of the optimal value, by the envelope theorem on the optimal path.

With the optimal path's states xₖ, actions uₖ and costates λₖ held fixed, the optimal value has the
derivatives of λ₀·x + Σₖ wₖ (earnedₖ + keepₖ (vₖ₊₁ + λₖ₊₁·(stepₖ − xₖ₊₁))), where wₖ is the discount
so far and keepₖ that of one step. A policy's own path will not do: its loss of return is of second
order in its error, but that of this derivative is of first. So the path is optimised first.
"""

import dataclasses
import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from ipijax.flow.field import held_step
from ipijax.flow.optimiser import KINK, Planner, Progress, Trajectory, growing_steps
from ipijax.problem.goal import Units
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import at_limits
from ipijax.tracing.expression import Expression, Formula
from ipijax.tracing.types import (
    Action,
    Array,
    Policy,
    Scalar,
    State,
    Value,
)

_STEPS = growing_steps(512)
# The last steps answer to the critic's errors at the horizon, and are left out.
_KEPT = 480
# With a horizon, steps are short at both ends, since a path may meet an edge in its last moment.
# The run ends half way through the last but one of those kept.
_TIMED_STEPS = 0.03 + np.sin(np.pi * np.minimum(np.arange(len(_STEPS)) / (_KEPT - 2), 1))
_TIMED_STEPS /= _TIMED_STEPS[: _KEPT - 1].sum() - _TIMED_STEPS[_KEPT - 2] / 2
# The path rests over this many of those kept, though on a singular arc its action chatters.
_RESTING = 96
# In time scales: the longest horizon over which these explicit steps are stable.
_LONGEST = 256
_MOST_SWEEPS = 80
# Sweeps end when they gain less than this share of the return's variation.
_CONVERGED = 1e-8
# The path is tied this stiffly to the end of the policy's, which is truer than the critic's slope.
_PINNED = 1e3
# Steps leave a doubt of this size in costates that are right.
_LEAST_DOUBT = 0.02
# A value that changes by less than this, in the problem's units, is that of a path at rest.
_STILL = 1e-3
# Costates that miss this much of the value's change show a path on which it has no derivative.
_MOST_DOUBT = 0.12
_BLUR = np.linspace(-1, 1, 128)


class _Blurred(eqx.Module):
    """A reward averaged along a short slanted line of states.

    A path may slide along a kink, and its costate then needs a slope between those of the sides.
    """

    reward: Expression
    reach: Array

    @property
    def formula(self) -> Formula:
        return self.reward.formula

    def __call__(self, x: State, u: Action) -> Array:
        return jnp.mean(jax.vmap(lambda share: self.reward(x + share * self.reach, u))(_BLUR))


def _blurred(plant: Plant) -> Plant:
    if not plant.reward.formula.piecewise(0):
        return plant
    reach = KINK * stop_gradient(plant.states.radius) * 0.8 ** np.arange(plant.states.size)
    return dataclasses.replace(plant, reward=_Blurred(plant.reward, reach))  # type: ignore[arg-type]


class Extremal(NamedTuple):
    """An optimal path.

    Attributes:
        steps, actions: Each step's length, and its action.
        states, values, costates, weights: At the start of each step, and after the last.
        doubt: How far the costates are from being the slope of the values, as a share of it.
    """

    steps: Array
    actions: Array
    states: Array
    values: Array
    costates: Array
    weights: Array
    doubt: Array

    def envelope(self, plant: Plant, x: State, stiff: bool) -> Array:
        """A number with the optimal value's derivatives in the plant and in the start."""
        plant = _blurred(plant)
        rate, low, high = plant.discount_rate, plant.actions.low, plant.actions.high

        def term(h: Scalar, u: Action, x: State, end: Array, value: Array, costate: Array) -> Array:
            u = at_limits(u, low, high)
            reached, earned, keep = held_step(plant, x, u, h, stiff)
            return earned + keep * (value + costate @ (reached - end))

        later = self.states[1:], self.values[1:], self.costates[1:]
        terms = jax.vmap(term)(self.steps, self.actions, self.states[:-1], *later)
        weights = self.weights
        # With a discount, what the rest earns repeats for ever.
        repeats = jnp.where(rate > 0, 1 / (1 - weights[-1] / weights[-1 - _RESTING]), 1)
        weights = jnp.asarray(weights)[:-1].at[-_RESTING:].mul(jnp.nan_to_num(repeats))
        sound = jnp.where(self.doubt < _MOST_DOUBT, 1.0, jnp.nan)
        terms = jnp.where(weights > 0, terms, 0)
        return sound * (self.costates[0] @ x + stop_gradient(weights) @ terms)


def extremal(
    plant: Plant,
    units: Units,
    policy: Policy,
    critic: Value,
    x: State,
    duration: Scalar,
    stiff: bool,
) -> Extremal:
    """Optimise the policy's path from x. The arguments must carry no derivatives."""
    plant = _blurred(plant)
    steps = _STEPS * (duration if stiff else jnp.minimum(duration, _LONGEST * units.time))
    if plant.timed:
        steps = x[-1] * _TIMED_STEPS
    steps, parts = plant.held(steps), 1 if plant.sampling else 4
    guess = Planner(plant, units, steps, stiff).guess(lambda t, x: policy(x), x, parts)
    # A critic may have a kink where paths rest, which would stall the sweeps. A parabola has none.
    level, slope = jax.value_and_grad(critic)(guess.end)
    bend = _PINNED * units.reward * units.time / plant.states.radius**2

    def terminal(x: State) -> Array:
        return level + (slope - bend * (x - guess.end) / 2) @ (x - guess.end)

    planner = Planner(plant, units, steps, stiff, terminal, lambda x: jnp.diag(bend))
    enough = _CONVERGED * jnp.ptp(planner.returns(guess))

    def advance(state: tuple[Progress, Array, jax.Array]) -> tuple[Progress, Array, jax.Array]:
        law = planner.backward(state[0])
        # The first sweep only retraces the guess, which may run along the edge of a cliff.
        law = law._replace(change=law.change * (state[2] > 0))
        return planner.sweep(state[0], law), law.costates, state[2] + 1

    def unfinished(state: tuple[Progress, Array, Array]) -> Array:
        return (state[2] == 0) | (state[0].gained > enough) & (state[2] < _MOST_SWEEPS)

    first = planner.begin(guess, gained=1e6 * enough), guess.states, jnp.array(0)
    found, costates, _ = jax.lax.while_loop(unfinished, advance, first)
    # The optimiser is blind to a jump in the reward or the dynamics, which the critic has seen.
    optimised = _kept(planner, found.path, costates)
    fitted = _kept(planner, guess, jax.vmap(jax.grad(critic))(guess.states))
    return jax.tree.map(
        functools.partial(jnp.where, optimised.doubt < fitted.doubt + _LEAST_DOUBT),
        optimised,
        fitted,
    )


def _kept(planner: Planner, path: Trajectory, costates: Array) -> Extremal:
    states, values, costates = (
        a[: _KEPT + 1] for a in (path.states, planner.returns(path), costates)
    )
    weights, rises = path.weights[1 : _KEPT + 1], jnp.diff(values)
    predicted = jnp.sum((costates[1:] + costates[:-1]) * jnp.diff(states, axis=0), axis=1) / 2
    least = _STILL * planner.units.reward * planner.units.time
    doubt = weights @ jnp.abs(rises - predicted) / (weights @ jnp.abs(rises) + least)
    steps, actions = planner.steps[:_KEPT], path.actions[:_KEPT]
    return Extremal(
        steps,
        actions,
        states,
        values,
        costates,
        path.weights[: _KEPT + 1],
        jnp.nan_to_num(doubt, nan=jnp.inf),
    )
