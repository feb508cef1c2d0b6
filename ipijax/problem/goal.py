"""Where an undiscounted problem comes to rest.

Without a discount the Bellman equation fixes the value only up to a constant, and the boundary
condition (15) supplies it: the value is zero where the closed loop ends. In a regulation problem
that is the goal, an equilibrium at which the reward is stationary, so the value's gradient
vanishes there too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..compiler import compiled_with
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


class _Equations(eqx.Module):
    """f and ∇R without units, at a state and action measured from an origin."""

    plant: Plant
    origin: Array
    scale: Array
    units: Units

    def __call__(self, z: Array) -> Array:
        plant, point, n = self.plant, self.origin + self.scale * z, self.plant.states.size
        slope = (
            jax.grad(lambda p: plant.reward(p[:n], p[n:]))(point) * self.scale / self.units.reward
        )
        if plant.dynamics is None:
            return slope
        drift = plant.dynamics(point[:n], point[n:]) * self.units.time / self.scale[:n]
        return jnp.concatenate([slope, drift])


@compiled_with(light=True)
def find_goal(plant: Plant, guess: Goal, units: Units, wanted: Any = np.True_) -> Goal:
    """Solve f = 0 and ∇R = 0 from a guess, which is handed back if none is found or wanted."""
    n = plant.states.size
    scale = jnp.concatenate([jax.lax.stop_gradient(plant.states.radius), units.action])
    origin = jnp.concatenate([guess.state, guess.action])
    equations = _Equations(plant, origin, scale, units)
    z, miss = _search(jax.lax.stop_gradient(equations), jnp.zeros(len(origin)))
    action = (origin + scale * z)[n:]
    found = wanted & (miss < 1e-20) & jnp.all(plant.limit(action) == action)
    point = origin + scale * _root(equations, jnp.where(found, z, 0), found)
    return Goal(point[:n], point[n:], found)


def _newton(equations: Callable[[Array], Array], z: Array, damping: Array | float) -> Array:
    jacobian = jax.jacfwd(lambda y: equations(y))(z)
    normal = jacobian.T @ jacobian + damping * jnp.eye(len(z))
    return z - jnp.linalg.solve(normal, jacobian.T @ equations(z))


def _search(equations: Callable[[Array], Array], start: Array) -> tuple[Array, Array]:
    """Levenberg–Marquardt. Returns the point and its squared residual."""

    def advance(state: Any) -> Any:
        z, miss, damping, count = state
        trial = _newton(equations, z, damping)
        new = jnp.sum(equations(trial) ** 2)
        better = new < miss
        damping = jnp.maximum(damping * jnp.where(better, 0.1, 10), 1e-24)
        return jnp.where(better, trial, z), jnp.where(better, new, miss), damping, count + 1

    state = (start, jnp.array(jnp.inf), jnp.array(1e-2), jnp.array(0))
    return jax.lax.while_loop(lambda s: (s[1] > 1e-30) & (s[3] < 80), advance, state)[:2]


@jax.custom_jvp
def _root(equations: _Equations, z: Array, found: Array) -> Array:
    """The root, with derivatives: two Newton steps from it are right to third order."""
    return z


@_root.defjvp
def _root_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    _, z, found = primals

    def polished(equations: _Equations) -> Array:
        def newton() -> Array:
            return jax.lax.fori_loop(0, 2, lambda _, y: _newton(equations, y, 1e-14), z)

        return jax.lax.cond(found, newton, lambda: z)

    return jax.jvp(polished, primals[:1], tangents[:1])
