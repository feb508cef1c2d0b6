"""Policy evaluation: windows, then Bellman equations, then the critic."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import chunked_map, opaque
from ..compiler import compiled
from ..fitters.rows import Equations, Rows
from ..methods.base import Method, OffPolicy, Policy
from ..problem.plant import Plant
from ..windows.window import Window, simulate, simulate_held


@compiled
def behaviour_windows(plant: Plant, method: Method) -> Window | None:
    """The windows that serve every round of an off-policy method."""
    if method.plan.logged is not None or not isinstance(method, OffPolicy):
        return method.plan.logged
    states, actions = method.plan.starts.states, method.plan.actions

    def window(x: Array, u: Array) -> Window:
        def act(t: Array, x: Array) -> Array:
            return method.behaviour(t, x, u)

        return simulate(plant, act, x, method.window, method.stepping)

    starts = jnp.repeat(states, actions.shape[1], axis=0)
    return chunked_map(window, starts, actions.reshape(len(starts), -1), mesh=method.mesh)


def bellman_rows(plant: Plant, method: Method, policy: Policy, windows: Window | None) -> Rows:
    """One row for each window; without windows, the policy's own are simulated."""
    seen = plant.seen_by(method.model_free)

    def on_policy(x: Array) -> Rows:
        duration = method.window
        if method.plan.stride is not None:
            speed = jnp.max(jnp.abs(plant.dynamics(x, policy(x))) / plant.states.radius)
            duration /= jax.lax.stop_gradient(jnp.maximum(speed * duration / method.plan.stride, 1))
        if method.plan.fitter.scheduled:
            window = simulate_held(plant, policy, x, duration, method.stepping)
        else:
            window = simulate(plant, lambda t, x: policy(x), x, duration, method.stepping)
        return _usable(method.row(window, policy, seen))

    def off_policy(window: Window) -> Rows:
        return _usable(method.row(window, policy, seen))

    if windows is None:
        rows = chunked_map(on_policy, method.plan.starts.states, mesh=method.mesh)
    else:
        rows = chunked_map(off_policy, windows, mesh=method.mesh)
    return dataclasses.replace(rows, grid=method.plan.starts.grid)


def _usable(row: Rows) -> Rows:
    """Blank the row of a window that strayed to where the model is undefined."""
    finite = jnp.isfinite(jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(row)])).all()
    blank = dataclasses.replace(jax.tree.map(jnp.zeros_like, row), points=row.points[:1])
    return jax.tree.map(lambda kept, empty: jnp.where(finite, kept, empty), row, blank)


def equations(plant: Plant, method: Method, policy: Policy, rows: Rows) -> Equations:
    """The rows, with the method's constraints and the boundary condition."""
    degrees = method.action_degrees(plant.actions.size)
    boundary = _boundary(plant, method, len(rows.target))
    return Equations(rows, method.constraints(policy), boundary, degrees, method.mesh)


@compiled
def fit_critic(
    plant: Plant, method: Method, policy: Policy, windows: Window | None, guess: Any
) -> Any:
    """The critic of a policy, to be reported: without viscosity or inertia."""
    plant, method, policy, guess = opaque((plant, method, policy, guess))
    method = stretched(method)
    asked = equations(plant, method, policy, bellman_rows(plant, method, policy, windows))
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
