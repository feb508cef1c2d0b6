"""A model's terms and first weights, by regression of the state's motion under tapered windows.

This is the weak form of sparse identification, from Messenger and Bortz (2021),
https://arxiv.org/abs/2005.04339. It simulates nothing, and so needs no good first guess.
"""

from typing import NamedTuple

import jax
import numpy as np

from ipijax.logs.scales import Scales, spread
from ipijax.logs.steps import Steps
from ipijax.logs.timing import Timing
from ipijax.models.equations import LEAST_DIVISOR, Equations
from ipijax.models.motion import Motion
from ipijax.models.stepwise import OVERLAP, Regression
from ipijax.models.terms import DIVISORS, Coordinates, Term, is_affine
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import Array


class Guesses(NamedTuple):
    """Equations with the chosen terms, and their weights as an affine and as a sparse model."""

    equations: Equations
    affine: np.ndarray
    sparse: np.ndarray


def guesses(
    steps: Steps, box: Box, scales: Scales, timing: Timing, coupled: Plant | None
) -> Guesses:
    """Choose the terms of each equation. With a plant's coupling, only the drift is unknown."""
    # A lag and a pole of the plant can stand in for each other, and the quicker is the sensor's.
    timing = timing._replace(lag=min(timing.lag, scales.times.min() / 2))
    coordinates = Coordinates.of(steps, box, scales.noise)
    offered, angles = coordinates.offered(coupled is None), len(coordinates.divisors)
    affine = [k for k, term in enumerate(offered) if is_affine(term)]
    table = np.zeros((2, box.size, len(offered) + angles))
    windows = scales.times.min() * 2 ** np.floor(np.log2(scales.times / scales.times.min()))
    for window in np.unique(windows):
        regress = _Windowed(Motion.of(steps, box, timing, window), coupled, coordinates, offered)
        for axis in np.flatnonzero(windows == window).tolist():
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
        self, motion: Motion, coupled: Plant | None, coordinates: Coordinates, offered: list[Term]
    ):
        self._tapers, _, self._dt, self._change, x, u = motion
        if coupled is not None:
            self._change -= self._dt[:, None] * np.nan_to_num(known_rates(coupled, x, u))
        factors = coordinates.factors(x.T.copy(), u.T.copy(), np.zeros(x.shape[1]), np.zeros(()))
        self._columns = np.column_stack(
            [self._tapers @ (self._dt * factors.product(term)) for term in offered]
        )
        self._harmonics = np.reshape(factors.divisors(), (-1, len(x))).T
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
        count = len(moves) / OVERLAP
        prices = (np.log(count) + 2 * np.log(rivals) + degrees) / count
        quadrature = np.mean(self._dt**2) / time_scale**2 / 12
        floor = quadrature**2 * np.mean(moves**2) + 1e-200
        regression = Regression(columns / lengths, moves, prices, floor)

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
def known_rates(plant: Plant, x: Array, u: Array) -> Array:
    """The plant's dynamics, or else its coupling, at a batch of points."""
    return jax.vmap(plant.dynamics or plant.coupling)(x, u)
