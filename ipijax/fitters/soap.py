"""Adam in the eigenbases of the gradients' covariances, as an optax transformation.

This is SOAP (Vyas et al., 2024, https://arxiv.org/abs/2409.11321).
A small network's regression loss is very ill-conditioned, and
the rotation removes most of that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.linalg import singly
from ipijax.tracing.types import (
    Array,
    Count,
    Scalar,
)

_REFRESH = 64
_MEMORY = 0.99
# Adam's steps are of order one. Just after the eigenbases turn, a variance may be that of another
# direction and next to zero, and the step would be as large as rounding happened to make it.
_LONGEST = 3.0


class _State(NamedTuple):
    steps: Array
    momentum: PyTree
    variance: PyTree
    covariances: PyTree
    rotations: PyTree


@singly
def _eigenbasis(covariance: Array) -> Array:
    """In double precision, since entries near the least of single precision give NaN."""
    return jnp.linalg.eigh(covariance.astype(float))[1].astype(covariance.dtype)


@compiled_with(light=True)
def soap_state(weights: Array) -> PyTree:
    """The optimiser's state before any step."""
    return scale_by_soap().init(weights)


def scheduled_rate(done: Array, rounds: Count) -> Array:
    """The share of the peak rate: a ramp over ten rounds, and then a cosine to zero."""
    return (
        jnp.minimum((done + 1) / 10, 1) * (1 + jnp.cos(jnp.pi * jnp.minimum(done / rounds, 1))) / 2
    )


def descend(
    loss: Callable[[Any, Array], Array], weights: Array, state: Any, batches: Array, rate: Scalar
) -> tuple[PyTree, PyTree]:
    """The weights and the state after a step on each batch."""

    def step(last: tuple[PyTree, PyTree], batch: Array) -> tuple[tuple[PyTree, PyTree], None]:
        direction, state = scale_by_soap().update(jax.grad(loss)(last[0], batch), last[1])
        return (
            jax.tree.map(lambda w, d: w - rate.astype(w.dtype) * d, last[0], direction),
            state,
        ), None

    return jax.lax.scan(step, (weights, state), batches)[0]


def scale_by_soap() -> optax.GradientTransformation:
    """Scale updates as SOAP does. Vectors are treated as matrices with one column."""

    def sides(leaf: Array, scale: float) -> tuple[Array, Array]:
        rows, columns = leaf.reshape(*leaf.shape[:1] or (1,), -1).shape
        return scale * jnp.eye(rows, dtype=leaf.dtype), scale * jnp.eye(columns, dtype=leaf.dtype)

    def init(parameters: PyTree) -> _State:
        leaves = jax.tree.leaves(parameters)
        zeros = [jnp.zeros_like(leaf).reshape(*leaf.shape[:1] or (1,), -1) for leaf in leaves]
        covariances, rotations = ([sides(leaf, scale) for leaf in leaves] for scale in (1e-30, 1))
        return _State(jnp.array(0), zeros, zeros, covariances, rotations)

    def update(gradients: PyTree, state: Any, parameters: PyTree = None) -> tuple[Any, _State]:
        leaves, structure = jax.tree.flatten(gradients)
        matrices = [leaf.reshape(*leaf.shape[:1] or (1,), -1) for leaf in leaves]
        count = state.steps + 1
        covariances = optax.tree.update_moment(
            [(g @ g.T, g.T @ g) for g in matrices], state.covariances, _MEMORY, 1
        )
        rotations = jax.lax.cond(
            (count % _REFRESH == 0) | (count < 8),
            lambda: jax.tree.map(_eigenbasis, covariances),
            lambda: state.rotations,
        )

        def rotated(matrices: list[Array]) -> list[Array]:
            return [
                left.T @ g @ right for g, (left, right) in zip(matrices, rotations, strict=True)
            ]

        momentum = optax.tree.update_moment(matrices, state.momentum, 0.9, 1)
        variance = optax.tree.update_moment(rotated(matrices), state.variance, _MEMORY, 2)
        unbiased = optax.tree.bias_correction(variance, _MEMORY, count)
        steps = [
            (left @ jnp.clip(m / (jnp.sqrt(v) + 1e-15), -_LONGEST, _LONGEST) @ right.T).reshape(
                leaf.shape
            )
            for m, v, (left, right), leaf in zip(
                rotated(momentum), unbiased, rotations, leaves, strict=True
            )
        ]
        return jax.tree.unflatten(structure, steps), _State(
            count, momentum, variance, covariances, rotations
        )

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]
