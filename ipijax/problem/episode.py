"""One recording of a plant."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]


@dataclass(frozen=True, init=False, eq=False)
class Episode:
    """States and actions against time, as read-only float64 copies.

    NaN marks a missing value and is kept. Nothing is integrated across one.

    Args:
        t: Times, shape (T,). They may repeat but never decrease.
        x: States, shape (T, n), or (T,) for one state.
        u: Actions, shape (T, m), or (T,) for one action.
        hold: If true, `u[k]` acts from `t[k]` to `t[k+1]`. If false, `u` samples a
            continuous signal.
    """

    t: Array
    x: Array
    u: Array
    hold: bool

    def __init__(self, t: ArrayLike, x: ArrayLike, u: ArrayLike, hold: bool = True) -> None:
        if not isinstance(hold, bool | np.bool_):
            raise TypeError(f"hold must be True or False, got {hold!r}.")
        times = _numbers("t", t)
        if times.ndim != 1 or not len(times):
            raise ValueError(f"t must have shape (T,) with T at least 1, got {times.shape}.")
        if step := first_step_back(times):
            before, row = step
            raise ValueError(
                f"Time runs backwards at row {row}: t[{row}] = {times[row]} follows "
                f"t[{before}] = {times[before]}. Make one Episode for each recording."
            )
        object.__setattr__(self, "t", times)
        object.__setattr__(self, "x", _columns("x", x, len(times)))
        object.__setattr__(self, "u", _columns("u", u, len(times)))
        object.__setattr__(self, "hold", bool(hold))


Logs = Episode | Iterable[Episode]


def as_episodes(data: Logs) -> list[Episode]:
    """One episode or any iterable of them, as a list."""
    episodes = list(data) if isinstance(data, Iterable) else [data]
    if not episodes:
        raise ValueError("data is empty: it needs at least one Episode.")
    for episode in episodes:
        if not isinstance(episode, Episode):
            raise TypeError(
                f"data must be an Episode or a list of them, but holds a {type(episode).__name__}. "
                "Wrap arrays as Episode(t, x, u), and read files with read_log."
            )
    return episodes


def first_step_back(t: Array) -> tuple[int, int] | None:
    """The first two rows between which time decreases, looking past missing times."""
    known = np.flatnonzero(~np.isnan(t))
    drops = np.flatnonzero(np.diff(t[known]) < 0)
    return (int(known[drops[0]]), int(known[drops[0] + 1])) if len(drops) else None


def _numbers(name: str, values: ArrayLike) -> Array:
    try:
        given = np.asarray(values)
        if given.dtype.kind in "cmM":
            raise TypeError(f"got {given.dtype}")
        array = given.astype(np.float64, order="C")
    except (TypeError, ValueError) as error:
        kind = "seconds as real numbers" if name == "t" else "real numbers"
        raise ValueError(f"{name} must be an array of {kind}: {error}.") from None
    if isinstance(values, np.ma.MaskedArray):
        array[np.ma.getmaskarray(values)] = np.nan
    if len(infinite := np.argwhere(np.isinf(np.atleast_1d(array)))):
        raise ValueError(f"{name} is infinite at row {infinite[0, 0]}. Mark a bad sample with NaN.")
    array.flags.writeable = False
    return array


def _columns(name: str, values: ArrayLike, rows: int) -> Array:
    array = _numbers(name, values)
    if array.ndim not in (1, 2) or len(array) != rows or not array.size:
        hint = " Transpose it." if array.ndim == 2 and array.shape[1] == rows else ""
        raise ValueError(
            f"{name} must have one row for each time, shape ({rows}, k) with k at least 1 "
            f"or ({rows},), got {array.shape}.{hint}"
        )
    return array.reshape(rows, -1)
