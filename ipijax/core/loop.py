"""The policy-iteration loop, driven by Python on concrete numbers and by XLA under a transform."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.core.derivatives import implicit, tied_to
from ipijax.core.evaluation import for_report
from ipijax.core.rounds import Round, finished, first_state, step
from ipijax.interfaces.method import Method
from ipijax.interfaces.plan import Weights
from ipijax.problem.plant import Plant
from ipijax.tracing.checks import constant, is_transformed, recast
from ipijax.tracing.compiler import compiled, compiled_with
from ipijax.tracing.types import (
    Array,
    Count,
    Flag,
    Parameters,
    Policy,
)


class Run(NamedTuple):
    """The outcome of the loop.

    Attributes:
        weights: Those of the final policy.
        critic: The critic to report.
        evaluated: The state whose acting policy that critic was fitted for.
        first: The state before the first recorded round.
        trail: The weights after each recorded round, stacked.
        changes: How far each of them moved the value.
        rounds: Rounds made.
        differentiable: Whether the policy's weights have true derivatives.
    """

    weights: Weights
    critic: Parameters
    evaluated: Round
    first: Round
    trail: Weights
    changes: Array
    rounds: Count
    differentiable: Flag


def iterate(
    plant: Plant,
    method: Method,
    initial: Policy,
    rounds: int | None,
    report: Callable[[], bool],
    frozen: bool = False,
) -> Run:
    """Make exactly ``rounds`` rounds, or iterate to convergence.

    On concrete numbers ``report`` is called after each round, and ends a run to convergence by
    returning true. Under a transform, a run to
    convergence records only its last round.
    """
    fitter = method.plan.fitter
    hurried = method if rounds else method.with_plan(fitter=method.plan.fitter.hurried())
    if not is_transformed((plant, method, initial)):
        run, state, prepared = _on_host(plant, hurried, initial, rounds, report, frozen)
        if rounds is not None or fitter.incremental:
            return run
        state, method = state.plain(), method.with_plan(start=None)
        critic = _reported_critic(plant, method, initial, prepared, state)
        return run._replace(critic=critic, evaluated=state, differentiable=state.so_far.settled)

    if rounds is not None:
        run = _unrolled(plant, method, initial, rounds, frozen)
    else:
        fixed: tuple[Plant, Method, Policy] = constant((plant, hurried, initial))
        traced = is_transformed(fixed)
        state = _converged(*fixed, frozen) if traced else _on_host(*fixed, None, report, frozen)[1]
        if fitter.differentiable:
            return _at_rest(plant, method, initial, state)
        last = jax.tree.map(lambda leaf: leaf[None], (state.weights, state.so_far.change))
        run = _as_it_stands(method, state, state, state, *last)
    return run if fitter.differentiable else run._replace(weights=tied_to(plant, run.weights))


def _on_host(
    plant: Plant,
    method: Method,
    initial: Policy,
    rounds: int | None,
    report: Callable[[], bool],
    frozen: bool,
) -> tuple[Run, Round, PyTree]:
    """The rounds as they stand, the last state, and what the source prepared."""
    first = state = before = first_state(plant, method, rounds is not None, frozen)
    viscosity, budget = np.array(method.plan.fitter.viscosity), method
    plant, method, initial = jax.device_put((plant, method.with_plan(start=None), initial))
    prepared = method.plan.source.prepare(plant, method)
    trail = []
    while not (finished(budget, state) if rounds is None else state.so_far.rounds == rounds):
        before, state = state, _to_host(step(plant, method, initial, prepared, state, viscosity))
        trail.append((state.weights, state.so_far.change))
        if report() and rounds is None:
            break
    stacked, changes = jax.tree.map(lambda *leaves: np.stack(leaves), *trail)
    return _as_it_stands(method, first, before, state, stacked, changes), state, prepared


def _reported_critic(
    plant: Plant, method: Method, initial: Policy, prepared: PyTree, state: Round
) -> PyTree:
    """The critic of the final policy, by the round that is compiled already."""
    return step(plant, for_report(method), initial, prepared, state, np.zeros(())).weights.critic


def _as_it_stands(
    method: Method, first: Round, before: Round, state: Round, trail: Weights, changes: Array
) -> Run:
    """The last round's critic, and the policy improved from it."""
    weights = recast(state.weights, float)
    differentiable = np.array(method.plan.fitter.differentiable)
    return Run(
        weights, weights.critic, before, first, trail, changes, state.so_far.rounds, differentiable
    )


def _to_host(state: Round) -> Round:
    """Fetch the few numbers that decide whether to go on."""
    fresh, frozen, so_far = jax.device_get((state.fresh, state.frozen, state.so_far))
    return state._replace(fresh=fresh, frozen=frozen, so_far=so_far)


@compiled_with("rounds", "frozen")
def _unrolled(plant: Plant, method: Method, initial: Policy, rounds: int, frozen: bool) -> Run:
    """Exactly ``rounds`` rounds, as one differentiable program."""
    advance = _round(plant, method, initial, method.plan.source.prepare(plant, method))
    first = jax.tree.map(jnp.asarray, first_state(plant, method, True, frozen))

    def record(pair: tuple[Round, Round], _: None) -> tuple[tuple[Round, Round], Any]:
        state = advance(pair[1])
        return (pair[1], state), (state.weights, state.so_far.change)

    (before, state), (trail, changes) = jax.lax.scan(record, (first, first), length=rounds)
    return _as_it_stands(method, first, before, state, trail, changes)


@compiled_with("frozen")
def _converged(plant: Plant, method: Method, initial: Policy, frozen: bool) -> Round:
    """The state at which more rounds would not help. It has no derivatives."""
    return jax.lax.while_loop(
        lambda state: ~finished(method, state),
        _round(plant, method, initial, method.plan.source.prepare(plant, method)),
        jax.tree.map(jnp.asarray, first_state(plant, method, False, frozen)),
    )


def _round(
    plant: Plant, method: Method, initial: Policy, prepared: PyTree
) -> Callable[[Round], Round]:
    viscosity = jnp.array(method.plan.fitter.viscosity, float)
    return lambda state: step(plant, method, initial, prepared, state, viscosity)


@compiled
def _at_rest(plant: Plant, method: Method, initial: Policy, state: Round) -> Run:
    """A converged state, with the derivatives of a fixed point."""
    prepared = method.plan.source.prepare(plant, method)
    advance = _round(plant, method, initial, prepared)
    at_rest, state = state.so_far.settled, state.plain()._replace(fresh=jnp.array(False))

    def once_more(weights: Weights) -> Weights:
        return advance(state._replace(weights=weights)).weights

    state = state._replace(weights=implicit(once_more, state.weights, at_rest))
    critic = _reported_critic(plant, method, initial, prepared, state)
    trail, changes = jax.tree.map(
        lambda leaf: leaf[None], (state.weights._replace(critic=critic), state.so_far.change)
    )
    return Run(state.weights, critic, state, state, trail, changes, state.so_far.rounds, at_rest)
