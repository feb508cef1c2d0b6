"""The state's motion under tapered windows, and first fits to it of what enters nonlinearly.

These simulate nothing, and so do not need the good first guess that a fit by simulation does.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy

from ipijax.logs.sliding import sampled_tapers
from ipijax.logs.steps import Steps, wrapped
from ipijax.logs.timing import Actions, Timing
from ipijax.models.equations import Equations
from ipijax.problem.box import Box
from ipijax.tracing.arrays import chunked_map
from ipijax.tracing.compiler import compiled
from ipijax.tracing.types import Array

# A window's miss counts by its logarithm beyond this share of a deviation. A slight pull keeps
# numbers that the logs say nothing of at their guesses.
_SQUARED, _PULL, _MOST_EVALUATIONS = 0.1, 1e-4, 200
# A network is trained in stages, each of so many steps over the number of states.
_STAGES, _STEPS = 3, 50


class Motion(NamedTuple):
    """Windows over some steps, and their numbers, lengths, changes, middles and actions."""

    tapers: "scipy.sparse.csr_array"
    steps: np.ndarray
    dt: np.ndarray
    change: np.ndarray
    x: np.ndarray
    u: np.ndarray

    @staticmethod
    def of(steps: Steps, box: Box, timing: Timing, window: float) -> "Motion":
        tapers, touched = sampled_tapers(steps, window)
        x, u = steps.x[touched], Actions(steps).acting(touched, timing.delay, timing.lag)
        change = wrapped(x[:, 1] - x[:, 0], box)
        return Motion(tapers, touched, steps.dt[touched], change, x[:, 0] + change / 2, u)

    def avoiding(self, steps: np.ndarray) -> "Motion":
        """Only the windows that hold none of these steps."""
        tapers = self.tapers[self.tapers @ np.isin(self.steps, steps) == 0]
        kept = np.unique(tapers.indices)
        return Motion(tapers[:, kept], *(part[kept] for part in self[1:]))

    def misses(self, equations: Equations, rates: Array) -> np.ndarray:
        """What these rates leave of each window's motion, in deviations of the state."""
        left = (self.change - self.dt[:, None] * np.asarray(rates)) / equations.speeds
        return self.tapers @ np.nan_to_num(left / equations.time_scale, nan=1e3)


def guessed_numbers(equations: Equations, motion: Motion) -> Equations:
    """The equations with the numbers of their given dynamics fitted."""

    def misses(numbers: np.ndarray) -> np.ndarray:
        left = motion.misses(equations, _given_rates(equations, numbers, motion.x, motion.u))
        # Far from the fit, an exponential would leave one window to decide everything.
        left = np.arcsinh(left / _SQUARED)
        return np.append(left, _PULL * numbers)

    signs = np.sign(np.asarray(equations.known.numbers))  # type: ignore[union-attr]

    def same_sign(factors: np.ndarray) -> np.ndarray:
        return np.where(signs == 0, factors, signs * np.expm1(factors.clip(-30, 30)))

    def best(function: Callable[[np.ndarray], np.ndarray], start: np.ndarray) -> np.ndarray:
        return scipy.optimize.least_squares(function, start, max_nfev=_MOST_EVALUATIONS).x

    # At first no number changes sign, or a step could leap over the pole of 1 / mass.
    numbers = np.zeros(len(signs))
    if len(signs):
        numbers = best(misses, same_sign(best(lambda z: misses(same_sign(z)), numbers)))
    return dataclasses.replace(equations, weights=equations.weights._replace(numbers=numbers))


def trained(equations: Equations, motion: Motion, expected: np.ndarray) -> Equations:
    """The equations with those weights fitted that have an expected size."""
    free, weights, n = np.flatnonzero(expected), equations.weights.flat(), len(equations.speeds)

    def placed(values: np.ndarray) -> np.ndarray:
        weights[free] = values
        return weights.copy()

    def misses(values: np.ndarray) -> np.ndarray:
        return motion.misses(equations, _rates(equations, placed(values), motion.x, motion.u))

    def scaled(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return np.append(misses(values) / sizes, values / expected[free])

    def slopes(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        each = np.asarray(_slopes(equations, placed(values), free, motion.x, motion.u))
        windowed = (motion.tapers * motion.dt) @ np.nan_to_num(each).reshape(len(each), -1)
        units = (equations.speeds * equations.time_scale * sizes)[:, None]
        rows = -(windowed.reshape(-1, n, len(free)) / units).reshape(-1, len(free))
        return np.vstack([rows, np.diag(1 / expected[free])])

    values, settings = weights[free], {"loss": "soft_l1", "max_nfev": max(_STEPS // n, 5)}
    for _ in range(_STAGES):
        sizes = 3 * np.sqrt(np.mean(misses(values) ** 2, axis=0)) + _PULL
        values = scipy.optimize.least_squares(scaled, values, slopes, args=(sizes,), **settings).x
    return equations.with_weights(placed(values))


@compiled
def _rates(equations: Equations, weights: Array, x: Array, u: Array) -> Array:
    return jax.vmap(equations.with_weights(weights))(x, u)


@compiled
def _slopes(equations: Equations, weights: Array, free: Array, x: Array, u: Array) -> Array:
    slope = jax.jacrev(lambda own, *point: equations.with_weights(own)(*point))
    return chunked_map(lambda *point: slope(weights, *point)[:, free], x, u, chunk=512)


@compiled
def _given_rates(equations: Equations, numbers: Array, x: Array, u: Array) -> Array:
    varied = dataclasses.replace(equations, weights=equations.weights._replace(numbers=numbers))
    return jax.vmap(varied.known.with_numbers(varied.changes).dynamics)(x, u)  # type: ignore[union-attr]
