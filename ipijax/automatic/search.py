"""The search for a good answer: refinement, room, and an admissible start, around the one loop."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from ..core.attempt import Attempt, attempt_evaluation, attempt_solve
from ..methods.base import Method, Policy
from ..problem.plant import Plant, constant_policy
from ..verdict.judge import closed_loop
from ..verdict.result import Code
from .challenge import is_unbounded
from .ladder import Rung, families
from .memory import TooLarge
from .planning import planned
from .room import along_paths, resuming, roomy, with_plan
from .survey import Survey

_MOST_MOVES = 3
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
                    attempt = self._climb(rung, best if best and _admissible(best) else None)
                except TooLarge:
                    if best is None:
                        raise
                    break
                if best is None and (hopeless := self._hopeless(attempt)):
                    return hopeless
                best = _better(best, attempt)
                errors.append(_error(attempt))
                # A family is left when it stalls. A value that is even in the state gains nothing
                # from some degrees, so a first poor step is forgiven if the error is still finite.
                if len(errors) > 1 and not errors[-1] < errors[max(len(errors) - 3, 0)] / (
                    1 if len(errors) == 2 else 4
                ):
                    break
        assert best is not None
        return best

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

    def _start(self, rung: Rung, guide: Attempt | None) -> Attempt:
        """Try ever more careful starts until one gives an admissible policy."""
        domain = self.plant.states if guide is None else roomy(self.plant, guide)
        method = planned(self.plant, self.method.replace(basis=rung.basis), self.scales, domain)
        if guide is not None:
            method = self._anchored(along_paths(self.plant, method, guide), guide)
        if not self.optimise:
            return self._stiffened(
                method,
                lambda m: attempt_evaluation(self.plant, m, self.policy, np.array(self.tolerance)),
            )
        best = None
        for start, policy in self._starts(method, guide):
            attempt = self._stiffened(
                start,
                lambda m, p=policy: attempt_solve(
                    self.plant, m, p, np.array(self.tolerance), None, self.report
                ),
            )
            best = attempt if best is None or not _admissible(best) else _better(best, attempt)
            assert attempt.run is not None
            # Weights that neither settled nor pass may have wandered; inertia steadies them.
            if _admissible(attempt) and (
                attempt.run.differentiable or _error(attempt) <= self.tolerance
            ):
                break
        assert best is not None
        return best

    def _starts(self, method: Method, guide: Attempt | None) -> Iterator[tuple[Method, Policy]]:
        """The plain iteration first, then with inertia, then with inertia that fades slowly."""
        inertia = 4 / method.time_scale
        if guide is not None:
            method = resuming(method, guide)
        yield method, self.policy
        neutral = constant_policy(self.scales.usual.centre, self.plant)
        policy = (
            neutral
            if eqx.tree_equal(*map(jax.tree.structure, (neutral, self.policy)))
            else self.policy
        )
        yield with_plan(method, inertia=inertia), policy
        if guide is None:
            rounds = 2 * method.plan.rounds
            yield (
                with_plan(method, inertia=4 * inertia, decay=np.array(0.85), rounds=rounds),
                policy,
            )

    def _stiffened(self, method: Method, run: Callable[..., Attempt]) -> Attempt:
        """Run again with an implicit solver if the explicit one ran out of steps."""
        attempt = run(method)
        if attempt.verdict.code == Code.UNDECIDED and not method.plan.stiff:
            return run(with_plan(method, stiff=True))
        return attempt

    def _unanchored(self, attempt: Attempt) -> bool:
        """Whether the value's level is pinned at a mere guess of where paths end."""
        return bool(self.plant.discount_rate == 0 and not attempt.method.plan.goal.found)

    def _anchored(self, method: Method, guide: Attempt) -> Method:
        if not self._unanchored(guide):
            return method
        paths = jax.device_get(closed_loop(self.plant, guide.method, guide.policy))
        end = paths.states[np.flatnonzero(paths.weights[:, 0])[-1] + 1, 0]
        action = np.asarray(guide.policy(end))
        return with_plan(method, goal=method.plan.goal._replace(state=end, action=action))


def _error(attempt: Attempt) -> float:
    return float(attempt.verdict.error)


def _admissible(attempt: Attempt) -> bool:
    return int(attempt.verdict.code) in _ADMISSIBLE


def _better(old: Attempt | None, new: Attempt) -> Attempt:
    """The attempt with less error; of two failures, the one that says more about the problem."""
    if old is None:
        return new
    return min(
        old, new, key=lambda a: (not _admissible(a), _error(a), a.verdict.code == Code.NUMERICAL)
    )
