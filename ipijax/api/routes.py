"""The two routes from logs to a controller, and the choice between them."""

import dataclasses
from collections.abc import Callable
from typing import cast

import jax
import numpy as np

from ipijax.api.identify import evidence_of
from ipijax.api.solution import Solution
from ipijax.logs.verdict import LogVerdict
from ipijax.models.choice import NEGLIGIBLE
from ipijax.models.evidence import MOST_WEIGHTS, Evidence
from ipijax.models.model import Model
from ipijax.models.trials import Trials
from ipijax.models.verdict import Ensemble, Tried, weigh
from ipijax.problem.episode import Episode
from ipijax.problem.problem import Problem
from ipijax.search.attempt import bench_of
from ipijax.search.progress import Progress
from ipijax.tracing.types import Scalar
from ipijax.verdict.judge import MOST_REGRET, USABLE
from ipijax.verdict.result import Code

#: Solves a problem from its model, or if logs are given from those alone.
Solver = Callable[[Problem, list[Episode] | None], Solution]

#: A regret on a model of the logs that is small beside what the model's own error may cost.
ENOUGH = MOST_REGRET / 2

# With the actions' effect this uncertain, even its sign is in doubt, and no design is worth making.
_MOST_COUPLING_ERROR = 0.6


def by_the_better_route(
    problem: Problem, data: list[Episode], solver: Solver, tolerance: Scalar, progress: Progress
) -> Solution:
    """The answer from a model of the logs, or from model-free policy iteration on them."""
    problem, evidence = evidence_of(problem, data)
    if evidence.weights > MOST_WEIGHTS:
        return solver(problem, data)
    model = evidence.model(problem.args, False, progress)
    # A coupling whose numbers are in doubt must not be taken as known.
    doubted = evidence.plant.dynamics is not None and len(evidence.plant.numbers) > 0
    blind = (
        dataclasses.replace(problem, dynamics=None, actions=evidence.plant.actions)
        if doubted
        else problem
    )
    if not isinstance(model, Model):
        free = solver(blind, data)
        return free if free.success else _refused(free, model, None)
    if not model.explains:
        free = dataclasses.replace(solver(blind, data), model=model)
        return free if free.success else _refused(free, Code.UNEXPLAINED, model)
    if not model.coupling_error < _MOST_COUPLING_ERROR:
        return _refused(solver(blind, data), Code.UNCERTAIN, model)

    designed = solver(model.stated_in(problem), None)
    if int(designed.verdict.code) not in USABLE:
        failed = _judged(designed, model, evidence, None, tolerance)
        # Where a model explains all of the logs, its failure is the plant's.
        if model.misfit >= NEGLIGIBLE and (free := solver(blind, data)).success:
            return dataclasses.replace(free, model=model)
        return failed
    loop = jax.device_get(designed.study).loop
    ensemble = Ensemble(Trials.of(model, loop, bench_of(loop.plant, designed.method)))
    with np.errstate(all="ignore"):
        tried = ensemble.best(designed.value, float(designed.error))
        outcome, based = tried.outcome, _judged(designed, model, evidence, tried, tolerance)
    progress.stage(f"ensemble: {outcome.losing:.0%} lose a start, error {tried.error:.2g}")
    # If the model explains the logs, the ensemble cannot show another policy to be better.
    optimal = designed.success and designed.regret <= ENOUGH
    if progress.expired or (optimal and model.misfit < NEGLIGIBLE):
        return based

    free = solver(blind, data)
    if free.success and (rival := ensemble.outcome(free.policy.single)).agreed:
        # The ensemble favours the policy that was made for it, by up to the model's misfit.
        allowance = model.misfit * outcome.cost * bool(cast(LogVerdict, free.verdict).exact)
        if not based.success or rival.mean_return + allowance > outcome.mean_return:
            return dataclasses.replace(free, model=model)
    return based


def _judged(
    designed: Solution, model: Model, evidence: Evidence, tried: Tried | None, tolerance: Scalar
) -> Solution:
    box, alone = evidence.plant.states, jax.device_get(designed.verdict)
    if tried and model.is_late:  # The model alone no longer says how this policy fares.
        policy = dataclasses.replace(designed.policy, single=tried.policy)
        designed = dataclasses.replace(designed, policy=policy, value=tried.value, study=None)
    return dataclasses.replace(
        designed,
        verdict=weigh(model, alone, tried, evidence.steps, box, tolerance),
        method=designed.method.with_plan(identified=True),
        tolerance=tolerance,
        model=model,
    )


def _refused(free: Solution, cause: Code, model: Model | None) -> Solution:
    """The model-free answer, failed for the reason that no model serves, which a user can mend."""
    verdict = dataclasses.replace(free.verdict, code=np.array(int(cause)))
    return dataclasses.replace(free, verdict=verdict, model=model)
