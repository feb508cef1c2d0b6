"""Windows that follow the policy or a behaviour policy, or that were logged."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from ..arrays import chunked_map
from ..compiler import compiled
from ..fitters.rows import Rows
from ..methods.base import Method, Policy
from ..problem.plant import Plant
from ..windows.window import Window, simulate, simulate_held
from .base import Request, Source, Supply


class OnPolicy(Source):
    """Windows of the policy itself, simulated afresh in each round."""

    def supply(self, plant: Plant, method: Method, prepared: None, request: Request) -> Supply:
        plan, policy, seen = method.plan, request.policy, plant.seen_by(method.model_free)

        def row(x: Array) -> Rows:
            duration = method.window
            if plan.stride is not None:
                speed = jnp.max(jnp.abs(plant.dynamics(x, policy(x))) / plant.states.radius)
                duration /= jax.lax.stop_gradient(jnp.maximum(speed * duration / plan.stride, 1))
            if plan.fitter.scheduled:
                window = simulate_held(plant, policy, x, duration, method.stepping)
            else:
                window = simulate(plant, lambda t, x: policy(x), x, duration, method.stepping)
            return _usable(method.row(window, policy, seen))

        rows = chunked_map(row, plan.starts.states, mesh=method.mesh)
        return Supply(dataclasses.replace(rows, grid=plan.starts.grid), method.window)


class Logged(Source):
    """The plan's logged windows, which serve every round."""

    def prepare(self, plant: Plant, method: Method) -> Window:
        return method.plan.logged

    def supply(self, plant: Plant, method: Method, prepared: Window, request: Request) -> Supply:
        return Supply(off_policy_rows(plant, method, request.policy, prepared), prepared.t[:, -1])


class Behaviour(Logged):
    """Windows of the method's behaviour policy, which are simulated once and then used as logs."""

    def prepare(self, plant: Plant, method: Method) -> Window:
        return _behaviour_windows(plant, method)


def off_policy_rows(plant: Plant, method: Method, policy: Policy, windows: Window) -> Rows:
    """One row for each of the windows."""
    seen = plant.seen_by(method.model_free)
    rows = chunked_map(lambda w: _usable(method.row(w, policy, seen)), windows, mesh=method.mesh)
    return dataclasses.replace(rows, grid=method.plan.starts.grid)


@compiled
def _behaviour_windows(plant: Plant, method: Method) -> Window:
    states, actions = method.plan.starts.states, method.plan.actions

    def window(x: Array, u: Array) -> Window:
        def act(t: Array, x: Array) -> Array:
            return method.behaviour(t, x, u)  # type: ignore[attr-defined]

        return simulate(plant, act, x, method.window, method.stepping)

    starts = jnp.repeat(states, actions.shape[1], axis=0)
    return chunked_map(window, starts, actions.reshape(len(starts), -1), mesh=method.mesh)


def _usable(row: Rows) -> Rows:
    """Blank the row of a window that strayed to where the model is undefined."""
    finite = jnp.isfinite(jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(row)])).all()
    blank = dataclasses.replace(jax.tree.map(jnp.zeros_like, row), points=row.points[:1])
    return jax.tree.map(lambda kept, empty: jnp.where(finite, kept, empty), row, blank)
