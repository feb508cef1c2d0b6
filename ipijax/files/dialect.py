"""How numbers and tables are written in C, in either precision."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from ipijax.files.program import Program


class Dialect(NamedTuple):
    """Whether the code is in single precision, and what goes before its function's name."""

    single: bool = False
    prefix: str = ""

    @staticmethod
    def of(dtype: Any, prefix: str) -> "Dialect":
        if not isinstance(prefix, str) or not re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)?", prefix):
            raise ValueError(f'prefix must be a C identifier such as "arm_", not {prefix!r}.')
        name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
        if name not in ("float32", "float64"):
            raise ValueError(f'dtype must be "float32" or "float64", not {dtype!r}.')
        return Dialect(name == "float32", prefix)

    @property
    def real(self) -> str:
        return "float" if self.single else "double"

    @property
    def width(self) -> int:
        return 4 if self.single else 8

    def table_bytes(self, program: Program) -> int:
        return sum(t.size * (2 if is_short(t) else self.width) for t in program.tables)

    def number(self, value: float) -> str:
        if math.isfinite(value):
            return f"{np.float32(value)!s}f" if self.single else repr(value)
        name = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
        return f"({self.real}){name}"

    def table(self, name: str, table: np.ndarray) -> str:
        short, values = is_short(table), table.ravel().tolist()
        numbers = [str(int(value)) if short else self.number(value) for value in values]
        each, kind = (24, "short") if short else (8, self.real)
        rows = ",\n".join(",".join(numbers[i : i + each]) for i in range(0, len(numbers), each))
        return f"static const {kind} {name}[{table.size}] = {{\n{rows}\n}};\n\n"


def is_short(table: np.ndarray) -> bool:
    """Whether it holds only small whole numbers. A negative zero is none."""
    whole = (np.abs(table) < 2**15) & (table == np.round(table))
    return bool(np.all(whole & ((table != 0) | ~np.signbit(table))))
