"""Evaluation on a grid by sweeps of the Bellman equations: modified policy iteration.

See Puterman and Shin, "Modified policy iteration algorithms for discounted Markov decision
problems" (1978), https://doi.org/10.1287/mnsc.24.11.1127.
A sweep averages values with positive weights, so no error can grow.
"""

import dataclasses
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.critics import Grid
from ipijax.interfaces.fitter import Equations, Scheduled
from ipijax.tracing.types import (
    Array,
    Count,
    Parameters,
    Scalar,
)

# The rounds that suffice from a coarser answer, and the further ones for that of a like problem.
_REFINING_ROUNDS, _OPENING_ROUNDS = 14, 20
_CLOSING_ROUNDS = 2
_FIRMNESS = 30


class Sweeps(Scheduled):
    """Each sweep carries the value back by one window, so the horizon grows from zero.

    Attributes:
        rounds: The length of the schedule.
        sweeps: The most in a round. Early rounds make fewer, since their policy changes most.
        level: The value to start from: that of resting at the goal.
        opening: The first rounds, whose windows shrink from the longest that one step allows. A
            change spreads by a window at a time, and where nodes are close a window is very short.
        caution: See `refining`.
    """

    rounds: Count
    sweeps: Count
    level: Scalar
    opening: Count = eqx.field(default_factory=lambda: np.array(0))
    caution: Scalar = eqx.field(default_factory=lambda: np.ones(()))

    switching: ClassVar[bool] = True

    def memory(self, basis: Grid, unknowns: int) -> float:
        n = basis.domain.size
        return 8.0 * unknowns * (2**n + 8 * n + 6 * int(self.rounds))

    def long_window(self, basis: Grid) -> float:
        return 0.25

    def firmness(self) -> Scalar:
        """Interpolation spreads a cliff in the value over a few cells, more the higher it is.

        A high one so keeps paths as many cells from an edge as the interpolated actions err by.
        """
        return jnp.maximum(_FIRMNESS * self.caution**2, 1)

    def closing(self, rounds: Count) -> Array:
        """Whether the next round leaves the value alone, and only settles the actions."""
        return rounds >= self.rounds - _CLOSING_ROUNDS

    def init(self, basis: Grid, critic: Parameters, states: Array) -> tuple[PyTree, PyTree]:
        return critic + (critic == 0).all() * self.level, np.array(0)

    def refining(self, caution: float) -> Self:
        """The fitter to use when starting from this problem's answer on a coarser grid."""
        return dataclasses.replace(
            self, rounds=np.array(_REFINING_ROUNDS), caution=np.array(caution)
        )

    def resumed(self, basis: Grid) -> Self:
        rounds = np.array(_OPENING_ROUNDS + _REFINING_ROUNDS)
        return dataclasses.replace(self, rounds=rounds, opening=np.array(_OPENING_ROUNDS))

    def lengthening(self, rounds: Count) -> Array:
        """How far the next round's windows are from the normal towards the longest, from 0 to 1."""
        return jnp.clip(1.5 * (self.opening - rounds) / jnp.maximum(self.opening, 1), 0, 1)

    def step(
        self,
        basis: Grid,
        equations: Equations,
        previous: Parameters,
        viscosity: Scalar,
        progress: Array,
    ) -> tuple[Array, Array]:
        rows, previous = jax.lax.stop_gradient((equations.bellman, previous))
        cells, keep = jax.vmap(basis.locate)(rows.points[:, 1]), -rows.weights[:, 1, 0]
        cells = cells._replace(ends=())

        def sweep(_: int, values: Array) -> Array:
            return rows.target + keep * jax.vmap(basis.interpolate, (None, 0))(values, cells)

        share = jnp.minimum(2 * (progress + 1) / self.rounds + self.opening, 1) * ~self.closing(
            progress
        )
        count = jnp.ceil(share * self.sweeps).astype(int)
        return jax.lax.fori_loop(0, count, sweep, previous[:, 0])[:, None], progress + 1
