"""Comparing candidates by what their closed loops earn from common starts."""

import dataclasses
from typing import Any

import numpy as np

from ipijax.flow.paths import Paths
from ipijax.search.attempt import Attempt
from ipijax.tracing.types import Array
from ipijax.verdict.bench import emphasis
from ipijax.verdict.result import Code

_UNTELLING = (Code.NUMERICAL, Code.UNDECIDED)
# Mean returns closer than this share of the mean cost differ by the error of simulation.
_TIE = 5e-5
# In mean costs. Keeping the constraints from one more start in a hundred is worth 3% of the cost.
_LOST_START = 3.0
# One start in a hundred with ten times an error gives that error as the rms.
_WORST_SHARE = 0.1


def error(found: Attempt) -> float:
    return float(found.verdict.error)


def misfit(found: Attempt) -> float:
    """The error, or a share of the worst at any start, since a mean over the box hides a corner."""
    return max(error(found), _WORST_SHARE * float(found.verdict.worst))


def admissible(found: Attempt) -> bool:
    return bool(np.isfinite(found.verdict.mean_return)) and found.verdict.code != Code.NUMERICAL


def rejected(found: Attempt) -> bool:
    """Whether the rivals have run and found its policy wanting."""
    return found.verdict.code in (Code.SUBOPTIMAL, Code.WRONG_REST, Code.RUNAWAY)


def mean_cost(returns: Array, care: Array | float = 1.0) -> float:
    finite = np.isfinite(returns)
    return float(np.mean(care * (returns.max() - returns), where=finite)) if finite.any() else 0.0


@dataclasses.dataclass
class Standings:
    """The best return from each start that any controller has earned so far.

    Attributes:
        by_return: Whether candidates differ in their policy. If not, only their errors count.
        count: How many of the starts are spread over the box.
        uneven: See `emphasis`.
    """

    by_return: bool
    count: int
    uneven: bool
    returns: Any = -np.inf

    def note(self, found: Attempt) -> None:
        self.returns = np.maximum(self.returns, found.paths.returns)

    def merit(self, paths: Paths) -> float:
        """The mean return, with a start that another controller saves counted as a heavy loss."""
        best, returns = (
            np.maximum(self.returns, paths.returns)[: self.count],
            paths.returns[: self.count],
        )
        care = np.asarray(emphasis(best, self.uneven))
        lost = np.where(np.isfinite(best), best - _LOST_START * mean_cost(best, care) / care, 0)
        return float(np.mean(care * np.where(np.isfinite(returns), returns, lost)))

    def beats(self, paths: Paths, found: Attempt, by: float = _TIE) -> bool:
        """Whether admissible paths earn more than the attempt's, by a share of its mean cost."""
        if not admissible(found):
            return True
        return self.merit(paths) > self.merit(found.paths) + by * mean_cost(found.paths.returns)

    def better(self, first: Attempt | None, second: Attempt | None) -> Attempt:
        """The attempt that earns more, and of equals the one with the better verdict."""
        both = [found for found in (first, second) if found is not None]
        rivals = [found.paths for found in both if admissible(found)]

        def rank(found: Attempt) -> tuple[bool, bool, bool, float, bool]:
            beaten = self.by_return and any(self.beats(paths, found) for paths in rivals)
            untelling = found.verdict.code in _UNTELLING
            return not admissible(found), beaten, rejected(found), error(found), untelling

        return min(both, key=rank)
