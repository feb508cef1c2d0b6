"""Array plumbing: point sets, chunked loops and small helpers that keep derivatives finite."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from ipijax.tracing.devices import spread_vmap
from ipijax.tracing.types import (
    Array,
)

CHUNK = 4096


class Points(NamedTuple):
    """States, one a row, and the axes of their grid if they form one."""

    states: Array
    grid: tuple[Array, ...] | None = None


@functools.lru_cache(maxsize=32)
def scatter(count: int, axes: int, seed: int = 0) -> np.ndarray:
    """``count`` quasi-random points of the unit cube."""
    from scipy.stats import qmc  # Slow to import, and not needed by loaded controllers.

    points = qmc.Sobol(axes, rng=seed).random_base2((count - 1).bit_length())[:count]
    points.flags.writeable = False
    return points


def corners(axes: int, most: int) -> np.ndarray:
    """The corners of the unit cube, or ``most`` of them if there are more."""
    if 2**axes <= most:
        return np.array(list(itertools.product([0.0, 1.0], repeat=axes)))
    return np.round(scatter(most, axes))


def directions(axes: int, most: int = 16) -> np.ndarray:
    """Both ways along each axis, or along ``most`` mixes of the axes if there are more."""
    ways = np.eye(axes) if axes <= most else 2 * scatter(most, axes) - 1
    ways = ways / np.linalg.norm(ways, axis=1, keepdims=True)
    return np.vstack([ways, -ways])


def points_in(low: Array, high: Array, counts: int | tuple[int, ...]) -> Points:
    """So many quasi-random points between two corners, or a grid with a count for each axis."""
    if not isinstance(counts, tuple):
        shares = scatter(counts, len(low))
        return Points((1 - shares) * low + shares * high)
    ticks = [np.linspace(0, 1, count) if count > 1 else np.array([0.5]) for count in counts]
    axes = tuple((1 - share) * low[k] + share * high[k] for k, share in enumerate(ticks))
    return Points(lattice(axes), axes)


def lattice(axes: Sequence[Any]) -> PyTree:
    """Every combination of the axes' values, one a row, with the last axis fastest."""
    xp = np if all(isinstance(axis, np.ndarray) for axis in axes) else jnp
    return xp.stack(xp.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


def kron(factors: Sequence[Array]) -> Array:
    """The Kronecker product along the first axis."""
    return functools.reduce(lambda a, b: (a[:, None] * b[None]).reshape(-1, *a.shape[1:]), factors)


def over_axes(table: Array, matrices: Sequence[Any]) -> Array:
    """Contract each leading axis of the table with the rows of its matrix, keeping their order."""
    for axis, matrix in enumerate(matrices):
        table = jnp.moveaxis(jnp.tensordot(matrix, table, (0, axis)), 0, axis)
    return table


def clip(value: Array, low: Array | float, high: Array | float) -> Array:
    """Like ``jnp.clip``, but a value exactly at a limit keeps its whole derivative."""
    on_host = all(isinstance(array, np.ndarray) for array in (value, low, high))
    xp: ModuleType = np if on_host else jnp
    return xp.where(value < low, low, xp.where(value > high, high, value))


def at_limits(value: Array, low: Array, high: Array) -> Array:
    """Like `clip`, but a value exactly at a limit is that limit, and so has its derivative."""
    return jnp.where(value <= low, low, jnp.where(value >= high, high, value))


def in_chunks(tree: PyTree, chunk: int) -> tuple[Any, np.ndarray]:
    """Fold the leading axis into equal chunks, padded by repeating the last row.

    Also returns a mask of shape (chunks, rows) that is false on the padding.
    """
    rows = len(jax.tree.leaves(tree)[0])
    chunks = -(-rows // chunk)
    size = -(-rows // chunks)

    def fold(leaf: Array) -> Array:
        padding = jnp.repeat(leaf[-1:], chunks * size - rows, axis=0)
        return jnp.concatenate([leaf, padding]).reshape(chunks, size, *leaf.shape[1:])

    return jax.tree.map(fold, tree), (np.arange(chunks * size) < rows).reshape(chunks, size)


def chunked_map(
    function: Callable[..., PyTree], *inputs: Any, chunk: int = CHUNK, mesh: Mesh | None = None
) -> PyTree:
    """``vmap`` whose intermediate results take memory for one chunk on each device only."""
    rows, mapped = len(jax.tree.leaves(inputs)[0]), spread_vmap(function, mesh)
    chunk *= mesh.size if mesh else 1
    if rows <= chunk:
        return mapped(*inputs)
    out = jax.lax.map(lambda part: mapped(*part), in_chunks(inputs, chunk)[0])
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:rows], out)


def rms(values: Array, axis: int | None = None) -> Array:
    """The root mean square."""
    return jnp.sqrt(jnp.mean(values**2, axis))


def span(values: Array) -> Array:
    """The range of the values, or what rounding leaves of it if they are all equal."""
    return jnp.maximum(jnp.ptp(values), 1e-7 * jnp.max(jnp.abs(values)) + 1e-300)


def numbers(values: Any) -> str:
    """A vector, briefly."""
    entries = [f"{value:.4g}" for value in np.ravel(values)]
    return "[" + ", ".join(entries if len(entries) <= 16 else [*entries[:8], "…"]) + "]"
