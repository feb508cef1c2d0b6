"""Policy evaluation: windows, then Bellman equations, then the critic."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..compiler import compiled
from ..fitters.rows import Equations, Rows
from ..methods.base import Method, Policy
from ..problem.plant import Plant
from ..sources.base import Request


def equations(plant: Plant, method: Method, policy: Policy, rows: Rows) -> Equations:
    """The rows, with the method's constraints and the boundary condition."""
    degrees = method.action_degrees(plant.actions.size)
    boundary = _boundary(plant, method, len(rows.target))
    return Equations(rows, method.constraints(policy), boundary, degrees, method.mesh)


@compiled
def fit_critic(plant: Plant, method: Method, policy: Policy, prepared: Any, guess: Any) -> Any:
    """The critic of a policy, to be reported: without viscosity or inertia."""
    method, request = stretched(method), Request(policy, guess, jnp.array(0), jnp.array(True))
    rows = method.plan.source.supply(plant, method, prepared, request).rows
    asked = equations(plant, method, policy, rows)
    return method.plan.fitter.fit(method.basis, asked, guess, jnp.zeros(()))


def stretched(method: Method) -> Method:
    """The method with the windows from which its fitter reports a value."""
    return dataclasses.replace(method, window=method.plan.fitter.stretch * method.window)


def _boundary(plant: Plant, method: Method, windows: int) -> Rows:
    """Without a discount the value is zero at the goal, and stationary in state and action."""
    plan, n, m = method.plan, plant.states.size, plant.actions.size
    goal, undiscounted = plan.goal, plant.discount_rate == 0
    level = method.readout(goal.action, goal.action)
    in_action = jax.jacfwd(method.readout)(goal.action, goal.action).T * plan.usual.radius[:, None]
    # The slope in the state is a central difference, since a row differentiates output 0 alone.
    offsets = 1e-4 * jnp.vstack([jnp.zeros(n), jnp.diag(plan.domain.radius), jnp.zeros((m, n))])
    ahead = jnp.vstack([level, jnp.tile(level / 2e-4, (n, 1)), in_action])
    behind = -ahead * np.repeat([0.0, 1.0, 0.0], [1, n, m])[:, None]
    applies = undiscounted & jnp.append(True, jnp.full(n + m, goal.found))
    # Each of these rows outweighs all the windows together.
    weight = jnp.where(applies, 10 * np.sqrt(windows) * method.window / method.time_scale, 0)
    return Rows(
        points=goal.state[None, None, :] + jnp.stack([offsets, -offsets], axis=1),
        weights=weight[:, None, None] * jnp.stack([ahead, behind], axis=1),
        target=jnp.zeros(1 + n + m),
    )
