"""A neural network as critic or actor, for problems with too many states for a grid."""

import dataclasses
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.critics.boundary import Boundary
from ipijax.critics.critic import Critic, Fitting, Use
from ipijax.problem.modes import Modes
from ipijax.problem.track import Track
from ipijax.tracing.checks import as_count
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Array,
    Matrix,
    Scalar,
    State,
)

_LEAST_SQUARES = 12
# Where the Riccati cost levels off, in units of the scale.
_CEILING = 1.5
# The power of the soft minimum: two heads blend where they are within about 1/16 of each other.
_SHARPNESS = 16

Layers = tuple[eqx.nn.Linear, ...]


@compiled_with("sizes", "seed", light=True)
def _layers(sizes: tuple[int, ...], seed: int) -> Layers:
    keys = jax.random.split(jax.random.key(seed), len(sizes) - 1)
    *hidden, last = (
        eqx.nn.Linear(a, b, key=key) for a, b, key in zip(sizes, sizes[1:], keys, strict=False)
    )
    # Equinox's default leaves deep SiLU layers almost linear.
    return *jax.tree.map(lambda w: 2 * w, hidden), jax.tree.map(lambda w: w / 10, last)


class Network(Critic):
    """A multilayer perceptron with SiLU units. Periodic axes enter as their sine and cosine.

    Its weights are a tuple of ``equinox.nn.Linear`` layers, fitted by gradient descent.

    Args:
        width: The units in each hidden layer.
        depth: The number of hidden layers.
        rounds: The rounds of training; by default the solver's choice.
        seed: Fixes the initial weights and the samples.

    Attributes:
        modes: The coordinates of the state that it reads.
        pin: If set, a goal. The first output is then the level less a sum of squares that vanish
            at the goal, so it peaks there as an optimal value does.
        track: If set, how that goal moves with the parameters.
        root: If set, a matrix L such that those squares start as the Riccati cost |Lz|², z in
            half-widths. It is levelled off far from the goal, where that cost overstates a limited
            or curved plant's.
        heads: The cost is the least of this many such sums, so that it can have kinks.
    """

    width: int = eqx.field(static=True, default=64, converter=lambda n: as_count(n, "width"))
    depth: int = eqx.field(static=True, default=3, converter=lambda n: as_count(n, "depth"))
    rounds: int | None = eqx.field(
        static=True, default=None, converter=lambda n: None if n is None else as_count(n, "rounds")
    )
    seed: int = eqx.field(static=True, default=0)
    modes: Modes = eqx.field(default_factory=Modes, kw_only=True, repr=False)
    heads: int = eqx.field(static=True, default=1, kw_only=True, repr=False)
    pin: State | None = eqx.field(default=None, kw_only=True, repr=False)
    track: Track | None = eqx.field(default=None, kw_only=True, repr=False)
    root: Matrix | None = eqx.field(default=None, kw_only=True, repr=False)

    def default_fitter(self, use: Use) -> Fitting:
        return Fitting.REGRESSION if use.optimising else Fitting.DESCENT

    def sized(self, scale: Scalar, boundary: Boundary) -> Self:
        root = None
        if boundary.peaks and boundary.curvature is not None:
            radius = self.domain.radius
            sizes, directions = np.linalg.eigh(boundary.curvature * np.outer(radius, radius))
            root = (np.sqrt(np.maximum(sizes, 0)) * directions).T[::-1]
        pin, track = (boundary.goal.state, boundary.goal.track) if boundary.peaks else (None, None)
        sized = super().sized(scale, boundary)
        return dataclasses.replace(sized, pin=pin, track=track, root=root, heads=1, modes=Modes())

    @property
    def peak(self) -> State | None:
        return self.pin

    @property
    def training(self) -> tuple[int | None, int]:
        return self.rounds, self.seed

    @property
    def count(self) -> int:
        """The weights of the hidden layers."""
        return (self._inputs + 1 + (self.depth - 1) * (self.width + 1)) * self.width

    @property
    def _inputs(self) -> int:
        return len(self._periodic) + sum(self.domain.periodic)

    @property
    def _periodic(self) -> np.ndarray:
        """For each coordinate that it reads."""
        kept = None if self.modes.sizes is None else len(self.modes.sizes)
        return np.array(self.domain.periodic[:kept])

    @property
    def _squares(self) -> int:
        return max(_LEAST_SQUARES, len(self._periodic))

    def init(self, outputs: int) -> Layers:
        squared = 0 if self.pin is None else self.heads * self._squares
        sizes = [self._inputs, *[self.width] * self.depth, outputs + squared]
        return _layers(tuple(sizes), self.seed)

    def apply(self, weights: Layers, x: State) -> Array:
        outputs = self.unscaled(weights, self.embed(x).astype(weights[0].weight.dtype))
        return self.scale * outputs.astype(float) + np.eye(len(outputs))[0] * self.level

    def embed(self, x: State) -> Array:
        """The state in half-widths from the pin, or without one from the centre."""
        origin = self.domain.centre if self.pin is None else self.pin
        if self.track is not None:
            origin = jnp.where(self.moving, self.track.at(x).state, self.domain.centre)
        return self.modes.along(self.domain.offset(x, origin) / self.domain.radius)

    @property
    def moving(self) -> np.ndarray:
        """Which of the coordinates that it reads are not parameters on which the goal depends."""
        return np.arange(len(self._periodic)) < (np.inf if self.track is None else self.track.own)

    def goal_for(self, x: State) -> State:
        assert self.pin is not None
        return self.pin if self.track is None else self.track.at(x).state

    def unscaled(self, weights: Layers, z: Array) -> Array:
        """The outputs at an embedded state. Training holds both in single precision, for speed."""
        if self.pin is None:
            return self._forward(weights, z)
        others, roots = self._roots(weights, z)
        costs = jnp.sum(roots**2, axis=1) + 1e-12
        least = jax.lax.stop_gradient(costs.min())
        cost = least * jnp.mean((least / costs) ** _SHARPNESS) ** (-1 / _SHARPNESS)
        return jnp.append(1e-12 - (cost if self.heads > 1 else costs[0]), others[1:])

    def bend(self, weights: Layers, x: State) -> Array:
        """A positive stand-in for the cost's curvature in its modes: Gauss and Newton's."""
        radius = self.domain.radius if self.modes.basis is None else np.ones(len(self._periodic))
        if self.pin is None:
            return jnp.diag(self.scale / radius**2)
        z = self.embed(x).astype(weights[0].weight.dtype)
        slopes, roots = jax.jacfwd(lambda z: (self._roots(weights, z)[1],) * 2, has_aux=True)(z)
        slopes = slopes[jnp.argmin(jnp.sum(roots**2, axis=1))]
        return (
            2 * self.scale * (slopes.T @ slopes).astype(float) / (radius[:, None] * radius[None, :])
        )

    def as_actor(self, reach: Array) -> Self:
        return dataclasses.replace(super().as_actor(reach), pin=None, track=None, root=None)

    def _forward(self, weights: Layers, z: Array) -> Array:
        periodic = self._periodic
        angles = np.pi * z[np.flatnonzero(periodic)]
        h = jnp.concatenate([2 * z[np.flatnonzero(~periodic)], jnp.sin(angles), jnp.cos(angles)])
        # A GPU would keep three digits, and near the goal the value is a difference of two passes.
        with jax.default_matmul_precision("float32"):
            for layer in weights[:-1]:
                h = jax.nn.silu(layer(h))
            return weights[-1](h)

    def _roots(self, weights: Layers, z: Array) -> tuple[Array, Array]:
        """The plain outputs, and for each head the terms that are squared."""
        outputs, count = self._forward(weights, z), self.heads * self._squares
        pinned = jnp.zeros(len(z), z.dtype) if self.track is None else jnp.where(self.moving, 0, z)
        at_pin = self._forward(weights, pinned)
        roots = (outputs - at_pin)[-count:].reshape(self.heads, -1)
        if self.root is not None:
            matrix = jax.vmap(self.modes.slope)(self.root[: len(z)]) / jnp.sqrt(self.scale)
            offset = jnp.where(self._periodic, jnp.sin(np.pi * z) / np.pi, z)
            linear = matrix.astype(z.dtype) @ offset
            linear /= jnp.sqrt(1 + jnp.sum(linear**2) / _CEILING)
            roots += jnp.pad(linear, (0, self._squares - len(z)))[None, :]
        return outputs[:-count], roots
