"""Expression graphs in the portable operations, with constants folded as they are built."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ipijax.files.interpreter import evaluate
from ipijax.files.program import ELEMENTWISE, Shape

_serials = itertools.count()


class Unsupported(Exception):
    """An operation has no faithful portable form. The message says why, or what to do."""


@dataclass(eq=False, repr=False)
class Node:
    """An array expression.

    Besides the portable operations, `op` may be "state", "counter", "carry" (whose `args` are its
    first value and its update), "final" (a carry after its loop) or "refused". A refusal only
    matters if the result depends on it.
    """

    op: str
    shape: Shape
    args: tuple["Node", ...] = ()
    params: tuple[int, ...] = ()
    data: np.ndarray | None = None
    reason: str = ""
    loops: frozenset["Repeat"] = frozenset()  # The loops in which the value changes.
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __add__(self, other: Any) -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: Any) -> "Node":
        return apply("subtract", self, other)

    def __mul__(self, other: Any) -> "Node":
        return apply("multiply", self, other)

    def __truediv__(self, other: Any) -> "Node":
        return apply("divide", self, other)

    def __neg__(self) -> "Node":
        return apply("negative", self)


@dataclass(eq=False)
class Repeat:
    """A loop. Of two nested loops, the inner one is `opened` later."""

    count: int
    opened: int = field(default_factory=lambda: next(_serials))
    loops: frozenset["Repeat"] = frozenset()


def constant(value: Any) -> Node:
    """Numbers as a node. A node is returned as it is."""
    if isinstance(value, Node):
        return value
    data = np.asarray(value, np.float64)
    return Node("table", data.shape, data=data)


def compact(data: np.ndarray) -> np.ndarray:
    """Undo broadcasting: axes that repeat one entry get length one."""
    return data[(*(slice(None) if stride else slice(1) for stride in data.strides), ...)]


def _node(op: str, args: Sequence[Node], shape: Iterable[int], params: Iterable[int] = ()) -> Node:
    shape, params = tuple(map(int, shape)), tuple(map(int, params))
    if 0 in shape:
        return constant(np.zeros(shape))
    known = [arg.data for arg in args if arg.data is not None]
    if len(known) < len(args):
        return Node(op, shape, tuple(args), params, loops=_loops(args))
    if op in ELEMENTWISE:
        known = [compact(data) for data in known]
    with np.errstate(all="ignore"):
        return constant(np.broadcast_to(evaluate(np, op, known, shape, params), shape))


def _loops(nodes: Iterable[Node]) -> frozenset[Repeat]:
    return frozenset().union(*(node.loops for node in nodes))


def apply(op: str, *operands: Any) -> Node:
    """An elementwise operation on nodes or numbers, broadcast by NumPy's rules."""
    args = [constant(operand) for operand in operands]
    shape = np.broadcast_shapes(*(arg.shape for arg in args))
    args = [reshape(arg, (1,) * (len(shape) - len(arg.shape)) + arg.shape) for arg in args]
    return _node(op, args, shape)


def where(condition: Any, yes: Any, no: Any) -> Node:
    """`yes` where the condition is not zero, and `no` elsewhere."""
    condition, yes, no = constant(condition), constant(yes), constant(no)
    if condition.data is not None and (condition.data.all() or not condition.data.any()):
        shape = np.broadcast_shapes(condition.shape, yes.shape, no.shape)
        return broadcast(yes if condition.data.all() else no, shape)
    return apply("where", condition, yes, no)


def clip(x: Any, low: Any, high: Any) -> Node:
    """`x` limited to the range from `low` to `high`."""
    return apply("minimum", apply("maximum", x, low), high)


def reshape(x: Node, shape: Iterable[int]) -> Node:
    """The same numbers in another shape."""
    shape = tuple(shape)
    if x.op == "reshape":
        x = x.args[0]
    return x if x.shape == shape else _node("reshape", [x], shape)


def broadcast(x: Node, shape: Shape) -> Node:
    """`x` repeated to fill a shape, by NumPy's rules."""
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if x.shape == shape else _node("broadcast", [x], shape)


def transpose(x: Node, order: Sequence[int]) -> Node:
    """The axes of `x` in the given order."""
    if list(order) == sorted(order):
        return x
    return _node("transpose", [x], [x.shape[axis] for axis in order], order)


def move_axis(x: Node, source: int, target: int) -> Node:
    """One axis moved, with the others left in order."""
    order = list(range(len(x.shape)))
    axis = order.pop(source)
    order.insert(target % len(x.shape), axis)
    return transpose(x, order)


def cut(x: Node, axis: int, start: int | None, stop: int | None, step: int = 1) -> Node:
    """`x[start:stop:step]` along one axis."""
    kept = range(x.shape[axis])[start:stop:step]
    if kept == range(x.shape[axis]):
        return x
    shape, starts, steps = list(x.shape), [0] * len(x.shape), [1] * len(x.shape)
    shape[axis], starts[axis], steps[axis] = len(kept), kept.start, kept.step
    return _node("slice", [x], shape, starts + steps)


def concatenate(parts: Sequence[Node], axis: int = 0) -> Node:
    """Arrays joined along an axis."""
    filled = [part for part in parts if part.size] or parts
    if len(filled) == 1:
        return filled[0]
    moved = [move_axis(part, axis, 0) for part in filled]
    shape = (sum(part.shape[0] for part in moved), *moved[0].shape[1:])
    return move_axis(_node("concatenate", moved, shape), 0, axis)


def take(x: Node, index: Any) -> Node:
    """Entries of `x` by their row-major positions."""
    index = constant(index)
    return _node("take", [reshape(x, (x.size,)), index], index.shape)


def matmul(a: Node, b: Node) -> Node:
    """(b, m, k) times (b, k, n)."""
    if a.shape[2] == 1:
        return a * b
    return _node("matmul", [a, b], (*a.shape[:2], b.shape[2]))


def reduce(op: str, x: Node, axes: Sequence[int] = (-1,)) -> Node:
    """A reduction over the given axes."""
    gone = [axis % len(x.shape) for axis in axes]
    kept = [axis for axis in range(len(x.shape)) if axis not in gone]
    shape, count = [x.shape[axis] for axis in kept], math.prod(x.shape[axis] for axis in gone)
    if count == 1 and op != "argmax":
        return reshape(x, shape)
    return _node(op, [reshape(transpose(x, kept + gone), (*shape, count))], shape)


def repeat(
    count: int, initial: Sequence[Node], body: Callable[[Node, list[Node]], Sequence[Node]]
) -> list[Node]:
    """The carries after `count` passes of `carries = body(counter, carries)`."""
    if count == 0:
        return list(initial)
    loop = Repeat(int(count))
    inside = frozenset([loop])
    carries = [Node("carry", x.shape, loops=inside) if x.size else x for x in initial]
    updates = body(Node("counter", (), loops=inside), carries)
    for carry, first, update in zip(carries, initial, updates, strict=True):
        if carry.size:
            carry.args = (first, update)
    loop.loops = _loops([*initial, *updates]) - inside
    return [Node("final", x.shape, (x,), loops=loop.loops) if x.size else x for x in carries]
