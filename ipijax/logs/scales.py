"""The scales of a set of logs, so that no choice depends on units."""

from typing import NamedTuple

import numpy as np

from ipijax.logs.steps import Steps, wrapped
from ipijax.problem.box import Box

_MOST_SAMPLES = 50_000


class Scales(NamedTuple):
    """For each state: its sensor's noise, and the time in which it moves by its deviation."""

    noise: np.ndarray
    times: np.ndarray

    @staticmethod
    def of(steps: Steps, states: Box) -> "Scales":
        noise = sensor_noise(steps, states)
        return Scales(noise, time_scales(steps, states, noise))


def thinned(count: int, most: int = _MOST_SAMPLES) -> np.ndarray:
    """At most ``most`` of the numbers below ``count``, in order and with no period."""
    if count <= most:
        return np.arange(count)
    return ((np.arange(most) + np.random.default_rng(0).random(most)) * (count / most)).astype(int)


def sensor_noise(steps: Steps, states: Box) -> np.ndarray:
    """The standard deviation of white noise on each state, from third divided differences."""
    usable = (steps.run[:-2] == steps.run[2:]) & (steps.dt[:-2] * steps.dt[1:-1] * steps.dt[2:] > 0)
    first = np.flatnonzero(usable)
    if not len(first):
        return np.zeros(states.size)
    index = first[thinned(len(first)), None] + np.arange(3)
    t = np.pad(np.cumsum(steps.dt[index], axis=1), ((0, 0), (1, 0)))
    t /= t[:, -1:]
    weights = 1 / np.prod(t[:, :, None] - t[:, None, :] + np.eye(4), axis=2)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    moves = np.cumsum(wrapped(steps.x[index, 1] - steps.x[index, 0], states), axis=1)
    squares = np.sort(np.einsum("sj,sjn->sn", weights[:, 1:], moves) ** 2, axis=0)
    # The largest are kinks where the action jumps. The least 70% of χ²₁ have mean 0.31.
    white = np.sqrt(squares[: max(round(0.7 * len(squares)), 1)].mean(0) / 0.31)
    return np.maximum(white, _resolution(np.diff(moves, 2, axis=1)[:, 0]) / np.sqrt(12))


def _resolution(bends: np.ndarray) -> np.ndarray:
    """A sensor's least step, from second differences. A coarse one mostly repeats its reading."""
    sizes = np.abs(bends)
    stepped = sizes > 1e-9 * sizes.max(0)
    least = np.min(sizes, axis=0, where=stepped, initial=np.inf)
    # Most of its steps are of that one size, as the kinks of a smooth signal never are.
    counted = np.sum(stepped & (sizes < 1.01 * least), axis=0)
    return np.where(counted > np.maximum(stepped.sum(0) / 4, 20), least, 0)


def spread(steps: Steps, states: Box) -> np.ndarray:
    """The standard deviation of each state."""
    x = steps.x[thinned(len(steps.dt)), 0]
    return np.minimum(x.std(0), wrapped(x - x[0], states).std(0))


def time_scales(steps: Steps, states: Box, noise: np.ndarray) -> np.ndarray:
    """The time in which each state moves by its standard deviation."""
    size = spread(steps, states)
    path = np.cumsum(wrapped(steps.x[:, 1] - steps.x[:, 0], states), axis=0)
    clock, times = np.cumsum(steps.dt), np.full(states.size, np.inf)
    undecided, lag = size > 2 * noise, 1
    while undecided.any():
        first = np.flatnonzero(steps.run[:-lag] == steps.run[lag:])
        if len(first) < len(clock) / 4:
            break
        first = first[thinned(len(first))]
        moved = np.mean((path[first + lag] - path[first]) ** 2, axis=0) - 2 * noise**2
        elapsed = np.sqrt(np.mean((clock[first + lag] - clock[first]) ** 2))
        seen = undecided & (moved > 0)
        times[seen] = elapsed * size[seen] / np.sqrt(moved[seen])
        undecided &= moved < np.maximum(10 * noise**2, 0.05 * size**2)
        lag *= 2
    return np.clip(times, clock[-1] / len(clock), clock[-1])


def embedded(x: np.ndarray, box: Box) -> np.ndarray:
    """States in half-widths of the box, with a sine and a cosine for each periodic axis."""
    z = box.normalise(x)
    sines = np.where(box.periodic, np.sin(np.pi * z), z)
    return np.hstack([sines, np.cos(np.pi * z[:, box.periodic])])


def powers(x: np.ndarray) -> np.ndarray:
    """Powers up to the fourth of a few mixes of the states."""
    mixes = np.random.default_rng(0).standard_normal((x.shape[1], 8)) / np.sqrt(x.shape[1])
    z = (x - x.mean(0)) / (x.std(0) + 1e-300) @ mixes
    return np.hstack([np.ones((len(z), 1)), z, z * z, z * z * z, (z * z) ** 2])
