"""The goal and its Riccati gain as polynomials in the parameters that change at run time.

Those parameters are states that never move, and follow the user's own.
"""

import functools
import itertools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.problem.box import Box
from ipijax.tracing.arrays import clip, scatter
from ipijax.tracing.types import Action, Array, Matrix, Scalar, State, States

# By the number of parameters: at most 126 terms. A smooth goal is true to about a digit a degree.
_DEGREES = {1: 14, 2: 10, 3: 7, 4: 5, 5: 4, 6: 3}


class Local(NamedTuple):
    """What belongs to one value of the parameters. See `ipijax.problem.regulator.Regulator`."""

    state: State
    action: Action
    level: Scalar
    gain: Matrix
    cost: Matrix


class Track(eqx.Module):
    """A sum of Chebyshev polynomials for each entry of a `Local`, over the user's own states.

    Attributes:
        origin: The goal for the parameters' nominal values.
    """

    terms: Local
    ranges: Box
    origin: State

    @property
    def own(self) -> int:
        return self.terms.state.shape[-1]

    @staticmethod
    def through(found: Local, ranges: Box, nominal: State) -> "Track":
        """The least-squares fit to what was found at `nodes`."""
        places = 2 * nodes(ranges.size)[0] - 1
        angles = np.arccos(places)[:, None, :] * _powers(ranges.size)[None]
        fit = np.linalg.pinv(np.cos(angles).prod(axis=2))
        terms = jax.tree.map(lambda values: jnp.tensordot(fit, values, 1), found)
        return Track(terms, ranges, Track(terms, ranges, nominal).at(nominal).state)

    def at(self, x: State) -> Local:
        """For the parameters that are in x. Its other extra states stay as they are too."""
        count, extra = self.ranges.size, len(x) - self.own
        z = clip(self.ranges.normalise(x[self.own : self.own + count]), -1.0, 1.0)
        table = _chebyshev(z, _DEGREES[count])
        features = functools.reduce(
            jnp.multiply, [table[p, k] for k, p in enumerate(_powers(count).T)]
        )
        here = jax.tree.map(lambda terms: jnp.tensordot(features, terms, 1), self.terms)
        return here._replace(
            state=jnp.concatenate([here.state, x[self.own :]]),
            gain=jnp.pad(here.gain, ((0, 0), (0, extra))),
            cost=jnp.pad(here.cost, (0, extra)),
        )

    def centred(self, x: State) -> State:
        """The state that lies from the nominal goal as x does from its own."""
        return self.origin + x - self.at(x).state

    def goals(self, count: int) -> States:
        """So many, across the ranges."""
        values = jax.vmap(self.ranges.at)(scatter(count, self.ranges.size, seed=9))
        states = jnp.tile(self.origin, (count, 1))
        states = states.at[:, self.own : self.own + self.ranges.size].set(values)
        return jax.vmap(self.at)(states).state


@functools.cache
def nodes(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Shares of the ranges, from the middle outwards, and for each the nearest one before it."""
    many = 2 * len(_powers(count))
    even = (np.arange(many)[:, None] + 0.5) / many if count == 1 else scatter(many, count)
    shares = np.vstack([np.full(count, 0.5), (1 - np.cos(np.pi * even)) / 2])
    shares = shares[np.argsort(np.linalg.norm(shares - 0.5, axis=1), kind="stable")]
    apart = np.linalg.norm(shares[:, None] - shares[None], axis=2)
    return shares, np.argmin(np.where(np.tri(len(shares), k=-1), apart, np.inf), axis=1)


@functools.cache
def _powers(count: int) -> np.ndarray:
    every = itertools.product(range(_DEGREES[count] + 1), repeat=count)
    return np.array([powers for powers in every if sum(powers) <= _DEGREES[count]])


def _chebyshev(z: Array, degree: int) -> Array:
    """T₀ to T_degree at each z, a row for each degree. Each pass doubles the degree."""
    table = jnp.stack([jnp.ones_like(z), z])
    while len(table) <= degree:
        table = jnp.vstack([table, 2 * table[-1:] * table[1:] - table[-2::-1]])
    return table
