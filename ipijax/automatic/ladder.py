"""The bases that are tried, cheapest first."""

import math
from typing import NamedTuple

from ..bases import Basis, Gaussians, Network, Polynomials, Splines
from ..methods.base import Method, OffPolicy
from ..problem.box import Box
from .planning import collocates

_CHEAP_WEIGHTS = 600
_MOST_WEIGHTS = 2000
_MOST_KNOTS = 70_000
_DEGREES = {1: (2, 8, 16), 2: (2, 6, 14), 3: (2, 4, 8, 12)}
_SPLINE_SIZES = {1: (256, 1024), 2: (88, 176, 260, 512, 1024), 3: (24, 40, 64, 96)}
_GAUSSIAN_SIZES, _GAUSSIAN_RIDGE = (14, 20), 1e-5


class Rung(NamedTuple):
    """A basis, which is tried only while the error is above ``enough``, and perhaps its ridge."""

    basis: Basis
    enough: float
    ridge: float | None = None


def families(
    method: Method, box: Box, actions: int, tolerance: float, budget: float
) -> list[list[Rung]]:
    """Families of bases, each from coarse to fine.

    Polynomials converge very fast on a smooth value and are cheap, so they are pushed far below
    the tolerance. They stall on a kink, which every value has that goes round a periodic axis;
    splines follow kinks, at a cost that only a missed tolerance justifies. Past three states
    a network takes their place.
    """
    if method.basis is not None:
        return [[Rung(method.basis, 0.0)]]
    n, aim = box.size, min(tolerance / 10, 1e-6)
    fair = min(tolerance / 2, 1e-3)
    degrees = method.action_degrees(actions)

    def weights(degree: int) -> int:
        return sum(Polynomials(max(degree - d, 0)).place(box).count for d in degrees)

    smooth = [
        Rung(Polynomials(degree), aim if weights(degree) <= _CHEAP_WEIGHTS else fair)
        for degree in _DEGREES.get(n, (2, 4, 6, 8))
        if degree == 2 or weights(degree) <= _MOST_WEIGHTS * budget
    ]
    bases: list[Basis] = [
        Splines(size) for size in _SPLINE_SIZES.get(n, ()) if size**n <= _MOST_KNOTS * budget
    ]
    ridge = None
    if not collocates(method):
        # Least squares affords few splines on an axis, and so few ring at kinks more than bumps do.
        largest = math.floor((_MOST_WEIGHTS * budget / len(degrees)) ** (1 / n))
        sizes = sorted({min(size, largest) for size in _GAUSSIAN_SIZES})
        bases = [Gaussians(size) for size in sizes if size >= 8] if n > 1 else [Splines(128)]
        ridge = _GAUSSIAN_RIDGE if n > 1 else None
    first = min(tolerance / 10, 1e-4)
    local = [Rung(basis, tolerance / 2 if k else first, ridge) for k, basis in enumerate(bases)]
    if n not in _SPLINE_SIZES and not isinstance(method, OffPolicy):
        local = [Rung(Network(rounds=max(round(Network().rounds * budget), 1)), tolerance)]
    ordered = [local, smooth] if any(box.periodic) else [smooth, local]
    return [family for family in ordered if family]
