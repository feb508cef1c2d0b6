"""Rules for reductions, contractions and small dense factorisations.

The factorisations are unrolled, one pass for each column, on stacks of shape (b, n, n).
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ipijax.files.graph import (
    Node,
    Unsupported,
    apply,
    broadcast,
    concatenate,
    constant,
    cut,
    matmul,
    reduce,
    reshape,
    take,
    transpose,
    where,
)
from ipijax.files.rules.arithmetic import kind

MAX_ORDER = 32


def _reduction(op: str, logical: bool = False) -> Callable[..., Node]:
    def rule(eqn: Any, x: Node) -> Node:
        if logical and kind(eqn.outvars[0]) != "b":
            raise Unsupported("Bitwise operations on integers are not carried: use arithmetic.")
        if logical and x.size == 0:
            return broadcast(constant(op == "min"), eqn.outvars[0].aval.shape)
        return reduce(op, x, eqn.params["axes"])

    return rule


def _cumulative(op: str) -> Callable[..., Node]:
    def rule(eqn: Any, x: Node) -> Node:
        axis, direction = eqn.params["axis"], -1 if eqn.params["reverse"] else 1
        x, reach = cut(x, axis, None, None, direction), 1
        while reach < x.shape[axis]:
            joined = apply(op, cut(x, axis, None, -reach), cut(x, axis, reach, None))
            x, reach = concatenate([cut(x, axis, None, reach), joined], axis), 2 * reach
        return cut(x, axis, None, None, direction)

    return rule


def _dot(eqn: Any, a: Node, b: Node) -> Node:
    (a_summed, b_summed), (a_batch, b_batch) = eqn.params["dimension_numbers"]
    a_free = [axis for axis in range(len(a.shape)) if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in range(len(b.shape)) if axis not in (*b_summed, *b_batch)]

    def grouped(x: Node, *groups: list[int]) -> Node:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return reshape(transpose(x, [axis for group in groups for axis in group]), sizes)

    product = matmul(grouped(a, a_batch, a_free, a_summed), grouped(b, b_batch, b_summed, b_free))
    if kind(eqn.outvars[0]) == "b":
        product = apply("not_equal", product, 0)
    return reshape(product, eqn.outvars[0].aval.shape)


def _stacked(x: Node) -> Node:
    return reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))


def _square(x: Node) -> Node:
    if x.shape[-1] != x.shape[-2] or x.shape[-1] > MAX_ORDER:
        raise Unsupported(f"Only square matrices of up to {MAX_ORDER} rows are factorised.")
    return _stacked(x)


def _flip(x: Node) -> Node:
    return transpose(x, (0, 2, 1))


def _row(x: Node, k: int) -> Node:
    return cut(x, 1, k, k + 1)


def _column(x: Node, k: int) -> Node:
    return cut(x, 2, k, k + 1)


def _lu(eqn: Any, matrix: Node) -> list[Node]:
    """Gaussian elimination with row pivoting: the packed factors, pivots and permutation."""
    a = _square(matrix)
    count, n, _ = a.shape
    rows, columns = np.arange(n)[:, None], np.arange(n)
    first_rows = n * np.arange(count).reshape(count, 1, 1)
    permutation, pivots = broadcast(constant(rows), (count, n, 1)), []
    for k in range(n):
        candidates = apply("abs", cut(_column(a, k), 1, k, None))
        pivot = reshape(reduce("argmax", candidates, [1]), (count, 1, 1)) + k
        swapped = where(rows == k, pivot, where(apply("equal", pivot, rows), k, rows)) + first_rows
        a, permutation = take(a, swapped * n + columns), take(permutation, swapped)
        diagonal = _row(_column(a, k), k)
        factors = _column(a, k) / where(diagonal, diagonal, 1)
        a = where((rows > k) & (columns > k), a - factors * _row(a, k), a)
        a = where((rows > k) & (columns == k), factors, a)
        pivots.append(pivot)
    results = (a, concatenate(pivots, 1), permutation)
    return [reshape(x, var.aval.shape) for x, var in zip(results, eqn.outvars, strict=True)]


def _cholesky(eqn: Any, matrix: Node) -> Node:
    a = _square(matrix)
    n = a.shape[1]
    columns, definite = [], constant(1)
    for k in range(n):
        diagonal = _row(_column(a, k), k)
        definite = definite * apply("less", 0, diagonal)
        columns.append(
            where(np.arange(n)[:, None] >= k, _column(a, k) / apply("sqrt", diagonal), 0)
        )
        a = a - columns[-1] * _flip(columns[-1])
    return reshape(where(definite, concatenate(columns, 2), np.nan), matrix.shape)


def _triangular_solve(eqn: Any, matrix: Node, right: Node) -> Node:
    """Substitution. A system x a = b is solved as a' x' = b'."""
    a, x = _square(matrix), _stacked(right)
    lower, left = eqn.params["lower"], eqn.params["left_side"]
    if bool(eqn.params["transpose_a"]) == bool(left):
        a, lower = _flip(a), not lower
    x = x if left else _flip(x)
    n = a.shape[1]
    rows = np.arange(n)[:, None]
    for k in range(n) if lower else reversed(range(n)):
        solved = _row(x, k) if eqn.params["unit_diagonal"] else _row(x, k) / _row(_column(a, k), k)
        x = where(rows > k if lower else rows < k, x - _column(a, k) * solved, x)
        x = where(rows == k, solved, x)
    return reshape(x if left else _flip(x), right.shape)


RULES: dict[str, Callable[..., Any]] = {
    **{f"reduce_{op}": _reduction(op) for op in ("sum", "prod", "max", "min")},
    "reduce_or": _reduction("max", logical=True),
    "reduce_and": _reduction("min", logical=True),
    "argmax": _reduction("argmax"),
    "argmin": lambda eqn, x: reduce("argmax", -x, eqn.params["axes"]),
    "cumsum": _cumulative("add"),
    "cumprod": _cumulative("multiply"),
    "cummax": _cumulative("maximum"),
    "cummin": _cumulative("minimum"),
    "dot_general": _dot,
    "lu": _lu,
    "cholesky": _cholesky,
    "triangular_solve": _triangular_solve,
}
