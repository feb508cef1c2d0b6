"""The search for a good answer: refinement, room, and an admissible start, around the one loop."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..bases import Network, Polynomials
from ..core.attempt import Attempt, attempt_evaluation, attempt_solve
from ..core.rounds import opening_inertia
from ..fitters.collocation import Collocation
from ..methods.base import Method, Policy
from ..problem.plant import Plant, constant_policy
from ..verdict.judge import closed_loop
from ..verdict.result import Code
from .challenge import is_unbounded
from .ladder import Rung, families
from .memory import TooLarge
from .planning import planned
from .room import along_paths, resuming, roomy
from .survey import Survey

_MOST_MOVES = 3
_UNTELLING = (Code.NUMERICAL, Code.UNDECIDED)
_ADMISSIBLE = (Code.SUCCESS, Code.INACCURATE)


@dataclasses.dataclass
class Search:
    """Climbs the ladder of bases until the error is small enough, and keeps the best attempt.

    Attributes:
        policy: The initial policy, or the one to evaluate.
        optimise: Whether to iterate, or to evaluate the policy once.
        report: Called after each round.
    """

    plant: Plant
    method: Method
    scales: Survey
    policy: Policy
    optimise: bool
    tolerance: float
    budget: float
    report: Callable[[], Any]

    def run(self) -> Attempt:
        best: Attempt | None = None
        shapes = self.method.replace(time_scale=1.0).complete(self.plant, self.scales.usual)
        ladder = families(
            shapes, self.plant.states, self.plant.actions.size, self.tolerance, self.budget
        )
        for position, family in enumerate(ladder):
            errors: list[float] = []
            for rung in family:
                fallback = position > 0 and any(self.plant.states.periodic)
                if best and _error(best) <= (self.tolerance if fallback else rung.enough):
                    break
                try:
                    attempt = self._climb(rung, best if best and _can_guide(best) else None)
                except TooLarge:
                    if best is None:
                        raise
                    break
                if best is None and (hopeless := self._hopeless(attempt)):
                    return hopeless
                best = _better(best, attempt)
                errors.append(_error(attempt))
                if position and not _admissible(attempt):
                    break
                # A family is left when it stalls, though one coarse step may gain little.
                # Action-dependent critics need more degrees before they hold any policy at all.
                patient = self.method.model_free and not _admissible(best)
                gained = len(errors) < 2 or errors[-1] < errors[-2] / (3 if len(errors) > 2 else 1)
                if not (gained or patient):
                    break
        assert best is not None
        return best if _admissible(best) or self.method.basis is None else self._guided(best)

    def _guided(self, failed: Attempt) -> Attempt:
        """Try the user's basis again from a quadratic's answer, which knows where paths go."""
        basis = self.method.basis
        coarse = isinstance(basis, Polynomials) and basis.degree <= 2
        if coarse or isinstance(basis, Network) or not self.optimise:
            return failed
        guide = self._climb(Rung(Polynomials(2), 0.0), None)
        return _better(failed, self._climb(Rung(basis, 0.0), guide) if _can_guide(guide) else None)

    def _hopeless(self, attempt: Attempt) -> Attempt | None:
        """The attempt with its final verdict, if no other basis could succeed."""
        if not self.optimise:
            return None if int(attempt.verdict.code) in (*_ADMISSIBLE, Code.NUMERICAL) else attempt
        if not is_unbounded(self.plant, self.scales):
            return None
        failed = (np.array(int(Code.UNBOUNDED)), np.array(np.inf))
        return attempt._replace(
            verdict=eqx.tree_at(lambda v: (v.code, v.error), attempt.verdict, failed)
        )

    def _climb(self, rung: Rung, guide: Attempt | None) -> Attempt:
        """The best attempt with one basis, moving its domain to where the paths go."""
        aim = min(self.tolerance / 10, 1e-6)
        if isinstance(rung.basis, Network):  # Its samples go where the paths go.
            return self._start(rung, None)
        best = self._start(rung, guide)
        for move in range(_MOST_MOVES):
            if not _admissible(best) or _error(best) <= aim:
                break
            if best.verdict.leaves < (0.01 if guide or move else 1e-9) and not self._unanchored(
                best
            ):
                break
            moved = self._start(rung, best)
            stalled = _error(moved) > 0.7 * _error(best)
            best = _better(best, moved)
            if stalled:
                break
        return best

    def _start(self, rung: Rung, guide: Attempt | None, monotone: bool = False) -> Attempt:
        """One basis on one domain."""
        domain = self.plant.states if guide is None else roomy(self.plant, guide)
        ridge = rung.ridge if self.method.ridge is None else self.method.ridge
        method = planned(
            self.plant,
            self.method.replace(basis=rung.basis, ridge=ridge),
            self.scales,
            domain,
            self.optimise,
            monotone,
        )
        if guide is not None:
            method = method.with_plan(stiff=guide.method.plan.stiff)
            method = self._anchored(along_paths(self.plant, method, guide), guide)
        attempt = self._attempt(method, guide)
        wandered = (
            attempt.run and not attempt.run.differentiable and _error(attempt) > self.tolerance
        )
        if wandered and type(method.plan.fitter) is Collocation:
            attempt = _better(attempt, self._start(rung, guide, monotone=True))
        if attempt.verdict.code == Code.UNDECIDED and not method.plan.stiff and not monotone:
            return self._attempt(method.with_plan(stiff=True), guide)
        return attempt

    def _attempt(self, method: Method, guide: Attempt | None) -> Attempt:
        """Try ever more careful starts until one gives an admissible policy."""
        tolerance, best = np.array(self.tolerance), None
        if not self.optimise:
            return attempt_evaluation(self.plant, method, self.policy, tolerance)
        for start, policy in self._starts(method, guide):
            attempt = attempt_solve(self.plant, start, policy, tolerance, None, self.report)
            best = _better(attempt, best)
            # Weights that neither settled nor pass may have wandered; inertia steadies them.
            settled = attempt.run is not None and attempt.run.differentiable
            if _admissible(attempt) and (settled or _error(attempt) <= self.tolerance):
                break
        assert best is not None
        return best

    def _starts(self, method: Method, guide: Attempt | None) -> Iterator[tuple[Method, Policy]]:
        """The plain iteration first, then with inertia, then with inertia that fades slowly."""
        inertia = opening_inertia(method.time_scale)
        if guide is not None:
            method = resuming(method, guide)
        yield method, self.policy
        if method.plan.fitter.scheduled:
            return
        neutral = constant_policy(self.scales.usual.centre, self.plant)
        policy = (
            neutral
            if eqx.tree_equal(*map(jax.tree.structure, (neutral, self.policy)))
            else self.policy
        )
        yield method.with_plan(inertia=inertia), policy
        if guide is None and not isinstance(method.plan.fitter, Collocation):
            rounds = 2 * method.plan.rounds
            yield (
                method.with_plan(inertia=4 * inertia, decay=np.array(0.85), rounds=rounds),
                policy,
            )

    def _unanchored(self, attempt: Attempt) -> bool:
        """Whether the value's level is pinned at a mere guess of where paths end."""
        return bool(self.plant.discount_rate == 0 and not attempt.method.plan.goal.found)

    def _anchored(self, method: Method, guide: Attempt) -> Method:
        if not self._unanchored(guide):
            return method
        paths = jax.device_get(closed_loop(self.plant, guide.method, guide.policy))
        end = paths.states[np.flatnonzero(paths.weights[:, 0])[-1] + 1, 0]
        action = np.asarray(guide.policy(end))
        return method.with_plan(goal=method.plan.goal._replace(state=end, action=action))


def _error(attempt: Attempt) -> float:
    return float(attempt.verdict.error)


def _admissible(attempt: Attempt) -> bool:
    return int(attempt.verdict.code) in _ADMISSIBLE


def _can_guide(attempt: Attempt) -> bool:
    return _admissible(attempt) and not isinstance(attempt.method.basis, Network)


def _better(first: Attempt | None, second: Attempt | None) -> Attempt:
    """The attempt with less error. Of two failures, the first that says anything of the problem."""
    return min(
        filter(None, (first, second)),
        key=lambda a: (not _admissible(a), _error(a), int(a.verdict.code) in _UNTELLING),
    )
