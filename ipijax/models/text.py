"""A model's equations as a reader would write them."""

import collections
from collections.abc import Sequence

import numpy as np

from ipijax.models.equations import Equations
from ipijax.models.terms import Factor, Term


def written(equations: Equations) -> list[str]:
    """One line for each state, in the logs' own units."""
    weights, coordinates, lines = equations.weights, equations.coordinates, []
    units = np.array([coordinates.unit(term) for term in equations.terms])
    for k, speed in enumerate(equations.speeds):
        text = _sum(equations, speed * weights.terms[k] / units, equations.terms)
        if np.any(weights.divisors[k]):
            divisor = _sum(
                equations, np.append(1, weights.divisors[k]), [(), *coordinates.divisors]
            )
            text = f"({text}) / ({divisor})"
        text += " + network" * (equations.network is not None)
        text += " + the given coupling" * (equations.known is not None)
        lines.append(f"x{k}' = {text}")
    return lines


def _sum(equations: Equations, coefficients: np.ndarray, terms: Sequence[Term]) -> str:
    parts = []
    for coefficient, term in zip(coefficients, terms, strict=True):
        powers = collections.Counter(term).items()
        factors = [_factor(equations, factor) + f"^{k}" * (k > 1) for factor, k in powers]
        sign = "−" if coefficient < 0 else "+"
        parts += [" ".join([sign, f"{abs(coefficient):.4g}", *factors])] * bool(coefficient)
    return " ".join(parts).removeprefix("+ ") or "0"


def _factor(equations: Equations, factor: Factor) -> str:
    coordinates, k = equations.coordinates, equations.coordinates.place(factor)
    name, origin = f"{'u' if factor.kind == 'u' else 'x'}{factor.axis}", coordinates.origin[k]
    if factor.kind == "sign":
        return f"tanh({name} / {coordinates.widths[k] * np.exp(equations.weights.widths[k]):.2g})"
    if factor.kind in ("sin", "cos"):
        radian = float(coordinates.size[k])
        return f"{factor.kind}({name}{f' / {radian:.5g}' * (abs(radian - 1) > 1e-4)})"
    return f"({name} {'−' if origin > 0 else '+'} {abs(origin):.6g})" if origin else name
