"""Whether the logs move the states and the actions enough to tell their effects apart."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, spatial

from ipijax.interfaces.method import Method
from ipijax.logs.actions import logged_range
from ipijax.logs.scales import embedded, powers, thinned
from ipijax.logs.sliding import Sliding, slide
from ipijax.logs.steps import Steps, wrapped
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import scatter

#: Under pure feedback, noise and the fit of its law leave less than this share of an action free.
LEAST_FREE = 0.01

# A direction counts as moved if its windowed variance is this many times the sensor noise's.
_ABOVE_NOISE = 20
_ROUNDING = 1e-9
_CELLS = 400
_APART = 10
_FITTED, _FOLDS = 3000, 10
# Long logs are sampled in so many stretches of so many steps.
_MOST_STRETCHES, _STRETCH = 12, 4096
# A window hides the excitation if it leaves less than this share free, and half of the most.
_PLENTY = 0.2


class Excitation(NamedTuple):
    """What the logs explore.

    Attributes:
        free: The least share of any windowed action's variance that the state does not explain.
        states: Whether every direction of the state moves by more than noise.
        actions: Whether every direction of the action does, at a given state.
        determined: Whether the windows reach every weight that matters in the box.
    """

    free: float
    states: bool
    actions: bool
    determined: bool


def whitener(gram: np.ndarray, local: bool) -> np.ndarray:
    """The inverse of a Cholesky factor. Features that are hardly visited count for little."""
    shift = (1e-6 if local else 1e-13) * np.trace(gram) / len(gram) + 1e-300
    factor = np.linalg.cholesky(gram + shift * np.eye(len(gram)))
    return linalg.solve_triangular(factor, np.eye(len(gram)), lower=True)


def excitation(
    plant: Plant,
    method: Method,
    steps: Steps,
    sliding: Sliding,
    noise: np.ndarray,
    gram: np.ndarray,
    asked: np.ndarray,
    features: int,
) -> Excitation:
    """Measure it from the Gram matrix of the instruments, the actions and a constant.

    ``asked`` holds the instruments at points of the box, and the first ``features`` of them
    depend on the state alone.
    """
    n, m, count = plant.states.size, plant.actions.size, len(sliding.start)
    unknowns, local = len(gram) - m - 1, method.basis.local
    determined = count >= max(1.5 * unknowns, 12)
    if not local:
        own = gram[:unknowns, :unknowns]
        white = whitener(own, local)
        unseen = 1e-13 * np.trace(own) / unknowns * np.sum((asked @ white.T) ** 2)
        determined &= unseen < 0.01 * np.sum(asked**2)

    actions = slice(unknowns, unknowns + m)
    total = gram[actions, actions] - np.outer(gram[actions, -1], gram[actions, -1]) / gram[-1, -1]
    state = np.append(np.arange(features), -1)
    explained = whitener(gram[np.ix_(state, state)], local) @ gram[state, actions]
    left = (gram[actions, actions] - explained.T @ explained) * count / max(count - features, 1)
    free = linalg.eigvalsh(left, total + 1e-12 * gram[-1, -1] * np.eye(m))[0]

    moved = _above_noise(steps, plant.states, method.plan.action_range, sliding, noise)
    return Excitation(
        float(np.clip(free, 0, 1)),
        moved(n),
        moved(n + m) or not method.model_free,
        bool(determined),
    )


def _above_noise(
    steps: Steps, box: Box, action_range: Box, sliding: Sliding, noise: np.ndarray
) -> Callable[[int], bool]:
    """A test of the first so many entries of (x, u): is each mix of them more than noise?"""
    x = wrapped(steps.x[:, 0] - steps.x[0, 0], box)
    size = np.concatenate([x.std(0), action_range.radius]) + 1e-300
    signals = np.hstack([x, steps.u[:, 0] - action_range.centre]) / size
    tapers = sliding.matrix().multiply(steps.dt[None, :]).tocsr()
    windowed, areas = tapers @ signals, tapers.sum(axis=1)
    windowed -= np.outer(areas, areas @ windowed / (areas @ areas))
    floor = (
        _ABOVE_NOISE * np.sum(tapers.data**2) * (np.pad(noise, (0, action_range.size)) / size) ** 2
    )
    excess = windowed.T @ windowed - np.diag(floor + _ROUNDING * (areas @ areas))
    return lambda count: bool(np.linalg.eigvalsh(excess[:count, :count])[0] > 0)


def _freedom(steps: Steps, box: Box, windows: np.ndarray) -> np.ndarray:
    """For each window, the least share of any mix of the actions that is no feedback of the state.

    The feedback may be nonlinear, and may saturate.
    """
    stretches = np.arange(len(steps.dt)) // _STRETCH
    steps = steps.select(np.isin(stretches, thinned(stretches[-1] + 1, _MOST_STRETCHES)))
    z, u = embedded(steps.x[:, 0], box), logged_range(steps).normalise(steps.u[:, 0])
    affine = np.column_stack([np.ones(len(z)), z])
    curved = np.hstack([affine, powers(z)[:, 1 : len(z) // 20]])
    laws = [[_saturating(action, affine), _curved(action, curved)] for action in u.T]
    lefts = u - np.clip(np.moveaxis(np.array(laws), 0, 2), -1, 1)

    def share(window: float) -> float:
        tapers = slide(steps, window).matrix()
        whole, *frees = (tapers @ (steps.dt[:, None] * part) for part in (u - u.mean(0), *lefts))
        total = whole.T @ whole + 1e-12 * np.sum((tapers @ steps.dt) ** 2) * np.eye(u.shape[1])
        return float(np.clip(min(linalg.eigvalsh(f.T @ f, total)[0] for f in frees), 0, 1))

    return np.array([share(window) for window in windows])


def _saturating(action: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """The linear feedback, through a hard or soft limit, that best gives an action in [−1, 1]."""
    some = thinned(len(action), _FITTED)

    def law(weights: np.ndarray, terms: np.ndarray) -> np.ndarray:
        asked, (bias, straight, bent) = terms @ weights[3:], weights[:3]
        return bias + straight * asked + bent * np.tanh(asked)

    def misses(weights: np.ndarray) -> np.ndarray:
        return law(weights, affine[some]).clip(-1, 1) - action[some]

    first = np.append([0, 1, 0], np.linalg.lstsq(affine[some], action[some])[0])
    return law(optimize.least_squares(misses, first, max_nfev=30).x, affine)


def _curved(action: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Likewise a sum of terms. These could follow any smooth path, so each fold is left out."""
    fold, asked = np.arange(len(action)) * _FOLDS // len(action), np.zeros(len(action))
    some = thinned(len(action), _FITTED)
    some = some[np.abs(action[some]) < 1 - 1e-6]
    for k in range(_FOLDS):
        rows = some[fold[some] != k]
        asked[fold == k] = terms[fold == k] @ np.linalg.lstsq(terms[rows], action[rows])[0]
    return asked


def free_share(steps: Steps, box: Box, time_scale: float) -> float:
    """The share of the actions that is no feedback of the state, in the window that shows most."""
    return float(_freedom(steps, box, time_scale / np.array([1, 4, 16])).max())


def longest_excited(steps: Steps, box: Box, time_scale: float) -> float:
    """The longest window that does not hide the excitation, as long ones do short pulses."""
    windows = time_scale * 2.0 ** np.arange(-4, 4)
    shares = _freedom(steps, box, windows)
    last = np.flatnonzero(shares >= min(_PLENTY, shares.max() / 2))[-1]
    return np.inf if last == len(windows) - 1 else max(windows[last], 4 * np.median(steps.dt))


def coverage(steps: Steps, box: Box, visits: int) -> float:
    """The share of the box that the logs pass near on so many separate occasions.

    On one or two axes, near is within a twentieth of the box's width.
    """
    index = thinned(len(steps.dt), 20_000)
    z = wrapped(steps.x[index, 0] - box.centre, box) / box.radius
    index, z = (part[(np.abs(z) < 2).all(axis=1)] for part in (index, z))
    if not len(z):
        return 0.0
    sizes, radius = np.where(box.periodic, 2.0, 8.0), min(2 * _CELLS ** (-1 / max(box.size, 2)), 1)
    tree = spatial.KDTree((z + 4) % sizes, boxsize=sizes)
    points = (2 * scatter(512 if box.size < 8 else 64, box.size, seed=5) + 3) % sizes
    if visits == 1:
        return float(np.mean(tree.query(points, p=np.inf)[0] <= radius))

    def occasions(near: np.ndarray) -> int:
        return int(np.sum((np.diff(near) > _APART) | (np.diff(steps.run[near]) > 0))) + 1

    found = tree.query_ball_point(points, radius, p=np.inf, return_sorted=True)
    return float(np.mean([occasions(index[near]) >= visits for near in found]))


def reach(steps: Steps, box: Box) -> float:
    """The least ratio, over the axes, of the logs' extent to the extent that they must serve."""
    low, high = np.quantile(steps.x[thinned(len(steps.dt)), 0], [0.002, 0.998], axis=0)
    return float(np.min((high - low) / (np.maximum(high, box.high) - np.minimum(low, box.low))))
