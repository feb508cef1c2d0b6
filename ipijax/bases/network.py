"""A neural network as critic or actor, for problems with too many states for a grid."""

import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..checks import as_count
from ..compiler import total
from .base import Basis

SQUARED = 16
_LEVEL = 2.0

Layers = tuple[eqx.nn.Linear, ...]


class Network(Basis):
    """A multilayer perceptron with SiLU units. Periodic axes enter as their sine and cosine.

    Its weights are a tuple of ``equinox.nn.Linear`` layers, fitted by gradient descent.

    Args:
        width: The units in each hidden layer.
        depth: The number of hidden layers.
        rounds: The rounds of training, which do not stop by themselves.
        seed: Fixes the initial weights and the samples.

    Attributes:
        scale: The typical size of the outputs.
        pin: If set, a goal and the value there. The first output is then that value less a sum
            of squares that vanish at the goal, so it peaks there as an optimal value does.
        root: If set, a matrix L such that those squares start as the Riccati cost |L δx|². It is
            levelled off far from the goal, where that cost overstates a limited or curved plant's.
    """

    width: int = eqx.field(static=True, default=64, converter=lambda n: as_count(n, "width"))
    depth: int = eqx.field(static=True, default=3, converter=lambda n: as_count(n, "depth"))
    rounds: int = eqx.field(static=True, default=1100, converter=lambda n: as_count(n, "rounds"))
    seed: int = eqx.field(static=True, default=0)
    scale: Any = eqx.field(default=None, kw_only=True, repr=False)
    pin: tuple[Any, Any] | None = eqx.field(default=None, kw_only=True, repr=False)
    root: Any = eqx.field(default=None, kw_only=True, repr=False)

    accuracy: ClassVar[float] = 1e-4
    linear: ClassVar[bool] = False

    @property
    def count(self) -> int:
        """The weights of the hidden layers."""
        return (self._inputs + 1 + (self.depth - 1) * (self.width + 1)) * self.width

    @property
    def _inputs(self) -> int:
        return self.domain.size + sum(self.domain.periodic)

    def features(self, x: Array) -> Array:
        raise TypeError("A Network is not linear in its weights, so least squares cannot fit it.")

    def initial(self, outputs: int) -> Layers:
        squared = 0 if self.pin is None else SQUARED
        sizes = [self._inputs, *[self.width] * self.depth, outputs + squared]
        keys = jax.random.split(jax.random.key(self.seed), self.depth + 1)
        *hidden, last = (
            eqx.nn.Linear(a, b, key=key) for a, b, key in zip(sizes, sizes[1:], keys, strict=False)
        )
        # Equinox's default leaves deep SiLU layers almost linear.
        return *jax.tree.map(lambda w: 2 * w, hidden), jax.tree.map(lambda w: w / 10, last)

    def combine(self, weights: Layers, x: Array) -> Array:
        def forward(x: Array) -> Array:
            # Training holds the weights in single precision, which is twice as fast.
            h = self._embed(x).astype(weights[0].weight.dtype)
            for layer in weights[:-1]:
                h = jax.nn.silu(layer(h))
            return weights[-1](h)

        if self.pin is None:
            return self.scale * forward(x).astype(float)
        outputs = forward(x)
        terms = (outputs - forward(self.pin[0]))[-SQUARED:]
        if self.root is not None:
            linear = self.root @ self._from_goal(x) / jnp.sqrt(self.scale)
            terms += (_LEVEL * jnp.tanh(linear / _LEVEL)).astype(terms.dtype)
        cost = total(terms**2).astype(float)
        return jnp.append(
            self.pin[1] - self.scale * cost, self.scale * outputs[1:-SQUARED].astype(float)
        )

    def as_actor(self, reach: Array) -> Self:
        return dataclasses.replace(self, scale=reach, pin=None, root=None)

    def _from_goal(self, x: Array) -> Array:
        assert self.pin is not None
        offset, turn = x - self.pin[0], self.domain.radius / np.pi
        return jnp.where(np.array(self.domain.periodic), turn * jnp.sin(offset / turn), offset)

    def _embed(self, x: Array) -> Array:
        z, periodic = self.domain.normalise(x), np.array(self.domain.periodic)
        angles = np.pi * z[np.flatnonzero(periodic)]
        return jnp.concatenate([2 * z[np.flatnonzero(~periodic)], jnp.sin(angles), jnp.cos(angles)])
