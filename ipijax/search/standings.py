"""Comparing candidates by what their closed loops earn from common starts."""

import dataclasses
from typing import Any

import numpy as np

from ipijax.search.attempt import Attempt
from ipijax.verdict.result import Code

_UNTELLING = (Code.NUMERICAL, Code.UNDECIDED)
# Mean returns closer than this share of the mean cost differ by the error of simulation.
_TIE = 5e-5


def error(found: Attempt) -> float:
    return float(found.verdict.error)


def admissible(found: Attempt) -> bool:
    return bool(np.isfinite(found.verdict.mean_return)) and found.verdict.code != Code.NUMERICAL


def rejected(found: Attempt) -> bool:
    """Whether the rivals have run and found its policy wanting."""
    return found.verdict.code in (Code.SUBOPTIMAL, Code.WRONG_REST, Code.RUNAWAY)


def mean_cost(returns: np.ndarray) -> float:
    return float(np.mean(returns.max() - returns))


@dataclasses.dataclass
class Standings:
    """The best return from each start that any controller has earned so far.

    Attributes:
        by_return: Whether candidates differ in their policy. If not, only their errors count.
    """

    by_return: bool
    returns: Any = -np.inf

    def note(self, found: Attempt) -> None:
        self.returns = np.maximum(self.returns, found.paths.returns)

    def beats(self, mean_return: float, found: Attempt) -> bool:
        """Whether a mean return is measurably above the attempt's."""
        if not admissible(found):
            return bool(np.isfinite(mean_return))
        return mean_return > found.verdict.mean_return + _TIE * mean_cost(found.paths.returns)

    def better(self, first: Attempt | None, second: Attempt | None) -> Attempt:
        """The attempt that earns more, and of equals the one with the better verdict."""
        both = [found for found in (first, second) if found is not None]
        returns = [float(found.verdict.mean_return) for found in both if admissible(found)]

        def rank(found: Attempt) -> tuple[bool, bool, bool, float, bool]:
            beaten = self.by_return and self.beats(max(returns, default=-np.inf), found)
            untelling = found.verdict.code in _UNTELLING
            return not admissible(found), beaten, rejected(found), error(found), untelling

        return min(both, key=rank)
