"""Policy iteration on logs, for each fit in turn, until the logs bear one out."""

import dataclasses
import functools
from collections.abc import Callable
from typing import cast

import numpy as np

from ipijax.interfaces.method import Method
from ipijax.logs.evidence import Probes, Residuals, evenness, measure
from ipijax.logs.freedom import Measured
from ipijax.logs.levels import Level, is_quadratic
from ipijax.logs.planning import Setup, plan_of, planned_for_logs
from ipijax.logs.steps import Steps
from ipijax.logs.target import Target
from ipijax.logs.verdict import LogVerdict, judge
from ipijax.problem.plant import Plant
from ipijax.search.attempt import Attempt, Judge, Task
from ipijax.search.attempt import attempt as attempted
from ipijax.tracing.types import (
    Policy,
)
from ipijax.verdict.result import Code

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
_WINDOW_FACTORS = (2.0, 4.0, 8.0)
_REWEIGHTINGS = 2
# Up to this many features, a second run costs less than compiling the first.
_CHEAP = 100


@dataclasses.dataclass
class HeldOut(Judge):
    """Judges a fit on the blocks of the logs that were left out of it."""

    setup: Setup
    target: Target

    def __call__(self, task: Task, found: Attempt) -> Attempt:
        plant, run, settled = task.plant, found.run, True
        if run and task.rounds is None:
            settled = bool(run.changes[-1] < _SETTLED and run.rounds < found.method.plan.rounds)
        with np.errstate(all="ignore"):
            evidence = measure(plant, self.setup, found.evaluated, found.critic, run is not None)
            verdict = judge(
                plant, self.setup, self.target, evidence, settled, float(task.tolerance)
            )
        return found._replace(verdict=verdict, held_out=evidence)


@dataclasses.dataclass
class LogSearch:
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
    report: Callable[[], bool]

    @functools.cached_property
    def nearby(self) -> Measured:
        return Measured(self.near, self.plant.states)

    @functools.cached_property
    def _all(self) -> Measured:
        return self.nearby if self.near is self.steps else Measured(self.steps, self.plant.states)

    def best(self, method: Method, levels: list[Level], rounds: int | None) -> Attempt:
        """Try each level, and drop an assumption if the outcome speaks against it."""
        best = self._climb(method, levels, rounds)
        if _verdict(best).bent and method.fits_actions:
            # A quadratic has no room for terms that bend in the action and vary with the state.
            richer = [level for level in levels if not is_quadratic(level.basis)] or levels
            other = self._climb(method, [level._replace(affine=False) for level in richer], rounds)
            if _improves(other, best) or _verdict(best).misfit > 0.05:
                best = other
        return best

    def attempt(self, method: Method, level: Level, rounds: int | None) -> Attempt:
        """One fit, repeated with the weights that its residuals call for."""
        logged, same = self._all if level.everywhere else self.nearby, np.ones(())
        longest = self.nearby.freedom.longest_window

        def plan(trust: np.ndarray, balance: np.ndarray) -> Setup:
            return planned_for_logs(
                self.plant, method, logged, level, self.target, trust, balance, longest
            )

        setup = plan(same, same)
        moved = setup.excitation
        if not (moved.states and moved.actions and moved.determined):
            return self._run(setup, 1 if rounds is None else rounds)[0]
        attempt, residuals, probes = self._run(setup, rounds)
        verdict = _verdict(attempt)
        if verdict.exact:
            noisy = verdict.code == Code.SUCCESS and verdict.error > _PRECISE / 10
            if not (noisy and is_quadratic(level.basis) and setup.method.basis.count <= _CHEAP):
                return attempt
            even = self._run(plan(same, evenness(self.plant, setup, probes)), rounds)[0]
            return even if _verdict(even).exact and _improves(even, attempt, _LENIENT) else attempt
        # Outliers, such as pushes that were not logged, lose weight. A local basis is excepted:
        # it would give up the places that it fits worst.
        for _round in range(0 if level.basis.local else _REWEIGHTINGS):
            verdict = _verdict(attempt)
            if (
                not _GOOD < verdict.error < np.inf
                or verdict.code == Code.UNCOVERED
                or verdict.distant
            ):
                break
            attempt, residuals, _ = self._run(plan(residuals.trust, same), rounds)
        return attempt

    def _started(self, method: Method, level: Level, rounds: int | None) -> Attempt:
        """Start with continuation; if that gives no admissible policy, rely on the initial one."""
        eased = self.attempt(method, level, rounds)
        if rounds is not None or _code(eased) not in _ASTRAY:
            return eased
        plain = self.attempt(method, level._replace(continuation=False), rounds)
        return eased if _code(plain) in _ASTRAY else plain

    def _climb(self, method: Method, levels: list[Level], rounds: int | None) -> Attempt:
        best, chosen = None, 1.0
        for level in levels:
            attempt, found = self._lengthened(method, level._replace(window_factor=chosen), rounds)
            verdict, quadratic = _verdict(attempt), is_quadratic(level.basis)
            chosen = chosen if level.everywhere else found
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
                and not level.everywhere
            ):
                break
        assert best is not None
        return best

    def _lengthened(
        self, method: Method, level: Level, rounds: int | None
    ) -> tuple[Attempt, float]:
        """Lengthen the windows while that helps: they average out chatter and disturbances."""
        best, chosen = self._pinned(method, level, rounds), level.window_factor
        if method.window is not None or not is_quadratic(level.basis):
            return best, chosen
        for factor in _WINDOW_FACTORS:
            verdict = _verdict(best)
            if verdict.code == Code.SUCCESS and verdict.error < _GOOD:
                break
            if verdict.code == Code.UNCOVERED or _is_distant(best):
                break
            if best.method.window >= plan_of(best.method).longest:
                break
            longer = self._pinned(method, level._replace(window_factor=factor), rounds)
            # Short windows are biased under feedback, which shows in the misfit.
            margin = _LENIENT if _verdict(longer).misfit < verdict.misfit else _BETTER
            if _improves(longer, best, margin):
                best, chosen = longer, factor
            elif (
                verdict.code == Code.SUCCESS
                or longer.method.window >= plan_of(longer.method).longest
            ):
                break
        return best, chosen

    def _pinned(self, method: Method, level: Level, rounds: int | None) -> Attempt:
        """With a discount the reward's peak need not be a rest point; if it is, that helps."""
        free = self._started(method, level, rounds)
        peaked = self.target.concave and self.target.isolated
        if self.plant.discount_rate == 0 or not peaked or level.basis.local or rounds == 0:
            return free
        if _code(free) == Code.SUCCESS and _verdict(free).error < _PRECISE:
            return free
        resting = self._started(method, level._replace(rests=True), rounds)
        fits = not _verdict(resting).residual > 1.25 * _verdict(free).residual
        return resting if fits and _improves(resting, free, _LENIENT) else free

    def _run(self, setup: Setup, rounds: int | None) -> tuple[Attempt, Residuals, Probes]:
        plant, method, initial = self.plant, setup.method, self.policy
        if rounds is not None:
            whole_steps = dataclasses.replace(plan_of(method).fitter, damping=np.zeros(()))
            method = method.with_plan(fitter=whole_steps)
        judge = HeldOut(setup._replace(method=method), self.target)
        task = Task(plant, initial, np.array(self.tolerance), rounds, self.report, judge=judge)
        found = attempted(task, method, initial)
        return found, found.held_out[0], found.held_out[1]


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
