"""Policy iteration on logs: try the bases in turn, and keep the one that the logs bear out."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from ..arrays import chunked_map
from ..automatic.room import with_plan
from ..checks import is_transformed
from ..core.attempt import Attempt
from ..core.loop import iterate
from ..core.rounds import acting_policy
from ..improvement.policies import Either
from ..methods import IAPI, ICPI, IEPI, Method
from ..methods.action_dependent import ActionDependent
from ..methods.base import OffPolicy, Policy
from ..problem.plant import Plant
from ..report import numbers
from ..verdict.result import MESSAGES, Code
from .actions import action_range
from .evidence import measure
from .ladder import Rung, ladder, neighbourhood
from .planning import LoggedPlan, Setup, planned
from .steps import Steps, read_steps, without_instants
from .target import Target, find_target
from .verdict import LogVerdict, judge

# A richer fit replaces a simpler one only if it has less than this share of its error.
_BETTER = 0.8
_SETTLED = 1e-3


def default_method(plant: Plant) -> Method:
    """The method that uses the most of what is known."""
    if plant.coupling is not None:
        return IEPI()
    return IAPI() if plant.penalty is None else ICPI()


def learn(
    plant: Plant,
    method: Method,
    policy: Policy,
    data: Any,
    tolerance: Any,
    budget: float,
    rounds: int | None,
    report: Callable[[], Any],
) -> Attempt:
    """Make ``rounds`` plain rounds on the logs: ``None`` to converge, 0 to evaluate the policy."""
    _refuse(plant, method, (policy, tolerance))
    plant = jax.device_get(dataclasses.replace(plant, dynamics=None))
    steps = _rewarded(plant, read_steps(data, plant.states, plant.actions.size))
    near = without_instants(steps.select(steps.within(neighbourhood(plant.states))))
    near = near if len(near.dt) else steps
    target = find_target(plant, near, action_range(plant, IEPI(), near, True))
    learner = _Learner(plant, policy, steps, near, target, float(tolerance), report)

    plan = method.plan
    if isinstance(plan, LoggedPlan):
        rungs = [Rung(method.basis, plan.everywhere, plan.affine)]
    else:
        rungs = ladder(method.basis, plant.states, plant.actions.size, len(near.dt), budget)
    method = dataclasses.replace(jax.device_get(method), plan=None)
    if rounds is None or rounds == 0 or method.basis is not None:
        return learner.climb(method, rungs, rounds, not isinstance(plan, LoggedPlan))
    return learn(
        plant,
        learner.climb(method, rungs, None, True).method,
        policy,
        data,
        tolerance,
        budget,
        rounds,
        report,
    )


@dataclasses.dataclass
class _Learner:
    plant: Plant
    policy: Policy
    steps: Steps
    near: Steps
    target: Target
    tolerance: float
    report: Callable[[], Any]

    def climb(self, method: Method, rungs: list[Rung], rounds: int | None, free: bool) -> Attempt:
        """The best attempt. With ``free``, the plant may turn out not to be affine."""
        best, previous = None, None
        for rung in rungs:
            if previous and previous.basis == rung.basis and self.near is self.steps:
                continue
            attempt, previous = self.attempt(method, rung, rounds), rung
            verdict = _verdict(attempt)
            if best is None or _improves(verdict, _verdict(best)):
                best = attempt
            elif _verdict(best).code == Code.SUCCESS and verdict.misfit > _verdict(best).misfit:
                break
            if verdict.exact and (rung.everywhere or verdict.code == Code.SUCCESS):
                break
            if verdict.code in (Code.UNEXCITED, Code.TOO_LITTLE_DATA) and not rung.everywhere:
                break
        assert best is not None
        if free and _verdict(best).bent and isinstance(method, ActionDependent):
            bending = [rung._replace(affine=False) for rung in rungs]
            other = self.climb(method, bending, rounds, False)
            if _improves(_verdict(other), _verdict(best)) or _verdict(best).misfit > 0.05:
                return other
        return best

    def attempt(self, method: Method, rung: Rung, rounds: int | None) -> Attempt:
        steps = self.steps if rung.everywhere else self.near
        setup = planned(self.plant, method, steps, rung, self.target)
        if rounds is not None:
            fitter = setup.method.plan.fitter.with_(damping=np.zeros(()))
            return self.run(setup._replace(method=with_plan(setup.method, fitter=fitter)), rounds)
        moved = setup.excitation
        if not (moved.states and moved.actions and moved.determined):
            return self.run(setup, 1)
        return self.run(setup, None)

    def run(self, setup: Setup, rounds: int | None) -> Attempt:
        plant, method, initial = self.plant, setup.method, self.policy
        run = iterate(
            plant, method, initial, max(rounds, 1) if rounds is not None else None, self.report
        )
        improved = method.policy(run.weights, plant.seen_by(method.model_free))
        acting = acting_policy(plant, method, initial, run.evaluated)
        assert isinstance(acting, Either)
        evaluated = acting.first if acting.use_first else acting.second
        settled = rounds is not None or (
            run.changes[-1] < _SETTLED and run.count < method.plan.rounds
        )
        with np.errstate(all="ignore"):
            evidence = measure(plant, setup, evaluated, run.critic, rounds != 0)
            verdict = judge(plant, setup, self.target, evidence, bool(settled), self.tolerance)
        value = method.value(run.critic, evaluated)
        if rounds == 0:
            return Attempt(method, initial, run.critic, value, initial, cast(Any, verdict), None)
        return Attempt(method, initial, run.critic, value, improved, cast(Any, verdict), run)


def _verdict(attempt: Attempt) -> LogVerdict:
    return cast(LogVerdict, attempt.verdict)


def _improves(new: LogVerdict, old: LogVerdict) -> bool:
    if (new.code == Code.SUCCESS) != (old.code == Code.SUCCESS):
        return bool(new.code == Code.SUCCESS)
    return bool(new.error < _BETTER * old.error or np.isnan(old.error))


def _refuse(plant: Plant, method: Method, rest: Any) -> None:
    if is_transformed((plant, method, rest)):
        raise ValueError(
            "Learning from logs needs concrete numbers, which jit, grad and vmap hide. Call it "
            "outside the transform; the policy and the value that it returns work under any."
        )
    if not isinstance(method, OffPolicy):
        raise ValueError(
            f"{method.name} is on-policy: it needs fresh paths of each policy, which logs cannot "
            "give. Use an off-policy method: ICPI, IAPI or IQPI, or IEPI if the coupling is known."
        )
    if plant.coupling is None and not method.model_free:
        raise ValueError(
            f"{method.name} needs the coupling, but dynamics is None. Give it as "
            "ControlAffine(None, coupling) or Decomposed(None, coupling), or use a model-free "
            "method: ICPI, IAPI or IQPI."
        )


def _rewarded(plant: Plant, steps: Steps) -> Steps:
    """Leave out the steps beyond the boxes at which the reward is not defined."""
    finite = np.asarray(_finite(plant, steps.x, steps.u))
    feasible = ((steps.u >= plant.actions.low) & (steps.u <= plant.actions.high)).all(axis=(1, 2))
    faulty = ~finite & (steps.within(plant.states) & feasible | ~finite.any())
    if faulty.mean() > 0.01:
        k = np.argmax(faulty)
        place = f" One such point is x = {numbers(steps.x[k, 0])}, u = {numbers(steps.u[k, 0])}."
        raise ValueError(MESSAGES[Code.REWARD_NOT_FINITE] + place)
    return without_instants(steps.select(finite))


@jax.jit
def _finite(plant: Plant, x: Array, u: Array) -> Array:
    return jax.numpy.isfinite(chunked_map(jax.vmap(plant.reward), x, u)).all(axis=1)
