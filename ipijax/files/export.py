"""Exporting a policy as source code that runs without JAX."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ipijax.files.atomic import write_atomically
from ipijax.files.capture import capture, domain_of, horizon_of, require_success
from ipijax.files.to_c import to_c
from ipijax.files.to_numpy import to_numpy
from ipijax.tracing.checks import require_x64

_WRITERS = {".py": to_numpy, ".c": to_c}


def export_policy(solution: Any, path: str | os.PathLike[str], *, force: bool = False) -> None:
    """Write a solution's policy as one source file, in the language that `path` ends in.

    A `.py` file defines `policy(x)` and needs only NumPy. A `.c` file is C99 and defines
    `void policy(const double *x, double *u)`, which is re-entrant and allocates nothing.
    Both do the policy's own arithmetic, model terms included: nothing is approximated. With a
    horizon they are `policy(x, t=0.0)` and `void policy(const double *x, double t, double *u)`.

    Args:
        solution: A result of `solve` or `load`.
        path: Where to write. An existing file is replaced, but only on success.
        force: Export even if `solution.success` is false.

    Raises:
        ValueError: The solution failed, or its policy cannot be exported faithfully.
    """
    require_x64()
    require_success(solution, force)
    writer = _WRITERS.get(Path(path).suffix)
    if writer is None:
        raise ValueError(f"Cannot export to {path}: end the name in .py for NumPy or .c for C.")
    # Only numbers are quoted, so that no text of the user's can end up in source code.
    low, high = domain_of(solution)
    outcome = "The solution passed its checks."
    if not solution.success:
        outcome = "WARNING: the solution FAILED its checks, and was exported by force."
    elif np.isinf(getattr(solution, "tolerance", 0)):
        outcome = "WARNING: the policy is admissible, but was held to no tolerance and may be poor."
    regret = float(getattr(solution, "regret", np.nan))
    notes = [
        outcome,
        *[f"Measured regret: {regret:.2g} of the mean cost."] * (not np.isnan(regret)),
        f"Estimated error of the value: {float(solution.error):.2g} of its range.",
        "It was fitted on:",
        *(f"    {a:.6g} <= x[{i}] <= {b:.6g}" for i, (a, b) in enumerate(np.c_[low, high])),
    ]
    if (horizon := horizon_of(solution)) is not None:
        notes += [f"    0 <= t <= {horizon:.6g}, and any other t is held at the nearer end"]
    write_atomically(path, writer(capture(solution, "policy"), notes, horizon is not None).encode())
