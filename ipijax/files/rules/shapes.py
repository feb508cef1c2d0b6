"""Rules for primitives that rearrange numbers in a way fixed in advance."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ipijax.files.graph import Node, broadcast, concatenate, constant, cut, reshape, take, transpose
from ipijax.files.program import Shape

_IDENTITIES = (
    *(
        "copy",
        "copy_p",
        "stop_gradient",
        "reduce_precision",
        "optimization_barrier",
        "name",
        "real",
    ),
    *("sharding_constraint", "device_put", "reshard", "mesh_cast", "pvary"),
)


def _shape(eqn: Any) -> Shape:
    return tuple(eqn.outvars[0].aval.shape)


def _broadcast_in_dim(eqn: Any, x: Node) -> Node:
    axes = eqn.params["broadcast_dimensions"]
    sizes = dict(zip(axes, x.shape, strict=True))
    x = transpose(x, np.argsort(axes).tolist())
    x = reshape(x, [sizes.get(axis, 1) for axis in range(len(_shape(eqn)))])
    return broadcast(x, _shape(eqn))


def _reshape(eqn: Any, x: Node) -> Node:
    return reshape(transpose(x, eqn.params["dimensions"] or ()), _shape(eqn))


def _slice(eqn: Any, x: Node) -> Node:
    starts, stops = eqn.params["start_indices"], eqn.params["limit_indices"]
    for axis, step in enumerate(eqn.params["strides"] or [1] * len(starts)):
        x = cut(x, axis, starts[axis], stops[axis], step)
    return x


def _reverse(eqn: Any, x: Node) -> Node:
    for axis in eqn.params["dimensions"]:
        x = cut(x, axis, None, None, -1)
    return x


def _split(eqn: Any, x: Node) -> list[Node]:
    ends = np.cumsum([0, *eqn.params["sizes"]]).tolist()
    return [cut(x, eqn.params["axis"], a, b) for a, b in zip(ends, ends[1:], strict=False)]


def _stack(eqn: Any, *parts: Node) -> Node:
    axis, shape = eqn.params["axis"], parts[0].shape
    return concatenate([reshape(x, (*shape[:axis], 1, *shape[axis:])) for x in parts], axis)


def _unstack(eqn: Any, x: Node) -> list[Node]:
    axis = eqn.params["axis"]
    return [reshape(cut(x, axis, i, i + 1), _shape(eqn)) for i in range(x.shape[axis])]


def _tile(eqn: Any, x: Node) -> Node:
    return take(x, np.tile(np.arange(x.size).reshape(x.shape), eqn.params["reps"]))


def _pad(eqn: Any, x: Node, filler: Node) -> Node:
    for axis, (before, after, between) in enumerate(eqn.params["padding_config"]):
        if between:
            size = x.shape[axis]
            spread = np.full(max((size - 1) * (between + 1) + 1, 0), size)
            spread[:: between + 1] = np.arange(size)
            x = _extend(x, axis, 0, 1, filler)
            x = take(x, np.take(np.arange(x.size).reshape(x.shape), spread, axis))
        x = _extend(x, axis, max(before, 0), max(after, 0), filler)
        x = cut(x, axis, max(-before, 0), after if after < 0 else None)
    return x


def _extend(x: Node, axis: int, before: int, after: int, filler: Node) -> Node:
    def margin(size: int) -> Node:
        return broadcast(filler, (*x.shape[:axis], size, *x.shape[axis + 1 :]))

    return concatenate([margin(before), x, margin(after)], axis)


def _iota(eqn: Any) -> Node:
    counts = np.indices(_shape(eqn), sparse=True)[eqn.params["dimension"]]
    return broadcast(constant(counts), _shape(eqn))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_IDENTITIES, lambda eqn, *args: list(args)),
    **dict.fromkeys(("empty", "empty2"), lambda eqn: broadcast(constant(0), _shape(eqn))),
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "squeeze": lambda eqn, x: reshape(x, _shape(eqn)),
    "transpose": lambda eqn, x: transpose(x, eqn.params["permutation"]),
    "concatenate": lambda eqn, *parts: concatenate(parts, eqn.params["dimension"]),
    "slice": _slice,
    "rev": _reverse,
    "split": _split,
    "stack": _stack,
    "unstack": _unstack,
    "tile": _tile,
    "pad": _pad,
    "iota": _iota,
}
