"""Where an undiscounted problem comes to rest.

Without a discount the Bellman equation fixes the value only up to a constant, and the boundary
condition (15) supplies it: the value is zero where the closed loop ends. In a regulation problem
that is the goal, an equilibrium at which the reward is stationary, so the value's gradient
vanishes there too.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.problem.plant import Plant
from ipijax.problem.track import Track
from ipijax.tracing.checks import constant, is_traced
from ipijax.tracing.compiler import compiled, compiled_with
from ipijax.tracing.linalg import damped_solve, find_root
from ipijax.tracing.types import (
    Array,
    Flag,
)


class Goal(NamedTuple):
    """A state and an action. With parameters they are the nominal ones, and move along a track."""

    state: Array
    action: Array
    found: Flag | np.bool_
    track: Track | None = None

    @property
    def everywhere(self) -> Array:
        """The state, or states all along the track, one a row."""
        return self.state[None] if self.track is None else _along(self.track)


@compiled_with(light=True)
def _along(track: Track) -> Array:
    return track.goals(64)


class Units(NamedTuple):
    """Typical sizes of a time, of each action and of the reward."""

    time: Array
    action: Array
    reward: Array


class _Equations(eqx.Module):
    """f and ∇R without units, at a state and action measured from an origin."""

    plant: Plant
    origin: Goal
    units: Units

    def point(self, z: Array) -> tuple[Array, Array]:
        n = self.plant.states.size
        state = self.origin.state + jax.lax.stop_gradient(self.plant.states.radius) * z[:n]
        return state, self.origin.action + self.units.action * z[n:]

    def __call__(self, z: Array) -> Array:
        plant = self.plant
        slope = jax.grad(lambda y: plant.reward(*self.point(y)))(z) / self.units.reward
        if plant.dynamics is None:
            return slope
        drift = plant.dynamics(*self.point(z)) * self.units.time / plant.states.radius
        return jnp.concatenate([slope, drift])


def find_goal(plant: Plant, guess: Goal, units: Units, wanted: Flag | np.bool_ = np.True_) -> Goal:
    """Solve f = 0 and ∇R = 0 from a guess, which is handed back if none is found or wanted."""
    goal, inverse = _search(*constant((plant, guess, units, wanted)))
    return _following(plant, goal, constant(units), inverse) if is_traced(plant) else goal


@compiled_with(light=True)
def _search(plant: Plant, guess: Goal, units: Units, wanted: Array) -> tuple[Goal, Array]:
    """The goal, and the pseudo-inverse of the equations' Jacobian there."""
    equations = _Equations(plant, guess, units)
    z, solved = find_root(lambda y: equations(y), jnp.zeros(len(guess.state) + len(guess.action)))
    action = equations.point(z)[1]
    found = wanted & solved & jnp.all(plant.limit(action) == action)
    jacobian = jax.jacfwd(lambda y: equations(y))(z)
    inverse = damped_solve(jacobian, jnp.eye(len(jacobian)), jnp.array(1e-14))
    return Goal(*equations.point(jnp.where(found, z, 0)), found), inverse


@compiled
def _following(plant: Plant, goal: Goal, units: Units, inverse: Array) -> Goal:
    """The same goal, with derivatives: each step makes one more order of them right."""
    equations, origin = _Equations(plant, goal, units), jnp.zeros(len(inverse))

    def step(_: int, z: Array) -> Array:
        miss = equations(z)
        return z - inverse @ (miss - jax.lax.stop_gradient(miss))

    z = jax.lax.cond(goal.found, lambda: jax.lax.fori_loop(0, 3, step, origin), lambda: origin)
    return Goal(*equations.point(z), goal.found)
