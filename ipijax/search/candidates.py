"""Making one candidate: a basis, on a domain that holds its paths, from a start that works."""

import dataclasses
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any, cast

import jax
import numpy as np

from ipijax.core.rounds import first_continuation
from ipijax.critics import Grid
from ipijax.interfaces.method import Method
from ipijax.search.attempt import Attempt, Task, attempt, concluded
from ipijax.search.domain import along_paths, resuming, visited_states, watching, widened_domain
from ipijax.search.grading import close_to_edges, graded, grid_domain, is_thin, shared_out
from ipijax.search.levels import Level, scouting_grid
from ipijax.search.planning import planned
from ipijax.search.progress import Progress
from ipijax.search.retabling import AsIfOn
from ipijax.search.schemes import SCHEMES, Scheme, scheme_of
from ipijax.search.standings import Standings, admissible, error
from ipijax.search.survey import Survey
from ipijax.tracing.types import (
    Policy,
    States,
)
from ipijax.verdict.result import Code

_MOST_MOVES = 3
# Paths are seen only now and then, and a network has learned from states well around them.
_SPARE = 0.5
# Margin is given up only for this share of the mean cost, a tenth of the regret that is allowed.
_WORTH = 3e-3


def on_host(found: Attempt) -> Attempt:
    """The attempt with its evidence fetched, for the search to read."""
    return found._replace(verdict=jax.device_get(found.verdict), paths=jax.device_get(found.paths))


@dataclasses.dataclass
class Candidates:
    """Makes attempts, and enters each in the standings.

    Attributes:
        scout: The last attempt on a grid, whose paths and value lead the next one.
        learner: The method with which the last network would go on learning.
        caution: The least share of the first back-off that has paid so far.
    """

    task: Task
    method: Method
    scales: Survey
    standings: Standings
    progress: Progress
    scout: Attempt | None = None
    learner: Method | None = None
    caution: float = 1.0

    def make(self, level: Level, guide: Attempt | None) -> Attempt:
        """The best attempt with one basis."""
        scheme = scheme_of(level.basis, self.method, self.scales)
        if scheme.scouts:
            return self._on_grid(cast(Grid, level.basis))
        if scheme.roams:
            return self._trained(level)
        best, aim = self._on_domain(level, guide), min(self.task.tolerance / 10, 1e-6)
        for move in range(_MOST_MOVES * level.basis.linear):
            confined = best.verdict.leaves < (0.01 if guide or move else 1e-9)
            if not admissible(best) or error(best) <= aim or self.progress.expired:
                break
            if (move and error(best) > level.hopeless) or (confined and not self._unanchored(best)):
                break
            moved = self._on_domain(level, best)
            stalled = error(moved) > 0.7 * error(best)
            best = self.standings.better(best, moved)
            if stalled:
                break
        return best

    def _trained(self, level: Level) -> Attempt:
        """A network's samples go where its paths go, so its domain is known only afterwards."""
        plant, optimise = self.task.plant, self.task.rounds != 0
        if level.rounds and self.learner:
            method = self.learner.with_plan(fitter=self.learner.plan.fitter.continued(level.rounds))
        else:
            method = self.method.replace(basis=level.basis)
            method = planned(plant, method, self.scales, plant.states, optimise)
        found = self._run(method, self._initial)
        if found.run is None or method.plan.source.evaluates:
            return found
        sound = found.verdict.code != Code.NUMERICAL
        self.learner = method.with_plan(start=found.run.weights) if sound else None
        if not admissible(found):
            self.learner = self.learner and watching(self.learner, found)
            return found
        method = method.with_plan(domain=widened_domain(plant, found, _SPARE))
        return on_host(concluded(self.task, method, found.initial, found.run))

    def _on_grid(self, grid: Grid) -> Attempt:
        """A coarse grid first looks far beyond the box, for better rests and for where paths go."""
        automatic, coarse = self.method.basis is None, None
        if self.scout is None:
            plant = self.task.plant
            alike = automatic and plant.states.size in Grid.sizes and not is_thin(plant)
            task = self.task._replace(judge=AsIfOn(grid)) if alike else self.task
            coarse = dataclasses.replace(self, task=task)._next_grid(
                scouting_grid(grid, plant.states.size)
            )
            self.scout = coarse
        if coarse and automatic and self.progress.expired:
            return coarse
        assert self.scout is not None
        found = self._next_grid(
            shared_out(self.task.plant, grid, self.scout) if automatic else grid
        )
        return self.standings.better(found, coarse) if automatic else found

    def _next_grid(self, grid: Grid) -> Attempt:
        plant, goal, scout = self.task.plant, self.scales.goal, self.scout
        visited = None if scout is None else visited_states(plant, scout)
        foci = np.asarray(goal.everywhere) if scout is None else self._where_paths_end(scout)
        domain = grid_domain(plant, self.scales.barrier, foci, goal.action, visited)
        close = close_to_edges(plant, self.scales.barrier, visited)
        grid = graded(grid.place(domain), plant.states, foci, visited, close)
        method = planned(plant, self.method.replace(basis=grid), self.scales, None)
        # A grid misplaces an edge by a share of a cell, so finer ones may go that much nearer.
        first = Grid.sizes.get(plant.states.size, (np.inf,))[0]
        caution = min(first / geometric_mean(grid.shape[: plant.own]), 1.0)
        self.scout = self._cautiously(method, min(caution, self.caution))
        return self.scout

    def _cautiously(self, method: Method, caution: float) -> Attempt:
        """Go on from the last grid, with this share of the first back-off from each constraint."""
        method = method.with_plan(barrier=self.scales.barrier.narrowed(caution))
        if self.scout is not None and self.scout.run is not None:
            fitter = method.plan.fitter.refining(caution)
            method = resuming(method.with_plan(fitter=fitter), self.scout)
        return self._run(method, self._initial)

    def nearer_to_edges(self) -> Attempt | None:
        """The last grid with its back-off halved for as long as the closed loop earns more.

        What a back-off costs depends on the constraint's price, and how much of one is needed on
        the way that paths meet the edge. Neither is known until the loop has run.
        """
        while self.scout and self.task.plant.constraints and not self.progress.expired:
            caution = float(self.scout.method.plan.barrier.share) / 2
            found = self._cautiously(self.scout.method, caution)
            if not (admissible(found) and self.standings.beats(found.paths, self.scout, _WORTH)):
                break
            self.scout, self.caution = found, caution
        return self.scout

    def _where_paths_end(self, scout: Attempt) -> States:
        """Where their runs end, or else the goal, unless most rest well away from it."""
        rest, goal, plant = scout.verdict.rest, self.scales.goal.state, self.task.plant
        if plant.ending and scout.paths.ended.any():
            return np.asarray(jax.vmap(plant.states.wrap)(scout.paths.ends[scout.paths.ended]))
        away = np.any(np.abs(plant.states.offset(rest, goal)) > 0.1 * plant.states.radius)
        elsewhere = away and scout.verdict.gathers > 0.5
        return rest[None] if elsewhere else np.asarray(self.scales.goal.everywhere)

    def _on_domain(
        self, level: Level, guide: Attempt | None, steadier: Scheme | None = None
    ) -> Attempt:
        plant, scheme = (
            self.task.plant,
            steadier or scheme_of(level.basis, self.method, self.scales),
        )
        domain = plant.states if guide is None else widened_domain(plant, guide)
        method, optimise = self.method.replace(basis=level.basis), self.task.rounds != 0
        method = planned(plant, method, self.scales, domain, optimise, scheme, level.ridge)
        if guide is not None:
            method = method.with_plan(stiff=guide.method.plan.stiff)
            method = self._anchored(along_paths(plant, method, guide), guide)
        found = self._from_starts(method, guide, level.hopeless == np.inf, scheme.patient)
        if level.hopeless < np.inf or self.progress.expired:
            return found
        wandered = found.run and not found.run.differentiable and error(found) > self.task.tolerance
        if wandered and scheme.steadier:
            found = self.standings.better(
                found, self._on_domain(level, guide, SCHEMES[scheme.steadier])
            )
        if found.verdict.code == Code.UNDECIDED and not method.plan.stiff and not steadier:
            return self._from_starts(method.with_plan(stiff=True), guide, True, scheme.patient)
        return found

    def _from_starts(
        self, method: Method, guide: Attempt | None, persistent: bool, patient: bool
    ) -> Attempt:
        """Try ever more careful starts until one gives an admissible policy."""
        if self.task.rounds == 0:
            return self._run(method, self._initial)
        best = None
        for start, policy in self._starts(method, guide, persistent, patient):
            found = self._run(start, policy)
            best = self.standings.better(found, best)
            # Weights that neither settled nor pass may have wandered; continuation steadies them.
            settled = found.run is not None and found.run.differentiable
            accurate = settled or error(found) <= self.task.tolerance or not persistent
            if (admissible(found) and accurate) or self.progress.expired:
                break
        assert best is not None
        return best

    def _starts(
        self, method: Method, guide: Attempt | None, persistent: bool, patient: bool
    ) -> Iterator[tuple[Method, Policy]]:
        """The plain iteration first, then with continuation, then with one that fades slowly."""
        continuation, policy = first_continuation(method.time_scale), self._initial
        if guide is not None:
            method = resuming(method, guide)
        yield method, policy
        if method.plan.fitter.incremental or (guide is not None and not persistent):
            return
        regulator = self.task.regulator
        if guide is None and self.task.policy and regulator and regulator.exists:
            yield method, regulator  # The user's policy may lead out of the domain.
        yield method.with_plan(continuation=continuation), policy
        if persistent and guide is None and patient:
            slowly = {"continuation": 4 * continuation, "decay": np.array(0.85)}
            yield method.with_plan(rounds=2 * method.plan.rounds, **slowly), policy

    @property
    def _initial(self) -> Any:
        return self.task.policy or self.task.regulator

    def _run(self, method: Method, policy: Policy) -> Attempt:
        found = on_host(attempt(self.task, method, policy))
        self.standings.note(found)
        outcome = f"mean return {found.verdict.mean_return:.6g}, error {error(found):.2g}"
        self.progress.stage(
            f"{method.basis}: {outcome if admissible(found) else Code(found.verdict.code).name}"
        )
        return found

    def _unanchored(self, found: Attempt) -> bool:
        """Whether the value's level is pinned at a mere guess of where paths end."""
        plant = self.task.plant
        known = plant.ending or plant.ranges or found.method.plan.goal.found
        return bool(plant.discount_rate == 0 and not known)

    def _anchored(self, method: Method, guide: Attempt) -> Method:
        if not self._unanchored(guide):
            return method
        end = guide.paths.ends[0]
        goal = method.plan.goal._replace(state=end, action=np.asarray(guide.policy(end)))
        return method.with_plan(goal=goal)
