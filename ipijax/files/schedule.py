"""Ordering an expression graph into a program.

Only what the result needs is kept, equal expressions are computed once, and whatever does not
change in a loop is moved out of it.
"""

import hashlib
import itertools
from collections import defaultdict

import numpy as np

from ipijax.files.graph import Node, Repeat, Unsupported, compact
from ipijax.files.program import Block, Loop, Program, Shape, Step


def schedule(output: Node, states: int) -> Program:
    """The program that computes `output`. Raises `Unsupported` if it needs a refused node."""
    nodes = _needed(output)
    for node in nodes:
        if node.op == "refused":
            raise Unsupported(node.reason)
    return _Scheduler(nodes).program(output, states)


def _needed(output: Node) -> list[Node]:
    seen, pending = {output}, [output]
    while pending:
        fresh = set(pending.pop().args) - seen
        seen |= fresh
        pending.extend(fresh)
    return sorted(seen, key=lambda node: node.serial)


def _innermost(loops: frozenset[Repeat]) -> Repeat | None:
    return max(loops, key=lambda loop: loop.opened, default=None)


class _Scheduler:
    """Names the nodes in the order of their creation, and files each in its loop's block."""

    def __init__(self, nodes: list[Node]) -> None:
        self.fresh = itertools.count(1)
        self.names: dict[Node, int] = {}
        self.blocks: dict[Repeat | None, list[Step | Loop]] = defaultdict(list)
        self.carries: dict[Repeat | None, list[Node]] = defaultdict(list)
        self.counters: dict[Repeat | None, int] = defaultdict(lambda: next(self.fresh))
        self.known: dict[tuple, int] = {}
        self.tables: list[np.ndarray] = []
        self.digests: dict[tuple[Shape, bytes], int] = {}
        for node in nodes:
            self.names[node] = self._name(node)

    def program(self, output: Node, states: int) -> Program:
        block: Block = tuple(self.blocks[None])
        return Program(states, block, self.names[output], tuple(self.tables))

    def _name(self, node: Node) -> int:
        home = _innermost(node.loops)
        if node.data is not None:
            return self._table(node.data)
        match node.op:
            case "state":
                return 0
            case "counter":
                return self.counters[home]
            case "carry":
                self.carries[home].append(node)
                return next(self.fresh)
            case "final":
                (loop,) = node.args[0].loops
                if loop in self.carries:
                    self._close(loop)
                return self.names[node.args[0]]
        args = tuple(self.names[arg] for arg in node.args)
        return self._step(home, node.op, args, node.shape, node.params)

    def _step(
        self, home: Repeat | None, op: str, args: tuple[int, ...], shape: Shape, params: Shape = ()
    ) -> int:
        key = (home, op, args, shape, params)
        if key not in self.known:
            self.known[key] = next(self.fresh)
            self.blocks[home].append(Step(self.known[key], op, args, shape, params))
        return self.known[key]

    def _table(self, data: np.ndarray) -> int:
        table = np.array(compact(data), order="C")
        key = (table.shape, hashlib.sha256(table.tobytes()).digest())
        if key not in self.digests:
            self.digests[key] = len(self.tables)
            self.tables.append(table)
        name = self._step(None, "table", (), table.shape, (self.digests[key],))
        if table.shape == data.shape:
            return name
        return self._step(None, "broadcast", (name,), data.shape)

    def _close(self, loop: Repeat) -> None:
        carries = self.carries.pop(loop)
        item = Loop(
            count=loop.count,
            counter=self.counters[loop],
            carries=tuple(self.names[carry] for carry in carries),
            initial=tuple(self.names[carry.args[0]] for carry in carries),
            updates=tuple(self.names[carry.args[1]] for carry in carries),
            body=tuple(self.blocks[loop]),
        )
        self.blocks[_innermost(loop.loops)].append(item)
