"""One attempt at an answer with a planned method: run it, then judge it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from ..checks import constant, is_traced, is_transformed
from ..improvement.policies import Either
from ..methods.base import Method, Policy
from ..problem.goal import find_goal
from ..problem.plant import Plant
from ..verdict.judge import ROUGH, Verdict, closed_loop, judge
from .derivatives import SimulatedSlopes
from .evaluation import behaviour_windows, fit_critic
from .loop import Run, iterate
from .rounds import acting_policy


class Attempt(NamedTuple):
    """A value and a policy with their verdict. ``run`` is ``None`` for an evaluation."""

    method: Method
    initial: Policy
    critic: Any
    value: Callable[[Array], Array]
    policy: Policy
    verdict: Verdict
    run: Run | None


def attempt_solve(
    plant: Plant,
    method: Method,
    initial: Policy,
    tolerance: Any,
    rounds: int | None = None,
    report: Callable[[], Any] = lambda: None,
) -> Attempt:
    """Iterate for exactly ``rounds`` rounds, or to convergence."""
    run = iterate(plant, _aimed(plant, method), initial, rounds, report)
    policy = method.policy(run.weights, plant.seen_by(method.model_free))
    evaluated = policy if rounds is None else acting_policy(plant, method, initial, run.evaluated)
    if isinstance(evaluated, Either):
        evaluated = evaluated.first if rounds == 1 else evaluated.second
    value = method.value(run.critic, evaluated)
    verdict = _judged(plant, method, value, policy, tolerance, True)
    value = _differentiable(plant, method, value, policy)
    return Attempt(method, initial, run.critic, value, policy, verdict, run)


def attempt_evaluation(plant: Plant, method: Method, policy: Policy, tolerance: Any) -> Attempt:
    """Evaluate the policy once."""
    if method.plan.fitter.scheduled:  # Its rounds all evaluate the one policy.
        critic = iterate(
            plant, _aimed(plant, method), policy, None, lambda: None, frozen=True
        ).critic
    else:
        windows, blank = behaviour_windows(plant, method), method.blank(plant).critic
        critic = fit_critic(plant, _aimed(plant, method), policy, windows, blank)
    value = method.value(critic, policy)
    verdict = _judged(plant, method, value, policy, tolerance, False)
    value = _differentiable(plant, method, value, policy)
    return Attempt(method, policy, critic, value, policy, verdict, None)


def _aimed(plant: Plant, method: Method) -> Method:
    """The method with this plant's own goal, since it may have been planned for another."""
    plan = method.plan
    goal = find_goal(plant, plan.goal, plan.units, np.True_ & (plant.discount_rate == 0))
    return method.with_plan(goal=goal)


def _differentiable(plant: Plant, method: Method, value: Any, policy: Policy) -> Any:
    if method.plan.fitter.scheduled and is_traced((plant, policy)):
        return SimulatedSlopes(value, plant, policy, method.time_scale, method.plan.stiff)
    return value


def _judged(
    plant: Plant, method: Method, value: Any, policy: Policy, tolerance: Any, optimal: bool
) -> Verdict:
    plant, method, value, policy, tolerance = constant((plant, method, value, policy, tolerance))

    def at(accuracy: float) -> Verdict:
        paths = closed_loop(plant, method, policy, accuracy)
        return judge(plant, method, value, policy, paths, tolerance, optimal)

    if method.basis.accuracy < ROUGH and not is_transformed((plant, method, policy, tolerance)):
        rough = at(ROUGH)
        if rough.error > 100 * ROUGH:  # Finer simulation would show nothing new.
            return rough
    return at(method.basis.accuracy)
