"""Choosing a model's terms, by regression of the state's motion under tapered windows.

This is the weak form of sparse identification (Messenger and Bortz, 2021,
https://arxiv.org/abs/2005.04339), with stepwise selection by the extended Bayesian information
criterion (Chen and Chen, 2008, https://doi.org/10.1093/biomet/asn034). It needs no first guess.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from ipijax.logs.scales import Scales, spread
from ipijax.logs.sliding import sampled_tapers
from ipijax.logs.steps import Steps, wrapped
from ipijax.logs.timing import Actions, Timing
from ipijax.models.equations import LEAST_DIVISOR, Equations
from ipijax.models.terms import DIVISORS, Coordinates, Term, is_affine
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import Array

# Windows overlap, and so many of them count as one observation.
_OVERLAP = 3
# The most nonlinear terms in one equation, and the steps that may pass without a gain.
_MOST_TERMS, _PATIENCE = 24, 3


class Guesses(NamedTuple):
    """Equations with the chosen terms, and their weights as an affine and as a sparse model."""

    equations: Equations
    affine: np.ndarray
    sparse: np.ndarray


@dataclasses.dataclass
class _Regression:
    """One state's motion, and the columns that may explain it.

    Attributes:
        prices: For each column, how far it must lower the logarithm of the variance.
        floor: The variance that the quadrature leaves in any case.
    """

    columns: np.ndarray
    moves: np.ndarray
    prices: np.ndarray
    floor: float

    def fit(self, chosen: list[int]) -> tuple[np.ndarray, np.ndarray, float]:
        """The coefficients, the windows' weights and the criterion. Outliers lose weight."""
        weights, terms = np.ones(len(self.moves)), self.columns[:, chosen]
        for _ in range(4):
            found = np.linalg.lstsq(terms * weights[:, None], self.moves * weights)[0]
            squares = (self.moves - terms @ found) ** 2
            squares += 8 * np.quantile(squares, 0.7) + self.floor
            weights = np.sqrt(squares.min() / squares)
        return found, weights, np.log(squares).mean() + self.prices[chosen].sum()

    def stepwise(self, chosen: list[int], offered: int) -> tuple[float, list[int]]:
        """Add the best of the first so many columns, and drop any that the others make needless.

        Later columns are divisors, which show their worth only once the terms are there.
        """
        most, best, idle = len(chosen) + _MOST_TERMS, (np.inf, chosen), 0
        while idle <= _PATIENCE and len(chosen) < min(most, len(self.moves) / 4 / _OVERLAP):
            kept = self._pruned(chosen, offered)
            _, weights, criterion = self.fit(kept)
            better = criterion < best[0] - 1e-9
            best, chosen, idle = (
                ((criterion, kept), kept, 0) if better else (best, chosen, idle + 1)
            )
            columns, moves = self.columns[:, :offered] * weights[:, None], self.moves * weights
            basis = np.linalg.qr(self.columns[:, chosen] * weights[:, None])[0]
            left, lengths = moves - basis @ (basis.T @ moves), np.sum(columns**2, axis=0)
            new = lengths - np.sum((basis.T @ columns) ** 2, axis=0)
            gains = (left @ columns) ** 2 / np.where(new > 1e-10 * lengths, new, np.inf)
            kept_share = 1 - gains / (left @ left + self.floor * len(left))
            worth = -np.log(np.maximum(kept_share, 1e-300)) - self.prices[:offered]
            chosen = [*chosen, int(np.argmax(np.where(gains > 0, worth, -np.inf)))]
            chosen = list(dict.fromkeys(chosen))
        chosen = self._pruned(best[1], len(self.prices))
        return self.fit(chosen)[2], chosen

    def _pruned(self, chosen: list[int], offered: int) -> list[int]:
        weights, chosen = self.fit(chosen)[1], list(chosen)
        while chosen:
            terms, moves = self.columns[:, chosen] * weights[:, None], self.moves * weights
            inverse = np.linalg.inv(terms.T @ terms + 1e-13 * np.eye(len(chosen)))
            found = inverse @ (terms.T @ moves)
            left = np.sum((moves - terms @ found) ** 2) + self.floor * len(moves)
            worth = np.log1p(found**2 / np.abs(np.diag(inverse)) / left) - self.prices[chosen]
            worth[np.array(chosen) >= offered] = np.inf
            if worth.min() > 0:
                break
            del chosen[np.argmin(worth)]
        return chosen


def guesses(
    steps: Steps, box: Box, scales: Scales, timing: Timing, coupled: Plant | None
) -> Guesses:
    """Choose the terms of each equation. With a plant's coupling, only the drift is unknown."""
    coordinates = Coordinates.of(steps, box, scales.noise)
    offered, angles = coordinates.offered(coupled is None), len(coordinates.divisors)
    affine = [k for k, term in enumerate(offered) if is_affine(term)]
    table = np.zeros((2, box.size, len(offered) + angles))
    windows = scales.times.min() * 2 ** np.floor(np.log2(scales.times / scales.times.min()))
    for window in np.unique(windows):
        regress = _Windowed(steps, box, timing, coupled, coordinates, offered, window)
        for axis in np.flatnonzero(windows == window):
            table[:, axis] = regress.coefficients(axis, affine, scales.times.min())

    used = sorted({*affine, *np.flatnonzero(table[1, :, : len(offered)].any(axis=0)).tolist()})
    speeds = spread(steps, box) / scales.times + 1e-150
    terms = tuple(offered[k] for k in used)
    blank = Equations.blank(coordinates, terms, coupled, speeds, scales.times.min())
    late = {"delay": timing.delay / blank.time_scale, "lag": timing.lag / blank.time_scale}
    vectors = (
        blank.weights.filled(
            terms=rows[:, used] / speeds[:, None], divisors=rows[:, len(offered) :], **late
        )
        for rows in table
    )
    return Guesses(blank, *vectors)


class _Windowed:
    """The offered terms, summed under windows of one length."""

    def __init__(
        self,
        steps: Steps,
        box: Box,
        timing: Timing,
        coupled: Plant | None,
        coordinates: Coordinates,
        offered: list[Term],
        window: float,
    ):
        self._tapers, touched = sampled_tapers(steps, window)
        x, self._dt = steps.x[touched], steps.dt[touched]
        self._change = wrapped(x[:, 1] - x[:, 0], box)
        x, u = x[:, 0] + self._change / 2, Actions(steps).acting(touched, *timing[:2])
        if coupled is not None:
            self._change -= self._dt[:, None] * np.nan_to_num(_driven(coupled, x, u))
        factors = coordinates.factors(x.T.copy(), u.T.copy(), np.zeros(box.size), np.zeros(()))
        self._columns = np.column_stack(
            [self._tapers @ (self._dt * factors.product(term)) for term in offered]
        )
        self._harmonics = np.reshape(factors.divisors(), (-1, len(touched))).T
        self._degrees = np.array([len(term) - is_affine(term) for term in offered]).clip(0)

    def coefficients(self, axis: int, affine: list[int], time_scale: float) -> np.ndarray:
        """Those of the affine and of the sparse model: the terms', and then the divisors'."""
        change, offered = self._change[:, axis], len(self._degrees)
        # Centred, a divisor cannot lower the residual merely by scaling the equation down.
        middle = self._harmonics.mean(0)
        divisors = -(self._tapers @ ((self._harmonics - middle) * change[:, None]))
        columns, moves = np.hstack([self._columns, divisors]), self._tapers @ change
        lengths = np.linalg.norm(columns, axis=0) + 1e-300
        # The rarer a term of its degree is among those offered, the likelier it is.
        rivals = np.append(np.bincount(self._degrees)[self._degrees], [4] * len(middle))
        degrees = np.append(self._degrees, [1] * len(middle))
        count = len(moves) / _OVERLAP
        prices = (np.log(count) + 2 * np.log(rivals) + degrees) / count
        quadrature = np.mean(self._dt**2) / time_scale**2 / 12
        floor = quadrature**2 * np.mean(moves**2) + 1e-200
        regression = _Regression(columns / lengths, moves, prices, floor)

        def row(chosen: list[int]) -> np.ndarray:
            found = np.zeros(len(lengths))
            found[chosen] = regression.fit(chosen)[0] / lengths[chosen]
            return found / (1 - found[offered:] @ middle)

        criterion, chosen = regression.stepwise(affine, offered)
        squares = offered + np.arange(DIVISORS.index(("cos", "cos")), len(middle), len(DIVISORS))
        # A determinant is most often a constant less a squared cosine.
        for first in [squares.tolist(), range(offered, len(lengths))] * bool(len(middle)):
            other, divided = regression.stepwise([*affine, *first], offered)
            positive = np.min(1 + self._harmonics @ row(divided)[offered:]) > 2 * LEAST_DIVISOR
            if other < criterion and positive:
                criterion, chosen = other, divided
        return np.stack([row(affine), row(chosen)])


@compiled_with(light=True)
def _driven(plant: Plant, x: Array, u: Array) -> Array:
    return jax.vmap(plant.coupling)(x, u)
