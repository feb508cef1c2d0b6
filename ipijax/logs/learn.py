"""The entry to learning from logs: check the request, read the steps, and search for a fit."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.core.values import Confined
from ipijax.critics.improvement.continued import Continued, mean_gain
from ipijax.logs.levels import is_quadratic, levels_for
from ipijax.logs.planning import LoggedPlan, plan_of
from ipijax.logs.search import LogSearch
from ipijax.logs.sliding import padded_length
from ipijax.logs.steps import Steps, near, read_steps
from ipijax.logs.target import find_target
from ipijax.logs.timing import find_timing
from ipijax.logs.verdict import with_timing
from ipijax.methods import IAPI, ICPI, IEPI, Method
from ipijax.problem.box import Box
from ipijax.problem.episode import Episode, Logs
from ipijax.problem.plant import Plant
from ipijax.problem.problem import Problem
from ipijax.search.attempt import Attempt, region_of
from ipijax.tracing.arrays import chunked_map, numbers
from ipijax.tracing.checks import is_transformed
from ipijax.tracing.compiler import compiled
from ipijax.tracing.types import (
    Action,
    Array,
    Policy,
    Scalar,
    State,
)
from ipijax.verdict.result import MESSAGES, Code


def sized(problem: Problem, data: list[Episode]) -> Problem:
    """The problem with as many actions as the logs have, if nothing in it gives their number."""
    if not isinstance(problem, Problem):
        return problem
    penalty = jax.tree.leaves(getattr(problem.reward, "penalty", None))
    if problem.dynamics is not None or problem.actions is not None or any(map(np.ndim, penalty)):
        return problem
    return dataclasses.replace(problem, actions=Box(np.full(data[0].u.shape[1], -np.inf), np.inf))


def default_method(plant: Plant) -> Method:
    """The method that uses the most of what is known."""
    if plant.coupling is not None:
        return IEPI()
    return IAPI() if plant.penalty is None else ICPI()


def learn(
    plant: Plant,
    method: Method,
    policy: Policy,
    data: Logs,
    tolerance: Scalar,
    budget: float,
    rounds: int | None,
    report: Callable[[], bool],
) -> Attempt:
    """Make ``rounds`` plain rounds on the logs: ``None`` to converge, 0 to evaluate the policy."""
    _refuse(plant, method, (policy, tolerance))
    plant, method = jax.device_get((dataclasses.replace(plant, dynamics=None), method))
    steps = _rewarded(plant, read_steps(data, plant.states, plant.actions.size))
    close = near(steps, plant.states)
    search = LogSearch(
        plant, policy, steps, close, find_target(plant, close), float(tolerance), report
    )
    attempt: Any = _fit(search, method, budget, rounds)
    scales = search.nearby.scales
    timing = find_timing(close, plant.states, scales)
    verdict = with_timing(attempt.verdict, timing, scales.times.min())
    return _confined(plant, attempt._replace(verdict=verdict))


def _confined(plant: Plant, found: Attempt) -> Attempt:
    """Beyond the fit only a quadratic's policy holds, and its value if the plant is linear."""
    region, policy, value = region_of(plant, found.method), found.policy, found.value
    quadratic = is_quadratic(found.method.basis)
    if found.run is not None and not quadratic:
        policy = Continued(policy, region, mean_gain(policy, region), plant.actions)
    if not (quadratic and found.verdict.exact):
        value = Confined(value, region)
    return found._replace(policy=policy, value=value)


def _fit(search: LogSearch, method: Method, budget: float, rounds: int | None) -> Attempt:
    if not isinstance(method.plan, LoggedPlan):
        plant, close = search.plant, search.near
        levels = levels_for(method.basis, plant.states, plant.actions.size, len(close.dt), budget)
        levels = [level for level in levels if close is not search.steps or not level.everywhere]
        if not rounds or method.basis is not None:
            return search.best(method, levels, rounds)
        method = search.best(method, levels, None).method
    level = plan_of(method).level(method)
    return search.attempt(method, level._replace(rests=level.rests and rounds != 0), rounds)


def refuse_transforms(inputs: Any) -> None:
    if is_transformed(inputs):
        raise ValueError(
            "Learning from logs needs concrete numbers, which jit, grad and vmap hide. Call it "
            "outside the transform; the policy and the value that it returns work under any."
        )


def _refuse(plant: Plant, method: Method, rest: Any) -> None:
    refuse_transforms((plant, method, rest))
    if method.on_policy:
        raise ValueError(
            f"{method.name} is on-policy: it needs fresh paths of each policy, which logged data "
            "cannot give. Use an off-policy method: ICPI, IAPI or IQPI, which need no model, or "
            "IEPI if the coupling is known."
        )
    if method.basis is not None and not method.basis.linear:
        raise ValueError(
            "Learning from logs needs a basis that is linear in its weights, which this one is "
            "not. Give Polynomials, Gaussians, Splines or Features, or leave the basis out."
        )
    if plant.coupling is None and not method.model_free:
        raise ValueError(
            f"{method.name} needs the coupling, but dynamics is None. Give it as "
            "ControlAffine(None, coupling) or Decomposed(None, coupling), or use a model-free "
            "method: ICPI, IAPI or IQPI."
        )


def _rewarded(plant: Plant, steps: Steps) -> Steps:
    """Leave out the steps beyond the boxes at which the reward is not defined."""
    index = np.arange(padded_length(len(steps.dt))) % len(steps.dt)
    finite = np.asarray(_finite(plant, steps.x[index], steps.u[index]))[: len(steps.dt)]
    feasible = ((steps.u > plant.actions.low) & (steps.u < plant.actions.high)).all(axis=(1, 2))
    faulty, kept = ~finite & steps.within(plant.states) & feasible, steps.select(finite)
    if faulty.mean() > 0.01 or not len(kept.dt):
        k = np.argmax(2 * faulty + ~finite)
        place = f" One such point is x = {numbers(steps.x[k, 0])}, u = {numbers(steps.u[k, 0])}."
        raise ValueError(MESSAGES[Code.REWARD_NOT_FINITE] + place)
    return kept


@compiled
def _finite(plant: Plant, x: State, u: Action) -> Array:
    return jnp.isfinite(chunked_map(jax.vmap(plant.reward), x, u)).all(axis=1)
