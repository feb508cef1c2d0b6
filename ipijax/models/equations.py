"""The form of an identified model: ẋ = what is known + sparse terms + a small network."""

import dataclasses
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.models.terms import DIVISORS, Coordinates, Term, is_affine
from ipijax.problem.plant import Plant
from ipijax.tracing.types import Action, Array, Scalar, State

#: The weights that say when actions reach the readings, for `Weights.filled`.
TIMING = {"delay": 1, "lag": 1, "lags": 1}
# A mass matrix's determinant stays above this share of its middle value.
LEAST_DIVISOR = 0.05
# The network has as many units as this many output weights allow, and at most the second number.
_OUTPUT_WEIGHTS, _UNITS = 200, 12


class Weights(NamedTuple):
    """All that can be fitted. Each is without units, of order one, and zero when unused.

    Attributes:
        numbers: The change of each number in ``args``, as a share of its guess.
        terms: (n, K) the coefficients of the sparse terms.
        divisors: (n, J) those of the harmonics that divide them, as a mass matrix does.
        widths: The logarithm of a factor on the speed at which each state's dry friction sets in.
        reach: That of a factor on how far beyond the logs nonlinear terms keep growing.
        inner: The change of the network's first layer from its random start.
        outer: (n, 1 + m, H) its output layer, for the drift and for each action.
        delay: That of the actions, in time scales.
        lag: The time constant that all sensors share, which also stands for an actuator's.
        lags: What each sensor adds to it.
    """

    numbers: Array
    terms: Array
    divisors: Array
    widths: Array
    reach: Scalar
    inner: Array
    outer: Array
    delay: Scalar
    lag: Scalar
    lags: Array

    def flat(self) -> np.ndarray:
        return np.concatenate([np.ravel(part) for part in self])

    def like(self, vector: Array) -> "Weights":
        """Weights of these shapes from a flat vector, or from a batch of them."""
        ends = np.cumsum([0, *map(np.size, self)])
        return Weights._make(
            vector[..., a:b].reshape((*vector.shape[:-1], *np.shape(part)))
            for a, b, part in zip(ends, ends[1:], self, strict=False)
        )

    def filled(self, **values: PyTree) -> np.ndarray:
        """A flat vector with these values in the places of the named weights, and else zero."""
        parts = zip(self._fields, self, strict=True)
        return Weights._make(np.zeros(np.shape(w)) + values.get(k, 0) for k, w in parts).flat()


class Equations(eqx.Module):
    """Dynamics for a `Problem`. They leave out the delay and the lags, which ``weights`` also has.

    Attributes:
        known: A plant whose dynamics, or else whose coupling, is part of these.
        speeds: The typical size of each entry of ẋ.
        time_scale: The time in which the quickest state changes markedly.
        divided: Whether the divisors are used.
        network: The first layer's random start, if the network is used.
    """

    weights: Weights
    coordinates: Coordinates
    terms: tuple[Term, ...] = eqx.field(static=True)
    known: Plant | None
    speeds: Array
    time_scale: Scalar
    divided: bool = eqx.field(static=True)
    network: Array | None

    @classmethod
    def blank(
        cls,
        coordinates: Coordinates,
        terms: tuple[Term, ...],
        known: Plant | None,
        speeds: Array,
        time_scale: Scalar,
    ) -> Self:
        """The equations with every weight zero."""
        n, m, angles = len(speeds), len(coordinates.origin) - len(speeds), sum(coordinates.periodic)
        units = int(np.clip(_OUTPUT_WEIGHTS // (n * (1 + m)), 2, _UNITS))
        network = np.random.default_rng(0).normal(size=(units, n + angles + 1))
        network[:, :-1] *= 1.5 / np.sqrt(n + angles)
        shapes = [
            (0 if known is None else len(known.numbers),),
            *[(n, len(terms)), (n, len(DIVISORS) * angles), (n,), ()],
            *[network.shape, (n, 1 + m, units), (), (), (n,)],
        ]
        weights, scale = Weights._make(map(np.zeros, shapes)), np.array(time_scale)
        return cls(weights, coordinates, terms, known, speeds, scale, angles > 0, network)

    def __call__(self, x: State, u: Action, args: PyTree = None) -> Array:
        x, u, weights = jnp.asarray(x), jnp.asarray(u), self.weights
        factors = self.coordinates.factors(x, u, weights.widths, weights.reach)
        values = [factors.product(term) for term in self.terms]
        learned = weights.terms @ jnp.stack(values) if values else jnp.zeros(len(x))
        if self.divided:
            divisors = 1 + weights.divisors @ jnp.stack(factors.divisors())
            learned /= jnp.maximum(divisors, LEAST_DIVISOR)
        if self.network is not None:
            units = jnp.tanh((self.network + weights.inner) @ jnp.stack(factors.states()))
            outputs = weights.outer @ units
            learned += outputs[:, 0] + outputs[:, 1:] @ jnp.stack(factors.actions())
        rates = self.speeds * learned
        if self.known is None:
            return rates
        plant = self.known.with_numbers(self.changes)
        return rates + (plant.dynamics or plant.coupling)(x, u)

    @property
    def changes(self) -> Array:
        """What is added to each number in ``args``."""
        assert self.known is not None
        guesses = self.known.numbers
        return self.weights.numbers * jnp.where(guesses == 0, 1, jnp.abs(guesses))

    @property
    def affine(self) -> np.ndarray:
        """Which terms an affine model has."""
        return np.array([is_affine(term) for term in self.terms])

    @property
    def delay(self) -> Scalar:
        return self.time_scale * self.weights.delay

    @property
    def lags(self) -> Array:
        return self.time_scale * (self.weights.lag[..., None] + self.weights.lags)

    def with_weights(self, vector: Array) -> Self:
        return dataclasses.replace(self, weights=self.weights.like(vector))

    def trimmed(self) -> Self:
        """The same equations without their unused parts, so that their formula shows their kind."""
        weights = self.weights
        # Affine models all have one formula, and so share their compiled programs.
        plain = [is_affine(term) and all(f.kind in ("x", "u") for f in term) for term in self.terms]
        used = np.flatnonzero(np.any(weights.terms, axis=0) | plain)
        return dataclasses.replace(
            self,
            weights=weights._replace(terms=weights.terms[:, used]),
            terms=tuple(self.terms[k] for k in used),
            divided=bool(np.any(weights.divisors)),
            network=self.network if np.any(weights.outer) else None,
        )

    # jax.jit hashes the callable that it is given, and arrays have no hash.
    __hash__ = object.__hash__


def sensed(reading: State, before: State, after: State, h: Scalar, lags: Array) -> State:
    """What lagging sensors read after a time h, in which the state moves along a straight line.

    A negative lag is a lead, so that a fit can pass smoothly through zero.
    """
    length = jnp.maximum(h, 1e-100)
    kept = jnp.exp(-h / jnp.maximum(lags, length / 40))
    return after + kept * (reading - before) - (1 - kept) * lags / length * (after - before)
