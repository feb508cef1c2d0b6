"""The policy-iteration loop, driven by Python on concrete numbers and by XLA under a transform."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..checks import constant, is_transformed
from ..compiler import compiled, compiled_with
from ..methods.base import Method, Policy
from ..methods.plan import Weights
from ..problem.plant import Plant
from .derivatives import implicit, tied_to
from .evaluation import stretched
from .rounds import State, finished, first_state, settled, step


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
    critic: Any
    evaluated: State
    first: State
    trail: Weights
    changes: Array
    rounds: Any
    differentiable: Any


def iterate(
    plant: Plant,
    method: Method,
    initial: Policy,
    rounds: int | None,
    report: Callable[[], Any],
    frozen: bool = False,
) -> Run:
    """Make exactly ``rounds`` rounds, or iterate to convergence.

    On concrete numbers ``report`` is called after each round, and ends a run to convergence by
    returning true. Under a transform, a run to
    convergence records only its last round.
    """
    scheduled = method.plan.fitter.scheduled
    hurried = method if rounds else method.with_plan(fitter=method.plan.fitter.hurried())
    if not is_transformed((plant, method, initial)):
        run, state = _on_host(plant, hurried, initial, rounds, report, frozen)
        if rounds is not None or scheduled:
            return run
        state, method = state._replace(inertia=np.zeros(())), method.with_plan(start=None)
        critic = _reported_critic(
            plant, method, initial, method.plan.source.prepare(plant, method), state
        )
        return run._replace(critic=critic, evaluated=state, differentiable=settled(state))

    if rounds is not None:
        run = _unrolled(plant, method, initial, rounds, frozen)
    else:
        fixed: tuple[Plant, Method, Policy] = constant((plant, hurried, initial))
        traced = is_transformed(fixed)
        state = _converged(*fixed, frozen) if traced else _on_host(*fixed, None, report, frozen)[1]
        if not scheduled:
            return _at_rest(plant, method, initial, state)
        last = jax.tree.map(lambda leaf: leaf[None], (state.weights, state.change))
        run = _as_it_stands(method, state, state, state, *last)
    return run._replace(weights=tied_to(plant, run.weights)) if scheduled else run


def _on_host(
    plant: Plant,
    method: Method,
    initial: Policy,
    rounds: int | None,
    report: Callable[[], Any],
    frozen: bool,
) -> tuple[Run, State]:
    """The rounds as they stand, and the last state."""
    first = state = before = first_state(plant, method, rounds is not None, frozen)
    viscosity, budget = np.array(method.plan.fitter.viscosity), method
    plant, method, initial = jax.device_put((plant, method.with_plan(start=None), initial))
    prepared = method.plan.source.prepare(plant, method)
    trail = []
    while not (finished(budget, state) if rounds is None else state.rounds == rounds):
        before, state = state, _to_host(step(plant, method, initial, prepared, state, viscosity))
        trail.append((state.weights, state.change))
        if report() and rounds is None:
            break
    stacked, changes = jax.tree.map(lambda *leaves: np.stack(leaves), *trail)
    return _as_it_stands(method, first, before, state, stacked, changes), state


def _reported_critic(
    plant: Plant, method: Method, initial: Policy, prepared: Any, state: State
) -> Any:
    """The critic of the final policy, by the round that is compiled already."""
    return step(plant, stretched(method), initial, prepared, state, np.zeros(())).weights.critic


def _as_it_stands(
    method: Method, first: State, before: State, state: State, trail: Weights, changes: Array
) -> Run:
    """The last round's critic, and the policy improved from it."""
    weights = jax.tree.map(lambda leaf: leaf.astype(float), state.weights)
    differentiable = np.array(not method.plan.fitter.scheduled)
    return Run(weights, weights.critic, before, first, trail, changes, state.rounds, differentiable)


def _to_host(state: State) -> State:
    """Fetch the few numbers that decide whether to go on."""
    scalars = jax.device_get(state._replace(weights=None, progress=None, values=None))  # type: ignore[arg-type]
    return scalars._replace(weights=state.weights, progress=state.progress, values=state.values)


@compiled_with("rounds", "frozen")
def _unrolled(plant: Plant, method: Method, initial: Policy, rounds: int, frozen: bool) -> Run:
    """Exactly ``rounds`` rounds, as one differentiable program."""
    advance = _round(plant, method, initial, method.plan.source.prepare(plant, method))
    first = jax.tree.map(jnp.asarray, first_state(plant, method, True, frozen))

    def record(pair: tuple[State, State], _: None) -> tuple[tuple[State, State], Any]:
        state = advance(pair[1])
        return (pair[1], state), (state.weights, state.change)

    (before, state), (trail, changes) = jax.lax.scan(record, (first, first), length=rounds)
    return _as_it_stands(method, first, before, state, trail, changes)


@compiled_with("frozen")
def _converged(plant: Plant, method: Method, initial: Policy, frozen: bool) -> State:
    """The state at which more rounds would not help. It has no derivatives."""
    return jax.lax.while_loop(
        lambda state: ~finished(method, state),
        _round(plant, method, initial, method.plan.source.prepare(plant, method)),
        jax.tree.map(jnp.asarray, first_state(plant, method, False, frozen)),
    )


def _round(
    plant: Plant, method: Method, initial: Policy, prepared: Any
) -> Callable[[State], State]:
    viscosity = jnp.array(method.plan.fitter.viscosity, float)
    return lambda state: step(plant, method, initial, prepared, state, viscosity)


@compiled
def _at_rest(plant: Plant, method: Method, initial: Policy, state: State) -> Run:
    """A converged state, with the derivatives of a fixed point."""
    prepared = method.plan.source.prepare(plant, method)
    advance = _round(plant, method, initial, prepared)
    at_rest, state = settled(state), state._replace(inertia=jnp.zeros(()), fresh=jnp.array(False))

    def once_more(weights: Weights) -> Weights:
        return advance(state._replace(weights=weights)).weights

    state = state._replace(weights=implicit(once_more, state.weights, at_rest))
    critic = _reported_critic(plant, method, initial, prepared, state)
    trail, changes = jax.tree.map(
        lambda leaf: leaf[None], (state.weights._replace(critic=critic), state.change)
    )
    return Run(state.weights, critic, state, state, trail, changes, state.rounds, at_rest)
