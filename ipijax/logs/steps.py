"""From episodes to the steps that may be integrated over."""

from typing import NamedTuple

import numpy as np
import scipy

from ipijax.problem.box import Box
from ipijax.problem.episode import Episode, Logs, as_episodes

_NEIGHBOURS = 21
# A change this many times those around it is a reset, a glitch or a wrap, and not motion.
_JUMP = 10
_MARGIN = 0.5
_BRIEF = 9


class Steps(NamedTuple):
    """Pairs of consecutive samples.

    Attributes:
        dt: (S,) the time between them.
        x: (S, 2, n) the states, with periodic axes brought into the box.
        u: (S, 2, m) the actions; a held one is repeated.
        run: (S,) a number shared by the steps of one unbroken stretch.
    """

    dt: np.ndarray
    x: np.ndarray
    u: np.ndarray
    run: np.ndarray

    def select(self, keep: np.ndarray) -> "Steps":
        """The chosen steps, less any run that takes no time. A run breaks where one is left out."""
        run = self.run + np.cumsum(~keep)
        keep = keep & (np.bincount(run, np.where(keep, self.dt, 0))[run] > 0)
        return self if keep.all() else Steps(self.dt[keep], self.x[keep], self.u[keep], run[keep])

    @property
    def bounds(self) -> np.ndarray:
        """The first step of each run, and then S."""
        return np.concatenate([[0], np.flatnonzero(np.diff(self.run)) + 1, [len(self.run)]])

    def within(self, box: Box) -> np.ndarray:
        """Which steps lie in the box."""
        inside = (self.x >= box.low) & (self.x <= box.high)
        return (inside | np.array(box.periodic)).all(axis=(1, 2))


def wrapped(offset: np.ndarray, box: Box) -> np.ndarray:
    """Differences of states, taken the short way round on periodic axes."""
    if not any(box.periodic):
        return offset
    width = 2 * box.radius
    return offset - np.array(box.periodic) * width * np.round(offset / width)


def read_steps(data: Logs, states: Box, actions: int) -> Steps:
    """Check the episodes, and keep each step that crosses no gap, missing value or jump."""
    episodes = _episodes(data, states.size, actions)
    parts = [_pairs(episode, states) for episode in episodes if len(episode.t) > 1]
    if not any(np.any(part[0][part[3]] > 0) for part in parts):
        raise ValueError(
            "The logs hold no usable step: that takes two consecutive rows at different times, "
            "with no NaN in t, x or u."
        )
    dt, x, u, keep = (np.concatenate(column) for column in zip(*parts, strict=True))
    run = np.repeat(np.arange(len(parts)), [len(part[0]) for part in parts])
    steps = Steps(dt, x, u, run).select(keep)
    steps = steps.select(~_jumps(steps, states))
    if any(states.periodic):
        steps = steps._replace(
            x=np.asarray(states.centre) + wrapped(steps.x - states.centre, states)
        )
    return steps


def near(steps: Steps, box: Box) -> Steps:
    """The steps in the box or in the margin that paths from it need; all of them if there are none.

    Brief excursions are kept, or noise and chatter would cut runs to pieces at the edge.
    """
    close, loose = (
        steps.within(
            Box(box.low - margin * box.radius, box.high + margin * box.radius, box.periodic)
        )
        for margin in (_MARGIN, 4 * _MARGIN)
    )
    kept = steps.select(
        close | (loose & scipy.ndimage.binary_closing(close, np.ones(_BRIEF, bool)))
    )
    return kept if len(kept.dt) else steps


def _episodes(data: Logs, n: int, m: int) -> list[Episode]:
    episodes = as_episodes(data)
    for k, episode in enumerate(episodes):
        for name, array, size in (("states", episode.x, n), ("actions", episode.u, m)):
            if array.shape[1] != size:
                hint = " If it has more, say so with an actions Box." if name == "actions" else ""
                raise ValueError(
                    f"Episode {k} has {name} of shape {array.shape}, but the problem has {size} "
                    f"{name}, so the shape must be ({len(array)}, {size}).{hint}"
                )
    return episodes


def _pairs(episode: Episode, states: Box) -> tuple[np.ndarray, ...]:
    t, x, u = episode.t, episode.x, episode.u
    # Of a row that was written twice the later counts, since its action is the one that acts.
    single = np.append((np.diff(t) != 0) | (np.diff(x, axis=0) != 0).any(axis=1), True)
    if episode.hold and not single.all():
        t, x, u = t[single], x[single], u[single]
    dt = np.diff(t)
    xs = np.stack([x[:-1], x[1:]], axis=1)
    us = np.stack([u[:-1], u[:-1] if episode.hold else u[1:]], axis=1)
    known = np.isfinite(dt) & np.isfinite(xs).all(axis=(1, 2)) & np.isfinite(us).all(axis=(1, 2))
    return dt, xs, us, known & ~_gaps(dt)


def _gaps(dt: np.ndarray) -> np.ndarray:
    """Steps that are longer than the local sampling interval and its jitter explain."""
    gaps, moving = np.zeros(len(dt), bool), dt > 0
    lengths = dt[moving]
    if len(lengths) and lengths.max() > 1.5 * lengths.min():
        median, quartile = (
            scipy.ndimage.percentile_filter(lengths, share, _NEIGHBOURS, mode="reflect")
            for share in (50, 25)
        )
        gaps[moving] = lengths > median + np.maximum(median / 2, 6 * (median - quartile))
    return gaps


def _jumps(steps: Steps, states: Box) -> np.ndarray:
    jumps = np.zeros(len(steps.dt), bool)
    for change in np.abs(wrapped(steps.x[:, 1] - steps.x[:, 0], states)).T:
        padded = np.pad(change, 2)
        around = np.maximum(np.maximum(padded[:-4], padded[4:]), np.quantile(change, 0.99))
        jumps |= (change > _JUMP * around) & (around > 0)
    return jumps
