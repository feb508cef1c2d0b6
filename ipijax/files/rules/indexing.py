"""Rules for reading and writing at indices. All of them come down to `take`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from ipijax.files.graph import (
    Node,
    Unsupported,
    apply,
    broadcast,
    clip,
    concatenate,
    constant,
    cut,
    move_axis,
    reduce,
    reshape,
    take,
    where,
)
from ipijax.files.program import Shape
from ipijax.files.rules.arithmetic import sorts_before

# For each way to accumulate: the operation on two values, on many, and its neutral element.
_ACCUMULATE = {
    "add": ("add", "sum", 0.0),
    "sub": ("subtract", "sum", 0.0),
    "mul": ("multiply", "prod", 1.0),
    "max": ("maximum", "max", -np.inf),
    "min": ("minimum", "min", np.inf),
}


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _block(shape: Shape, starts: Sequence[Node], sizes: Shape) -> Node:
    """Row-major positions of a block, which is moved to lie inside the array."""
    first, offsets = constant(0), np.zeros(sizes)
    counts = np.indices(sizes, sparse=True)
    for axis, stride in enumerate(_strides(shape)):
        first = first + clip(starts[axis], 0, shape[axis] - sizes[axis]) * stride
        offsets += counts[axis] * stride
    return first + offsets


def _windows(
    operand: Shape, indices: Node, shape: Shape, numbers: Sequence[Sequence[int]]
) -> tuple[Node, Node]:
    """Where each element of a gather's result, or of a scatter's updates, lies in the operand.

    `numbers` are the primitive's dimension numbers, whose five fields mean the same for both.
    Returns the positions with every window moved inside, and whether it was inside already.
    """
    window_axes, collapsed, indexed, operand_batch, indices_batch = numbers
    strides, counts = _strides(operand), np.indices(shape, sparse=True)
    batch_axes = [axis for axis in range(len(shape)) if axis not in window_axes]
    spanned = [axis for axis in range(len(operand)) if axis not in (*collapsed, *operand_batch)]
    sizes, offsets = [1] * len(operand), np.zeros((1,) * len(shape))
    for axis, source in zip(window_axes, spanned, strict=True):
        sizes[source] = shape[axis]
        offsets = offsets + counts[axis] * strides[source]
    for source, axis in zip(operand_batch, indices_batch, strict=True):
        offsets = offsets + counts[batch_axes[axis]] * strides[source]
    per_window = [size if axis in batch_axes else 1 for axis, size in enumerate(shape)]
    first, inside = constant(0), constant(1)
    for column, source in enumerate(indexed):
        start = reshape(cut(indices, -1, column, column + 1), per_window)
        moved = clip(start, 0, operand[source] - sizes[source])
        first, inside = first + moved * strides[source], inside * apply("equal", moved, start)
    return broadcast(first + offsets, shape), inside


def _gather(eqn: Any, x: Node, indices: Node) -> Node:
    shape = eqn.outvars[0].aval.shape
    positions, inside = _windows(x.shape, indices, shape, eqn.params["dimension_numbers"])
    if eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return take(x, positions)
    return where(inside, take(x, positions), eqn.params["fill_value"])


def _scatter(eqn: Any, x: Node, indices: Node, updates: Node) -> Node:
    positions, inside = _windows(x.shape, indices, updates.shape, eqn.params["dimension_numbers"])
    if eqn.params["mode"] != lax.GatherScatterMode.CLIP:
        positions = where(inside, positions, -1)
    return _write(x, positions, updates, eqn.primitive.name[len("scatter-") :])


def _write(x: Node, positions: Node, updates: Node, how: str = "") -> Node:
    """`x` with updates set, or accumulated, at row-major positions. Position -1 is dropped."""
    count = updates.size
    if count == 0:
        return x
    flat, updates = reshape(x, (x.size,)), reshape(updates, (count,))
    writers = _writers(reshape(positions, (count,)), x.size)
    if not how:
        last = reduce("max", writers)
        sources = where(apply("less", last, 0), np.arange(x.size) + count, last)
        return reshape(take(concatenate([updates, flat]), sources), x.shape)
    pairwise, reduction, neutral = _ACCUMULATE[how]
    received = take(concatenate([constant([neutral]), updates]), writers + 1)
    return reshape(apply(pairwise, flat, reduce(reduction, received)), x.shape)


def _writers(positions: Node, size: int) -> Node:
    """A row for each of `size` places, holding the updates that go there and otherwise -1."""
    if positions.data is None:
        hits = apply("equal", positions, np.arange(size)[:, None])
        return where(hits, np.arange(positions.size), -1)
    order = np.argsort(positions.data, kind="stable")
    order = order[positions.data[order] >= 0]
    places = positions.data[order].astype(int)
    columns = np.arange(places.size) - np.searchsorted(places, places)
    writers = np.full((size, columns.max(initial=0) + 1), -1)
    writers[places, columns] = order
    return constant(writers)


def _sort(eqn: Any, *operands: Node) -> list[Node]:
    """A stable sort: each entry's rank is the number of entries that come before it."""
    axis = eqn.params["dimension"]
    rows = [move_axis(x, axis, -1) for x in operands]
    *batch, size = rows[0].shape
    counts = np.arange(size)
    before = constant(counts[None, :] < counts[:, None])
    for key in reversed(rows[: eqn.params["num_keys"]]):
        own, other = reshape(key, (*batch, size, 1)), reshape(key, (*batch, 1, size))
        before = where(sorts_before(other, own), 1, where(sorts_before(own, other), 0, before))
    ranks = reshape(reduce("sum", before), (*batch, 1, size))
    order = reduce("argmax", apply("equal", ranks, counts[:, None]))
    positions = order + size * np.arange(math.prod(batch)).reshape(*batch, 1)
    return [move_axis(take(x, positions), -1, axis) for x in rows]


def _dynamic_slice(eqn: Any, x: Node, *starts: Node) -> Node:
    return take(x, _block(x.shape, starts, eqn.outvars[0].aval.shape))


def _dynamic_update(eqn: Any, x: Node, update: Node, *starts: Node) -> Node:
    return _write(x, _block(x.shape, starts, update.shape), update)


def _set(eqn: Any, x: Node, indices: Node, updates: Node) -> Node:
    if eqn.params["update_jaxpr"] is not None:
        raise Unsupported("Write `x.at[i].set(f(x[i]))` in place of `x.at[i].apply(f)`.")
    return _scatter(eqn, x, indices, updates)


RULES: dict[str, Callable[..., Any]] = {
    **{f"scatter{joint}{how}": _scatter for how in _ACCUMULATE for joint in "-_"},
    "scatter": _set,
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "sort": _sort,
}
