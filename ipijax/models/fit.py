"""Fitting a model's weights by simulation error, and dropping those that the logs do not show."""

import dataclasses
import functools

import numpy as np

from ipijax.models.equations import TIMING, Equations
from ipijax.models.quadratic import Quadratic
from ipijax.models.record import Record
from ipijax.models.shooting import Normal

#: How large each kind of weight is believed to be before the logs are seen.
EXPECTED = {"numbers": 10, "terms": 30, "divisors": 1, "widths": 1, "reach": 1.5, "inner": 10}
EXPECTED |= {"outer": 1, "delay": 1, "lag": 1, "lags": 0.3}
# A weight is kept if it is so many standard errors from zero. Errors are at least of these sizes.
_SIGNIFICANT, _NEGLIGIBLE = 3.0, {"terms": 3e-6, "divisors": 1e-4, "delay": 1e-3, "lag": 1e-3}
_NEGLIGIBLE |= {"lags": 1e-3}
# A fit has converged when a step changes the logarithm of its mean square miss by less.
_SETTLED, _MOST_STEPS = 1e-3, 20
# Dry friction may be this much sharper than at first, as a logarithm. More makes a solve stiff.
_SHARPEST = -0.7


@dataclasses.dataclass
class Fit:
    """Equations, which of their weights are free, and their misses on the record."""

    record: Record
    equations: Equations
    free: np.ndarray
    normal: Normal

    @staticmethod
    def begun(record: Record, equations: Equations, free: np.ndarray) -> "Fit":
        """``free`` is a flat vector that is not zero for the weights to vary."""
        free, start = (
            np.flatnonzero(free),
            np.zeros((*record.segments.rows.shape, 2 * len(record.sizes))),
        )
        first = record.linearised(equations, free, start, record.noise**2 + 1e-4)
        normal = record.linearised(equations, free, first.start, record.typical(first.squares))
        return Fit(record, equations, free, normal)

    @property
    def weights(self) -> np.ndarray:
        return self.equations.weights.flat()

    @property
    def complexity(self) -> tuple[int, int]:
        """How many weights it has that an affine model has not, and how many in all."""
        plain = self.equations.weights.filled(terms=self.equations.affine, **TIMING)
        return int(np.sum(plain[self.free] == 0)), len(self.free)

    def converged(self) -> "Fit":
        """By the method of Levenberg and Marquardt."""
        fit, damping, rows = self, 1e-8, self.record.segments.rows
        pace = np.ones((*rows.shape, 1))
        for _ in range(_MOST_STEPS):
            loss, typical = fit._quadratic(), fit.record.typical(fit.normal.squares)
            trial = fit._moved(loss.offset + loss.step(damping), fit.free, pace)
            gain = fit._loss(typical) - trial._loss(typical)
            # A segment that did worse moves its start more warily, or that could swing for ever.
            ratios = (trial.normal.actual + typical) / (fit.normal.actual + typical)
            worse = ratios.prod(axis=2, keepdims=True) > 1.1
            pace = np.where(worse, pace / 4, np.minimum(2 * pace, 1))
            fit, damping = (trial, damping / 10) if gain > 0 else (fit, max(30 * damping, 1e-4))
            if abs(gain) < _SETTLED * rows.sum():
                break
        return fit

    def pruned(self, **kinds: np.ndarray | bool) -> "Fit":
        """Without the delay, the lags and any weights of these kinds that the logs do not show."""
        like, loss, free = self.equations.weights, self._quadratic(), self.free
        may_go, timing = like.filled(**TIMING | kinds) > 0, like.filled(**TIMING) > 0
        least, weights = like.filled(**_NEGLIGIBLE), self.weights
        while len(free):
            weights[free] = loss.offset + loss.step()
            sizes = np.abs(weights[free]) / np.sqrt(loss.variances() + least[free] ** 2)
            found = like.like(weights)
            lags = found.lag + found.lags
            # No sensor leads, and a negative delay is no counterweight to a lag.
            early = (found.delay < 0) & (lags.min() > 0)
            unphysical = like.filled(delay=early, lag=found.lag < 0, lags=lags < 0)[free] > 0
            sizes = np.where(unphysical, np.minimum(sizes, _SIGNIFICANT), sizes)
            sizes = np.where(may_go[free], sizes, np.inf)
            # A needless lag goes first, or it could take the place of a true term.
            k = int(np.argmin(sizes - _SIGNIFICANT * (timing[free] & (sizes <= _SIGNIFICANT))))
            if sizes[k] > _SIGNIFICANT:
                break
            weights[free[k]], loss, free = 0, loss.without(k), np.delete(free, k)
        if len(free) == len(self.free):
            return self
        return self._moved(weights[self.free], free).converged().pruned(**kinds)

    @functools.cached_property
    def held_out(self) -> np.ndarray:
        """The mean square misses of each segment, for the weights refitted without its block."""
        steps = self._quadratic().replicas()
        blocks = np.tile(self.weights, (len(steps), 1))
        blocks[:, self.free] += steps
        start = self.normal.start + np.einsum("bsip,bp->bsi", self.normal.follows, steps)
        typical = self.record.typical(self.normal.squares)
        return self.record.linearised(self.equations, self.free, start, typical, blocks).squares

    def errors(self) -> np.ndarray:
        """The standard error of every weight."""
        errors = np.zeros(len(self.weights))
        errors[self.free] = np.sqrt(self._quadratic().variances())
        return errors

    def _quadratic(self) -> Quadratic:
        precision = self.equations.weights.filled(**EXPECTED)[self.free] ** -2
        return Quadratic(
            self.normal.curvature, self.normal.slope, precision, self.weights[self.free]
        )

    def _loss(self, typical: np.ndarray) -> float:
        prior = self._quadratic()
        return (
            self.record.losses(self.normal.actual, typical).sum()
            + prior.precision @ prior.offset**2
        )

    def _moved(self, values: np.ndarray, free: np.ndarray, pace: np.ndarray | float = 1) -> "Fit":
        """With these free weights, and each start this share of the way to its best."""
        weights, near = self.weights, self.normal
        weights[self.free] = values
        like = self.equations.weights.like(weights)
        weights = like._replace(widths=np.maximum(like.widths, _SHARPEST)).flat()
        equations, typical = self.equations.with_weights(weights), self.record.typical(near.squares)
        best = near.start + near.follows @ (weights - self.weights)[self.free]
        start = near.given + pace * (best - near.given)
        return Fit(
            self.record, equations, free, self.record.linearised(equations, free, start, typical)
        )
