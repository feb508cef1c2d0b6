"""Cells to numbers, with a point or a comma as the decimal mark."""

import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ipijax.readers.log_table import cell_error

MISSING = frozenset(
    {"", "nan", "-nan", "na", "n/a", "n.a.", "#n/a", "#nv", "<na>", "nat", "null", "none", "\\n"}
    | {"-", "--", "–", "—", "?"}
)

_OTHER = {".": ",", ",": "."}
_PLAIN = re.compile(r"[-+0-9eE.,\n]*")
_DOUBTFUL = {m: re.compile(rf"^[-+]?[1-9]\d{{0,2}}[{m}]\d{{3}}$", re.M) for m in _OTHER}
_CERTAIN = {m: re.compile(rf"^(?![-+]?[1-9]\d{{0,2}}[{m}]\d{{3}}$).*[{m}]", re.M) for m in _OTHER}
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?P<group>[{other}'’\s])\d{{3}}(?:(?P=group)\d{{3}})*|\d+)"
        rf"(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    )
    for mark, other in _OTHER.items()
}


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


class NumberColumn:
    """Converts one column chunk by chunk, and gathers evidence of its decimal mark.

    Without `decimal`, the mark in 1.234 or 1,234 is read as a decimal mark, and
    `confirm_decimal_marks` must judge that reading once the whole file has been seen.
    """

    def __init__(self, name: str, decimal: str | None) -> None:
        self.name, self.decimal = name, decimal
        self.certain_marks: set[str] = set()
        self.first_doubts: dict[str, tuple[int, str]] = {}
        self._parts: list[NDArray[np.float64]] = []

    _read: Callable[[str], float] = float

    def add(self, column: pd.Series) -> None:
        cells, lines = [cell.strip() for cell in column.tolist()], column.index.tolist()
        values = self._plain(cells, lines)
        if values is None:
            values = np.array(list(map(self._number, cells, lines)))
        for k in np.flatnonzero(np.isinf(values))[:1]:
            raise cell_error(lines[k], self.name, cells[k], "is too large for a 64-bit float.")
        self._parts.append(values)

    def values(self) -> NDArray[np.float64]:
        return np.concatenate(self._parts)

    def _plain(self, cells: list[str], lines: list[int]) -> NDArray[np.float64] | None:
        """The whole chunk at once, if it holds only ungrouped numbers with one kind of mark."""
        text = "\n".join(cells)
        mark = self.decimal or ("," if "," in text else ".")
        if _OTHER[mark] in text or not _PLAIN.fullmatch(text):
            return None
        try:
            values = np.array(
                [self._read(cell or "nan") for cell in text.replace(",", ".").split("\n")]
            )
        except (ValueError, ArithmeticError):
            return None
        if len(values) != len(cells):
            return None
        if mark in text and _CERTAIN[mark].search(text):
            self.certain_marks.add(mark)
        if mark not in self.first_doubts and (doubt := _DOUBTFUL[mark].search(text)):
            self.first_doubts[mark] = lines[text.count("\n", 0, doubt.start())], doubt[0]
        return values

    def _number(self, cell: str, line: int) -> float:
        if cell.lower() in MISSING:
            return math.nan
        if cell.lower() in ("true", "false"):
            return float(cell.lower() == "true")
        text = cell.replace("−", "-")
        for mark in self.decimal or (",." if text.rfind(",") > text.rfind(".") else ".,"):
            if not (match := _NUMBER[mark].fullmatch(text)):
                continue
            if _DOUBTFUL[mark].match(text):
                self.first_doubts.setdefault(mark, (line, cell))
            elif mark in text or match["group"] == _OTHER[mark]:
                self.certain_marks.add(mark)
            if match["group"]:
                text = text.replace(match["group"], "")
            return self._read(text.replace(",", "."))
        setting = f" with decimal={self.decimal!r}" if self.decimal else ""
        raise cell_error(
            line,
            self.name,
            cell,
            f"is not a number{setting}. Correct it, or leave the cell empty to mark it missing.",
        )


class EpochColumn(NumberColumn):
    """Times so large that a float would blur their steps. It gives them from the first."""

    origin: Decimal | None = None

    def _read(self, text: str) -> float:  # type: ignore[override]
        time = Decimal(text)
        if self.origin is None and time.is_finite():
            self.origin = time
        return float(time - (self.origin or 0))

    def values(self) -> NDArray[np.float64]:
        """As they were written, if that loses under a ten-thousandth of a step."""
        since, origin = super().values(), float(self.origin or 0)
        steps = np.diff(since[~np.isnan(since)])
        exact = np.spacing(abs(origin)) < 1e-4 * steps[steps > 0].min(initial=np.inf)
        return since + exact * origin


def is_epoch(cell: str) -> bool:
    """Whether it has ten digits before any mark, as a count of seconds or less since 1970 has."""
    return bool(re.match(r"\s*\d{10}", cell))


def confirm_decimal_marks(columns: Sequence[NumberColumn], separator: str) -> None:
    """Refuse 1.234 or 1,234 unless its column, the file or the separator makes it a decimal."""
    in_file = set().union(*(column.certain_marks for column in columns))
    customary = {"," if separator == ";" else "."}
    for column in columns:
        for mark, (line, cell) in column.first_doubts.items():
            if not column.decimal and (column.certain_marks or in_file or customary) != {mark}:
                raise cell_error(
                    line,
                    column.name,
                    cell,
                    f"is ambiguous. Pass decimal={mark!r} to read {cell.replace(',', '.')}, "
                    f"or decimal={_OTHER[mark]!r} to read {cell.replace(mark, '')}.",
                )
