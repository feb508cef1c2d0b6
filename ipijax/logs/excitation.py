"""Whether the logs move the states and the actions enough to tell their effects apart."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

from ipijax.interfaces.method import Method
from ipijax.logs.freedom import LEAST_FREE, Measured
from ipijax.logs.scales import thinned
from ipijax.logs.sliding import Sliding
from ipijax.logs.steps import Steps, wrapped
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import scatter

# A direction counts as moved if its windowed variance is this many times the sensor noise's.
_ABOVE_NOISE = 20
_ROUNDING = 1e-9
_CELLS = 400
_APART = 10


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
    return scipy.linalg.solve_triangular(factor, np.eye(len(gram)), lower=True)


def excitation(
    plant: Plant,
    method: Method,
    logged: Measured,
    sliding: Sliding,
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
    free = scipy.linalg.eigvalsh(left, total + 1e-12 * gram[-1, -1] * np.eye(m))[0]

    moved = _above_noise(
        logged.steps, plant.states, method.plan.action_range, sliding, logged.scales.noise
    )
    # A poor basis may take a nonlinear feedback for excitation.
    fed_back = method.model_free and determined and logged.freedom.share < LEAST_FREE
    return Excitation(
        logged.freedom.share if fed_back else float(np.clip(free, 0, 1)),
        moved(n),
        (moved(n + m) and not fed_back) or not method.model_free,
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
    tree = scipy.spatial.KDTree((z + 4) % sizes, boxsize=sizes)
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
