"""The closed loop's vector field, and one step under a held action."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ipijax.flow.solvers import Rodas3
from ipijax.problem.plant import Plant
from ipijax.tracing.types import (
    Action,
    Array,
    Flag,
    Policy,
    Scalar,
    State,
)

# A path that ends on a face of the box, as an emptying tank's does, oversteps it by the solver's
# error, and the model may be undefined there. This many half-widths count as on the face.
_OVERSTEP = 1e-7


def closed_loop_rates(plant: Plant, policy: Policy, t: Array, x: State) -> tuple[Array, Array]:
    """ẋ and the discounted reward."""
    inside = plant.states.nearest(x)
    x = jnp.where(jnp.abs(x - inside) < _OVERSTEP * plant.states.radius, inside, x)
    u = policy(x)
    return plant.dynamics(x, u), jnp.exp(-plant.discount_rate * t) * plant.reward(x, u)


def with_cheap_slope(policy: Policy, plant: Plant) -> Policy:
    """The policy, with a Jacobian that takes a pass for each action and not for each state."""
    if 4 * plant.actions.size > plant.states.size:
        return policy

    def linearised(x: State) -> Action:
        fixed = jax.lax.stop_gradient(x)
        slope, u = jax.jacrev(lambda y: (policy(y),) * 2, has_aux=True)(fixed)
        return u + slope @ (x - fixed)

    return linearised


class Step(NamedTuple):
    """Where a step ends, what it earns, and the weight on what follows: zero if the run ends."""

    end: State
    earned: Scalar
    keep: Scalar


class Motion(NamedTuple):
    """A step that takes no notice of the run's end: its start, middle and end, with the rewards."""

    states: tuple[State, State, State]
    rewards: tuple[Scalar, Scalar, Scalar]
    step: Step


def held_step(plant: Plant, x: State, u: Action, h: Scalar, stiff: bool) -> Step:
    """Hold u for a time h, or until the run ends."""
    return until_end(plant, held_motion(plant, x, u, h, stiff), h)


def until_end(plant: Plant, motion: Motion, h: Scalar) -> Step:
    """The step, cut where the run ends and paid its terminal reward, if that happens within it."""
    if plant.ending is None:
        return motion.step
    share, ends = closing_share(jnp.stack([plant.ending.gaps(x) for x in motion.states]))
    (a, b, c), (first, middle, last) = motion.states, motion.rewards
    end = a + share * (4 * b - 3 * a - c + 2 * share * (a - 2 * b + c))
    slope, bend = 4 * middle - 3 * first - last, 2 * (first - 2 * middle + last)
    earned = h * share * (first + share * (slope / 2 + share * bend / 3))
    earned += jnp.exp(-plant.discount_rate * h * share) * plant.ending.paid(end)
    return jax.tree.map(
        functools.partial(jnp.where, ends), Step(end, earned, jnp.zeros(())), motion.step
    )


def closing_share(gaps: Float[Array, "times ends"]) -> tuple[Scalar, Flag]:
    """How far along evenly spaced times the first gap closes, and whether any does."""
    before, after = gaps[:-1], gaps[1:]
    closes = (before > 0) & (after <= 0)
    shares = np.arange(len(before))[:, None] + before / jnp.where(closes, before - after, 1)
    share = jnp.min(jnp.where(closes, shares / len(before), 1))
    return jnp.where(jnp.any(gaps[0] <= 0), 0, share), jnp.any(gaps <= 0)


def held_motion(plant: Plant, x: State, u: Action, h: Scalar, stiff: bool) -> Motion:
    """The motion under u for a time h, in as many steps as a sample time needs."""
    sampling = plant.sampling
    if sampling is None or sampling.parts == 1:
        return _one_step(plant, x, u, h, stiff)

    def advance(so_far: Step, _: None) -> tuple[Step, State]:
        part = _one_step(plant, so_far.end, u, h / sampling.parts, stiff or sampling.stiff).step
        earned = so_far.earned + so_far.keep * part.earned
        return Step(part.end, earned, so_far.keep * part.keep), part.end

    step, ends = jax.lax.scan(advance, Step(x, jnp.zeros(()), jnp.ones(())), length=sampling.parts)
    states = x, ends[sampling.parts // 2 - 1], step.end
    return Motion(states, _faded_rewards(plant, states, u, jnp.sqrt(step.keep)), step)


def _faded_rewards(
    plant: Plant, states: tuple[State, State, State], u: Action, fade: Scalar
) -> tuple[Scalar, Scalar, Scalar]:
    first, middle, last = (plant.reward(x, u) for x in states)
    return first, fade * middle, fade**2 * last


def _one_step(plant: Plant, x: State, u: Action, h: Scalar, stiff: bool) -> Motion:
    """The motion to third order.

    Grids and trajectory optimisers take millions of these, so the three stages of Kutta's rule are
    written out for the compiler to fuse.
    """
    if stiff:
        end = Rodas3().advance(lambda t, y: plant.dynamics(y, u), np.zeros(()), x, h)[0]
        middle = (x + end) / 2
    else:
        first = plant.dynamics(x, u)
        second = plant.dynamics(x + h / 2 * first, u)
        third = plant.dynamics(x + h * (2 * second - first), u)
        end = x + h / 6 * (first + 4 * second + third)
        middle = (x + end) / 2 + h / 8 * (first - third)
    # Simpson's rule, scaled to be exact for a constant reward at any discount.
    decay = plant.discount_rate * h
    fade = jnp.exp(-decay / 2)
    length = h * jnp.where(decay > 1e-6, (1 - fade**2) / jnp.maximum(decay, 1e-6), 1 - decay / 2)
    rewards = _faded_rewards(plant, (x, middle, end), u, fade)
    earned = length * (rewards[0] + 4 * rewards[1] + rewards[2]) / (1 + fade * (4 + fade))
    return Motion((x, middle, end), rewards, Step(end, earned, fade**2))
