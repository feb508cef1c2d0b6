"""How much of the logged actions is no feedback of the state."""

import dataclasses
import functools

import numpy as np
import scipy

from ipijax.logs.actions import logged_range
from ipijax.logs.scales import Scales, embedded, powers, thinned
from ipijax.logs.sliding import slide
from ipijax.logs.steps import Steps
from ipijax.problem.box import Box

#: Under pure feedback, noise and the fit of its law leave less than this share of an action free.
LEAST_FREE = 0.01

_FITTED, _FOLDS = 3000, 10
_RANKINGS, _NEWTON_STEPS, _STRIDES = 3, 15, (4, 1, 0.25)
# A reading is within so many deviations of the state.
_NOISE_BAND = 3
# A level that lasts no more rows than this is over before the logs show its effect.
_CHATTER = 4
# Long logs are sampled in so many stretches of so many steps.
_MOST_STRETCHES, _STRETCH = 12, 4096
# A window hides the excitation if it leaves less than this share free, and half of the most.
_PLENTY = 0.2


class Freedom:
    """The part of the logged actions that is no feedback of the state, linear or not."""

    def __init__(self, steps: Steps, box: Box, scales: Scales):
        stretches = np.arange(len(steps.dt)) // _STRETCH
        steps = steps.select(np.isin(stretches, thinned(stretches[-1] + 1, _MOST_STRETCHES)))
        x, u = steps.x[:, 0], logged_range(steps).normalise(steps.u[:, 0])
        z = embedded(x, box)
        jitter = embedded(x + scales.noise * np.random.default_rng(0).normal(size=x.shape), box) - z
        affine = np.column_stack([np.ones(len(z)), z])
        curved = np.hstack([affine, powers(z)[:, 1 : len(z) // 20]])

        def fitted(action: np.ndarray) -> list[np.ndarray]:
            straight = affine @ np.linalg.lstsq(affine, action)[0]
            rising = straight if _is_stepped(action, steps) else _monotone(action, z, jitter)
            return [rising, _curved(action, curved)]

        laws = list(map(fitted, u.T))
        self._steps, self._time_scale = steps, scales.times.min()
        self._parts = [u - u.mean(0), *(u - np.clip(np.moveaxis(np.array(laws), 0, 2), -1, 1))]

    def _within(self, window: float) -> float:
        """Its least share of any mix of the actions, once they are averaged over this time."""
        dt, tapers = self._steps.dt, slide(self._steps, window).matrix()
        whole, *frees = (tapers @ (dt[:, None] * part) for part in self._parts)
        total = whole.T @ whole + 1e-12 * np.sum((tapers @ dt) ** 2) * np.eye(whole.shape[1])
        return float(np.clip(min(scipy.linalg.eigvalsh(f.T @ f, total)[0] for f in frees), 0, 1))

    @functools.cached_property
    def share(self) -> float:
        """That share in the window that shows most."""
        return max(self._within(self._time_scale / parts) for parts in (1, 4, 16))

    @functools.cached_property
    def longest_window(self) -> float:
        """The longest that does not hide the excitation, as long ones do short pulses."""
        windows = self._time_scale * 2.0 ** np.arange(-4, 4)
        shares = np.array([self._within(window) for window in windows])
        last = np.flatnonzero(shares >= min(_PLENTY, shares.max() / 2))[-1]
        shortest = 4 * np.median(self._steps.dt)
        return np.inf if last == len(windows) - 1 else max(windows[last], shortest)


@dataclasses.dataclass
class Measured:
    """Some steps, with the measures of them that every fit needs."""

    steps: Steps
    box: Box

    @functools.cached_property
    def scales(self) -> Scales:
        return Scales.of(self.steps, self.box)

    @functools.cached_property
    def freedom(self) -> Freedom:
        return Freedom(self.steps, self.box, self.scales)


def _is_stepped(action: np.ndarray, steps: Steps) -> bool:
    """Whether the action's largest changes are steps that it then holds.

    Some relay would give any step test or square wave, yet each such step shows what the action
    does, since the drift is continuous across it.
    """
    changes = np.abs(np.diff(action)) * (np.diff(steps.run) == 0)
    holds = np.diff(np.flatnonzero(changes >= changes.max(initial=0) / 10))
    return not len(holds) or bool(np.median(holds) > _CHATTER)


def _monotone(action: np.ndarray, z: np.ndarray, jitter: np.ndarray) -> np.ndarray:
    """The nearest actions that a linear feedback gives through any rising curve.

    That covers limits, dead bands, coarse actuators and relays. The controller may have read the
    state anywhere within the sensors' noise, of which ``jitter`` is a sample.
    """
    gain = _index(action, z)
    asked, doubt = z @ gain, _NOISE_BAND * np.std(jitter @ gain)
    order = np.argsort(asked)
    curve = asked[order], scipy.optimize.isotonic_regression(action[order]).x
    return np.clip(action, np.interp(asked - doubt, *curve), np.interp(asked + doubt, *curve))


def _index(action: np.ndarray, z: np.ndarray) -> np.ndarray:
    """The mix of the states that best tells which of two rows has the greater action.

    The loss is logistic, so it is convex and blind to the curve's shape, as in
    https://doi.org/10.1145/1102351.1102363.
    """
    some = thinned(len(z), _FITTED)
    action, z = action[some], z[some]
    pairs = np.random.default_rng(0).integers(len(z), size=(2, _FITTED))
    for _ in range(_RANKINGS):
        rises, gain = action[pairs[0]] - action[pairs[1]], np.zeros(z.shape[1])
        moves, weights = np.sign(rises)[:, None] * (z[pairs[0]] - z[pairs[1]]), np.abs(rises)
        for _ in range(_NEWTON_STEPS):
            wrong = scipy.special.expit(-moves @ gain)
            curvature = (moves.T * weights * wrong * (1 - wrong)) @ moves
            step = np.linalg.lstsq(curvature, (weights * wrong) @ moves)[0]
            gains = gain + np.outer(_STRIDES, step)
            gain = gains[np.argmin(np.logaddexp(0, -gains @ moves.T) @ weights)]
        order = np.argsort(z @ gain)  # Neighbours in this ranking show where it is wrong.
        pairs = np.hstack([pairs, [order[1:], order[:-1]]])
    return gain


def _curved(action: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """The nearest sum of terms. These could follow any smooth path, so each fold is left out."""
    fold, asked = np.arange(len(action)) * _FOLDS // len(action), np.zeros(len(action))
    some = thinned(len(action), _FITTED)
    some = some[np.abs(action[some]) < 1 - 1e-6]
    for k in range(_FOLDS):
        rows = some[fold[some] != k]
        asked[fold == k] = terms[fold == k] @ np.linalg.lstsq(terms[rows], action[rows])[0]
    return asked
