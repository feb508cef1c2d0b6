"""Polynomials of bounded total degree."""

import functools
import itertools
import math
from collections import Counter
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ipijax.critics.basis import Basis
from ipijax.critics.critic import next_size
from ipijax.tracing.checks import as_count
from ipijax.tracing.compiler import total
from ipijax.tracing.types import (
    Array,
    State,
)

# A feature is a product of one-axis factors, listed as (axis, order) with the order above zero.
# On a periodic axis order k is cos(kθ) and order −k is sin(kθ); elsewhere it is Legendre's P_k.
_Term = tuple[tuple[int, int], ...]

# By the number of states, the degrees that are worth trying after the second.
_DEGREES = {1: (8, 16), 2: (6, 14), 3: (4, 8, 12)}


class Polynomials(Basis):
    """Every polynomial of total degree at most ``degree``.

    They are held as products of Legendre polynomials on the domain. On a periodic axis, harmonic
    k takes the place of degree k. Degree 2 is exact for linear-quadratic problems.
    """

    degree: int = eqx.field(static=True, converter=lambda d: as_count(d, "degree", 0))

    ridge: ClassVar[float] = 1e-22
    accuracy: ClassVar[float] = 1e-8
    extrapolates: ClassVar[bool] = True

    def finer(self, states: int) -> Self | None:
        degree = next_size(self.degree, _DEGREES.get(states, (4, 6, 8)))
        return None if degree is None else type(self)(degree)

    @property
    def polynomial_degree(self) -> float:
        return self.degree

    @property
    def count(self) -> int:
        n, p, d = self.domain.size, sum(self.domain.periodic), self.degree
        return sum(math.comb(p, k) * math.comb(n + d - k, n) for k in range(min(p, d) + 1))

    @property
    def degrees(self) -> tuple[int, ...]:
        """The total degree of each feature, in ascending order."""
        return tuple(sum(abs(k) for _, k in t) for t in _terms(self.domain.periodic, self.degree))

    def features(self, x: State) -> Array:
        return self._products(self.domain.normalise(x), self.degree)

    def table(self, points: Array) -> Array:
        return self._products(jnp.moveaxis(self.domain.normalise(points), -1, 0), self.degree)

    def slope(self, weights: Array, x: State) -> Array:
        # The gradient is a polynomial of lower degree, whose weights are a sparse map of these.
        periodic = self.domain.periodic
        lower = max(self.degree - (not any(periodic)), 0)
        source, factor = _derivative(periodic, self.degree, lower)
        table = total(factor * weights[:, 0][source])
        return self._products(self.domain.normalise(x), lower) @ table / self.domain.radius

    def active(self, action_degrees: tuple[int, ...]) -> np.ndarray | None:
        mask = np.add.outer(action_degrees, self.degrees) <= self.degree
        return None if mask.all() else mask

    def _products(self, z: Array, degree: int) -> Array:
        """The features along a new first axis, for normalised states along the old one."""
        periodic = np.reshape(self.domain.periodic, (-1, *[1] * (z.ndim - 1)))
        factors = [jnp.ones_like(z), z][: degree + 1]
        for k in range(1, degree):
            factors.append(((2 * k + 1) * z * factors[k] - k * factors[k - 1]) / (k + 1))
        table = jnp.stack(factors)
        if periodic.any():
            phase = np.pi * np.arange(degree + 1.0).reshape(-1, *[1] * z.ndim) * z
            table = jnp.concatenate([jnp.where(periodic, jnp.cos(phase), table), jnp.sin(phase)])
        table = table.reshape(-1, *z.shape[1:])
        picks = [table[index] for index in _indices(self.domain.periodic, degree)]
        return functools.reduce(jnp.multiply, picks)


@functools.cache
def _terms(periodic: tuple[bool, ...], degree: int) -> tuple[_Term, ...]:
    terms: list[_Term] = []
    for order in range(degree + 1):
        for axes in itertools.combinations_with_replacement(range(len(periodic)), order):
            orders = [
                [(axis, k), (axis, -k)] if periodic[axis] else [(axis, k)]
                for axis, k in Counter(axes).items()
            ]
            terms += itertools.product(*orders)
    return tuple(terms)


@functools.cache
def _indices(periodic: tuple[bool, ...], degree: int) -> np.ndarray:
    """For each factor of each feature, its place in the table of one-axis functions."""
    terms, n = _terms(periodic, degree), len(periodic)
    indices = np.zeros((max(min(degree, n), 1), len(terms)), np.int32)
    for feature, term in enumerate(terms):
        for place, (axis, k) in enumerate(term):
            indices[place, feature] = (k if k > 0 else degree + 1 - k) * n + axis
    return indices


@functools.cache
def _derivative(
    periodic: tuple[bool, ...], degree: int, lower: int
) -> tuple[np.ndarray, np.ndarray]:
    """Arrays such that ∂φ_source[:, j, axis]/∂z_axis contains factor[:, j, axis]·φ_j."""
    place = {term: index for index, term in enumerate(_terms(periodic, degree))}
    shape = (degree // 2 + 1, len(_terms(periodic, lower)), len(periodic))
    source, factor = np.zeros(shape, np.int32), np.zeros(shape)
    for term, index in place.items():
        for at, (axis, k) in enumerate(term):
            legendre = [(j, 2.0 * j + 1) for j in range(k - 1, -1, -2)]
            for slot, (j, size) in enumerate([(-k, -np.pi * k)] if periodic[axis] else legendre):
                target = place[(*term[:at], *([(axis, j)] if j else []), *term[at + 1 :])]
                source[slot, target, axis], factor[slot, target, axis] = index, size
    return source, factor
