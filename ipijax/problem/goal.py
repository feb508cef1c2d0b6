"""Where an undiscounted problem comes to rest.

Without a discount the Bellman equation fixes the value only up to a constant, and the boundary
condition (15) supplies it: the value is zero where the closed loop ends. In a regulation problem
that is the goal, an equilibrium at which the reward is stationary, so the value's gradient
vanishes there too.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .plant import Plant


class Goal(NamedTuple):
    state: Array
    action: Array
    found: Array


class Units(NamedTuple):
    """Typical sizes of a time, of each action and of the reward."""

    time: Array
    action: Array
    reward: Array


def find_goal(plant: Plant, guess: Goal, units: Units) -> Goal:
    """Solve f = 0 and ∇R = 0 from a guess, which is handed back if there is no solution."""
    n = plant.states.size
    scale = jnp.concatenate([jax.lax.stop_gradient(plant.states.radius), units.action])
    origin = jnp.concatenate([guess.state, guess.action])

    def equations(z: Array, plant: Plant) -> Array:
        point = origin + scale * z
        slope = jax.grad(lambda p: plant.reward(p[:n], p[n:]))(point) * scale / units.reward
        if plant.dynamics is None:
            return slope
        drift = plant.dynamics(point[:n], point[n:]) * units.time / scale[:n]
        return jnp.concatenate([slope, drift])

    fixed = jax.lax.stop_gradient(plant)
    z, miss = _search(lambda z: equations(z, fixed), jnp.zeros_like(origin))
    point = origin + scale * z
    found = (miss < 1e-20) & jnp.all(plant.limit(point[n:]) == point[n:])
    point = origin + scale * _follow(equations, jnp.where(found, z, 0), plant, found)
    return Goal(point[:n], point[n:], found)


def _newton(equations: Callable[[Array], Array], z: Array, damping: Array | float) -> Array:
    jacobian = jax.jacfwd(equations)(z)
    normal = jacobian.T @ jacobian + damping * jnp.eye(len(z))
    return z - jnp.linalg.solve(normal, jacobian.T @ equations(z))


def _search(equations: Callable[[Array], Array], start: Array) -> tuple[Array, Array]:
    """Levenberg–Marquardt. Returns the point and its squared residual."""

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        z, miss, damping, count = state
        trial = _newton(equations, z, damping)
        new = jnp.sum(equations(trial) ** 2)
        better = new < miss
        damping = jnp.maximum(damping * jnp.where(better, 0.1, 10), 1e-24)
        return jnp.where(better, trial, z), jnp.where(better, new, miss), damping, count + 1

    state = (start, jnp.array(jnp.inf), jnp.array(1e-2), jnp.array(0))
    return jax.lax.while_loop(lambda s: (s[1] > 1e-30) & (s[3] < 80), advance, state)[:2]


def _follow(equations: Callable[..., Array], z: Array, plant: Plant, found: Array) -> Array:
    """Give the root its derivatives: two Newton steps from it are right to third order."""

    @jax.custom_jvp
    def root(z: Array, plant: Plant, found: Array) -> Array:
        return z

    def polished(z: Array, plant: Plant, found: Array) -> Array:
        def newton(z: Array) -> Array:
            return jax.lax.fori_loop(
                0, 2, lambda _, z: _newton(lambda y: equations(y, plant), z, 1e-14), z
            )

        return jax.lax.cond(found, newton, lambda z: z, z)

    root.defjvp(lambda primals, tangents: jax.jvp(polished, primals, tangents))
    return root(z, plant, found)
