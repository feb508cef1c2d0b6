"""The short report that printing an answer gives."""

import jax
import numpy as np

from ipijax.interfaces.method import Method
from ipijax.interfaces.plan import Plan
from ipijax.problem.box import Box
from ipijax.tracing.types import Count, Scalar
from ipijax.verdict.recovery import towards
from ipijax.verdict.result import Code, Result, Verdict


def report(
    kind: str,
    method: Method,
    verdict: Verdict,
    box: Box,
    tolerance: Scalar,
    iterations: Count | None,
    notes: list[tuple[str, str]],
) -> str:
    """A few lines: the outcome, the evidence, and the choices made."""
    verdict, trusted = jax.device_get((verdict, _trusted(method.plan, box)))
    limit = f"tolerance {float(tolerance):g}" if tolerance < np.inf else "no tolerance"
    rounds = "" if iterations is None else f", {int(iterations)} rounds"
    used = f"{method.name} with {method.basis}{rounds}"
    if method.plan.stand_in:
        used = f"the {method.plan.stand_in}, which earned more than {used}"
    if method.plan.horizon:
        used += f"; the value looks ahead for {float(method.plan.horizon.duration):.3g}"
    lines = [
        ("error", f"{float(verdict.error):.2g} of the value's range, rms over the box ({limit})"),
        *notes,
        *verdict.lines(trusted),
        ("method", used),
        *[("search", "ended by the time limit")] * method.plan.cut_short,
        *[("windows", method.plan.describe(method.window))] * (not method.plan.stand_in),
    ]
    outcome = "success" if verdict.code == Code.SUCCESS else f"FAILED, {Result(verdict.code)}"
    return "\n".join([f"{kind}: {outcome}", *(f"  {a:<12}{b}" for a, b in lines)])


def _trusted(plan: Plan, box: Box) -> Box:
    """Where the value holds. The domain may have axes for parameters and time after the box's."""
    domain, n = plan.domain, box.size
    low, high = np.append(box.low, domain.low[n:]), np.append(box.high, domain.high[n:])
    return towards(Box(low, high, domain.periodic), domain, plan.trust)
