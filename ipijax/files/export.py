"""Exporting a policy as source code that runs without JAX."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipijax.files.atomic import write_atomically
from ipijax.files.capture import capture, domain_of, require_success, sample_time_of
from ipijax.files.dialect import Dialect
from ipijax.files.program import Program
from ipijax.files.signature import Signature
from ipijax.files.substitutes import in_single_precision, narrowed, within_bytes
from ipijax.files.to_c import to_c, to_header
from ipijax.files.to_numpy import to_numpy
from ipijax.tracing.checks import as_count, require_x64


def export_policy(
    solution: Any,
    path: str | os.PathLike[str],
    *,
    force: bool = False,
    dtype: Any = "float64",
    max_bytes: int | None = None,
    prefix: str = "",
    header: bool = False,
) -> None:
    """Write a solution's policy as one source file, in the language that `path` ends in.

    A `.py` file defines `policy(x)` and needs only NumPy. A `.c` file is C99 and defines
    `void policy(const double *x, double *u)`, which is re-entrant and allocates nothing.
    Both do the policy's own arithmetic, model terms included. The time, if there is a horizon, and
    then any parameters are further arguments after `x`.

    Args:
        solution: A result of `solve` or `load`.
        path: Where to write. An existing file is replaced, but only on success.
        force: Export even if `solution.success` is false.
        dtype: With "float32" the C function takes `float`, and computes in it throughout.
        max_bytes: The most that the file may take, and its tables once compiled. A larger policy
            is replaced by a small network, if in closed loop that costs at most 2% more.
        prefix: Put before the C function's name, so that two controllers link together.
        header: Also write the C declaration, at the same path ending in `.h`.

    Raises:
        ValueError: The solution failed, or its policy cannot be exported faithfully.
    """
    require_x64()
    require_success(solution, force)
    signature, suffix, dialect = (
        Signature.of(solution),
        Path(path).suffix,
        Dialect.of(dtype, prefix),
    )
    if suffix not in (".py", ".c"):
        raise ValueError(f"Cannot export to {path}: end the name in .py for NumPy or .c for C.")
    if suffix == ".py" and (header or dialect != Dialect()):
        raise ValueError(
            "dtype, prefix and header are for C. End the name in .c, or leave them out."
        )
    limit = np.inf if max_bytes is None else as_count(max_bytes, "max_bytes")
    notes = _notes(solution, signature)

    def source(program: Program, more: Sequence[str] = ()) -> bytes:
        if suffix == ".py":
            return to_numpy(program, [*notes, *more], signature).encode()
        return to_c(program, [*notes, *more], signature, dialect).encode()

    def size(program: Program) -> int:
        return max(len(source(program)), dialect.table_bytes(program))

    program, more = _chosen(solution, dialect.single, size, limit)
    write_atomically(path, source(program, more))
    if header:
        declared = to_header(program, [*notes, *more], signature, dialect)
        write_atomically(Path(path).with_suffix(".h"), declared.encode())


def _chosen(
    solution: Any, single: bool, size: Callable[[Program], int], limit: float
) -> tuple[Program, list[str]]:
    """The program to write, and what to say of it."""
    program = capture(solution, "policy")
    if limit < np.inf and size(narrowed(program) if single else program) > limit:
        return within_bytes(solution, single, size, int(limit))
    return (in_single_precision(solution, program) if single else program), []


def _notes(solution: Any, signature: Signature) -> list[str]:
    """Only numbers and identifiers are quoted, so that no text can end up as source code."""
    outcome = "The solution passed its checks."
    if not solution.success:
        outcome = "WARNING: the solution FAILED its checks, and was exported by force."
    elif np.isinf(getattr(solution, "tolerance", 0)):
        outcome = "WARNING: the policy is admissible, but was held to no tolerance and may be poor."
    regret, period = float(getattr(solution, "regret", np.nan)), sample_time_of(solution)
    low, high = domain_of(solution)
    names = [f"x[{k}]" for k in range(len(low))] + [*signature.names] + ["t"] * signature.timed
    ends = np.c_[signature.ends(low, high)]
    return [
        outcome,
        *[f"Measured regret: {regret:.2g} of the mean cost."] * (not np.isnan(regret)),
        f"Estimated error of the value: {float(solution.error):.2g} of its range.",
        *[f"Call it every {period} units of time, and hold its action."] * (period is not None),
        "It was fitted on:",
        *(f"    {a:.6g} <= {name} <= {b:.6g}" for name, (a, b) in zip(names, ends, strict=True)),
        *["Any argument after x is held within its range."] * (signature.extras > 0),
    ]
