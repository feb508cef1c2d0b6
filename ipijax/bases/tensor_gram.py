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
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import in_chunks, kron

if TYPE_CHECKING:
    from ..fitters.rows import Rows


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
    factor: Callable[[int, Array], Array], products: Sequence[Products], rows: "Rows"
) -> Array | None:
    """The Gram matrix with outputs as the slow index, or ``None`` for rows of another form."""
    count, ends, outputs = rows.weights.shape
    if ends > 2 or rows.grid is None:
        return None
    grid, lengths = rows.grid, [len(axis) for axis in rows.grid]
    pairs = Products.of_pairs(lambda a: a, outputs)

    at_start = pairs.functions(rows.weights[:, 0]).reshape(
        *lengths, count // math.prod(lengths), -1
    )
    moments = _over_grid(
        at_start.sum(-2), [p.functions(z) for p, z in zip(products, grid, strict=True)]
    )
    if ends == 1:
        return _expand(moments, products, pairs)

    def add_moments(total: Array, chunk: Any) -> tuple[Array, None]:
        (x, a), keep = chunk
        factors = [p.functions(x[:, k]).T for k, p in enumerate(products)]
        left = jax.vmap(kron, 1, 1)(factors)
        return total + (left @ (pairs.functions(a) * keep[:, None])).reshape(total.shape), None

    chunks = in_chunks((rows.points[:, 1], rows.weights[:, 1]), 512)
    moments = jax.lax.scan(add_moments, moments, chunks)[0]
    cross = _cross(factor, rows)
    return _expand(moments, products, pairs) + cross + cross.T


def _over_grid(table: Array, factors: Sequence[Array]) -> Array:
    """Replace each leading grid axis of the table by the features of that axis."""
    for axis, matrix in enumerate(factors):
        table = jnp.moveaxis(jnp.tensordot(matrix, table, (0, axis)), 0, axis)
    return table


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
        moments.reshape(-1).at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
    )
    return (blocks * scale[None, :, None, :]).reshape(len(pairs.slots) * len(scale), -1)


def _cross(factor: Callable[[int, Array], Array], rows: "Rows") -> Array:
    """Σ φ(x₀)φ(x₁)' ⊗ a₀a₁', one slab of the grid at a time to stay within the cache."""
    assert rows.grid is not None
    lengths, outputs = [len(axis) for axis in rows.grid], rows.weights.shape[2]
    on_grid = [jax.vmap(functools.partial(factor, k))(z) for k, z in enumerate(rows.grid)]
    features = jax.vmap(jax.vmap(lambda x: kron([factor(k, z) for k, z in enumerate(x)])))

    def slab(part: tuple[Array, Array]) -> Array:
        x, a = part
        both = (a[..., 0, :, None] * a[..., 1, None, :]).reshape(*a.shape[:2], -1)
        table = jnp.einsum("sua,sun->san", both, features(x))
        return _over_grid(table.reshape(*lengths[1:], -1), on_grid[1:]).reshape(-1)

    shape = (lengths[0], math.prod(lengths[1:]), -1)
    x = rows.points[:, 1].reshape(*shape, len(lengths))
    slabs = jax.lax.map(slab, (x, rows.weights.reshape(*shape, 2, outputs)))
    count = math.prod(matrix.shape[1] for matrix in on_grid)
    table = (on_grid[0].T @ slabs).reshape(count, outputs, outputs * count)
    return table.transpose(1, 0, 2).reshape(outputs * count, -1)
