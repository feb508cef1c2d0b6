"""The features of the action that hold the Hamiltonian of an affine plant with a penalty."""

import dataclasses
from typing import Self

import jax.numpy as jnp

from ipijax.critics.basis import Basis
from ipijax.problem.penalties import Penalty
from ipijax.tracing.types import Action, Array, Scalar


class Penalised(Basis):
    """A constant, each action, and the reward's own penalty S(u), which must be decoupled."""

    penalty: Penalty

    @property
    def count(self) -> int:
        return self.domain.size + 2

    @property
    def degrees(self) -> tuple[int, ...]:
        return (0, *[1] * self.domain.size, 2)

    @property
    def _size(self) -> Scalar:
        return (self.penalty(self.domain.low) + self.penalty(self.domain.high)) / 2

    def features(self, x: Action) -> Array:
        return jnp.hstack([1.0, self.domain.normalise(x), self.penalty(x) / self._size])

    def summit(self, weights: Array) -> Action:
        # Where a fit rewards the penalty, the summit is at the limit that the slope points to.
        price = jnp.maximum(-weights[-1] / self._size, 1e-100)
        return self.penalty.best(weights[1:-1] / self.domain.radius / price)

    def with_penalty(self, penalty: Penalty | None) -> Self:
        if penalty is None or not penalty.decoupled:
            return self
        return dataclasses.replace(self, penalty=penalty)
