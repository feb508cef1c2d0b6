"""Episodes from a table in a file."""

import gzip
import io
import os
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from typing import Literal, TextIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ipijax.problem.episode import Episode, first_step_back
from ipijax.readers.log_numbers import (
    EpochColumn,
    NumberColumn,
    confirm_decimal_marks,
    is_epoch,
    is_missing,
)
from ipijax.readers.log_table import MAX_BYTES, LogError, Table, cell_error
from ipijax.readers.log_times import TimestampColumn, is_timestamp
from ipijax.tracing.checks import require_positive

MAX_WORKBOOK_BYTES = 100 * 1024**2
SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}

Integers = NDArray[np.int64]


def read_log(
    path: str | os.PathLike[str],
    *,
    time: str | None = None,
    interval: float | None = None,
    states: str | Sequence[str],
    actions: str | Sequence[str],
    episode: str | None = None,
    hold: bool = True,
    time_unit: str | None = None,
    decimal: Literal[".", ","] | None = None,
    dayfirst: bool | None = None,
    encoding: str = "utf-8-sig",
) -> list[Episode]:
    """Read recordings from a text table of up to 2 GiB, which may be gzipped, or an .xlsx file.

    The header and the separator are found from the column names, which match whatever their
    letter case and spacing. Missing values become NaN, and a row with no time becomes a row
    of NaN, which nothing is integrated across.

    Args:
        path: The file.
        time: The column of times. Numbers are kept as they are. Timestamps become seconds
            since the first one in the file, and so do epoch times whose steps a float would blur.
        interval: In place of ``time``, the time between rows.
        states: The columns of the state, in order.
        actions: The columns of the action, in order.
        episode: A column of labels, one for each recording. Without it the file is one.
        hold: Whether each action acts until the next row, as in `Episode`.
        time_unit: The unit of numeric times, to convert them to seconds: "ns", "us", "ms",
            "s", "min", "h" or "d".
        decimal: The decimal mark, for files in which 1.234 or 1,234 is ambiguous.
        dayfirst: Whether 01/02/2024 is in February, for files in which that matters.
        encoding: The text encoding.

    Returns:
        One `Episode` for each label, in order of first appearance.

    Raises:
        ValueError: If the file is malformed or ambiguous. The message names the line.
    """
    if (time is None) == (interval is None):
        raise TypeError("Name the column of times as time=, or if there is none give interval=.")
    require_positive(interval, "interval")
    if not isinstance(time, str | None) or not isinstance(episode, str | None):
        raise TypeError(f"time and episode each name one column, got {time!r} and {episode!r}.")
    if time_unit not in (None, *SECONDS):
        raise ValueError(f"time_unit must be one of {', '.join(SECONDS)}, got {time_unit!r}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.', ',' or None, got {decimal!r}.")
    if dayfirst not in (None, True, False):
        raise ValueError(f"dayfirst must be True, False or None, got {dayfirst!r}.")
    states, actions = _names("states", states), _names("actions", actions)
    numeric = [*([] if time is None else [time]), *states, *actions]
    path = os.path.expanduser(path)
    try:
        if (size := os.path.getsize(path)) > MAX_BYTES:
            raise LogError(f"its {size:,} bytes are over the limit of 2 GiB. Split the file.")
        with _opened(path, encoding) as file:
            table = Table(file, numeric if episode is None else [*numeric, episode])
            values, lines, labels = _convert(table, numeric, interval, time_unit, decimal, dayfirst)
        values[np.isnan(values[:, 0])] = np.nan
        groups = [np.arange(len(lines))] if episode is None else _group(labels, lines, values[:, 0])
        episodes = []
        for rows in groups:
            t, x, u = np.split(values[rows], [1, 1 + len(states)], axis=1)
            _check_order(t[:, 0], lines[rows])
            episodes.append(Episode(t[:, 0], x, u, hold))
        return episodes
    except LogError as error:
        raise ValueError(f"{path}: {error}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is damaged, or is not what its name says: {error}.") from None
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text. Save it as CSV in UTF-8, or pass its encoding, "
            "such as encoding='cp1252' or encoding='utf-16'."
        ) from error


def _opened(path: str, encoding: str) -> TextIO:
    """The text of the file, or of a workbook's first sheet."""
    if path.lower().endswith(".xlsx"):
        if os.path.getsize(path) > MAX_WORKBOOK_BYTES:
            raise LogError("the workbook is over the limit of 100 MiB. Save it as CSV.")
        sheet = pd.read_excel(path, header=None, dtype=str, na_filter=False, engine="openpyxl")
        return io.StringIO(sheet.to_csv(header=False, index=False), newline=None)
    if path.lower().endswith(".gz"):
        return gzip.open(path, "rt", encoding=encoding)
    return open(path, encoding=encoding)


def _names(argument: str, given: str | Sequence[str]) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a column name or a list of them, got {given!r}.")
    if not names:
        raise ValueError(f"{argument} must name at least one column.")
    return list(map(str, names))


def _convert(
    table: Table,
    names: list[str],
    interval: float | None,
    time_unit: str | None,
    decimal: str | None,
    dayfirst: bool | None,
) -> tuple[NDArray[np.float64], Integers, Integers]:
    """Each row's numbers, its line, and a code for its label, which is -1 if it is blank."""
    timed = interval is None
    signals = [NumberColumn(name, decimal) for name in names[timed:]]
    clock: NumberColumn | TimestampColumn | None = None
    lines: list[Integers] = []
    labels: list[int] = []
    codes = {"": -1}
    for chunk in table.chunks():
        if (
            timed
            and clock is None
            and (first := next((c for c in chunk[0] if not is_missing(c)), None))
        ):
            clock = (
                TimestampColumn(names[0], dayfirst)
                if is_timestamp(first)
                else (EpochColumn if is_epoch(first) else NumberColumn)(names[0], decimal)
            )
        if clock is not None:
            clock.add(chunk[0])
        for k, signal in enumerate(signals, timed):
            signal.add(chunk[k])
        if len(names) in chunk:
            labels += [codes.setdefault(c.strip(), len(codes)) for c in chunk[len(names)].tolist()]
        lines.append(chunk.index.to_numpy())
    if not lines:
        raise LogError("there are no rows below the header.")
    if timed and clock is None:
        raise LogError(f"the time column {names[0]!r} is empty.")
    columns = [*([] if clock is None else [clock]), *signals]
    confirm_decimal_marks([c for c in columns if isinstance(c, NumberColumn)], table.separator)
    values = np.full((sum(map(len, lines)), len(columns)), np.nan)
    for k, column in enumerate(columns):
        numbers = column.values()  # Chunks above the first time are not in the clock's column.
        values[len(values) - len(numbers) :, k] = numbers
    line_numbers = np.concatenate(lines)
    if interval is not None:
        times = interval * SECONDS[time_unit or "s"] * np.arange(len(values))
        values = np.column_stack([times, values])
    if isinstance(clock, NumberColumn):
        if time_unit is None:
            _refuse_day_numbers(values[:, 0], line_numbers, names[0])
        values[:, 0] *= SECONDS[time_unit or "s"]
    return values, line_numbers, np.array(labels, dtype=np.int64)


def _refuse_day_numbers(t: NDArray[np.float64], lines: Integers, name: str) -> None:
    """Spreadsheets count days from 1900. Spot 2000 to 2050, in steps of up to 78 seconds."""
    known = ~np.isnan(t)
    t, lines = t[known], lines[known]
    steps = np.diff(t)
    steps = steps[steps > 0]
    if len(steps) and t.min() >= 36526 and t.max() < 55154 and np.median(steps) < 9e-4:
        complaint = "may be a spreadsheet's date. Pass time_unit='d' if so, or else time_unit='s'."
        raise cell_error(lines[0], name, str(t[0]), complaint)


def _group(labels: Integers, lines: Integers, t: NDArray[np.float64]) -> list[Integers]:
    """The rows of each episode. A blank label repeats the one above where that is safe."""
    known = pd.Series(labels).where(labels >= 0)
    above, below = known.ffill(), known.bfill()
    written_once = known.dropna().is_unique
    settled = above.notna() & (written_once | (above == below) | below.isna())
    if len(doubtful := np.flatnonzero(~settled.to_numpy() & ~np.isnan(t))):
        raise LogError(f"line {lines[doubtful[0]]} has no episode label. Fill it in.")
    return list(known.groupby(above.bfill()).indices.values())


def _check_order(t: NDArray[np.float64], lines: Integers) -> None:
    if step := first_step_back(t):
        before, row = step
        raise LogError(
            f"time runs backwards on line {lines[row]}: {t[row]} follows {t[before]} on line "
            f"{lines[before]}. Put the rows in order, or label each recording in a column and "
            "name it with episode=. Clock times that pass midnight need their date."
        )
