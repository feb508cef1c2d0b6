"""Laying tapered windows over the steps, and cutting them into chunks of one shape."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..fitters.instruments import Chunks, taper_at
from .steps import Steps

BLOCKS = 12
_OVERLAP = 4
_WINDOWS_IN_CHUNK = 16
_BATCH_ENTRIES = 2**19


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

    def matrix(self) -> sparse.csr_array:
        """The tapers, one a row."""
        first, end = self.extents
        pointers = np.append(0, np.cumsum(end - first))
        window = np.repeat(np.arange(len(first)), end - first)
        step = np.arange(pointers[-1]) - (pointers[:-1] - first)[window]
        phase = (self.clock[step] - self.start[window]) / self.length[window]
        shape = (len(first), len(self.clock))
        return sparse.csr_array((self.height[window] * taper_at(phase), step, pointers), shape)

    def chunks(self, features: int, padded: int) -> tuple[Chunks, int]:
        """The windows in blocks, batches and chunks, and the number of rows in a chunk."""
        (first, end), count = self.extents, len(self.start)
        blocks = np.array_split(np.arange(count), min(BLOCKS, count))
        each = min(_WINDOWS_IN_CHUNK, bucket(len(blocks[0])))
        spans = end[np.minimum(np.arange(count) + each, count) - 1] - first
        rows = min(bucket(int(max(np.quantile(spans, 0.8), (end - first).max()))), padded)
        reach = np.searchsorted(end, first + rows, "right")

        def cut(block: np.ndarray) -> list[tuple[int, int]]:
            pieces, at = [], block[0]
            while at <= block[-1]:
                stop = max(min(at + each, reach[at], block[-1] + 1), at + 1)
                pieces.append((at, stop))
                at = stop
            return pieces

        pieces = [cut(block) for block in blocks]
        most = bucket(max(map(len, pieces)))
        batches = math.ceil(most / max(_BATCH_ENTRIES // (rows * max(features, 4 * each)), 1))
        size = math.ceil(most / batches)
        table = np.array([own + [(0, 0)] * (batches * size - len(own)) for own in pieces])
        low, high = np.moveaxis(table.reshape(len(blocks), batches, size, 2), -1, 0)
        index = low[..., None] + np.arange(each)
        used, index = index < high[..., None], np.minimum(index, count - 1)
        opening = np.minimum(first[low], padded - rows)
        chunks = Chunks(opening, self.start[index], self.length[index], self.height[index] * used)
        return chunks, rows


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


def bucket(count: int) -> int:
    """The count rounded up a little, so that similar logs share one compiled program."""
    unit = 2 ** max(count.bit_length() - 4, 0)
    return -(-count // unit) * unit
