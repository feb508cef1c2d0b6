"""Find the table in a log file and cut it into chunks of cells that know their line."""

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

import numpy as np
import pandas as pd

SEPARATORS = ",;\t|"
MAX_BYTES = 2 * 1024**3
HEADER_SEARCH_LINES = 1000
MAX_LINE_CHARACTERS = 1_000_000
CHUNK_ROWS = 20_000

_STARTS_LIKE_A_NUMBER = re.compile(r"\s*[-+−]?[.,]?\d")


class LogError(ValueError):
    """A fault in a log's content. `read_log` adds the name of the file."""


def cell_error(line: int, column: str, cell: str, complaint: str) -> LogError:
    shown = cell.strip() if len(cell) <= 60 else cell[:60] + "..."
    return LogError(f"line {line}, column {column!r}: {shown!r} {complaint}")


@dataclass(frozen=True)
class _Header:
    separator: str
    names: list[str]
    last_line: int


class Table:
    """The columns `wanted` of an open log."""

    def __init__(self, file: TextIO, wanted: Sequence[str]) -> None:
        lines = _bounded_lines(file)
        head = list(islice(lines, HEADER_SEARCH_LINES))
        self._header = _find_header(head, wanted)
        self._positions = [_position(name, self._header) for name in wanted]
        self._body = chain(head[self._header.last_line :], lines)
        self.separator = self._header.separator

    def chunks(self) -> Iterator[pd.DataFrame]:
        """Frames of text with one column for each wanted name, indexed by line number."""
        rows = self._rows()
        if (first := next(rows, None)) is None:
            return
        if not _is_units(first[1]):
            rows = chain([first], rows)
        while batch := list(islice(rows, CHUNK_ROWS)):
            lines, cells = zip(*batch, strict=True)
            yield pd.DataFrame(np.array(cells, dtype=object), index=np.array(lines), dtype=object)

    def _rows(self) -> Iterator[tuple[int, tuple[str, ...]]]:
        names, offset = self._header.names, self._header.last_line
        width = max(k for k, name in enumerate(names) if name.strip()) + 1
        reader = csv.reader(self._body, delimiter=self.separator, skipinitialspace=True)
        last = offset
        try:
            for row in reader:
                line, last = last + 1, offset + reader.line_num
                if last > line:
                    self._refuse_swallowed_rows(row, line, width)
                if not "".join(row).strip() or _is_comment(row, width) or row == names:
                    continue
                if len(row) < width and self.separator == " ":
                    raise LogError(
                        f"line {line} has {len(row)} cells but the header names {width}, and "
                        "spaces do not show which is missing. Write NaN for it."
                    )
                if len(row) < width:
                    row += [""] * (width - len(row))
                elif len(row) > width and "".join(row[width:]).strip():
                    raise LogError(
                        f"line {line} has {len(row)} cells but the header names {width}. Name "
                        f"every column, and put quotes around cells that hold {self.separator!r}."
                    )
                yield line, tuple([row[k] for k in self._positions])
        except csv.Error as error:
            raise LogError(f"line {last + 1}: {error}. Is a quote left open?") from None

    def _refuse_swallowed_rows(self, row: list[str], line: int, width: int) -> None:
        """A cell may span lines, but one that holds whole rows of numbers is a stray quote."""
        for text in chain.from_iterable(cell.splitlines()[1:] for cell in row):
            cells = text.split(self.separator)
            if len(cells) >= width and sum(map(_is_numeric, cells)) >= 2:
                raise LogError(f"line {line} opens a quote that runs into the rows below it.")


def _bounded_lines(file: TextIO) -> Iterator[str]:
    read = 0
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if (read := read + len(line)) > MAX_BYTES:
            raise LogError("it unpacks to more than the limit of 2 GiB. Split the file.")
        if len(line) > MAX_LINE_CHARACTERS:
            raise LogError(f"line {number} is over the limit of {MAX_LINE_CHARACTERS} characters.")
        yield line


def _key(name: str) -> str:
    """A name without its letter case, spaces, underscores and leading comment mark."""
    return re.sub(r"^[#%]+|[\s_\u200b\ufeff]", "", unicodedata.normalize("NFKC", name).casefold())


def _is_numeric(cell: str) -> bool:
    return bool(_STARTS_LIKE_A_NUMBER.match(cell))


def _is_comment(row: list[str], width: int) -> bool:
    """A full row that starts with # is data, such as a label `#3` or Excel's `#N/A`."""
    return row[0].startswith("#") and (len(row) < width or not any(map(_is_numeric, row[1:])))


def _is_units(cells: tuple[str, ...]) -> bool:
    clock_or_number = any(_is_numeric(cell) or ":" in cell and cell[-1].isdigit() for cell in cells)
    return not clock_or_number


def _candidates(head: list[str], separators: str) -> Iterator[_Header]:
    """Each early line, split at each separator."""
    for k, line in enumerate(head):
        for separator in separators:
            if separator not in line:
                continue
            reader = csv.reader(head[k : k + 10], delimiter=separator, skipinitialspace=True)
            try:
                names = next(reader)
            except csv.Error:
                continue
            marked = separator == " " and names[:1] in (["#"], ["%"])
            yield _Header(separator, names[marked:], k + reader.line_num)


def _find_header(head: list[str], wanted: Sequence[str]) -> _Header:
    """The first line with every wanted name, or else the one most like a header."""
    keys = set(map(_key, wanted))
    best, best_score = None, (0, 1)
    # A title has spaces too, so they separate only if nothing else does.
    for header in chain(_candidates(head, SEPARATORS), _candidates(head, " ")):
        found = len(keys.intersection(map(_key, header.names)))
        if found == len(keys):
            return header
        filled = [name for name in header.names if name.strip()]
        numeric = sum(map(_is_numeric, filled))
        score = (found, len(filled) - 2 * numeric)
        if score > best_score and (header.separator != " " or found > best_score[0]):
            best, best_score = header, score
    if best is not None:
        return best
    if not "".join(head).strip():
        raise LogError("the file is empty.")
    raise LogError(
        f"none of the first {HEADER_SEARCH_LINES} lines is a header that names "
        f"{', '.join(map(repr, wanted))}, separated by commas, semicolons, tabs or spaces. "
        f"The file starts with {''.join(head[:5]).strip()[:80]!r}."
    )


def _position(name: str, header: _Header) -> int:
    matches = [k for k, other in enumerate(header.names) if _key(other) == _key(name)]
    exact = [k for k in matches if header.names[k].strip() == name.strip()]
    if len(exact or matches) == 1:
        return (exact or matches)[0]
    existing = ", ".join(repr(other.strip()[:60]) for other in header.names if other.strip())
    fault = "more than one column matches" if matches else "there is no column"
    raise LogError(f"{fault} {name!r}. The header on line {header.last_line} has {existing}.")
