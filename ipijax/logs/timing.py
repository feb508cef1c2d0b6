"""Whether the logged actions act when their rows say that they do.

A delay or a lag biases the learned effect of an action while leaving only small Bellman residuals,
so it is looked for directly: the state's motion is regressed on the actions, shifted and smoothed.
"""

import itertools
from typing import NamedTuple

import numpy as np
import scipy

from ipijax.logs.actions import action_terms, logged_range
from ipijax.logs.scales import Scales, embedded, powers
from ipijax.logs.sliding import sampled_tapers
from ipijax.logs.steps import Steps, wrapped
from ipijax.problem.box import Box
from ipijax.tracing.arrays import numbers
from ipijax.tracing.types import Numbers

# A timing is believed if it leaves at most this share of some state's unexplained variance.
_CLEAR = 0.5
# A lag weighs the past by an exponential. It is summed over spans with these edges.
_LAG_SPANS = np.append(0, np.geomspace(0.2, 7, 11))


class Timing(NamedTuple):
    """How the logged actions reach the logged states, in the logs' unit of time.

    Attributes:
        delay: How much later than logged the actions act.
        lag: The time constant of a sensor or an actuator between them.
        clear: Whether this explains the logs much better than no delay and no lag.
    """

    delay: float = 0.0
    lag: float = 0.0
    clear: bool = False


def described(delay: Numbers, lag: Numbers) -> str:
    """A delay and one lag, or one for each sensor, in words."""
    late, lags = float(np.squeeze(delay)), np.unique(lag)
    side, times = (
        "later" if late > 0 else "earlier",
        numbers(lag) if lags[1:].size else f"{lags[0]:.3g}",
    )
    parts = [f"actions act {abs(late):.3g} {side} than logged"] * (late != 0)
    parts += [f"the sensors or the actuators lag by {times}"] * bool(np.any(lag))
    return "; ".join(parts) or "no delay or lag is seen"


class Actions:
    """The logged actions as a signal, which stays level before and after each run."""

    def __init__(self, steps: Steps):
        self._bounds, self._means = steps.bounds, steps.u.mean(1)
        self._centre = self._means.mean(0)
        self._edges = np.append(0, np.cumsum(steps.dt))
        areas = (self._means - self._centre) * steps.dt[:, None]
        self._areas = np.cumsum(np.pad(areas, ((1, 0), (0, 0))), axis=0)

    def acting(self, index: np.ndarray, delay: float, lag: float = 0.0) -> np.ndarray:
        """The mean, over each of these steps, of the actions after a delay and a lag."""
        bounds, centre = self._bounds, self._centre
        run = np.searchsorted(bounds, index, "right")
        first, end = bounds[run - 1], bounds[run]

        def area(t: np.ndarray) -> np.ndarray:
            k = np.clip(np.searchsorted(self._edges, t) - 1, first, end - 1)
            return self._areas[k] + (t - self._edges[k])[..., None] * (self._means[k] - centre)

        def mean(newest: float, oldest: float) -> np.ndarray:
            opens, closes = self._edges[index] - oldest, self._edges[index + 1] - newest
            return (area(closes) - area(opens)) / np.maximum(closes - opens, 1e-300)[..., None]

        if not lag:
            return centre + mean(delay, delay)
        means = [mean(*span) for span in itertools.pairwise(delay + lag * _LAG_SPANS)]
        return centre + np.average(means, axis=0, weights=-np.diff(np.exp(-_LAG_SPANS)))


def find_timing(steps: Steps, box: Box, scales: Scales) -> Timing:
    """Try delays of up to twice the time scale, in either direction, and lags as long."""
    scale, interval = scales.times.min(), float(np.mean(steps.dt))
    tapers, touched = sampled_tapers(steps, scale)
    x, dt, actions = steps.x[touched], steps.dt[touched, None], Actions(steps)
    change = wrapped(x[:, 1] - x[:, 0], box)
    middle, moves, action_range = x[:, 0] + change / 2, tapers @ change, logged_range(steps)
    z, most = embedded(middle, box), tapers.shape[0] // 10
    if most <= z.shape[1]:
        return Timing()
    drift = tapers @ (dt * np.hstack([z, powers(z)])[:, :most])
    # A state that is explained to within quadrature error says nothing more.
    floor = 1e-6 * np.mean(moves**2, axis=0) + 1e-300

    def unexplained(timing: np.ndarray) -> np.ndarray:
        u = actions.acting(touched, timing[0], abs(timing[1]))
        driven = action_terms(middle, u, box, action_range)[0]
        terms = np.hstack([drift, tapers @ (dt * (driven if driven.shape[1] < most else u))])
        weights = np.ones((len(moves), 1))
        for _ in range(2):  # Pushes lose weight, and so do starts, whose past is not logged.
            found = np.linalg.lstsq(weights * terms, weights * moves, rcond=1e-10)[0]
            squares = (moves - terms @ found) ** 2
            typical = squares.mean(0) + floor
            weights = 1 / np.sqrt(1 + np.max(squares / typical, axis=1, keepdims=True))
        return np.exp(np.log(squares + np.quantile(squares, 0.8, axis=0) + floor).mean(0))

    def misfit(timing: np.ndarray) -> float:
        return float(np.log(unexplained(timing)).sum())

    sizes = np.geomspace(interval, max(2 * scale, 2 * interval), 16)
    delays, lags = np.outer([0, *sizes, *-sizes], [1, 0]), np.outer(sizes[::2], [0, 1])
    best = min([*delays, *lags], key=misfit)
    reach = max(np.abs(best).max() / 3, interval / 2)
    options = {"initial_simplex": best + reach * np.eye(3, 2), "maxfev": 80, "xatol": interval / 20}
    best = scipy.optimize.minimize(misfit, best, method="Nelder-Mead", options=options).x
    # Noise can trade a little delay for lag, and a plain shift is the easier to mend.
    shift = np.array([best[0] + abs(best[1]), 0])
    best = shift if np.min(unexplained(best) / unexplained(shift)) > 0.9 else best
    clear = np.min(unexplained(best) / unexplained(np.zeros(2))) <= _CLEAR
    return Timing(float(best[0]), abs(float(best[1])), bool(clear))
