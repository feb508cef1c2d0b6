"""One round of policy iteration, and when to stop.

Policy iteration needs an admissible start. To do without one, a round may use *continuation*: the
discount rate is raised by α, and α times the previous value is added to the reward. A high enough
rate makes any policy's return finite, and the added reward leaves the optimum a fixed point at
every α. Such a round is an implicit step of length 1/α along the finite-horizon problem, whose
value tends to the optimal one. α is lowered as the value stops moving; at zero the round is the
paper's.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.core.evaluation import equations
from ipijax.critics.improvement.policies import Either
from ipijax.critics.rows import Rows
from ipijax.interfaces.fitter import Convergence
from ipijax.interfaces.method import Method
from ipijax.interfaces.plan import Weights
from ipijax.interfaces.source import Request
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import Points, chunked_map, span
from ipijax.tracing.checks import is_traced
from ipijax.tracing.compiler import compiled
from ipijax.tracing.types import (
    Array,
    Flag,
    Policy,
    Scalar,
    State,
)


class Round(NamedTuple):
    """What the loop carries.

    Attributes:
        weights: The last critic, and the policy improved from it.
        progress: What the fitter carries.
        fresh: Whether the initial policy acts, there being no weights yet.
        frozen: Whether it goes on acting, as when a network is trained to evaluate it.
        values: The last value at the windows' starts.
        so_far: How the iteration stands.
    """

    weights: Weights
    progress: PyTree
    fresh: Flag
    frozen: Flag
    values: Array
    so_far: Convergence

    def plain(self) -> "Round":
        """The same, for a next round without continuation."""
        return self._replace(so_far=self.so_far._replace(continuation=np.zeros(())))


def first_continuation(time_scale: Scalar) -> PyTree:
    """An α that outruns the growth of any path's reward on a plant with this time scale."""
    return 4 / time_scale


def first_state(plant: Plant, method: Method, plain: bool, frozen: bool = False) -> Round:
    """Before any round. ``plain`` starts from the initial policy, without continuation."""
    plan = method.plan
    fresh = plain or plan.start is None
    resumed = not fresh and (is_traced(plan.continuation) or plan.continuation > 0)
    weights = method.blank(plant) if fresh or plan.start is None else plan.start
    critic, progress = plan.fitter.init(method.basis, weights.critic, plan.starts.states)
    return Round(
        weights=weights._replace(critic=critic),
        progress=progress,
        fresh=np.array(fresh or frozen),
        frozen=np.array(frozen),
        values=_values(plant, method, weights) if resumed else np.zeros(len(plan.starts.states)),
        so_far=Convergence(
            rounds=np.array(0),
            continuation=np.zeros(()) if plain else plan.continuation,
            change=np.array(np.inf),
            least=np.array(np.inf),
            stale=np.array(0),
        ),
    )


@compiled
def _values(plant: Plant, method: Method, start: Weights) -> Array:
    policy = method.policy(start, plant.seen_by(method.model_free))
    return chunked_map(method.value(start.critic, policy), method.plan.starts.states)


def acting_policy(plant: Plant, method: Method, initial: Policy, state: Round) -> Either:
    """The policy that the next round evaluates."""
    return Either(
        state.fresh, initial, method.policy(state.weights, plant.seen_by(method.model_free))
    )


@compiled
def step(
    plant: Plant,
    method: Method,
    initial: Policy,
    prepared: PyTree,
    state: Round,
    viscosity: Scalar,
) -> Round:
    """Evaluate the acting policy and improve on it."""
    plan, policy = method.plan, acting_policy(plant, method, initial, state)
    if (starts := plan.fitter.starts(state.progress)) is not None:
        source = plan.source.restarted(policy, starts, plan.action_range.centre)
        method = method.with_plan(starts=Points(starts), source=source)
        prepared = source.prepare(plant, method)
    request = Request(policy, state.weights.critic, state.so_far.rounds, state.frozen)
    supply = plan.source.supply(plant, method, prepared, request)
    rows = _continued(supply.rows, method, policy, state, supply.lengths)
    asked = equations(plant, method, policy, rows)._replace(guidance=supply.guidance)
    critic, carried = plan.fitter.step(
        method.basis, asked, state.weights.critic, viscosity, state.progress
    )

    values = chunked_map(method.value(critic, policy), plan.starts.states)
    actor = state.weights.actor if plan.fitter.incremental else None
    actor = actor if supply.actions is None else supply.actions
    return Round(
        weights=method.improve(critic, plant.seen_by(method.model_free), actor),
        progress=carried,
        fresh=state.frozen,
        frozen=state.frozen,
        values=values,
        so_far=_after(method, state.so_far, *jax.lax.stop_gradient((state.values, values))),
    )


def finished(method: Method, state: Round) -> Flag:
    """Whether more rounds would not help."""
    return method.plan.fitter.terminate(
        method.basis, state.progress, state.so_far, method.plan.rounds
    )


def _after(method: Method, last: Convergence, before: Array, values: Array) -> Convergence:
    move, decay, continued = jnp.std(values - before), method.plan.decay, last.continuation > 0
    change = move / span(values)
    # While the value still grows at a rate near α, some path is outrunning the discount.
    kept = jnp.clip(10 * change, jnp.where(change > 1e-3, decay, decay**4), 1) * last.continuation
    gained = (move < 0.9 * last.least) | continued
    return Convergence(
        rounds=last.rounds + 1,
        continuation=jnp.where(last.continuation * method.time_scale > 1e-6, kept, 0),
        change=change,
        least=jnp.where(continued, jnp.inf, jnp.where(gained, move, last.least)),
        stale=jnp.where(gained, 0, last.stale + 1),
    )


def _continued(rows: Rows, method: Method, policy: Policy, state: Round, lengths: Array) -> Rows:
    def readout(x: State) -> Array:
        u = policy(x)
        return method.readout(u, u)

    share, each = state.so_far.continuation * lengths, len(rows.target) // len(state.values)
    extra = jnp.repeat(chunked_map(readout, method.plan.starts.states), each, axis=0)
    return dataclasses.replace(
        rows,
        weights=jnp.asarray(rows.weights).at[:, 0].add(share.reshape(-1, 1) * extra),
        target=rows.target + share * jnp.repeat(state.values, each),
    )
