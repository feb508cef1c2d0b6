"""The portable program: what saved files hold and what exports are written from.

A program maps one state to one array. Every value is a float64 array of fixed shape: integers
are whole floats, and truth values are 0 and 1. Values are named by integers, and name 0 is the
state. Nothing here depends on JAX, so a program outlives the version that traced it.

Besides the elementwise operations, which broadcast axes of length one, there are:

    table        the constant `tables[params[0]]`
    reshape      the same numbers in row-major order
    broadcast    axes of length one repeated
    transpose    axes in the order `params`
    slice        `params` holds each axis's first index, then each axis's step
    concatenate  along the first axis
    take         a vector's entries at an array of indices, which are clamped into range
    matmul       (b, m, k) times (b, k, n)
    sum, prod, max, min, argmax    over the last axis
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

Shape = tuple[int, ...]

# Names follow NumPy's wherever it has the function.
UNARY = (
    *("negative", "abs", "sign", "floor", "ceil", "trunc", "rint", "sqrt", "cbrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "single"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
)
COMPARISONS = ("equal", "not_equal", "less", "less_equal")
BINARY = (
    *("add", "subtract", "multiply", "divide", "power", "fmod"),
    *("maximum", "minimum", "arctan2", "nextafter", *COMPARISONS),
)
ELEMENTWISE = dict.fromkeys(UNARY, 1) | dict.fromkeys(BINARY, 2) | {"where": 3}
REDUCTIONS = ("sum", "prod", "max", "min", "argmax")

MAX_ELEMENTS = 2**25
MAX_ITERATIONS = 10**6


@dataclass(frozen=True)
class Step:
    """`name = op(*args)`, an array of the given shape."""

    name: int
    op: str
    args: tuple[int, ...]
    shape: Shape
    params: tuple[int, ...] = ()


@dataclass(frozen=True)
class Loop:
    """Run `body` exactly `count` times, with the scalar `counter` going up from zero.

    The `carries` start as `initial` and all become `updates` at the end of each pass. The body
    may read earlier values. Only the carries can be read after the loop.
    """

    count: int
    counter: int
    carries: tuple[int, ...]
    initial: tuple[int, ...]
    updates: tuple[int, ...]
    body: "Block"


Block = tuple[Step | Loop, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """A function of a state of shape (states,), whose result is the value named `output`."""

    states: int
    block: Block
    output: int
    tables: tuple[np.ndarray, ...]


def steps(block: Block) -> Iterator[Step]:
    """Every step of a block, those inside its loops included."""
    for item in block:
        if isinstance(item, Loop):
            yield from steps(item.body)
        else:
            yield item


def slices(shape: Shape, params: tuple[int, ...]) -> tuple[slice, ...]:
    """The Python slices that a `slice` step with this result shape stands for."""
    result = []
    for size, start, step in zip(shape, params[: len(shape)], params[len(shape) :], strict=True):
        stop = start + (size - 1) * step + (1 if step > 0 else -1)
        result.append(slice(start, stop if stop >= 0 else None, step))
    return tuple(result)


def validate(program: Program) -> Shape:
    """Return the output's shape, or raise `ValueError` if the program is malformed or too big."""
    shapes: dict[int, Shape] = {0: (program.states,)}
    try:
        _validate_block(program, program.block, shapes, {0}, 1)
        return shapes[program.output]
    except KeyError as error:
        raise ValueError(f"value {error} is read before it is defined") from None


def _validate_block(
    program: Program, block: Block, shapes: dict[int, Shape], taken: set[int], passes: int
) -> None:
    def define(name: int, shape: Shape) -> None:
        if name < 0 or name in taken:
            raise ValueError(f"the name {name} is not free")
        taken.add(name)
        shapes[name] = shape

    for item in block:
        if isinstance(item, Step):
            if min(item.shape, default=1) < 1 or math.prod(item.shape) > MAX_ELEMENTS:
                raise ValueError(
                    f"an array of shape {item.shape} is outside the limit of "
                    f"1 to {MAX_ELEMENTS:,} numbers"
                )
            if not _fits(item, [shapes[name] for name in item.args], program.tables):
                raise ValueError(f"step {item.name} is unknown or does not fit its arguments")
            define(item.name, item.shape)
            continue
        if not 0 < passes * item.count <= MAX_ITERATIONS:
            raise ValueError(f"a loop is outside the limit of 1 to {MAX_ITERATIONS:,} passes")
        for carry, first in zip(item.carries, item.initial, strict=True):
            define(carry, shapes[first])
        define(item.counter, ())
        inside = dict(shapes)
        del shapes[item.counter]
        _validate_block(program, item.body, inside, taken, passes * item.count)
        if [inside[name] for name in item.updates] != [inside[name] for name in item.carries]:
            raise ValueError("a loop changes the shape of what it carries")


def _fits(step: Step, args: list[Shape], tables: tuple[np.ndarray, ...]) -> bool:
    op, shape, params = step.op, step.shape, step.params
    if op in ELEMENTWISE:
        same_rank = all(len(arg) == len(shape) for arg in args)
        return len(args) == ELEMENTWISE[op] and same_rank and np.broadcast_shapes(*args) == shape
    match op, args:
        case "table", []:
            known = len(params) == 1 and 0 <= params[0] < len(tables)
            return known and tables[params[0]].shape == shape
        case "reshape", [x]:
            return math.prod(x) == math.prod(shape)
        case "broadcast", [x]:
            return len(x) == len(shape) and np.broadcast_shapes(x, shape) == shape
        case "transpose", [x]:
            return sorted(params) == list(range(len(x))) and tuple(x[i] for i in params) == shape
        case "slice", [x] if len(params) == 2 * len(x) == 2 * len(shape):
            cuts = zip(x, slices(shape, params), strict=True)
            inside = all(0 <= start < size for start, size in zip(params, x, strict=False))
            return inside and tuple(len(range(size)[cut]) for size, cut in cuts) == shape
        case "concatenate", _ if shape:
            alike = all(arg and arg[1:] == shape[1:] for arg in args)
            return alike and sum(arg[0] for arg in args) == shape[0]
        case "take", [(_,), index]:
            return index == shape
        case "matmul", [(b, m, k), (c, j, n)]:
            return (b, k) == (c, j) and shape == (b, m, n)
        case _, [x] if op in REDUCTIONS:
            return len(x) > 0 and x[:-1] == shape
    return False
