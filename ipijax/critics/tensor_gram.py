"""The exact Gram matrix of a tensor-product basis, without the design matrix.

A row is φ(x₀)⊗a₀ + φ(x₁)⊗a₁, or its first term alone, so the Gram matrix is a sum of blocks

    Σ φ(x₀)φ(x₀)' ⊗ a₀a₀'  +  Σ φ(x₁)φ(x₁)' ⊗ a₁a₁'  +  (Σ φ(x₀)φ(x₁)' ⊗ a₀a₁' + its transpose).

Two facts make these cheap. The starts x₀ lie on a grid, so a sum against φ(x₀) can be taken one
axis at a time. And on each axis the products of two features span few functions (2N − 1 for evenly
spaced Gaussians), so φφ' has far fewer than N² distinct entries.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.critics.rows import Rows
from ipijax.tracing.arrays import in_chunks, kron, over_axes
from ipijax.tracing.types import (
    Array,
)

_CHUNK = 1024


class Products(NamedTuple):
    """On one axis, feature i times feature j is ``scale[i, j] * functions(z)[:, slots[i, j]]``."""

    functions: Callable[[Array], Array]
    slots: np.ndarray
    scale: Any

    @staticmethod
    def of_pairs(features: Callable[[Any], Array], count: int) -> "Products":
        """The products of any features: one function for each unordered pair."""
        i, j = np.triu_indices(count)
        index = np.zeros((count, count), int)
        index[i, j] = index[j, i] = np.arange(len(i))

        def functions(points: Array) -> Array:
            values = jax.vmap(features)(points)
            return values[:, i] * values[:, j]

        return Products(functions, index, np.ones((count, count)))


def tensor_gram(
    factors: Sequence[Callable[[Array], Array]],
    products: Sequence[Products],
    groups: Sequence[Rows],
) -> tuple[Array, Array]:
    """Ψ'Ψ of shape (K, N, K, N) and Ψ'b, for rows of one or two points that start on a grid."""
    pairs = Products.of_pairs(lambda a: a, groups[0].weights.shape[2])
    features, squares = [jax.vmap(f) for f in factors], [p.functions for p in products]
    moments = sum(_moments(squares, rows, lambda a, b: pairs.functions(a)) for rows in groups)
    right = sum(_moments(features, rows, lambda a, b: a * b[:, None]) for rows in groups)
    gram = _expand(jnp.asarray(moments), products, pairs)
    for rows in groups:
        if rows.points.shape[1] == 2:
            cross = _cross(features, rows)
            gram += cross.transpose(1, 0, 2, 3) + cross.transpose(2, 3, 1, 0)
    return gram, jnp.moveaxis(jnp.asarray(right), -1, 0).reshape(-1)


def _moments(
    functions: Sequence[Callable[[Array], Array]],
    rows: Rows,
    coefficients: Callable[[Array, Array], Array],
) -> Array:
    """Σ functions₁(x₁) ⊗ … ⊗ functionsₙ(xₙ) ⊗ coefficients(weights, target) over all points."""
    assert rows.grid is not None
    at_start = coefficients(rows.weights[:, 0], rows.target)
    at_start = at_start.reshape(*map(len, rows.grid), -1, at_start.shape[1]).sum(-2)
    sums = over_axes(at_start, [f(z) for f, z in zip(functions, rows.grid, strict=True)])
    if rows.points.shape[1] == 1:
        return sums

    def add(sums: Array, chunk: Any) -> tuple[Array, None]:
        (x, a, b), keep = chunk
        right = coefficients(a, b) * keep[:, None]
        *others, last = [f(x[:, k]) for k, f in enumerate(functions)]
        if others and right.shape[1] < last.shape[1]:  # The smaller of two products to form.
            right = jax.vmap(kron)([last, right])
        else:
            others.append(last)
        return sums + (jax.vmap(kron)(others).T @ right).reshape(sums.shape), None

    ends = rows.points[:, 1], rows.weights[:, 1], rows.target
    return jax.lax.scan(add, sums, in_chunks(ends, _CHUNK))[0]


def _expand(moments: Array, products: Sequence[Products], pairs: Products) -> Array:
    """Spread the moments over the entries that share them."""
    index = np.zeros((1, 1), int)
    for p in products:
        size = p.slots.max() + 1
        index = np.kron(index, np.ones_like(p.slots)) * size + np.tile(p.slots, index.shape)
    scale = functools.reduce(jnp.kron, [p.scale for p in products])
    # One gather of computed indices fuses with whatever is added to it: no pass over memory.
    places = jnp.asarray(index * moments.shape[-1], np.int32)[None, :, None, :]
    places += jnp.asarray(pairs.slots, np.int32)[:, None, :, None]
    blocks = (
        jnp.ravel(moments).at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
    )
    return blocks * scale[None, :, None, :]


def _cross(features: Sequence[Callable[[Array], Array]], rows: Rows) -> Array:
    """Σ φ(x₀) ⊗ a₀ ⊗ a₁ ⊗ φ(x₁), one slab of the grid at a time to stay within the cache."""
    assert rows.grid is not None
    lengths, outputs = [len(axis) for axis in rows.grid], rows.weights.shape[2]
    on_grid = [f(z) for f, z in zip(features, rows.grid, strict=True)]
    count = math.prod(matrix.shape[1] for matrix in on_grid)

    def slab(part: tuple[Array, Array]) -> Array:
        x, a = part
        both = (a[..., 0, :, None] * a[..., 1, None, :]).reshape(*a.shape[:2], -1)
        at_end = jax.vmap(kron)([f(x[:, k]) for k, f in enumerate(features)])
        table = jnp.einsum("sua,sun->san", both, at_end.reshape(*a.shape[:2], -1))
        return over_axes(table.reshape(*lengths[1:], -1), on_grid[1:]).reshape(-1)

    x = rows.points[:, 1].reshape(lengths[0], -1, len(lengths))
    a = rows.weights.reshape(lengths[0], math.prod(lengths[1:]), -1, 2, outputs)
    return (on_grid[0].T @ jax.lax.map(slab, (x, a))).reshape(count, outputs, outputs, count)
