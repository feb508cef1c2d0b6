"""Trajectory optimisation within the action limits, by iterative LQR.

The method is that of Tassa, Mansard and Todorov, "Control-limited differential dynamic
programming" (2014, https://doi.org/10.1109/ICRA.2014.6907001),
with one projected Newton step in place of their quadratic programme. It knows
nothing of the states box. Everything here is for one path; callers map it over a batch.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.flow.field import held_step
from ipijax.problem.goal import Units
from ipijax.problem.plant import Plant
from ipijax.tracing.linalg import convex_part, inverse, times
from ipijax.tracing.types import (
    Array,
    Scalar,
    State,
    Value,
)

_STEP_LENGTHS = np.array([1.0, 0.4, 0.1])
_FIRST_DAMPING = 0.01
_LOST = 100  # Half-widths of the box.
#: A kink in the reward bends it within this many half-widths.
KINK = 1e-3


def growing_steps(count: int) -> np.ndarray:
    """The lengths of steps, as shares of a horizon. Paths move fastest at first."""
    lengths = np.geomspace(1, 12, count)
    return lengths / lengths.sum()


class Trajectory(NamedTuple):
    """K steps: the state at the start of each, the action held over it, and its `Step`."""

    states: Array
    actions: Array
    earned: Array
    keeps: Array
    end: Array

    @property
    def weights(self) -> Array:
        """The weight on each step, and on what follows the last."""
        return jnp.cumprod(jnp.append(1.0, self.keeps))


class Law(NamedTuple):
    """u = actions + length·change + gain·(x − states), and the slope of the return under it."""

    change: Array
    gain: Array
    costates: Array


class Progress(NamedTuple):
    """The best path so far, with its feedback gain and its return, and what a sweep last gained."""

    path: Trajectory
    gain: Array
    total: Array
    damping: Array
    gained: Array


class Planner(eqx.Module):
    """The problem of choosing the actions over some steps.

    Attributes:
        steps: (K,) their lengths.
        terminal: The value of the state after them, if any.
        bend: A positive semidefinite stand-in for the negative of its Hessian, if any.
    """

    plant: Plant
    units: Units
    steps: Array
    stiff: bool = eqx.field(static=True)
    terminal: Value | None = None
    bend: Callable[[Array], Array] | None = None

    def guess(self, act: Callable[[Array, Array], Array], x: State, parts: int = 1) -> Trajectory:
        """The path under ``act(time, x)``, asked ``parts`` times in a step, with mean actions."""
        plant, lengths = self.plant, jnp.repeat(self.steps / parts, parts)
        begins = lengths.cumsum() - lengths

        def advance(x: State, now: tuple[Array, Array]) -> tuple[Array, PyTree]:
            u = plant.limit(act(now[0], x))
            end, earned, keep = held_step(plant, x, u, now[1], self.stiff)
            # A guess that diverges waits where it last was, for the optimiser to mend its start.
            return jnp.where(plant.states.distance(end) < _LOST, end, x), (x, u, earned, keep)

        end, (states, actions, earned, keeps) = jax.lax.scan(advance, x, (begins, lengths))
        earned, keep = functools.reduce(
            lambda first, then: (first[0] + first[1] * then[0], first[1] * then[1]),
            [(earned[k::parts], keeps[k::parts]) for k in range(parts)],
        )
        actions = actions.reshape(-1, parts, len(actions.T)).mean(1)
        return Trajectory(states[::parts], actions, earned, keep, end)

    def returns(self, path: Trajectory) -> Array:
        """The return from the start of each step, and the terminal value."""

        def earlier(later: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            return (now[0] + now[1] * later,) * 2

        last = self._terminal(path.end)
        return jnp.append(
            jax.lax.scan(earlier, last, (path.earned, path.keeps), reverse=True)[1], last
        )

    def total(self, path: Trajectory) -> Array:
        """The first of those returns, or −∞ if the path fails."""
        total = jnp.append(path.earned, self._terminal(path.end)) @ path.weights
        return jnp.where(jnp.isfinite(total), total, -jnp.inf)

    @staticmethod
    def begin(guess: Trajectory, gained: Scalar | float = 0.0) -> Progress:
        """Before any sweep. The first replaces the guess, whose steps may not fit together."""
        gain = jnp.zeros((*guess.actions.shape, len(guess.end)))
        numbers = (jnp.array(number, float) for number in (-np.inf, _FIRST_DAMPING, gained))
        return Progress(guess, gain, *numbers)

    def sweep(self, last: Progress, law: Law | None = None) -> Progress:
        """One backward pass, unless its law is given, and the best of a few forward ones."""
        plant, old = self.plant, last.path
        law = self.backward(last) if law is None else law

        def forward(length: Array) -> Trajectory:
            def advance(x: State, now: tuple[Array, ...]) -> tuple[Array, PyTree]:
                h, state, action, change, gain = now
                u = plant.limit(action + length * change + times(gain, x - state))
                end, earned, keep = held_step(plant, x, u, h, self.stiff)
                return end, (x, u, earned, keep)

            plan = self.steps, old.states, old.actions, law.change, law.gain
            end, (states, actions, earned, keeps) = jax.lax.scan(advance, old.states[0], plan)
            return Trajectory(states, actions, earned, keeps, end)

        paths = jax.vmap(forward)(_STEP_LENGTHS)
        totals = jax.vmap(self.total)(paths)
        best = jnp.argmax(totals)
        better = totals[best] > last.total
        path, gain, total = jax.tree.map(
            functools.partial(jnp.where, better),
            (jax.tree.map(lambda leaf: leaf[best], paths), law.gain, totals[best]),
            (old, last.gain, last.total),
        )
        damping = last.damping * jnp.where(better, jnp.array([0.2, 1.0, 3.0])[best], 10)
        # A sweep that fails says little until the damping has risen, so gains are forgotten slowly.
        step = jnp.where(jnp.isfinite(last.total), total - last.total, last.gained)
        gained = jnp.where(better, step, last.gained / 3)
        return Progress(path, gain, total, jnp.clip(damping, 1e-8, 1e8), gained)

    def backward(self, last: Progress) -> Law:
        """The law that is best for a quadratic model of the cost about the path."""
        plant, path = self.plant, last.path
        n, low, high = plant.states.size, plant.actions.low, plant.actions.high
        sizes = jnp.concatenate([plant.states.radius, self.units.action])

        def advance(later: tuple[Array, Array], now: tuple[Array, ...]) -> tuple[tuple, Law]:
            h, x, u = now
            z = jnp.concatenate([x, u])
            (jacobian, pull, _), (end, _, keep) = jax.jacfwd(
                lambda z: (held_step(plant, z[:n], z[n:], h, self.stiff),) * 2, has_aux=True
            )(z)
            bend = h * _reward_bend(plant, z, sizes)
            jacobian, pull, bend = map(_finite, (jacobian, pull, bend))
            bend, ahead = convex_part(bend), keep * later[1]
            if (ending := plant.ending) is not None and ending.reward is not None:
                ahead += (keep == 0) * convex_part(
                    _finite(-jax.hessian(lambda y: ending.paid(y))(end))
                )
            bend += jnp.diag(last.damping * h * self.units.reward / sizes**2)
            slope = keep * times(jacobian.T, later[0]) - pull
            curvature = bend + times(jacobian.T, times(ahead, jacobian))

            held = ((u <= low) & (slope[n:] > 0)) | ((u >= high) & (slope[n:] < 0))
            in_action = jnp.where(held[:, None] | held[None, :], jnp.eye(len(u)), curvature[n:, n:])
            right = jnp.where(held[:, None], 0, jnp.column_stack([slope[n:], curvature[n:, :n]]))
            solved = -times(inverse(in_action), right)
            change = plant.limit(u + solved[:, 0]) - u
            inside = (u + solved[:, 0] > low) & (u + solved[:, 0] < high)
            gain = jnp.where(inside[:, None], solved[:, 1:], 0)

            slope += times(curvature[:, n:], change)
            slope = slope[:n] + times(gain.T, slope[n:])
            curvature = curvature[:, :n] + times(curvature[:, n:], gain)
            curvature = curvature[:n] + times(gain.T, curvature[n:])
            return (slope, (curvature + curvature.T) / 2), Law(change, gain, -slope)

        bend = jnp.zeros((n, n)) if self.bend is None else self.bend(path.end)
        final = _finite(-jax.grad(self._terminal)(path.end)), bend
        return jax.lax.scan(advance, final, (self.steps, *path[:2]), reverse=True)[1]

    def _terminal(self, x: State) -> Array:
        return jnp.zeros(()) if self.terminal is None else self.terminal(x)


def _reward_bend(plant: Plant, z: Array, sizes: Array) -> Array:
    """The cost's Hessian in the state and the action, with any kink nearby spread into it."""

    def cost(z: Array) -> Array:
        return -plant.reward(*jnp.split(z, [plant.states.size]))

    hessian = jax.hessian(cost)(z)
    if not plant.reward.formula.piecewise(0, 1):
        return hessian
    moves = KINK * sizes
    sides = jax.vmap(lambda move: cost(z + move) + cost(z - move))(jnp.diag(moves))
    secants = _finite((sides - 2 * cost(z)) / moves**2 - jnp.diagonal(hessian))
    return hessian + jnp.diag(jnp.maximum(secants, 0))


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)
