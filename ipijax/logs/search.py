"""Policy iteration on logs, for each fit in turn, until the logs bear one out."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from ..core.attempt import Attempt
from ..core.loop import iterate
from ..core.rounds import acting_policy
from ..improvement.policies import Either
from ..methods.action_dependent import ActionDependent
from ..methods.base import Method, Policy
from ..problem.plant import Plant
from ..verdict.result import Code
from .evidence import Probes, Residuals, evenness, measure
from .ladder import Rung, is_local, is_quadratic
from .planning import Setup, planned
from .steps import Steps
from .target import Target
from .verdict import LogVerdict, judge

# A richer fit replaces a simpler one only if it has less than this share of its error.
_BETTER = 0.8
# A fit that is preferred for another reason may have this many times the error.
_LENIENT = 1.5
# Errors below which no other window or weighting is tried, and no other boundary condition.
_GOOD, _PRECISE = 0.02, 2e-4
# Residuals of which the state explains less than this share gain nothing from a richer basis.
_FLAT = 0.1
_SETTLED = 1e-3
_ASTRAY = (Code.INFINITE_COST, Code.UNSETTLED, Code.NUMERICAL)
_IMPRECISE = (Code.UNCERTAIN, Code.UNEXPLAINED)
_STRETCHES = (2.0, 4.0, 8.0)
_REWEIGHTINGS = 2
# Up to this many features, a second run costs less than compiling the first.
_CHEAP = 100


@dataclasses.dataclass
class Search:
    """One request on one set of logs.

    Attributes:
        plant: The problem, without its drift.
        policy: The initial policy, or the one to evaluate.
        steps: All the usable steps.
        near: Those in or near the box.
        target: The reward's peak.
        tolerance: The greatest error that counts as a success.
        report: Called after each round.
    """

    plant: Plant
    policy: Policy
    steps: Steps
    near: Steps
    target: Target
    tolerance: float
    report: Callable[[], Any]

    def best(self, method: Method, rungs: list[Rung], rounds: int | None) -> Attempt:
        """Climb the ladder, and drop an assumption if the outcome speaks against it."""
        best = self._climb(method, rungs, rounds)
        if _verdict(best).bent and isinstance(method, ActionDependent):
            # A quadratic has no room for terms that bend in the action and vary with the state.
            richer = [rung for rung in rungs if not is_quadratic(rung.basis)] or rungs
            other = self._climb(method, [rung._replace(affine=False) for rung in richer], rounds)
            if _improves(other, best) or _verdict(best).misfit > 0.05:
                best = other
        return best

    def attempt(self, method: Method, rung: Rung, rounds: int | None) -> Attempt:
        """One fit, repeated with the weights that its residuals call for."""
        steps, same = self.steps if rung.everywhere else self.near, np.ones(())

        def plan(trust: np.ndarray, balance: np.ndarray) -> Setup:
            return planned(self.plant, method, steps, rung, self.target, trust, balance)

        setup = plan(same, same)
        moved = setup.excitation
        if not (moved.states and moved.actions and moved.determined):
            return self._run(setup, 1 if rounds is None else rounds)[0]
        attempt, residuals, probes = self._run(setup, rounds)
        verdict = _verdict(attempt)
        if verdict.exact:
            noisy = verdict.code == Code.SUCCESS and verdict.error > _PRECISE / 10
            if not (noisy and is_quadratic(rung.basis) and setup.method.basis.count <= _CHEAP):
                return attempt
            even = self._run(plan(same, evenness(self.plant, setup, probes)), rounds)[0]
            return even if _verdict(even).exact and _improves(even, attempt, _LENIENT) else attempt
        # Outliers, such as pushes that were not logged, lose weight. A local basis is excepted:
        # it would give up the places that it fits worst.
        for _round in range(0 if is_local(rung.basis) else _REWEIGHTINGS):
            verdict = _verdict(attempt)
            if (
                not _GOOD < verdict.error < np.inf
                or verdict.code == Code.UNCOVERED
                or verdict.distant
            ):
                break
            attempt, residuals, _ = self._run(plan(residuals.trust, same), rounds)
        return attempt

    def _started(self, method: Method, rung: Rung, rounds: int | None) -> Attempt:
        """Start with inertia; if that leads to no admissible policy, rely on the initial one."""
        eased = self.attempt(method, rung, rounds)
        if rounds is not None or _code(eased) not in _ASTRAY:
            return eased
        plain = self.attempt(method, rung._replace(inertia=False), rounds)
        return eased if _code(plain) in _ASTRAY else plain

    def _climb(self, method: Method, rungs: list[Rung], rounds: int | None) -> Attempt:
        best, stretch = None, 1.0
        for rung in rungs:
            attempt, found = self._stretched(method, rung._replace(stretch=stretch), rounds)
            verdict, quadratic = _verdict(attempt), is_quadratic(rung.basis)
            stretch = stretch if rung.everywhere else found
            if best is None or _improves(attempt, best) or _is_distant(best):
                best = attempt
            elif _code(best) == Code.SUCCESS and not verdict.misfit < _verdict(best).misfit:
                break
            if verdict.code == Code.SUCCESS:
                if verdict.exact or (
                    verdict.curve < _FLAT if quadratic else verdict.error < _GOOD / 4
                ):
                    break
            elif (
                quadratic
                and verdict.exact
                or verdict.code in (Code.UNEXCITED, Code.TOO_LITTLE_DATA)
                and not rung.everywhere
            ):
                break
        assert best is not None
        return best

    def _stretched(self, method: Method, rung: Rung, rounds: int | None) -> tuple[Attempt, float]:
        """Lengthen the windows while that helps: they average out chatter and disturbances."""
        best, stretch = self._pinned(method, rung, rounds), rung.stretch
        if method.window is not None or not is_quadratic(rung.basis):
            return best, stretch
        for factor in _STRETCHES:
            verdict = _verdict(best)
            if verdict.code == Code.SUCCESS and verdict.error < _GOOD:
                break
            if verdict.code == Code.UNCOVERED or _is_distant(best):
                break
            if best.method.window >= best.method.plan.longest:
                break
            longer = self._pinned(method, rung._replace(stretch=factor), rounds)
            # Short windows are biased under feedback, which shows in the misfit.
            margin = _LENIENT if _verdict(longer).misfit < verdict.misfit else _BETTER
            if _improves(longer, best, margin):
                best, stretch = longer, factor
            elif verdict.code == Code.SUCCESS or longer.method.window >= longer.method.plan.longest:
                break
        return best, stretch

    def _pinned(self, method: Method, rung: Rung, rounds: int | None) -> Attempt:
        """With a discount the reward's peak need not be a rest point; if it is, that helps."""
        free = self._started(method, rung, rounds)
        peaked = self.target.concave and self.target.isolated
        if self.plant.discount_rate == 0 or not peaked or is_local(rung.basis) or rounds == 0:
            return free
        if _code(free) == Code.SUCCESS and _verdict(free).error < _PRECISE:
            return free
        resting = self._started(method, rung._replace(rests=True), rounds)
        fits = not _verdict(resting).residual > 1.25 * _verdict(free).residual
        return resting if fits and _improves(resting, free, _LENIENT) else free

    def _run(self, setup: Setup, rounds: int | None) -> tuple[Attempt, Residuals, Probes]:
        plant, method, initial = self.plant, setup.method, self.policy
        if rounds is not None:
            whole_steps = dataclasses.replace(method.plan.fitter, damping=np.zeros(()))
            method = method.with_plan(fitter=whole_steps)
        run = iterate(plant, method, initial, 1 if rounds == 0 else rounds, self.report)
        acting = cast(Either, acting_policy(plant, method, initial, run.evaluated))
        evaluated = acting.first if acting.use_first else acting.second
        settled = bool(run.changes[-1] < _SETTLED and run.rounds < method.plan.rounds)
        with np.errstate(all="ignore"):
            evidence = measure(plant, setup, evaluated, run.critic, rounds != 0)
            verdict: Any = judge(
                plant, setup, self.target, evidence, rounds is not None or settled, self.tolerance
            )
        value = method.value(run.critic, evaluated)
        if rounds == 0:
            return Attempt(method, initial, run.critic, value, initial, verdict, None), *evidence
        improved = method.policy(run.weights, plant.seen_by(method.model_free))
        return Attempt(method, initial, run.critic, value, improved, verdict, run), *evidence


def _verdict(attempt: Attempt) -> LogVerdict:
    return cast(LogVerdict, attempt.verdict)


def _code(attempt: Attempt) -> Code:
    return Code(int(attempt.verdict.code))


def _is_distant(attempt: Attempt) -> bool:
    """Whether it failed because the basis cannot fit the steps that are far from the box."""
    return bool(_verdict(attempt).distant)


def _improves(new: Attempt, old: Attempt, margin: float = _BETTER) -> bool:
    if (_code(new) == Code.SUCCESS) != (_code(old) == Code.SUCCESS):
        return _code(new) == Code.SUCCESS
    if (_code(new) == Code.INFINITE_COST) != (_code(old) == Code.INFINITE_COST):
        # The error of a value that is no return says nothing, however small.
        return _code(old) == Code.INFINITE_COST and _code(new) in _IMPRECISE
    return bool(new.verdict.error < margin * old.verdict.error or np.isnan(old.verdict.error))
