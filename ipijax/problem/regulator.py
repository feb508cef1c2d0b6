"""The best steady state of a problem, and the linear-quadratic regulator about it.

With the Hamiltonian H = R + λ·f, a steady state can be optimal only if f = 0, ∇ₓH = ρλ and the
action maximises H. About such a point the problem is linear-quadratic to second order, with the
Hessian of H as its weights. The costate λ is zero where the reward itself peaks, as it does in
regulation; it is not where the reward trades the state against the action that holds it.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.problem.box import Box
from ipijax.problem.goal import Goal, Units
from ipijax.problem.plant import Plant
from ipijax.problem.riccati import riccati
from ipijax.problem.track import Local, Track, nodes
from ipijax.tracing.arrays import clip, directions, scatter
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.linalg import find_root
from ipijax.tracing.types import (
    Array,
    Flag,
    Scalar,
    State,
)

# Steady states are sought from boxes this many times as wide, since the best may lie outside.
_SEARCH_WIDTHS = np.array([1.0, 1, 3, 3, 9, 9])
# A slope or a residual below this, in the problem's own scales, is rounding.
_NEGLIGIBLE = 1e-7
# Moves a mode that is neither stable nor weighted off the imaginary axis, and changes nothing else.
_LEAST_SHIFT = 1e-13
# What must hold for every value of the parameters.
_FOR_ALL = ("steady", "stationary", "exists", "steers", "reach")


class Regulator(eqx.Module):
    """The policy u = action − gain·(x − state), clipped to the limits.

    Attributes:
        state, action: The steady state with the most reward.
        level: The value of staying there; zero without a discount, or if the run ends.
        gain: K, or zero if it does not exist.
        cost: P. Near the steady state the value curves as −δx'Pδx.
        steady: Whether a steady state was found. If not, ``state`` is only a good place to be.
        stationary: Whether the reward's gradient vanishes there.
        exists: Whether the Riccati equation has a stabilising solution there.
        steers: Whether the gain pushes the right way all over the box. It does not if an action's
            effect changes sign, as that of a pendulum's cart does.
        reach: The most half-widths from the steady state within which it may act for another
            policy.
        track: How the first five move with the parameters, if there are any.
    """

    state: Array
    action: Array
    level: Array
    gain: Array
    cost: Array
    steady: Array
    stationary: Array
    exists: Array
    steers: Array
    reach: Scalar
    states: Box
    actions: Box
    track: Track | None = None

    def near(self, x: State) -> "Regulator":
        """The regulator for the parameters that are in x."""
        if self.track is None:
            return self
        return dataclasses.replace(self, **self.track.at(x)._asdict(), track=None)

    def unclipped(self, x: State) -> Array:
        local = self.near(x)
        return local.action - local.gain @ self.states.offset(x, local.state)

    def __call__(self, x: State) -> Array:
        return clip(self.unclipped(x), self.actions.low, self.actions.high)

    @property
    def goal(self) -> Goal:
        return Goal(self.state, self.action, self.stationary, self.track)


class RiccatiValue(eqx.Module):
    """The value near the steady state, to second order if the reward is stationary there."""

    regulator: Regulator

    def __call__(self, x: State) -> Array:
        local = self.regulator.near(x)
        offset = local.states.offset(x, local.state)
        return local.level - offset @ local.cost @ offset


class _Scaled(NamedTuple):
    """The problem about a guess of its goal, in z = (state, action) with every scale one."""

    plant: Plant
    guess: Goal
    units: Units

    @property
    def origin(self) -> Array:
        return jnp.concatenate([self.guess.state, self.guess.action])

    @property
    def scale(self) -> Array:
        return jnp.concatenate([self.plant.states.radius, self.units.action])

    def point(self, z: Array) -> list[jax.Array]:
        return jnp.split(self.origin + self.scale * z, [self.plant.states.size])

    def terms(self, z: Array) -> tuple[Array, Array]:
        """The reward and the dynamics."""
        plant, (x, u) = self.plant, self.point(z)
        drift = plant.dynamics(x, u) * self.units.time / plant.states.radius
        # A clock never rests, and a parameter rests anywhere. Here they settle on the guess's.
        drift = jnp.concatenate([drift[: plant.own], -z[plant.own : len(x)]])
        return plant.reward(x, u) / self.units.reward, drift

    def conditions(self, unknowns: Array) -> tuple[Array, Array, Array]:
        """The reward, the dynamics and the Hamiltonian's gradient, at z and a costate."""
        z, costate = jnp.split(unknowns, [len(self.scale)])
        (reward, drift), pull_back = jax.vjp(self.terms, z)
        return reward, drift, pull_back((jnp.ones(()), costate))[0]


@compiled_with(light=True)
def find_regulator(plant: Plant, guess: Goal, units: Units) -> Regulator:
    """The regulator about the best steady state that a spread of starts leads to."""
    if plant.ranges is None:
        return _regulator(plant, guess, units, not plant.linear_quadratic)
    own, ranges = plant.own, Box(plant.ranges.low, plant.ranges.high)
    shares, nearest = nodes(ranges.size)

    def at(state: State, values: Array) -> State:
        return jnp.asarray(state).at[own : own + ranges.size].set(values)

    def next_node(goals: PyTree, node: PyTree) -> tuple[PyTree, Regulator]:
        """Each goal is sought from its neighbour's, so that all lie on one branch."""
        k, share, neighbour = node
        start = at(goals[0][neighbour], ranges.at(share))
        found = _regulator(plant, Goal(start, goals[1][neighbour], guess.found), units, False)
        state = start + plant.states.offset(found.state, start)
        goals = jax.tree.map(lambda rows, row: rows.at[k].set(row), goals, (state, found.action))
        return goals, dataclasses.replace(found, state=state)

    middle = _regulator(plant, guess._replace(state=at(guess.state, ranges.centre)), units, True)
    first = tuple(jnp.tile(part, (len(shares), 1)) for part in (middle.state, middle.action))
    each = jax.lax.scan(next_node, first, (np.arange(len(shares)), shares, nearest))[1]
    exists = each.exists.all()
    gain, cost = exists * each.gain[..., :own], exists * each.cost[:, :own, :own]
    found = Local(each.state[:, :own], each.action, each.level, gain, cost)
    track = Track.through(found, ranges, at(middle.state, plant.ranges.nominal))
    whole = {name: getattr(each, name).min() for name in _FOR_ALL}
    return dataclasses.replace(middle, **track.at(track.origin)._asdict(), **whole, track=track)


def _regulator(plant: Plant, guess: Goal, units: Units, search: bool) -> Regulator:
    problem, n, m = _Scaled(plant, guess, units), plant.states.size, plant.actions.size
    unknowns, steady, optimal = _best_steady_state(problem, search)
    state, unlimited = problem.point(unknowns[: n + m])
    action, costate = plant.limit(unlimited), unknowns[n + m :]

    def expansion(z: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        reward, drift, slope = problem.conditions(jnp.concatenate([z, costate]))
        return (drift, slope), (reward, slope)

    (jacobian, hessian), (reward, slope) = jax.jacfwd(expansion, has_aux=True)(unknowns[: n + m])
    # An action that the Hamiltonian presses against its limit stays there.
    free = jnp.append(jnp.ones(n, bool), jnp.abs(slope[n:]) < _NEGLIGIBLE)
    weights = jnp.where(free[:, None] & free[None, :], -hessian / 2, jnp.eye(n + m))
    own, moving = plant.own, np.r_[: plant.own, n : n + m]
    cost, gain, solved = riccati(
        jnp.where(free[None, :], jacobian, 0)[:own, moving],
        weights[moving][:, moving],
        plant.discount_rate * units.time / 2 + _LEAST_SHIFT,
        plant.sampling.time / units.time if plant.sampling else None,
    )
    cost, gain = jnp.pad(cost, (0, n - own)), jnp.pad(gain, ((0, 0), (0, n - own)))
    exists, radius = optimal & solved, plant.states.radius
    pull = (slope - costate @ jnp.nan_to_num(jacobian))[moving]
    gain = jnp.where(exists, units.action[:, None] * gain / radius[None, :], 0)

    def push(x: State) -> Array:
        return jnp.trace(gain @ jax.jacfwd(plant.dynamics, 1)(x, action))

    return Regulator(
        state=plant.states.wrap(state),
        action=action,
        level=jnp.where(
            (plant.discount_rate > 0) & (not plant.ending),
            reward * units.reward / plant.discount_rate,
            0,
        ),
        gain=gain,
        cost=jnp.where(
            exists, cost * units.reward * units.time / (radius[:, None] * radius[None, :]), 0
        ),
        steady=steady,
        stationary=steady & (jnp.abs(pull).max() < _NEGLIGIBLE),
        exists=exists,
        steers=jnp.all(jax.vmap(push)(jax.vmap(plant.states.at)(scatter(32, n))) > 0),
        reach=_reach(plant, state),
        states=plant.states,
        actions=plant.actions,
    )


def _reach(plant: Plant, goal: State) -> Scalar:
    """LQR knows of no end, and of no constraint, so it must stay well clear of those."""
    if plant.ending is not None or plant.constraints is None:
        return jnp.array(jnp.inf if plant.ending is None else 0.0, float)
    radii, ways = 2.0 ** -np.arange(3.0, 21), directions(plant.states.size)
    states = goal[None, :] + plant.states.radius[None, :] * np.kron(6 * radii[:, None], ways)
    clear = (jax.vmap(plant.constraints)(states) >= 0).reshape(len(radii), -1).all(axis=1)
    return jnp.max(clear * radii)


def _best_steady_state(problem: _Scaled, search: bool) -> tuple[Array, Array, Array]:
    """z and its costate, whether they are steady, and whether they meet the conditions above.

    A reward with a kink at its goal meets no condition on slopes. Such a goal is nearly always
    where the reward is zero, so some starts ask for that instead. And a first costate of zero can
    press an action against a limit, where the equations give no slope to leave by, so some starts
    ignore the limits. They count only if they end within them.
    """
    plant, box, n = problem.plant, problem.plant.states, problem.plant.states.size
    size, rate = len(problem.scale), plant.discount_rate * problem.units.time
    limits = plant.actions.low, plant.actions.high
    low, high = ((end - problem.guess.action) / problem.units.action for end in limits)
    inset = jnp.minimum(0.25, (high - low) / 4)

    def equations(by_level: Flag, unlimited: Flag, unknowns: Array) -> Array:
        reward, drift, slope = problem.conditions(unknowns)
        action, costate = unknowns[n:size], unknowns[size:]
        slope = jnp.where(by_level, 0, slope)
        in_state = jnp.where(by_level, reward, slope[:n] - rate * costate)
        in_action = jnp.where(unlimited, -slope[n:], action - clip(action + slope[n:], low, high))
        return jnp.concatenate([drift, in_state, in_action])

    def solve(state: Array, by_level: Flag, unlimited: Flag) -> tuple[Array, Array, Array]:
        start = jnp.zeros(size + n).at[:n].set((state - problem.guess.state) / box.radius)
        # A reward may be infinitely steep at a limit, as a utility of consumption is at zero.
        start = start.at[n:size].set(jnp.clip(0, low + inset, high - inset))
        unknowns, solved = find_root(lambda y: equations(by_level, unlimited, y), start)
        x, u = problem.point(unknowns[:size])
        solved &= ~unlimited | jnp.all(plant.limit(u) == u)
        # Of equally good ones, prefer those that meet the conditions, and then the nearest.
        merit = plant.reward(x, plant.limit(u)) / problem.units.reward
        merit -= 1e-13 * (box.distance(x) ** 2 + 100 * by_level)
        return unknowns, solved & jnp.isfinite(merit), merit

    states, by_level = jnp.stack([problem.guess.state]), np.array([False])
    if plant.parameters:
        states, by_level = jnp.tile(states, (2, 1)), np.array([False, True])
    if search:
        shares = 2 * scatter(48 if n <= 16 else 6, n, seed=5) - 1
        shares *= np.repeat(_SEARCH_WIDTHS, len(shares) // len(_SEARCH_WIDTHS))[:, None]
        likely = jnp.stack([problem.guess.state, box.centre, jnp.zeros(n)])
        states = jnp.vstack([likely, box.centre + box.radius * shares, likely])
        by_level = np.arange(len(states)) >= len(states) - len(likely)
    unlimited = (np.arange(len(states)) % 3 == 1) & ~by_level

    def among(states: jax.Array, _: None) -> tuple[jax.Array, PyTree]:
        unknowns, solved, merit = jax.vmap(solve)(states, by_level, unlimited)
        best, steady = jnp.argmax(jnp.where(solved, merit, -jnp.inf)), solved.any()
        found = jnp.where(steady, unknowns[best], 0), steady, steady & ~jnp.asarray(by_level)[best]
        return states.at[0].set(problem.point(found[0][:size])[0]), found

    # A goal found by its level may be smooth after all, so a second pass starts from the best.
    passes = jax.lax.scan(among, states, length=1 + search)[1]
    return jax.tree.map(lambda leaf: leaf[-1], passes)
