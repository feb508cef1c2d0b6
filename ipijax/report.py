"""The short report that printing an answer gives."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from .solution import Answer


def report(answer: "Answer") -> str:
    """A few lines: the outcome, the evidence, and the choices made."""
    method, verdict = answer.method, answer.verdict
    limit = (
        f"tolerance {float(answer.tolerance):g}" if answer.tolerance < np.inf else "no tolerance"
    )
    rounds = f", {int(answer.iterations)} rounds" if hasattr(answer, "iterations") else ""
    used = f"{method.name} with {method.basis}{rounds}"
    if method.plan.stand_in:
        used = f"the {method.plan.stand_in}, which earned more than {used}"
    if method.plan.horizon:
        used += f"; the value looks ahead for {float(method.plan.horizon.duration):.3g}"
    lines = [
        ("error", f"{float(answer.error):.2g} of the value's range, rms over the box ({limit})"),
        *verdict.lines(method.plan.domain),
        ("method", used),
        ("windows", method.plan.describe(method.window)),
    ]
    outcome = "success" if answer.success else f"FAILED, {answer.result}"
    return "\n".join([f"{type(answer).__name__}: {outcome}", *(f"  {a:<12}{b}" for a, b in lines)])


def numbers(values: Any) -> str:
    """A vector, briefly."""
    return "[" + ", ".join(f"{value:.4g}" for value in np.ravel(values)) + "]"
