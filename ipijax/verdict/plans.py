"""The trajectory optimiser as a rival: plans that owe nothing to any fitted value."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.flow.field import held_step
from ipijax.flow.optimiser import Planner, Progress, Trajectory, growing_steps
from ipijax.tracing.compiler import compiled
from ipijax.tracing.linalg import times
from ipijax.tracing.types import (
    Array,
    Scalar,
    State,
    States,
)
from ipijax.verdict.bench import Bench

_STEPS = growing_steps(72)
# The plan's last steps are spoiled by its end being near, so only those before are used.
_KEPT = 58
_SUBSTEPS = 4
_MOST_SWEEPS = 40
# The first third of the guesses keep only this share of the back-off, to show what that costs.
_DARING = 0.2
# Half-widths. A plan on the slow modes alone strays further without any fault of the steps.
_STRAYED = 0.1


class Optimised(NamedTuple):
    """The kept part of a plan, simulated again with finer steps than it was optimised on.

    Attributes:
        earned: The discounted return until ``end``, or −∞ if the plan failed.
        end: Where it stops.
        discount: The weight on what follows.
    """

    earned: Array
    end: Array
    discount: Array


def planner(bench: Bench, horizon: Scalar, back_off: Scalar | float = 1.0) -> Planner:
    plant = bench.modes.reduce(bench.barrier.narrowed(back_off).soften(bench.plant))
    return Planner(plant, bench.units, plant.held(horizon * _STEPS), bench.two_speed)


@compiled
def optimise(
    bench: Bench, starts: States, guesses: Trajectory, horizons: Array, enough: Array
) -> Optimised:
    """Improve a batch of guesses until a sweep gains less than ``enough`` for each."""
    back_offs = np.where(np.arange(len(horizons)) < len(horizons) // 3, _DARING, 1.0)

    def advance(state: tuple[Progress, jax.Array]) -> tuple[Progress, jax.Array]:
        sweep = jax.vmap(lambda h, share, p: planner(bench, h, share).sweep(p))
        return sweep(horizons, back_offs, state[0]), state[1] + 1

    def unfinished(state: tuple[Progress, Array]) -> Array:
        gained = jnp.mean(jnp.minimum(state[0].gained / enough, 30))
        return (gained > 1) & (state[1] < _MOST_SWEEPS)

    first = jax.vmap(Planner.begin)(guesses, 100 * enough)
    found = jax.lax.while_loop(unfinished, advance, (first, jnp.array(0)))[0]
    return jax.vmap(functools.partial(_replay, bench))(horizons, starts, found)


def _replay(bench: Bench, horizon: Scalar, start: State, found: Progress) -> Optimised:
    """An optimiser exploits the error of its own steps; finer ones show what the plan earns."""
    plant, modes, steps = bench.plant, bench.modes, planner(bench, horizon).steps[:_KEPT]
    plan = [part[:_KEPT] for part in (found.path.states, found.path.actions, found.gain)]

    def advance(so_far: Optimised, now: tuple[Array, ...]) -> tuple[Optimised, State]:
        h, state, action, gain = now
        u = plant.limit(action + times(gain, modes.project(so_far.end) - state))

        def substep(last: Optimised, _: None) -> tuple[Optimised, None]:
            end, earned, keep = held_step(plant, last.end, u, h, bench.two_speed)
            if plant.constraints is not None:
                earned = jnp.where(plant.constraints(end).min() < 0, -jnp.inf, earned)
            earned = last.earned + jnp.where(last.discount > 0, last.discount * earned, 0)
            return Optimised(earned, end, last.discount * keep), None

        return jax.lax.scan(substep, so_far, length=_SUBSTEPS)[0], so_far.end

    first = Optimised(jnp.zeros(()), start, jnp.ones(()))
    (earned, end, discount), states = jax.lax.scan(advance, first, (steps / _SUBSTEPS, *plan))
    # A replay that leaves its plan has met motion too fast for these steps, and proves nothing.
    strayed = jnp.abs(jax.vmap(modes.project)(states) - plan[0]) / modes.reduce(plant).states.radius
    near = strayed.max() < (_STRAYED if modes.basis is None else 1)
    sound = jnp.isfinite(earned) & jnp.isfinite(end).all() & near
    return Optimised(jnp.where(sound, earned, -jnp.inf), jnp.where(sound, end, start), discount)
