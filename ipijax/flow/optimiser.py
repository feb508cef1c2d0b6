"""Trajectory optimisation within the action limits, by iterative LQR.

The method is that of Tassa, Mansard and Todorov, "Control-limited differential dynamic
programming" (2014), with one projected Newton step in place of their quadratic programme. It knows
nothing of the states box, nor of any fitted value.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..compiler import compiled_with
from ..linalg import solver
from ..problem.goal import Units
from ..problem.plant import Plant
from .field import held_step

#: The lengths of the steps, as shares of the horizon. Paths move fastest at first.
STEPS = np.geomspace(1, 12, 72) / np.geomspace(1, 12, 72).sum()
# The plan's last steps are spoiled by its end being near, so only those before are used.
_KEPT = 58
_SUBSTEPS = 4
_STEP_LENGTHS = np.array([1.0, 0.4, 0.1])
_MOST_SWEEPS = 40


class Trajectory(NamedTuple):
    """The state at the start of each step, (K, n), and the action held over it, (K, m)."""

    states: Array
    actions: Array


class Optimised(NamedTuple):
    """The kept part of a plan, simulated again with finer steps than it was optimised on.

    Attributes:
        states: (K, n) its path.
        earned: The discounted return until ``end``, or −∞ if the plan failed.
        end: Where it stops.
        discount: The weight on what follows.
    """

    states: Array
    earned: Array
    end: Array
    discount: Array


def held_path(
    plant: Plant, act: Callable[[Array, Array], Array], x: Array, horizon: Array, stiff: bool
) -> Trajectory:
    """The path under ``act(share of the horizon, x)``, with its mean action over each step."""

    def advance(x: Array, now: Any) -> tuple[Array, Trajectory]:
        u = plant.limit(act(now[0], x))
        end = held_step(plant, x, u, horizon * now[1], stiff)[0]
        # A guess that diverges waits where it last was, for the optimiser to mend its start.
        return jnp.where(plant.states.distance(end) < 100, end, x), Trajectory(x, u)

    lengths = np.repeat(STEPS / (2 * _SUBSTEPS), 2 * _SUBSTEPS)
    path = jax.lax.scan(advance, x, np.column_stack([lengths.cumsum() - lengths, lengths]))[1]
    actions = path.actions.reshape(len(STEPS), 2 * _SUBSTEPS, -1).mean(1)
    return Trajectory(path.states[:: 2 * _SUBSTEPS], actions)


class _Law(NamedTuple):
    """u = actions + length·change + gain·(x − states), about a trajectory."""

    change: Array
    gain: Array


class _Search(NamedTuple):
    path: Trajectory
    gain: Array
    total: Array
    damping: Array
    gained: Array


@compiled_with("stiff")
def optimise(
    plant: Plant, units: Units, guesses: Trajectory, horizons: Array, enough: Array, stiff: bool
) -> Optimised:
    """Improve a batch of guesses until a sweep gains less than ``enough`` for each."""
    sweep = jax.vmap(functools.partial(_sweep, plant, units, stiff))

    def advance(state: tuple[_Search, Array]) -> tuple[_Search, Array]:
        return sweep(horizons, state[0]), state[1] + 1

    def unfinished(state: tuple[_Search, Array]) -> Array:
        gained = jnp.mean(jnp.minimum(state[0].gained / enough, 30))
        return (gained > 1) & (state[1] < _MOST_SWEEPS)

    ones, (n, m) = jnp.ones(len(horizons)), (plant.states.size, plant.actions.size)
    gain = jnp.zeros((len(horizons), len(STEPS), m, n))
    first = _Search(guesses, gain, -jnp.inf * ones, ones / 100, 100 * enough)
    found = jax.lax.while_loop(unfinished, advance, (first, jnp.array(0)))[0]
    return jax.vmap(functools.partial(_replay, plant, stiff))(horizons, found)


def _sweep(plant: Plant, units: Units, stiff: bool, horizon: Array, search: _Search) -> _Search:
    """One backward pass, and the best of a few forward ones."""
    steps, rate, old = horizon * STEPS, plant.discount_rate, search.path
    law = _backward(plant, units, stiff, steps, old, search.damping)

    def forward(length: Any) -> tuple[Trajectory, Array]:
        def advance(x: Array, now: tuple[Array, Trajectory, _Law]) -> tuple[Array, tuple]:
            h, at, law = now
            u = plant.limit(at.actions + length * law.change + _times(law.gain, x - at.states))
            end, earned = held_step(plant, x, u, h, stiff)
            return end, (Trajectory(x, u), earned)

        path, earned = jax.lax.scan(advance, old.states[0], (steps, old, law))[1]
        total = earned @ jnp.exp(-rate * (steps.cumsum() - steps))
        return path, jnp.where(jnp.isfinite(total), total, -jnp.inf)

    paths, totals = jax.vmap(forward)(_STEP_LENGTHS)
    best = jnp.argmax(totals)
    better = totals[best] > search.total
    path, gain, total = jax.tree.map(
        functools.partial(jnp.where, better),
        (jax.tree.map(lambda leaf: leaf[best], paths), law.gain, totals[best]),
        (old, search.gain, search.total),
    )
    damping = search.damping * jnp.where(better, jnp.array([0.2, 1.0, 3.0])[best], 10)
    # A sweep that fails says little until the damping has risen, so gains are forgotten slowly.
    step = jnp.where(jnp.isfinite(search.total), total - search.total, search.gained)
    gained = jnp.where(better, step, search.gained / 3)
    return _Search(path, gain, total, jnp.clip(damping, 1e-8, 1e8), gained)


def _backward(
    plant: Plant, units: Units, stiff: bool, steps: Array, path: Trajectory, damping: Array
) -> _Law:
    """The law that is best for a quadratic model of the cost about the path."""
    n, low, high = plant.states.size, plant.actions.low, plant.actions.high
    sizes = jnp.concatenate([plant.states.radius, units.action])

    def advance(later: tuple[Array, Array], now: tuple[Array, Trajectory]) -> tuple[tuple, _Law]:
        h, (x, u) = now
        z, keep = jnp.concatenate([x, u]), jnp.exp(-plant.discount_rate * h)
        jacobian, pull = jax.jacfwd(lambda z: held_step(plant, z[:n], z[n:], h, stiff))(z)
        bend = -h * jax.hessian(lambda z: plant.reward(z[:n], z[n:]))(z)
        jacobian, pull, bend = (jnp.where(jnp.isfinite(a), a, 0) for a in (jacobian, pull, bend))
        # Axes along which the cost curves down, as at the bottom of a swing, are taken as flat.
        convex = jnp.diagonal(bend) > 0
        bend = jnp.where(convex[:, None] & convex[None, :], bend, 0)
        bend += jnp.diag(damping * h * units.reward / sizes**2)
        slope = keep * _times(jacobian.T, later[0]) - pull
        curvature = bend + keep * _times(jacobian.T, _times(later[1], jacobian))

        held = ((u <= low) & (slope[n:] > 0)) | ((u >= high) & (slope[n:] < 0))
        in_action = jnp.where(held[:, None] | held[None, :], jnp.eye(len(u)), curvature[n:, n:])
        right = jnp.where(held[:, None], 0, jnp.column_stack([slope[n:], curvature[n:, :n]]))
        solved = -solver(in_action)(right)
        change = plant.limit(u + solved[:, 0]) - u
        inside = (u + solved[:, 0] > low) & (u + solved[:, 0] < high)
        gain = jnp.where(inside[:, None], solved[:, 1:], 0)

        closed = jnp.vstack([jnp.eye(n), gain])
        slope = _times(closed.T, slope + _times(curvature[:, n:], change))
        curvature = _times(closed.T, _times(curvature, closed))
        return (slope, (curvature + curvature.T) / 2), _Law(change, gain)

    return jax.lax.scan(advance, (jnp.zeros(n), jnp.zeros((n, n))), (steps, path), reverse=True)[1]


def _times(matrix: Array, right: Array) -> Array:
    """The matrix product. Written as a sum, a small one fuses with its neighbours."""
    if matrix.shape[1] > 8:
        return matrix @ right
    return sum(jnp.multiply.outer(matrix[:, k], right[k]) for k in range(len(right)))  # type: ignore[return-value]


def _replay(plant: Plant, stiff: bool, horizon: Array, search: _Search) -> Optimised:
    """An optimiser exploits the error of its own steps; finer ones show what the plan earns."""
    steps, rate = horizon * STEPS[:_KEPT], plant.discount_rate
    plan = jax.tree.map(lambda leaf: leaf[:_KEPT], (search.path, search.gain))

    def advance(x: Array, now: tuple[Array, tuple[Trajectory, Array]]) -> tuple[Array, tuple]:
        h, (at, gain) = now[0] / _SUBSTEPS, now[1]
        u = plant.limit(at.actions + _times(gain, x - at.states))
        end, earned = jax.lax.scan(
            lambda x, _: held_step(plant, x, u, h, stiff), x, length=_SUBSTEPS
        )
        return end, (x, earned @ jnp.exp(-rate * h * np.arange(_SUBSTEPS)))

    end, (states, earned) = jax.lax.scan(advance, search.path.states[0], (steps, plan))
    earned = earned @ jnp.exp(-rate * (steps.cumsum() - steps))
    # A replay that leaves its plan has met motion too fast for these steps, and proves nothing.
    strayed = jnp.abs(states - plan[0].states) / plant.states.radius
    sound = jnp.isfinite(earned) & jnp.isfinite(end).all() & (strayed.max() < 0.1)
    end = jnp.where(sound, end, states[0])
    return Optimised(states, jnp.where(sound, earned, -jnp.inf), end, jnp.exp(-rate * steps.sum()))
