"""The best steady state of a problem, and the linear-quadratic regulator about it.

With the Hamiltonian H = R + λ·f, a steady state can be optimal only if f = 0, ∇ₓH = ρλ and the
action maximises H. About such a point the problem is linear-quadratic to second order, with the
Hessian of H as its weights. The costate λ is zero where the reward itself peaks, as it does in
regulation; it is not where the reward trades the state against the action that holds it.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.problem.box import Box
from ipijax.problem.goal import Goal, Units
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import clip, directions, scatter
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.linalg import find_root, singly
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

    def unclipped(self, x: State) -> Array:
        return self.action - self.gain @ self.states.offset(x, self.state)

    def __call__(self, x: State) -> Array:
        return clip(self.unclipped(x), self.actions.low, self.actions.high)

    @property
    def goal(self) -> Goal:
        return Goal(self.state, self.action, self.stationary)


class RiccatiValue(eqx.Module):
    """The value near the steady state, to second order if the reward is stationary there."""

    regulator: Regulator

    def __call__(self, x: State) -> Array:
        offset = self.regulator.states.offset(x, self.regulator.state)
        return self.regulator.level - offset @ self.regulator.cost @ offset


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
        # A clock never rests. In its place stands a state that settles and matters to nothing.
        drift = drift.at[-1].set(-z[len(x) - 1]) if plant.timed else drift
        return plant.reward(x, u) / self.units.reward, drift

    def conditions(self, unknowns: Array) -> tuple[Array, Array, Array]:
        """The reward, the dynamics and the Hamiltonian's gradient, at z and a costate."""
        z, costate = jnp.split(unknowns, [len(self.scale)])
        (reward, drift), pull_back = jax.vjp(self.terms, z)
        return reward, drift, pull_back((jnp.ones(()), costate))[0]


@compiled_with(light=True)
def find_regulator(plant: Plant, guess: Goal, units: Units) -> Regulator:
    """The regulator about the best steady state that a spread of starts leads to."""
    problem, n, m = _Scaled(plant, guess, units), plant.states.size, plant.actions.size
    unknowns, steady, optimal = _best_steady_state(problem)
    state, unlimited = problem.point(unknowns[: n + m])
    action, costate = plant.limit(unlimited), unknowns[n + m :]

    def expansion(z: Array) -> Any:
        reward, drift, slope = problem.conditions(jnp.concatenate([z, costate]))
        return (drift, slope), (reward, slope)

    (jacobian, hessian), (reward, slope) = jax.jacfwd(expansion, has_aux=True)(unknowns[: n + m])
    # An action that the Hamiltonian presses against its limit stays there.
    free = jnp.append(jnp.ones(n, bool), jnp.abs(slope[n:]) < _NEGLIGIBLE)
    weights = jnp.where(free[:, None] & free[None, :], -hessian / 2, jnp.eye(n + m))
    shift = (plant.discount_rate * units.time / 2 + _LEAST_SHIFT) * jnp.eye(n, n + m)
    cost, gain, solved = _riccati(jnp.where(free[None, :], jacobian, 0) - shift, weights)
    exists, radius = optimal & solved, plant.states.radius
    pull = slope - costate @ jnp.nan_to_num(jacobian)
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


def _best_steady_state(problem: _Scaled) -> tuple[Array, Array, Array]:
    """z and its costate, whether they are steady, and whether they meet the conditions above.

    A reward with a kink at its goal meets no condition on slopes. Such a goal is nearly always
    where the reward is zero, so some starts ask for that instead.
    """
    plant, box, n = problem.plant, problem.plant.states, problem.plant.states.size
    size, rate = len(problem.scale), plant.discount_rate * problem.units.time
    limits = plant.actions.low, plant.actions.high
    low, high = ((end - problem.guess.action) / problem.units.action for end in limits)
    inset = jnp.minimum(0.25, (high - low) / 4)

    def equations(by_level: Array, unknowns: Array) -> Array:
        reward, drift, slope = problem.conditions(unknowns)
        action, costate = unknowns[n:size], unknowns[size:]
        slope = jnp.where(by_level, 0, slope)
        in_state = jnp.where(by_level, reward, slope[:n] - rate * costate)
        return jnp.concatenate([drift, in_state, action - clip(action + slope[n:], low, high)])

    def solve(state: Array, by_level: Flag) -> tuple[Array, Array, Array]:
        start = jnp.zeros(size + n).at[:n].set((state - problem.guess.state) / box.radius)
        # A reward may be infinitely steep at a limit, as a utility of consumption is at zero.
        start = start.at[n:size].set(jnp.clip(0, low + inset, high - inset))
        unknowns, solved = find_root(lambda y: equations(by_level, y), start)
        x, u = problem.point(unknowns[:size])
        # Of equally good ones, prefer those that meet the conditions, and then the nearest.
        merit = plant.reward(x, plant.limit(u)) / problem.units.reward
        merit -= 1e-13 * (box.distance(x) ** 2 + 100 * by_level)
        return unknowns, solved & jnp.isfinite(merit), merit

    states, by_level = jnp.stack([problem.guess.state]), np.array([False])
    if not plant.linear_quadratic:
        shares = 2 * scatter(48 if n <= 16 else 6, n, seed=5) - 1
        shares *= np.repeat(_SEARCH_WIDTHS, len(shares) // len(_SEARCH_WIDTHS))[:, None]
        likely = jnp.stack([problem.guess.state, box.centre, jnp.zeros(n)])
        states = jnp.vstack([likely, box.centre + box.radius * shares, likely])
        by_level = np.arange(len(states)) >= len(states) - len(likely)

    def among(states: jax.Array, _: None) -> tuple[jax.Array, PyTree]:
        unknowns, solved, merit = jax.vmap(solve)(states, by_level)
        best, steady = jnp.argmax(jnp.where(solved, merit, -jnp.inf)), solved.any()
        found = jnp.where(steady, unknowns[best], 0), steady, steady & ~jnp.asarray(by_level)[best]
        return states.at[0].set(problem.point(found[0][:size])[0]), found

    # A goal found by its level may be smooth after all, so a second pass starts from the best.
    passes = jax.lax.scan(among, states, length=1 if plant.linear_quadratic else 2)[1]
    return jax.tree.map(lambda leaf: leaf[-1], passes)


@singly
def _riccati(dynamics: Array, weights: Array) -> tuple[Array, Array, Array]:
    """P, K and whether they exist, for ẋ = [A B]z and the cost z'[Q N; N' R]z.

    The stable subspace of the Hamiltonian matrix comes from its sign function, by Roberts's
    iteration, which unlike a Schur form needs only what JAX has on every device:
    https://doi.org/10.1080/00207178008922881.
    """
    n = len(dynamics)
    A, B, Q, N, R = (
        dynamics[:, :n],
        dynamics[:, n:],
        weights[:n, :n],
        weights[:n, n:],
        weights[n:, n:],
    )
    solved = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(R), jnp.hstack([B.T, N.T]))
    to_gain, direct = solved[:, :n], solved[:, n:]
    A, G, Q = A - B @ direct, B @ to_gain, Q - N @ direct

    def advance(state: PyTree) -> PyTree:
        sign, inverse = state[0], jnp.linalg.inv(state[0])
        balance = jnp.sqrt(jnp.linalg.norm(inverse) / jnp.linalg.norm(sign))
        new = (balance * sign + inverse / balance) / 2
        return new, jnp.linalg.norm(new - sign) / jnp.linalg.norm(new), state[2] + 1

    start = jnp.block([[A, -G], [-Q, -A.T]]), jnp.ones(()), jnp.array(0)
    sign, change, _ = jax.lax.while_loop(lambda s: (s[1] > 1e-13) & (s[2] < 60), advance, start)
    table = jnp.linalg.qr(jnp.roll(sign + jnp.eye(2 * n), n, axis=1), mode="r")
    P = -jax.scipy.linalg.solve_triangular(table[:n, :n], table[:n, n:])
    P = (P + P.T) / 2
    terms = jnp.stack([A.T @ P, P @ A, -P @ G @ P, Q])
    met = jnp.linalg.norm(terms.sum(0)) <= _NEGLIGIBLE * jnp.linalg.norm(terms)
    # If a mode cannot be stabilised, the subspace is no graph over the states.
    return P, to_gain @ P + direct, met & (change < _NEGLIGIBLE) & (jnp.abs(P).max() < 1e14)
