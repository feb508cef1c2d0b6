"""Instrumental variables on sliding windows: the estimator for noisy logs.

A one-step row Ψₖw = bₖ differences the value between neighbouring samples, so it is mostly sensor
noise. Any weighted sum of rows is an equation too, and under a smooth taper H the differences
telescope and the noise averages out. What is left of it still sits on both sides, which would bias
least squares. So the residuals are instead made orthogonal to instruments Z, the windowed
features, whose noise is uncorrelated with that of a difference:

    minimise ‖(Z'Z)^(-1/2) Z'(HΨw − Hb)‖² + ridge·‖w‖², subject to the boundary condition.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import PyTree

from ipijax.critics import Basis
from ipijax.critics.rows import Rows
from ipijax.interfaces.fitter import Equations, Fitter
from ipijax.tracing.arrays import chunked_map
from ipijax.tracing.linalg import ridged_solve
from ipijax.tracing.types import (
    Array,
    Parameters,
    Scalar,
)

_SHIFT = 1e-13

#: Outputs, and the features that are fitted for each of them.
Group = tuple[tuple[int, ...], tuple[int, ...]]


class Chunks(NamedTuple):
    """A few Hann windows over one run of rows, with leading axes (batch, chunk).

    Attributes:
        first: The run's first row.
        start: (W,) the clock at which each window opens.
        length: (W,) how long it stays open.
        height: (W,) its peak, which is zero for padding.
    """

    first: Any
    start: Any
    length: Array
    height: Array


class Instruments(Fitter):
    """Fits a critic to one-step rows, streamed in chunks.

    Attributes:
        chunks: The sliding windows. Batches beyond the last block are padding.
        blocks: The first batch of each block of consecutive windows, and then their number.
        clock: (S,) the middle of each row's step, on a clock that runs through all the logs.
        readouts: (S, K) what multiplies each output's features in a row's instruments.
        whitener: (Z'Z)^(-1/2).
        known: (N, K) the part of the critic that is not fitted.
        constant: (N,) weights that give the constant function, which the ridge leaves alone.
        pins: (P, N, K) the boundary condition: the critic is orthogonal to each. They stand in
            for the equations' own, which rest on a goal that only a model can confirm.
        idle: (K,) a mix of outputs that no Bellman equation sees; the constraints decide it.
        ridge: As a share of each output's mean diagonal.
        damping: The share of the previous critic that a round keeps.
        groups: The weights that are fitted.
        rows: The rows in a chunk.
    """

    chunks: Chunks = eqx.field(repr=False)
    blocks: Array = eqx.field(repr=False)
    clock: Array = eqx.field(repr=False)
    readouts: Array = eqx.field(repr=False)
    whitener: Array = eqx.field(default=None, kw_only=True, repr=False)
    known: Array = eqx.field(repr=False)
    constant: Array = eqx.field(repr=False)
    pins: Array = eqx.field(default=None, kw_only=True, repr=False)
    idle: Array
    ridge: Scalar
    damping: Scalar
    groups: tuple[Group, ...] = eqx.field(static=True, repr=False)
    rows: int = eqx.field(static=True)

    viscosity: ClassVar[float] = 1.0

    def memory(self, basis: Basis, unknowns: int) -> float:
        return 8.0 * (12 * unknowns**2 + 2**24)

    def fit(
        self, basis: Basis, equations: Equations, previous: Parameters, viscosity: Array
    ) -> Array:
        critic = self._solve(self._moments(basis, equations.bellman, 0, self.blocks[-1]))
        for rows in equations.constraints:
            critic = self._constrain(basis, critic, rows)
        kept = viscosity * self.damping * jnp.any(previous != 0)
        return critic + kept * (previous - critic)

    def leave_out(self, basis: Basis, rows: Rows) -> Array:
        """For each block, the critic that the other blocks give."""
        ends = self.blocks[:-1], self.blocks[1:]
        blocks = jax.lax.map(lambda pair: self._moments(basis, rows, *pair), ends)
        total = blocks.sum(0)
        return jax.lax.map(lambda block: self._solve(total - block), blocks)

    def residuals(self, basis: Basis, rows: Rows, critics: Array) -> Array:
        """Each window's residual under the critic of its block, in the shape of the heights."""

        def batch(k: Array, found: jax.Array) -> Array:
            critic = critics[jnp.sum(self.blocks[1:] <= k)]

            def chunk(part: Chunks) -> Array:
                taper, own = self._open(part, rows.batch)
                return taper @ jax.vmap(lambda row: row.residual(basis, critic))(own)

            return found.at[k].set(jax.vmap(chunk)(self._batch(k)))

        return jax.lax.fori_loop(0, self.blocks[-1], batch, jnp.zeros(self.chunks.height.shape))

    def gram(self, basis: Basis, points: Array, extra: Array) -> Array:
        """Z'Z, for rows at these points, with the windowed ``extra`` as further columns of Z."""

        def chunk(part: Chunks) -> tuple[Array, Array]:
            taper, (x, readouts, more) = self._open(part, (points, self.readouts, extra))
            middle = jax.vmap(jax.vmap(basis.features))(x).mean(1)
            columns = jnp.hstack(
                [self._sum(taper, middle[:, None], readouts[:, None]), taper @ more]
            )
            return columns, columns

        return self._accumulate(chunk, 0, self.blocks[-1])

    def pack(self, weights: Array) -> PyTree:
        """The fitted entries of an (N, K) table."""
        return weights[self._index()]

    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        pairs = [(i, k) for outputs, features in self.groups for k in outputs for i in features]
        return tuple(np.array(pairs).T)  # type: ignore[return-value]

    def _open(self, part: Chunks, tree: PyTree) -> tuple[Array, PyTree]:
        """A chunk's tapers, of shape (W, rows), and its rows of the tree."""
        clock, own = jax.tree.map(
            lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, part.first, self.rows),
            (self.clock, tree),
        )
        phase = (clock[None, :] - part.start[:, None]) / part.length[:, None]
        return part.height[:, None] * taper_at(phase), own

    def _sum(self, taper: Array, features: Array, weights: Array) -> Array:
        """Σ taper·weights⊗features over rows and points, for the fitted entries only."""
        flat, parts = features.reshape(-1, features.shape[-1]), []
        for outputs, kept in self.groups:
            own = jnp.moveaxis(weights[:, :, np.array(outputs)], -1, 0)
            left = (taper[:, None, :, None] * own[None]).reshape(-1, len(flat))
            right = flat[:, : len(kept)] if kept[-1] < len(kept) else flat[:, np.array(kept)]
            parts.append((left @ right).reshape(len(taper), -1))
        return jnp.hstack(parts)

    def _moments(self, basis: Basis, bellman: Rows, first: Any, end: Any) -> Array:
        """Z'H[Ψ, b] over a range of batches."""
        unseen = sorted(set(range(self.known.shape[1])) - set(self._index()[1].tolist()))

        def chunk(part: Chunks) -> tuple[Array, Array]:
            taper, (rows, readouts) = self._open(part, (bellman.batch, self.readouts))
            features, weights = jax.vmap(lambda row: row.factors(basis))(rows)
            target = rows.target
            if unseen:
                known = features @ self.known[:, np.array(unseen)]
                target -= jnp.sum(known * weights[:, :, np.array(unseen)], axis=(1, 2))
            middle = (features[:, :1] + features[:, 1:2]) / 2
            sides = [self._sum(taper, features, weights), (taper @ target)[:, None]]
            return self._sum(taper, middle, readouts[:, None]), jnp.hstack(sides)

        return self._accumulate(chunk, first, end)

    def _accumulate(
        self, chunk: Callable[[Chunks], tuple[Array, Array]], first: Any, end: Any
    ) -> Array:
        """The sum of left'·right over the chunks of a range of batches."""

        @jax.jit
        def product(batch: Chunks) -> Array:
            left, right = (side.reshape(-1, side.shape[-1]) for side in jax.vmap(chunk)(batch))
            return left.T @ right

        zero = jnp.zeros(jax.eval_shape(product, self._batch(0)).shape)
        return jax.lax.fori_loop(first, end, lambda k, total: total + product(self._batch(k)), zero)

    def _batch(self, k: Any) -> Chunks:
        return jax.tree.map(lambda leaf: leaf[k], self.chunks)

    def _solve(self, moments: Array) -> Array:
        white = self.whitener @ moments
        normal, right = white[:, :-1].T @ white[:, :-1], white[:, :-1].T @ white[:, -1]
        features, outputs = self._index()
        same = outputs[:, None] == np.unique(outputs)[None, :]
        size = same @ (jnp.diagonal(normal) @ same / same.sum(0))
        scale = 1 / jnp.sqrt(jnp.where(size > 0, size, 1.0))
        level = self.constant[features] * (outputs == 0)
        level /= jnp.linalg.norm(level) + 1e-300
        penalty = self.ridge * (jnp.eye(len(scale)) - jnp.outer(level, level))
        normal = normal * jnp.outer(scale, scale) + penalty

        pins = self.pins[:, features, outputs] * scale[None, :]
        norms = jnp.linalg.norm(pins, axis=1)
        share = jnp.where(norms > 0, 1 / norms, 0)
        pins, offsets = share[:, None] * pins, share * jnp.tensordot(self.pins, self.known, 2)
        system = jnp.block([[normal, pins.T], [pins, jnp.zeros((len(pins),) * 2)]])
        right = jnp.concatenate([scale * right, -offsets])
        # The shift lets features and pins be dependent; a step of refinement takes out its bias.
        shift = _SHIFT * np.repeat([1.0, -1.0], [len(scale), len(pins)])
        factor = lu_factor(system + jnp.diag(shift))
        solution = lu_solve(factor, right)
        solution += lu_solve(factor, right - system @ solution)
        return jnp.asarray(self.known).at[features, outputs].add(scale * solution[: len(scale)])

    def _constrain(self, basis: Basis, critic: Array, rows: Rows) -> Array:
        design = jnp.tensordot(self.idle, rows.design(basis), 1).T
        misses = chunked_map(lambda row: row.residual(basis, critic), rows.batch)
        return (
            critic
            - ridged_solve(design.T @ design, design.T @ misses)[:, None] * self.idle[None, :]
        )


def taper_at(phase: Array) -> PyTree:
    """A bell on [0, 1] that is within 7% of Hann's, and needs no cosine."""
    return (4 * (phase * (1 - phase)).clip(0)) ** 2
