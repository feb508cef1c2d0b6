"""Laying tapered windows over the steps, and cutting them into chunks of one shape."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import scipy

from ipijax.fitters.instruments import Chunks, taper_at
from ipijax.logs.scales import thinned
from ipijax.logs.steps import Steps

BLOCKS = 12
_OVERLAP = 4
_LEAST_RUN = 8
_MOST_TURNS = 8
_WINDOWS_IN_CHUNK = 16
_BATCH_ENTRIES = 2**19
_SMALL_ROWS = 1024
_SMALL_ENTRIES = 2**21
# For a regression: rows in a window, windows end to end, and the most windows and rows in them all.
_FEWEST_ROWS, _FEWEST_WINDOWS, _MOST_WINDOWS, _MOST_ENTRIES = 4, 100, 1500, 60_000


class Sliding(NamedTuple):
    """Windows that overlap, each within one run.

    Attributes:
        clock: (S,) the middle of each step.
        start: The clock at which each window opens.
        length: How long it stays open: less than was asked for only in a shorter run.
        height: Its peak, which gives every window the same share of sensor noise.
    """

    clock: np.ndarray
    start: np.ndarray
    length: np.ndarray
    height: np.ndarray

    @property
    def extents(self) -> tuple[np.ndarray, np.ndarray]:
        """Each window's first step, and the one after its last."""
        first = np.searchsorted(self.clock, self.start, "right")
        return first, np.searchsorted(self.clock, self.start + self.length, "left")

    def matrix(self) -> "scipy.sparse.csr_array":
        """The tapers, one a row."""
        first, end = self.extents
        pointers = np.append(0, np.cumsum(end - first))
        window = np.repeat(np.arange(len(first)), end - first)
        step = np.arange(pointers[-1]) - (pointers[:-1] - first)[window]
        phase = (self.clock[step] - self.start[window]) / self.length[window]
        shape = (len(first), len(self.clock))
        return scipy.sparse.csr_array(
            (self.height[window] * taper_at(phase), step, pointers), shape
        )

    def chunks(self, features: int, padded: int) -> tuple[Chunks, np.ndarray, int]:
        """The windows in batches of chunks, where each block starts, and the rows in a chunk."""
        (first, end), count, each = self.extents, len(self.start), _WINDOWS_IN_CHUNK
        spans = end[np.minimum(np.arange(count) + each, count) - 1] - first
        widest = int((end - first).max())
        rows, capacity = bucket(max(int(np.quantile(spans, 0.8)), widest)), 1
        # Where compiling costs more than running, shapes do not follow the window's length.
        small = count * features * _SMALL_ROWS < each * _SMALL_ENTRIES and widest <= _SMALL_ROWS
        if small:
            rows, capacity = _SMALL_ROWS, 256
        rows = min(rows, padded)
        reach = np.searchsorted(end, first + rows, "right")

        def cut(at: int, last: int) -> list[tuple[int, int]]:
            pieces = []
            while at < last:
                pieces.append((at, max(min(at + each, reach[at], last), at + 1)))
                at = pieces[-1][1]
            return pieces

        turns = int(np.clip(count // (BLOCKS * _LEAST_RUN), 1, _MOST_TURNS))
        ends = np.linspace(0, count, BLOCKS * turns + 1).round().astype(int)
        pieces = [cut(*pair) for pair in itertools.pairwise(ends)]
        blocks = [list(itertools.chain(*pieces[k::BLOCKS])) for k in range(BLOCKS)]
        most = bucket(max(map(len, blocks)))
        limit = 1 if small else max(_BATCH_ENTRIES // (rows * max(features, 4 * each)), 1)
        size = math.ceil(most / math.ceil(most / limit))
        blocks = [own + [(0, 0)] * (-len(own) % size) for own in blocks]
        starts = np.cumsum([0, *map(len, blocks)]) // size
        spare = max(capacity, 2 ** int(starts[-1]).bit_length()) - starts[-1]
        table = np.array([*itertools.chain(*blocks), *[(0, 0)] * (spare * size)])
        low, high = table.T.reshape(2, -1, size)
        index = low[..., None] + np.arange(each)
        used, index = index < high[..., None], np.minimum(index, count - 1)
        opening = np.minimum(first[low], padded - rows)
        chunks = Chunks(opening, self.start[index], self.length[index], self.height[index] * used)
        return chunks, starts, rows


def slide(steps: Steps, window: float) -> Sliding:
    """Windows of this length, spread evenly over each run."""
    bounds, edges = steps.bounds, np.append(0, np.cumsum(steps.dt))
    opens, durations = edges[bounds[:-1]], np.diff(edges[bounds])
    longest = np.maximum.reduceat(steps.dt, bounds[:-1])
    lengths = np.minimum(np.maximum(window, 2 * longest), durations)
    hops = np.maximum(lengths / _OVERLAP, longest)
    counts = 1 + np.round((durations - lengths) / hops + 1e-6).astype(int)
    run = np.repeat(np.arange(len(counts)), counts)
    place = np.arange(len(run)) - (np.cumsum(counts) - counts)[run]
    start = opens[run] + place * ((durations - lengths) / np.maximum(counts - 1, 1))[run]
    height = np.sqrt(np.minimum(lengths / window, 1))
    return Sliding((edges[:-1] + edges[1:]) / 2, start, lengths[run], height[run])


def sampled_tapers(steps: Steps, window: float) -> tuple["scipy.sparse.csr_array", np.ndarray]:
    """Enough windows for a regression, and the steps that are their columns.

    They are shorter than asked for if the logs are so short that there would be too few.
    """
    shortest = _FEWEST_ROWS * np.median(steps.dt)
    tapers = slide(steps, max(min(window, steps.dt.sum() / _FEWEST_WINDOWS), shortest)).matrix()
    most = np.clip(_MOST_ENTRIES * tapers.shape[0] // tapers.nnz, _FEWEST_WINDOWS, _MOST_WINDOWS)
    tapers = tapers[thinned(tapers.shape[0], int(most))]
    touched = np.unique(tapers.indices)
    return tapers[:, touched], touched


def bucket(count: int) -> int:
    """The count rounded up a little, so that similar logs share one compiled program."""
    unit = 2 ** max(count.bit_length() - 4, 0)
    return -(-count // unit) * unit


def padded_length(steps: int) -> int:
    """The rows that the compiled program sees. For short logs padding is cheaper than compiling."""
    return 4096 if steps <= 4096 else 16384 if steps <= 16384 else bucket(steps)
