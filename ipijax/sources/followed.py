"""Windows that follow the policy or a behaviour policy, or that were logged."""

import dataclasses
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ipijax.critics.rows import Rows
from ipijax.flow.field import closing_share
from ipijax.flow.window import Window, simulate, simulate_held
from ipijax.interfaces.method import Method
from ipijax.interfaces.source import Request, Source, Supply
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import chunked_map
from ipijax.tracing.compiler import compiled
from ipijax.tracing.types import (
    Action,
    Array,
    Policy,
    Scalar,
    State,
    States,
)

_EXPLORATION = 0.5  # Of the action range.


class OnPolicy(Source[Method]):
    """Windows of the policy itself, simulated afresh in each round.

    Attributes:
        held: Whether each step holds its action, which is cheaper and has poorer derivatives.
    """

    held: bool = eqx.field(static=True, default=False)

    def supply(self, plant: Plant, method: Method, prepared: None, request: Request) -> Supply:
        plan, policy, seen = method.plan, request.policy, plant.seen_by(method.model_free)

        how, length = method.stepping, method.window
        if plant.sampling is not None:
            how = how if self.held else how._replace(steps=1)
            length = how.steps * plant.held(self.held * length / how.steps)

        def follow(x: State, duration: Scalar) -> Window:
            if self.held or plant.sampling:
                return simulate_held(plant, policy, x, duration, how)
            return simulate(plant, lambda t, x: policy(x), x, duration, how)

        def row(x: State) -> Rows:
            duration = length
            if plan.stride is not None and plant.sampling is None:
                speed = jnp.max(jnp.abs(plant.dynamics(x, policy(x))) / plant.states.radius)
                duration /= jax.lax.stop_gradient(jnp.maximum(speed * duration / plan.stride, 1))
            window = follow(x, duration)
            if plant.ending is None:
                return _usable(method.row(window, policy, seen))
            # The window is cut where the run ends, and there the value is the terminal reward.
            share, ends = closing_share(jax.vmap(plant.ending.gaps)(window.x[np.array([0, -1])]))
            window = follow(x, share * duration)
            row = method.row(window, policy, seen)
            last, paid = ends * row.weights[-1], plant.ending.paid(window.x[-1])
            weights, target = (
                jnp.asarray(row.weights).at[-1].add(-last),
                row.target - last[0] * paid,
            )
            return _usable(dataclasses.replace(row, weights=weights, target=target))

        rows = chunked_map(row, plan.starts.states, mesh=method.mesh)
        return Supply(dataclasses.replace(rows, grid=plan.starts.grid), length)


class _Reused(Source[Method]):
    """Windows that serve every round."""

    def supply(self, plant: Plant, method: Method, prepared: Window, request: Request) -> Supply:
        return Supply(off_policy_rows(plant, method, request.policy, prepared), prepared.t[:, -1])


class Logged(_Reused):
    """Logged windows, one for each of the plan's starts."""

    windows: Window = eqx.field(repr=False)

    def prepare(self, plant: Plant, method: Method) -> Window:
        return self.windows


class Behaviour(_Reused):
    """Windows of the method's behaviour policy, which are simulated once and then used as logs.

    Attributes:
        actions: The U actions with which windows leave each of the S starts.
    """

    actions: Float[Array, "S U m"] = eqx.field(repr=False)

    @property
    def each(self) -> int:
        return self.actions.shape[1]

    def restarted(self, policy: Policy, starts: States, centre: Action) -> Self:
        """Try actions close to the policy's.

        A fitter that freezes the windows' ends interpolates between the actions tried, and diverges
        if it must extrapolate to reach the policy's.
        """
        offsets = _EXPLORATION * (self.actions - centre[None, None, :])
        return type(self)(jax.vmap(policy)(starts)[:, None, :] + offsets)

    def prepare(self, plant: Plant, method: Method) -> Window:
        return _behaviour_windows(plant, method, self.actions)


def off_policy_rows(plant: Plant, method: Method, policy: Policy, windows: Window) -> Rows:
    """One row for each of the windows."""
    seen = plant.seen_by(method.model_free)
    rows = chunked_map(lambda w: _usable(method.row(w, policy, seen)), windows, mesh=method.mesh)
    return dataclasses.replace(rows, grid=method.plan.starts.grid)


@compiled
def _behaviour_windows(plant: Plant, method: Method, actions: Array) -> Window:
    states = method.plan.starts.states

    def window(x: State, u: Action) -> Window:
        def act(t: Array, x: State) -> Array:
            return method.behaviour(t, x, u)  # type: ignore[attr-defined]

        return simulate(plant, act, x, method.window, method.stepping)

    starts = jnp.repeat(states, actions.shape[1], axis=0)
    return chunked_map(window, starts, actions.reshape(len(starts), -1), mesh=method.mesh)


def _usable(row: Rows) -> Rows:
    """Blank the row of a window that strayed to where the model is undefined."""
    finite = jnp.isfinite(jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(row)])).all()
    blank = dataclasses.replace(jax.tree.map(jnp.zeros_like, row), points=row.points[:1])
    return jax.tree.map(lambda kept, empty: jnp.where(finite, kept, empty), row, blank)
