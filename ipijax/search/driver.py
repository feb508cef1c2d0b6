"""The search: propose candidates, cheapest first, and keep the best closed loop."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from ipijax.critics import Polynomials
from ipijax.critics.improvement.regulated import WIDE_HANDOVER, unregulated
from ipijax.flow.paths import Paths
from ipijax.interfaces.method import Method
from ipijax.problem.regulator import RiccatiValue
from ipijax.search.attempt import (
    Attempt,
    Task,
    baselines,
    contested,
    judged,
    with_edge_searched,
)
from ipijax.search.candidates import Candidates, on_host
from ipijax.search.horizons import looking_ahead, watched
from ipijax.search.levels import Family, Level, families
from ipijax.search.memory import TooLarge
from ipijax.search.progress import Progress
from ipijax.search.standings import Standings, admissible, error, misfit, rejected
from ipijax.search.survey import Survey
from ipijax.search.unbounded import is_unbounded
from ipijax.verdict.bench import Bench
from ipijax.verdict.judge import MOST_REGRET
from ipijax.verdict.result import Code


class Search:
    """Tries families of bases until rivals gain little, and returns the best that was seen."""

    def __init__(
        self, task: Task, method: Method, scales: Survey, budget: float, progress: Progress
    ):
        self._task, self._method, self._scales = task, method, scales
        self._budget, self._progress = budget, progress
        self._standings = Standings(
            by_return=task.regulator is not None,
            count=Bench.of(task.plant, scales).count,
            uneven=task.plant.ending is not None,
        )
        self._candidates = Candidates(task, method, scales, self._standings, progress)
        self._baselines: tuple[Paths, Paths | None] | None = None
        self._contested: list[tuple[Attempt, Any]] = []
        self._passed: Attempt | None = None

    def run(self, converged_only: bool) -> Attempt:
        """The best attempt. ``converged_only`` allows bases whose rounds are not the paper's."""
        task, best = self._task, None
        shapes = self._method.replace(time_scale=1.0).complete(
            task.plant, self._scales.action_range
        )
        for family in families(
            shapes, task, float(self._scales.slow_time), self._budget, converged_only
        ):
            best = self._refined(family, best)
            if self._hopeless(best) or self._progress.expired:
                cut_short = self._progress.expired
                best = self._unbounded_verdict(best) if self._unbounded else self._finished(best)
                return best._replace(method=best.method.with_plan(cut_short=cut_short))
        assert best is not None
        if not admissible(best) and self._method.basis is not None:
            best = self._guided(best)
        return self._finished(best)

    def _refined(self, family: Family, best: Attempt | None) -> Attempt:
        """The best of the earlier attempts and this family's, which is left when it stalls."""
        errors: list[float] = []
        regrets: list[float] = []
        for level in family.levels:
            if level.rounds:
                level = level._replace(regret=max(level.regret, self._task.enough))
            if best and self._progress.expired:
                break
            if best and admissible(best) and error(best) <= level.error:
                if self._task.regulator is None or level.regret == np.inf:
                    break
                best = self._contest(best)
                if best.verdict.regret > level.regret and self._task.plant.constraints:
                    bolder = self._candidates.nearer_to_edges()
                    best = self._contest(self._standings.better(best, bolder))
                if best.verdict.regret <= level.regret:
                    best = self._with_regret(best)
                regrets.append(float(best.verdict.regret))
                if not rejected(best) and (
                    regrets[-1] <= level.regret or family.levels_off(regrets)
                ):
                    break
            guides = best and admissible(best) and best.method.basis.linear
            try:
                found = self._candidates.make(level, best if guides else None)
            except TooLarge:
                if best is None:
                    raise
                break
            best = self._standings.better(best, found)
            errors.append(error(found))
            if self._hopeless(best) or family.stalls(errors):
                break
        assert best is not None
        return best

    def _guided(self, failed: Attempt) -> Attempt:
        """Try the user's basis again from a quadratic's answer, which knows where paths go."""
        basis = self._method.basis
        coarse = basis.polynomial_degree <= 2
        if coarse or failed.method.plan.fitter.incremental or self._task.rounds == 0:
            return failed
        guide = self._candidates.make(Level(Polynomials(2)), None)
        again = self._candidates.make(Level(basis), guide) if admissible(guide) else None
        return self._standings.better(failed, again)

    def _hopeless(self, found: Attempt) -> bool:
        """Whether no other basis could succeed."""
        code = found.verdict.code
        if code == Code.INFEASIBLE or (code == Code.UNREACHED and not found.verdict.arrives > 0.5):
            return True
        if self._task.rounds == 0:
            return not admissible(found) and code != Code.NUMERICAL
        return self._unbounded

    def _unbounded_verdict(self, found: Attempt) -> Attempt:
        failed = {"code": np.array(int(Code.UNBOUNDED)), "error": np.array(np.inf)}
        return found._replace(verdict=dataclasses.replace(found.verdict, **failed))

    @functools.cached_property
    def _unbounded(self) -> bool:
        task = self._task
        return task.rounds != 0 and not task.plant.timed and is_unbounded(task.plant, self._scales)

    def _rivals(self, found: Attempt) -> tuple[Paths, Paths | None]:
        if self._baselines is None:
            self._baselines = jax.device_get(baselines(self._task, found))
            for paths in filter(None, self._baselines):
                self._standings.returns = np.maximum(self._standings.returns, paths.returns)
        return self._baselines

    def _with_regret(self, found: Attempt) -> Attempt:
        """The attempt after its contest, with LQR given more or less say if that mends its rest."""
        best = found = self._contest(found)
        policy, plan = found.policy, found.method.plan
        if policy.regulator.exists and plan.handover is None and plan.stand_in is None:
            for radius in (WIDE_HANDOVER, float(policy.radius) / 8):
                if not admissible(best) or best.verdict.local_regret <= MOST_REGRET / 2:
                    break
                other = found._replace(
                    method=found.method.with_plan(handover=np.array(radius)),
                    policy=dataclasses.replace(
                        policy, radius=np.minimum(radius, policy.regulator.reach)
                    ),
                    paths=None,
                )
                other = self._contest(on_host(judged(self._task, other)))
                best = min(best, other, key=lambda a: max(a.verdict.regret, a.verdict.local_regret))
        return best

    def _contest(self, found: Attempt) -> Attempt:
        """The attempt after its contest with the rivals, the other candidates among them."""
        lqr, known = self._rivals(found)[0], self._standings.returns
        if any(found is seen and known is then for seen, then in self._contested):
            return found
        found = on_host(contested(self._task, found, lqr.returns, known))
        verdict = found.verdict
        self._contested = [*self._contested[-2:], (found, known)]
        self._passed = self._passed if rejected(found) or not admissible(found) else found
        regrets = f"regret {verdict.regret:.2g}, and {verdict.local_regret:.2g} near rest"
        self._progress.stage(f"rivals: {regrets}")
        return found

    def _finished(self, best: Attempt) -> Attempt:
        """The answer: the best closed loop of all, with a true value and its whole verdict."""
        automatic = self._method.basis is None
        if self._task.regulator is not None:
            best = self._with_regret(self._no_worse_than_baselines(best) if automatic else best)
        if rejected(best) and self._passed is not None:
            # One that earns a little less may have no fault.
            other = self._with_regret(self._no_worse_than_baselines(self._passed))
            best = best if rejected(other) else other
        task, constrained = self._task, self._task.plant.constraints is not None
        # Near a constraint the critic holds the barrier's cost, which the value must not.
        rough = misfit(best) > task.tolerance and (automatic or best.method.plan.fitter.incremental)
        # Where a run ends, a few doomed starts can make the range vast and any error look small.
        ends = automatic and task.plant.ending is not None and not task.plant.has_quadratic_value
        borrowed = best.method.plan.stand_in is not None  # The critic is another policy's.
        if admissible(best) and (rough or constrained or ends or borrowed):
            best = looking_ahead(task, best, self._progress)
        return with_edge_searched(task, watched(task.plant, best)) if constrained else best

    def _no_worse_than_baselines(self, best: Attempt) -> Attempt:
        """Clipped LQR or the initial policy in the attempt's place, if it earns more."""
        task = self._task
        assert task.regulator is not None
        policies: Any = (
            best.policy.alone(),
            task.policy and unregulated(task.policy, task.regulator),
        )
        for name, policy, paths in zip(
            ("LQR", "initial policy"), policies, self._rivals(best), strict=True
        ):
            if paths is None or not paths.admissible:
                continue
            if self._standings.beats(paths, best):
                self._progress.stage(f"the {name} earns more than any fit")
                method = best.method.with_plan(stand_in=name)
                best = best._replace(
                    method=method,
                    policy=policy,
                    paths=paths,
                    value=best.value
                    if error(best) <= task.tolerance
                    else RiccatiValue(task.regulator),
                )
                best = on_host(judged(task, best))
        return best
