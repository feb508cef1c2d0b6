"""The bases that are tried on logs, simplest first."""

import math
from typing import ClassVar, NamedTuple

import jax.numpy as jnp

from ipijax.critics import Basis, Gaussians, Polynomials
from ipijax.problem.box import Box
from ipijax.tracing.types import (
    Array,
)

_MOST_WEIGHTS = 700
_MOST_BUMPS = 400


class NormalisedGaussians(Gaussians):
    """Gaussians divided by their sum, so that they hold a constant and level off outside."""

    accuracy: ClassVar[float] = 1e-3

    def _factor(self, axis: int, coordinate: Array) -> Array:
        if not self.domain.periodic[axis]:
            margin = 4 * self._layout(axis)[0]
            low, high = self.domain.low[axis] - margin, self.domain.high[axis] + margin
            coordinate = jnp.clip(coordinate, low, high)
        bumps = super()._factor(axis, coordinate)
        return bumps / jnp.sum(bumps, axis=0)


class Level(NamedTuple):
    """One way to fit the logs.

    Attributes:
        basis: The basis over the state.
        everywhere: Whether to use the steps that are far from the box too.
        affine: Whether to take the plant to be affine in the action.
        window_factor: Multiplies the normal length of a window.
        rests: Whether to take the reward's peak to be a rest point, in spite of a discount.
        continuation: Whether to start with continuation, or to rely on the initial policy.
    """

    basis: Basis
    everywhere: bool = False
    affine: bool = True
    window_factor: float = 1.0
    rests: bool = False
    continuation: bool = True


def is_quadratic(basis: Basis) -> bool:
    return basis.polynomial_degree <= 2


def levels_for(
    basis: Basis | None, box: Box, actions: int, steps: int, budget: float
) -> list[Level]:
    """What to try. A basis that holds the value exactly gains from every step, however far out."""
    if basis is not None:
        return [Level(basis)] if basis.local else [Level(basis, True), Level(basis)]
    n = box.size

    def weights(degree: int) -> int:
        value, slope = (Polynomials(d).place(box).count for d in (degree, degree - 1))
        return value + actions * slope

    most = min(_MOST_WEIGHTS * budget, steps / 20)
    degrees = [d for d in ((4, 8) if n == 1 else (4, 6)) if weights(d) <= most]
    smooth = [Level(Polynomials(2), True), Level(Polynomials(2))]
    smooth += [Level(Polynomials(degree)) for degree in degrees]
    bumps = min(_MOST_BUMPS * budget, 2 * _MOST_WEIGHTS * budget / (1 + actions), steps / 50)
    size = min(math.floor(bumps ** (1 / n) + 1e-9), round(32 * max(budget, 1)))
    if size < (6 if n > 2 else 0):
        return smooth
    local = Level(NormalisedGaussians(max(size, 6)))
    # A value that goes round a periodic axis has a kink, which polynomials cannot follow.
    if any(box.periodic):
        return [local] if n <= 2 else [*smooth[1:], local]
    return [*smooth, local]
