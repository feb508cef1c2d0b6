"""Pickling traced functions, and so whole solutions, as the portable programs of saved files."""

import copyreg
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipijax.files.graph import Unsupported
from ipijax.files.interpreter import Interpreter
from ipijax.files.lowering import lower
from ipijax.files.program import Program
from ipijax.tracing.expression import Formula
from ipijax.tracing.types import Array

_POSITIONS = ((0,), (1,), (0, 1))


class _Unpickled(Formula):
    """A formula whose arithmetic is a program over all its operands, joined into one vector."""

    def __init__(self, program: Program, degrees: dict[tuple[int, ...], float]):
        self._program, self._degrees = program, degrees
        self._key = (program.block, *(table.tobytes() for table in program.tables))
        self._hash = hash(self._key)

    def run(
        self, scalars: Array, arrays: Sequence[Array], inputs: Sequence[Array], quick: bool = False
    ) -> Array:
        operands = [jnp.ravel(operand).astype(float) for operand in (scalars, *arrays, *inputs)]
        return Interpreter(self._program)(jnp.concatenate(operands))

    def degree(self, *positions: int) -> float:
        return self._degrees[positions]

    def piecewise(self, *positions: int) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unpickled, (self._program, self._degrees)


def _reduced(formula: Formula) -> tuple[Any, ...]:
    scalars, arrays, inputs = formula.operands
    kinds = [scalars, *arrays, *inputs]
    ends = np.cumsum([math.prod(kind.shape) for kind in kinds])

    def joined(vector: Array) -> Array:
        parts = zip(jnp.split(vector, ends[:-1]), kinds, strict=True)
        first, *rest = (part.reshape(kind.shape).astype(kind.dtype) for part, kind in parts)
        return formula.run(first, rest[: len(arrays)], rest[len(arrays) :])

    try:
        program = lower(joined, int(ends[-1]))
    except Unsupported as error:
        raise ValueError(f"A function of the problem cannot be pickled: {error}") from None
    degrees = {p: formula.degree(*p) for p in _POSITIONS if max(p) < len(inputs)}
    return _Unpickled, (program, degrees)


def register() -> None:
    """Teach `pickle` to carry formulas."""
    copyreg.pickle(Formula, _reduced)
