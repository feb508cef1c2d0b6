"""The closed loop's vector field, and one step under a held action."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ipijax.flow.solvers import Rodas3
from ipijax.problem.ending import Ending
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
# The search within a step finds a target that takes a 256th of it to cross.
_PLACES, _PASSES = 9, 3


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
    """Hold u for a time h, or until the run ends, in as many parts as a sample time needs."""
    sampling = plant.sampling
    if sampling is None or sampling.parts == 1:
        return until_end(plant, held_motion(plant, x, u, h, stiff), h)
    h, stiff = h / sampling.parts, stiff or sampling.stiff

    def advance(so_far: Step, _: None) -> tuple[Step, None]:
        end, earned, keep = until_end(plant, held_motion(plant, so_far.end, u, h, stiff), h)
        moved = Step(end, so_far.earned + so_far.keep * earned, so_far.keep * keep)
        return jax.tree.map(functools.partial(jnp.where, so_far.keep > 0), moved, so_far), None

    return jax.lax.scan(advance, Step(x, jnp.zeros(()), jnp.ones(())), length=sampling.parts)[0]


def until_end(plant: Plant, motion: Motion, h: Scalar) -> Step:
    """The step, cut where the run ends and paid its terminal reward, if that happens within it."""
    if plant.ending is None:
        return motion.step
    (a, b, c), (first, middle, last) = motion.states, motion.rewards

    def along(share: Scalar) -> State:
        return a + share * (4 * b - 3 * a - c + 2 * share * (a - 2 * b + c))

    if plant.sampling and plant.targeted:
        share, ends = _closing_anywhere(plant.ending, along)
    else:
        share, ends = closing_share(jnp.stack([plant.ending.gaps(x) for x in motion.states]))
    end = along(share)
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


def _closing_anywhere(ending: Ending, along: Callable[[Scalar], State]) -> tuple[Scalar, Flag]:
    """As `closing_share`, for a step that cannot be shortened and may pass right through a target.

    Each pass looks closer at where a gap first closes, or failing that comes nearest to it.
    """
    places, last = np.linspace(0, 1, _PLACES), _PLACES - 1

    def gaps(span: Array) -> Array:
        return jax.vmap(lambda place: ending.gaps(along(span[0] + span[1] * place)))(places)

    def closer(_: int, span: jax.Array) -> jax.Array:
        found = gaps(span)
        closed = jnp.any(found <= 0, axis=1)
        # A horizon's gap closes at an even rate, and must not draw the search from a target.
        k = jnp.where(jnp.any(found[:, 0] <= 0), jnp.argmax(closed), jnp.argmin(found[:, 0]))
        return jnp.stack(
            [span[0] + span[1] * jnp.clip(k - 1, 0, last - 2) / last, 2 * span[1] / last]
        )

    whole = jnp.array([0.0, 1.0])
    span = jax.lax.stop_gradient(jax.lax.fori_loop(0, _PASSES, closer, whole))
    (near, found), (plain, ends) = closing_share(gaps(span)), closing_share(gaps(whole))
    near = span[0] + span[1] * near
    sooner = found & (near < plain + 1 / last) & (ending.gaps(along(span[0])).min() > 0)
    return jnp.where(sooner, near, plain), ends | sooner


def held_motion(plant: Plant, x: State, u: Action, h: Scalar, stiff: bool) -> Motion:
    """The motion under u for a time h, to third order.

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
    rewards = plant.reward(x, u), fade * plant.reward(middle, u), fade**2 * plant.reward(end, u)
    earned = length * (rewards[0] + 4 * rewards[1] + rewards[2]) / (1 + fade * (4 + fade))
    return Motion((x, middle, end), rewards, Step(end, earned, fade**2))
