"""Timestamps to seconds.

A timestamp is cut into its clock and its date. A log has few distinct dates, so pandas can
try every spelling on them, and both orders of day and month, at little cost.
"""

import re
from array import array

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ipijax.readers.log_numbers import is_missing
from ipijax.readers.log_table import LogError, cell_error

_CLOCK = re.compile(
    r"(?<![\d:])(\d{1,6}):([0-5]?\d)(?::([0-5]?\d|60))?(?:[.,](\d+))?(?![\d:])"
    r"(?:\s*([ap])\.?m\b\.?)?(?:\s*((?:utc|gmt)?\s*[-+]\d\d?(?::?\d\d)?|z|utc?|gmt|[a-z]{1,3}t)\b)?"
)
_COMPACT = re.compile(r"((?:19|20)\d\d[01]\d[0-3]\d)[t_ -]?([0-2]\d)([0-5]\d)([0-5]\d)(?![\d:])")
_DATE = re.compile(r"\d+([-/.])\d+\1\d+\.?$|\d.*[a-z]{3}.*\d|[a-z]{3}.*\d\D+\d")
_OFFSET = re.compile(r"([-+])(\d\d?):?(\d\d)?$")
_DATE_NOISE = re.compile(
    r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th|t)\b|\bat\b|[-/.,_\s]"
)
_UNAMBIGUOUS_DATES = ["%Y %m %d", "%Y %b %d"] + [
    f"{order} {year}" for order in ("%d %b", "%b %d", "%d %B", "%B %d") for year in ("%Y", "%y")
]
_UNREADABLE = "is not a timestamp. Write it like 2024-01-31 12:00:00.25, or leave the cell empty."


def is_timestamp(cell: str) -> bool:
    text = cell.strip().lower()
    return ":" in text or bool(_COMPACT.match(text) or _DATE.match(text[:80]))


class TimestampColumn:
    """Converts one column chunk by chunk, to seconds since its first timestamp."""

    def __init__(self, name: str, dayfirst: bool | None) -> None:
        self.name, self.dayfirst = name, dayfirst
        self._dates: dict[str, tuple[int, int, str]] = {}  # text: code, first line, first cell
        self._zones: dict[str, int] = {}
        self._zone_kind: str | None = None
        self._codes, self._seconds, self._fractions = array("q"), array("q"), array("d")

    def add(self, column: pd.Series) -> None:
        for line, cell in zip(column.index.tolist(), column.tolist(), strict=True):
            code, seconds, fraction = -1, 0, np.nan
            if not is_missing(cell):
                date, seconds, fraction = self._split(cell, line)
                code = self._dates.setdefault(date, (len(self._dates), line, cell))[0]
            self._codes.append(code)
            self._seconds.append(seconds)
            self._fractions.append(fraction)

    def values(self) -> NDArray[np.float64]:
        codes, fractions = np.asarray(self._codes), np.asarray(self._fractions)
        whole = 86400 * self._days()[codes] + np.asarray(self._seconds)
        first = np.argmax(codes >= 0)
        return (whole - whole[first]) + (fractions - fractions[first])

    def _split(self, cell: str, line: int) -> tuple[str, int, float]:
        """The date as text, whole seconds after its midnight in UTC, and the fraction."""
        text = cell.strip().lower()
        if compact := _COMPACT.match(text):
            text = "{} {}:{}:{}".format(*compact.groups()) + text[compact.end() :]
        if not (clock := _CLOCK.search(text)):
            return text, 0, 0.0
        date = (text[: clock.start()] + text[clock.end() :]).strip()
        hours, minutes, seconds, fraction, half, zone = clock.groups()
        if seconds is None and fraction and not date and not half:
            hours, minutes, seconds = "0", hours, minutes
        elif seconds is None and not date and not half:
            complaint = "is ambiguous: hours and minutes, or minutes and seconds? Write hh:mm:ss."
            raise cell_error(line, self.name, cell, complaint)
        hour = int(hours)
        if hour > (12 if half else 24 if date else hour) or (fraction and seconds is None):
            raise cell_error(line, self.name, cell, _UNREADABLE)
        if half:
            hour = hour % 12 + 12 * (half == "p")
        whole = 3600 * hour + 60 * int(minutes) + int(seconds or 0)
        return date, whole - self._offset(zone or "", cell, line), float(f"0.{fraction or 0}")

    def _offset(self, zone: str, cell: str, line: int) -> int:
        """Seconds ahead of UTC. A named zone or none counts as 0, if every row shares it."""
        if zone not in self._zones:
            offset = _OFFSET.search(zone)
            kind = "utc" if offset or zone in ("z", "ut", "utc", "gmt") else zone
            if self._zone_kind not in (None, kind):
                complaint = "changes the time zone. Give every row an offset such as +01:00."
                raise cell_error(line, self.name, cell, complaint)
            self._zone_kind, self._zones[zone] = kind, 0
            if offset:
                sign, hours, minutes = offset.groups("0")
                self._zones[zone] = int(sign + "60") * (60 * int(hours) + int(minutes))
        return self._zones[zone]

    def _days(self) -> NDArray[np.float64]:
        """The day number of each distinct date."""
        if list(self._dates) == [""]:
            return np.zeros(1)
        dates = pd.Series([" ".join(_DATE_NOISE.sub(" ", date).split()) for date in self._dates])
        if (spans := dates.str.extract(r"^(\d{1,9}) days?$")[0]).notna().all():
            return spans.to_numpy(float)
        orders = {True: ["%d %m"], False: ["%m %d"], None: ["%d %m", "%m %d"]}[self.dayfirst]
        readings = [_day_numbers(dates, order) for order in orders]
        valid = [days for days in readings if not np.isnan(days).any()]
        if not valid:
            setting = "" if self.dayfirst is None else f" Check dayfirst={self.dayfirst}."
            raise self._error(max(np.isnan(d).argmax() for d in readings), _UNREADABLE + setting)
        if len(differs := np.flatnonzero(np.diff(valid[0]) != np.diff(valid[-1]))):
            complaint = "is ambiguous. Pass dayfirst=True for day/month, or False for month/day."
            raise self._error(differs[0] + 1, complaint)
        return valid[0]

    def _error(self, code: int | np.integer, complaint: str) -> LogError:
        _, line, cell = list(self._dates.values())[code]
        return cell_error(line, self.name, cell, complaint)


def _day_numbers(dates: pd.Series, order: str) -> NDArray[np.float64]:
    days = np.full(len(dates), np.nan)
    dates = dates.str.replace(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", regex=True)
    dates = dates.str.replace(r"\bsept\b", "sep", regex=True)
    for spelling in [*_UNAMBIGUOUS_DATES, f"{order} %Y", f"{order} %y"]:
        left = np.isnan(days) & dates.str.contains(" ").to_numpy(bool)
        if left.any():
            parsed = pd.to_datetime(dates[left], format=spelling, errors="coerce")
            days[left] = (parsed - pd.Timestamp(0).as_unit("s")).dt.days
    return days
