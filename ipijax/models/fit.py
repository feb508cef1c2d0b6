"""Fitting a model's weights by simulation error, and how far the logs leave them in doubt."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from ipijax.logs.timing import Actions
from ipijax.models.equations import Equations
from ipijax.models.segments import Segments
from ipijax.models.shooting import Normal, Stretch, normal_equations

#: The size of an ensemble.
MEMBERS = 16

# How large each kind of weight is believed to be before the logs are seen.
_EXPECTED = {"numbers": 10, "terms": 30, "divisors": 1, "widths": 1, "reach": 1.5, "inner": 1}
_EXPECTED |= {"outer": 1, "delay": 1, "lag": 1, "lags": 0.3}
# In an ensemble the network stands for whatever the logs have not ruled out. The given numbers are
# held near their fit, since the other weights can vary for them and do so linearly.
_DOUBTED = _EXPECTED | {"numbers": 0.05, "terms": 3, "widths": 0.3, "outer": 0.1}
# A weight is kept if it is so many standard errors from zero. Errors are at least of these sizes.
_SIGNIFICANT, _NEGLIGIBLE = 3.0, {"terms": 3e-6, "divisors": 1e-4, "delay": 1e-3, "lag": 1e-3}
_NEGLIGIBLE |= {"lags": 1e-3}
# In deviations of the state: a miss that is only rounding.
_ROUNDING = 1e-6
# A fit has converged when a step changes the logarithm of its mean square miss by less.
_SETTLED, _MOST_STEPS = 1e-3, 20
# The free weights are padded to the first count, or to a multiple of the second.
_FEW_WEIGHTS, _MANY = 48, 128
# Dry friction may be this much sharper than at first, as a logarithm, before it makes a solve stiff.
_SHARPEST = -0.7


@dataclasses.dataclass
class Record:
    """The logs as a fit sees them.

    Attributes:
        sizes: The deviation of each state.
        noise: That of its sensor's noise, as a share of it.
        parts: The steps of simulation for each logged one.
    """

    segments: Segments
    actions: Actions
    sizes: np.ndarray
    noise: np.ndarray
    parts: int

    def typical(self, squares: np.ndarray) -> np.ndarray:
        """Each state's mean square miss in a segment that is neither at rest nor an outlier."""
        return np.quantile(squares[self.segments.rows > 0], 0.6, axis=0) + _ROUNDING**2

    def losses(self, squares: np.ndarray, typical: np.ndarray | None = None) -> np.ndarray:
        """For each block, less twice the log-likelihood of its misses."""
        typical = self.typical(squares) if typical is None else typical
        return 2 * np.einsum("bs,bsn->b", self.segments.rows, np.log(squares + typical))

    def linearised(
        self,
        equations: Equations,
        free: np.ndarray,
        start: np.ndarray,
        typical: np.ndarray,
        blocks: np.ndarray | None = None,
    ) -> Normal:
        """At the equations' weights, or at each block's own, which are near them."""
        index, dt, x = self.segments
        delay, half = float(equations.delay), np.mean(dt[dt > 0]) / 2
        u, early, late = (self.actions.acting(index, delay + h) for h in (0, -half, half))
        stretches = Stretch(dt, x, u, (late - early) * equations.time_scale / 2 / half, start)
        blocks = np.tile(equations.weights.flat(), (len(dt), 1)) if blocks is None else blocks
        # Few shapes make few programs.
        count = len(free)
        padded = _FEW_WEIGHTS if count <= _FEW_WEIGHTS else -(-count // _MANY) * _MANY
        inputs = blocks, np.resize(np.append(free, 0), padded), stretches, self.sizes, typical
        found = jax.device_get(normal_equations(equations, *inputs, parts=self.parts))
        return found._replace(
            curvature=found.curvature[:, :count, :count],
            slope=found.slope[:, :count],
            follows=found.follows[..., :count],
        )


class _Quadratic(NamedTuple):
    """The loss near some weights: the blocks' shares, and the prior's."""

    curvature: np.ndarray
    slope: np.ndarray
    precision: np.ndarray
    offset: np.ndarray

    def inverse(self, without: np.ndarray | float = 0.0, damping: float = 0.0) -> np.ndarray:
        matrix = self.curvature.sum(0) - without + np.diag(self.precision)
        scale = np.sqrt(np.maximum(np.diagonal(matrix, 0, -2, -1), self.precision))
        outer = scale[..., :, None] * scale[..., None, :]
        return np.linalg.inv(matrix / outer + (damping + 1e-13) * np.eye(len(self.offset))) / outer

    @property
    def gradient(self) -> np.ndarray:
        return self.slope.sum(0) + self.precision * self.offset

    def step(self, damping: float = 0.0) -> np.ndarray:
        return -self.inverse(damping=damping) @ self.gradient

    def replicas(self) -> np.ndarray:
        """The step to the best weights without each block."""
        return -np.einsum("bpq,bq->bp", self.inverse(self.curvature), self.gradient - self.slope)

    def variances(self) -> np.ndarray:
        """The greater of the jackknife's, and what white noise would give."""
        return np.maximum((len(self.slope) - 1) * self.replicas().var(0), np.diag(self.inverse()))

    def without(self, k: int) -> "_Quadratic":
        """With one weight set to zero."""
        kept = np.arange(len(self.offset)) != k
        slope = self.slope - self.curvature[:, :, k] * self.offset[k]
        curvature = self.curvature[:, kept][:, :, kept]
        return _Quadratic(curvature, slope[:, kept], self.precision[kept], self.offset[kept])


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
        plain = self.equations.weights.filled(terms=self.equations.affine, delay=1, lag=1, lags=1)
        return np.count_nonzero(plain[self.free] == 0), len(self.free)

    def converged(self) -> "Fit":
        """By the method of Levenberg and Marquardt."""
        fit, damping, rows = self, 1e-8, self.record.segments.rows.sum()
        for _ in range(_MOST_STEPS):
            loss, typical = fit._quadratic(), fit.record.typical(fit.normal.squares)
            step = loss.step(damping)
            trial = fit._moved(loss.offset + step, fit.free)
            gain = fit._loss(typical) - trial._loss(typical)
            fit, damping = (trial, damping / 10) if gain > 0 else (fit, max(30 * damping, 1e-4))
            if abs(gain) < _SETTLED * rows:
                break
        return fit

    def pruned(self, **kinds: np.ndarray | bool) -> "Fit":
        """Without the delay, the lags and any weights of these kinds that the logs do not show."""
        like, loss, free = self.equations.weights, self._quadratic(), self.free
        may_go = like.filled(**{"delay": 1, "lag": 1, "lags": 1} | kinds) > 0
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
            k = int(np.argmin(sizes))
            if sizes[k] > _SIGNIFICANT:
                break
            weights[free[k]], loss, free = 0, loss.without(k), np.delete(free, k)
        if len(free) == len(self.free):
            return self
        return self._moved(weights[self.free], free).converged()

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

    def ensemble(self) -> np.ndarray:
        """The weights of models that the logs cannot tell from this one, one a row.

        A sparse model is too sure of itself, so each member also has the affine terms, a delay
        and the network's output layer. It is refitted by a Gauss–Newton step to a random mix of
        the blocks, and to the logs with fresh noise. The two together err on the wide side.
        """
        like, weights = self.equations.weights, self.weights
        # What a known coupling says of the actions is not in doubt.
        unknown = any(f.kind == "u" for term in self.equations.terms for f in term)
        outer = (np.arange(like.outer.shape[1])[:, None] == 0) | unknown
        varied = like.filled(terms=self.equations.affine, outer=outer, delay=unknown, reach=1)
        varied[self.free] += like.filled(inner=-1)[self.free] + 1
        free, typical = np.flatnonzero(varied), self.record.typical(self.normal.squares)
        normal = self.record.linearised(self.equations, free, self.normal.start, typical)
        precision, zeros = like.filled(**_DOUBTED)[free] ** -2, np.zeros(len(free))
        loss = _Quadratic(normal.curvature, normal.slope, precision, zeros)
        replicas, generator = loss.replicas(), np.random.default_rng(0)
        variances, directions = np.linalg.eigh(loss.inverse())
        spread = np.vstack([replicas - replicas.mean(0), (directions * variances.clip(0) ** 0.5).T])
        moves = generator.normal(size=(MEMBERS // 2, len(spread))) @ spread
        members = np.tile(weights, (MEMBERS, 1))
        members[:, free] += loss.step() + np.vstack([moves, -moves])
        return members

    def _quadratic(self) -> _Quadratic:
        precision = self.equations.weights.filled(**_EXPECTED)[self.free] ** -2
        return _Quadratic(*self.normal[1:3], precision, self.weights[self.free])

    def _loss(self, typical: np.ndarray) -> float:
        prior = self._quadratic()
        return (
            self.record.losses(self.normal.squares, typical).sum()
            + prior.precision @ prior.offset**2
        )

    def _moved(self, values: np.ndarray, free: np.ndarray) -> "Fit":
        weights = self.weights
        weights[self.free] = values
        like = self.equations.weights.like(weights)
        like = like._replace(widths=np.maximum(like.widths, _SHARPEST))
        equations, typical = (
            self.equations.with_weights(like.flat()),
            self.record.typical(self.normal.squares),
        )
        start = self.normal.start + self.normal.follows @ (like.flat() - self.weights)[self.free]
        return Fit(
            self.record, equations, free, self.record.linearised(equations, free, start, typical)
        )
