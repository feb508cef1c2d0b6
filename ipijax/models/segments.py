"""Logs made ready for simulation: cleaned, thinned, and cut into segments of one shape."""

import itertools
from typing import NamedTuple

import numpy as np
import scipy

from ipijax.logs.scales import Scales, thinned
from ipijax.logs.sliding import bucket
from ipijax.logs.steps import Steps, wrapped
from ipijax.problem.box import Box
from ipijax.tracing.types import Array

# Faster logs are averaged down to this many rows in a time scale, which moves a fit by about 1e-5.
_ROWS_IN_A_TIME_SCALE = 100
# A glitch lies this many deviations and typical steps from the median of its neighbours.
_GLITCH = 4
_FEWEST_ROWS, _MOST_ROWS = 4, 512
# Blocks are left out in turn. Short logs have fewer, so that their segments stay long.
_FEWEST_BLOCKS, _MOST_BLOCKS = 6, 12
FEWEST_STEPS = _FEWEST_BLOCKS * _FEWEST_ROWS


class Segments(NamedTuple):
    """Pieces of the logs, dealt in order into B blocks of S, and padded to L steps of no length.

    Attributes:
        steps: (B, S, L) the steps.
        dt: (B, S, L) their lengths.
        x: (B, S, L + 1, n) the states, with angles unwrapped.
    """

    steps: np.ndarray
    dt: Array
    x: Array

    @property
    def rows(self) -> np.ndarray:
        """(B, S) how many steps each segment has."""
        return np.count_nonzero(self.dt, axis=2)


def cleaned(steps: Steps, box: Box, scales: Scales) -> Steps:
    """The steps without glitches, and averaged where the logs are needlessly fast."""
    steps = steps.select(steps.dt > 0)
    change, run = wrapped(steps.x[:, 1] - steps.x[:, 0], box), _runs(steps)
    # Each run's samples, unwrapped: one for each step, and one more at its end.
    starts, ends = np.arange(len(run)) + run, steps.bounds[1:] + np.arange(run[-1] + 1)
    x = np.zeros((ends[-1] + 1, box.size))
    x[starts + 1] = change
    x, owner = np.cumsum(x, axis=0), np.searchsorted(ends, np.arange(len(x)))
    firsts = starts[steps.bounds[:-1]]
    x += (steps.x[steps.bounds[:-1], 0] - x[firsts])[owner]
    lowest = np.clip(
        np.arange(len(x)) - 2, firsts[owner], np.maximum(ends[owner] - 4, firsts[owner])
    )
    median = np.median(x[np.minimum(lowest[:, None] + np.arange(5), ends[owner, None])], axis=1)
    local = scipy.ndimage.median_filter(np.abs(np.diff(median, axis=0, append=median[-1:])), (9, 1))
    typical = np.maximum(local, np.quantile(local, 0.9, axis=0))
    x = np.where(np.abs(x - median) > _GLITCH * (scales.noise + typical), median, x)
    steps = steps._replace(x=np.stack([x[starts], x[starts + 1]], axis=1))
    return _averaged(steps, scales.times.min() / _ROWS_IN_A_TIME_SCALE)


def _runs(steps: Steps) -> np.ndarray:
    return np.repeat(np.arange(len(steps.bounds) - 1), np.diff(steps.bounds))


def _averaged(steps: Steps, interval: float) -> Steps:
    """Moving means over k rows, taken every k rows. They obey a linear plant's equations too."""
    parts = []
    for number, (first, end) in enumerate(itertools.pairwise(steps.bounds)):
        dt, x, u = steps.dt[first:end], steps.x[first:end], steps.u[first:end]
        k = max(min(int(interval / dt.mean()), len(dt) // _FEWEST_ROWS), 1)
        if k > 1:
            count = (len(dt) + 1) // k
            times, points = np.append(0, np.cumsum(dt)), np.vstack([x[:, 0], x[-1:, 1]])
            areas = np.pad(np.cumsum(dt[:, None] * u.mean(1), axis=0), ((1, 0), (0, 0)))
            times, points, areas = (
                part[: count * k].reshape(count, k, *part.shape[1:]).mean(1)
                for part in (times, points, areas)
            )
            dt, x = np.diff(times), np.stack([points[:-1], points[1:]], axis=1)
            u = np.repeat((np.diff(areas, axis=0) / dt[:, None])[:, None], 2, axis=1)
        parts.append((dt, x, u, np.full(len(dt), number)))
    return Steps._make(np.concatenate(column) for column in zip(*parts, strict=True))


def cut(steps: Steps, duration: float, skipped: float, most: int) -> Segments | None:
    """Segments about this long, with at most so many steps in all; ``None`` if there are too few.

    The first ``skipped`` of each run is left out, since what acted then was never logged.
    """
    edges, firsts, ends = np.append(0, np.cumsum(steps.dt)), steps.bounds[:-1], steps.bounds[1:]
    firsts = np.minimum(np.searchsorted(edges, edges[firsts] + skipped), (firsts + ends) // 2)
    lengths, rows = edges[ends] - edges[firsts], ends - firsts
    pieces: list[tuple[int, int]] = []
    least = np.maximum(_FEWEST_BLOCKS * lengths / lengths.sum() - 1e-9, rows / _MOST_ROWS)
    counts = np.minimum(
        np.maximum(np.round(lengths / duration), np.ceil(least)), rows // _FEWEST_ROWS
    )
    for first, end, count in zip(firsts, ends, counts.astype(int), strict=True):
        pieces += itertools.pairwise(np.linspace(first, end, 1 + count).astype(int))
    if len(pieces) < _FEWEST_BLOCKS:
        return None
    table = np.array(pieces)
    length = int(np.ptp(table, axis=1).max())
    wanted = max(int(most / np.ptp(table, axis=1).mean()), _MOST_BLOCKS)
    blocks = np.array_split(table[thinned(len(table), wanted)], min(len(table), _MOST_BLOCKS))
    padded = [np.pad(block, ((0, bucket(len(blocks[0])) - len(block)), (0, 0))) for block in blocks]
    first, end = np.moveaxis(np.array(padded), 2, 0)[..., None]
    index = first + np.arange(-(-length // 16) * 16)
    used, index = index < end, np.minimum(index, np.maximum(end - 1, 0))
    x = np.concatenate([steps.x[first, 0], steps.x[index, 1]], axis=2)
    return Segments(index, steps.dt[index] * used, x)
