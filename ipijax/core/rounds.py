"""One round of policy iteration, and when to stop.

Policy iteration needs an admissible start. To do without one, a round may carry *inertia* α: the
discount rate is raised by α, and α times the previous value is added to the reward. A high enough
rate makes any policy's return finite, and the added reward leaves the optimum a fixed point at
every α. Such a round is an implicit step of length 1/α along the finite-horizon problem, whose
value tends to the optimal one. α is lowered as the value stops moving; at zero the round is the
paper's.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import Points, chunked_map, span
from ..checks import is_traced
from ..compiler import compiled
from ..fitters.rows import Rows
from ..improvement.policies import Either
from ..methods.base import Method, Policy
from ..methods.plan import Weights
from ..problem.plant import Plant
from ..sources.base import Request
from .evaluation import equations

_PATIENCE = 8
_EXPLORATION = 0.5


class State(NamedTuple):
    """What the loop carries.

    Attributes:
        weights: The last critic, and the policy improved from it.
        progress: What the fitter carries.
        fresh: Whether the initial policy acts, there being no weights yet.
        frozen: Whether it goes on acting, as when a network is trained to evaluate it.
        values: The last value at the windows' starts.
        inertia: The next round's α.
        change: How far the last round moved the value, as a share of its range.
        least: The least such move so far, in the value's units.
        stale: Rounds since that one.
        rounds: Rounds made.
    """

    weights: Weights
    progress: Any
    fresh: Any
    frozen: Any
    values: Any
    inertia: Any
    change: Any
    least: Any
    stale: Any
    rounds: Any


def opening_inertia(time_scale: Any) -> Any:
    """An α that outruns the growth of any path's reward on a plant with this time scale."""
    return 4 / time_scale


def first_state(plant: Plant, method: Method, plain: bool, frozen: bool = False) -> State:
    """Before any round. ``plain`` starts from the initial policy, without inertia."""
    plan = method.plan
    fresh = plain or plan.start is None
    resumed = not fresh and (is_traced(plan.inertia) or plan.inertia > 0)
    weights = method.blank(plant) if fresh else plan.start
    critic, progress = plan.fitter.begin(method.basis, weights.critic, plan.starts.states)
    return State(
        weights=weights._replace(critic=critic),
        progress=progress,
        fresh=np.array(fresh or frozen),
        frozen=np.array(frozen),
        values=_resumed_values(plant, method) if resumed else np.zeros(len(plan.starts.states)),
        inertia=np.zeros(()) if plain else plan.inertia,
        change=np.array(np.inf),
        least=np.array(np.inf),
        stale=np.array(0),
        rounds=np.array(0),
    )


@compiled
def _resumed_values(plant: Plant, method: Method) -> Array:
    start = method.plan.start
    policy = method.policy(start, plant.seen_by(method.model_free))
    return chunked_map(method.value(start.critic, policy), method.plan.starts.states)


def acting_policy(plant: Plant, method: Method, initial: Policy, state: State) -> Either:
    """The policy that the next round evaluates."""
    return Either(
        state.fresh, initial, method.policy(state.weights, plant.seen_by(method.model_free))
    )


@compiled
def step(
    plant: Plant,
    method: Method,
    initial: Policy,
    prepared: Any,
    state: State,
    viscosity: Any,
) -> State:
    """Evaluate the acting policy and improve on it."""
    plan, policy = method.plan, acting_policy(plant, method, initial, state)
    if (starts := plan.fitter.starts(state.progress)) is not None:
        method = _restarted(method, policy, starts)
        prepared = plan.source.prepare(plant, method)
    request = Request(policy, state.weights.critic, state.rounds, state.frozen)
    supply = plan.source.supply(plant, method, prepared, request)
    rows = _with_inertia(supply.rows, method, policy, state, supply.lengths)
    asked = equations(plant, method, policy, rows)._replace(guidance=supply.guidance)
    critic, carried = plan.fitter.advance(
        method.basis, asked, state.weights.critic, viscosity, state.progress
    )

    values = chunked_map(method.value(critic, policy), plan.starts.states)
    move = jax.lax.stop_gradient(jnp.std(values - state.values))
    change = move / jax.lax.stop_gradient(span(values))
    # While the value still grows at a rate near α, some path is outrunning the discount.
    kept = jnp.clip(10 * change, jnp.where(change > 1e-3, plan.decay, plan.decay**4), 1)
    inertia = jnp.where(state.inertia * method.time_scale > 1e-6, kept * state.inertia, 0)
    gained = (move < 0.9 * state.least) | (state.inertia > 0)
    actor = state.weights.actor if plan.fitter.scheduled else None
    actor = actor if supply.actions is None else supply.actions
    return State(
        weights=method.improve(critic, plant.seen_by(method.model_free), actor),
        progress=carried,
        fresh=state.frozen,
        frozen=state.frozen,
        values=values,
        inertia=inertia,
        change=change,
        least=jnp.where(state.inertia > 0, jnp.inf, jnp.where(gained, move, state.least)),
        stale=jnp.where(gained, 0, state.stale + 1),
        rounds=state.rounds + 1,
    )


def finished(method: Method, state: State) -> Array:
    """Whether more rounds would not help. Uses no JAX operation on concrete numbers."""
    if method.plan.fitter.scheduled:
        return method.plan.fitter.finished(state.progress, state.rounds)
    converged = (state.change < method.basis.accuracy / 10) | (settled(state) & (state.stale > 0))
    stopped = (
        (state.inertia == 0) & (state.least < np.inf) & (converged | (state.stale >= _PATIENCE))
    )
    return stopped | (state.rounds >= method.plan.rounds) | (state.change != state.change)


def settled(state: State) -> Array:
    """Whether the weights are a fixed point of the iteration."""
    return (state.change < 1e-6) & (state.inertia == 0)


def _restarted(method: Method, policy: Policy, starts: Array) -> Method:
    """The method with new starts, at which off-policy windows try actions close to the policy's.

    A fitter that freezes the windows' ends interpolates between the actions tried, and diverges if
    it must extrapolate to reach the policy's.
    """
    actions, usual = method.plan.actions, method.plan.usual
    if actions is not None:
        offsets = _EXPLORATION * (actions - usual.centre[None, None, :])
        actions = jax.vmap(policy)(starts)[:, None, :] + offsets
    return method.with_plan(starts=Points(starts), actions=actions)


def _with_inertia(rows: Rows, method: Method, policy: Policy, state: State, lengths: Array) -> Rows:
    def readout(x: Array) -> Array:
        u = policy(x)
        return method.readout(u, u)

    share, each = state.inertia * lengths, len(rows.target) // len(state.values)
    extra = jnp.repeat(chunked_map(readout, method.plan.starts.states), each, axis=0)
    return dataclasses.replace(
        rows,
        weights=rows.weights.at[:, 0].add(share.reshape(-1, 1) * extra),
        target=rows.target + share * jnp.repeat(state.values, each),
    )
