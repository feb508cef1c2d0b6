"""Rules for elementwise primitives, with integers and truth values held as floats."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from ipijax.files.graph import Node, Unsupported, apply, broadcast, clip, constant, where

_SAME_NAME = (
    *("abs", "sign", "floor", "ceil", "sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log1p"),
    *("logistic", "erf", "erfc", "sin", "cos", "tan", "sinh", "cosh", "tanh", "add", "nextafter"),
)
_RENAMED = {
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"neg": "negative", "add_any": "add", "sub": "subtract", "mul": "multiply"},
    **{"pow": "power", "rem": "fmod", "max": "maximum", "min": "minimum"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"},
}


def kind(var: Any) -> str:
    """NumPy's letter for the type of a jaxpr variable: f, i, u or b."""
    return var.aval.dtype.kind


def is_nan(x: Node) -> Node:
    """One where `x` is NaN."""
    return apply("not_equal", x, x)


def sorts_before(a: Node, b: Node) -> Node:
    """`a < b`, with NaN greater than every number."""
    return where(is_nan(b), apply("equal", a, a), apply("less", a, b))


def sign_bit(x: Node) -> Node:
    """One where `x` is negative or is minus zero."""
    return apply("less", x + apply("divide", 1, x), 0)


def select(index: Node, cases: list[Node]) -> Node:
    """`cases[index]`, element by element."""
    if len(cases) == 2:
        return where(index, cases[1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = where(apply("less_equal", number, index), case, result)
    return result


def _direct(op: str) -> Callable[..., Node]:
    return lambda eqn, *args: apply(op, *args)


def _logical(function: Callable[..., Node]) -> Callable[..., Node]:
    def rule(eqn: Any, *args: Node) -> Node:
        if kind(eqn.outvars[0]) != "b":
            raise Unsupported("Bitwise operations on integers are not carried: use arithmetic.")
        return function(*args)

    return rule


def _divide(eqn: Any, a: Node, b: Node) -> Node:
    if kind(eqn.outvars[0]) == "f":
        return a / b
    # Unlike truncating a / b, this survives a compiler that multiplies by the reciprocal.
    return apply("rint", (a - apply("fmod", a, b)) / b)


def _integer_power(eqn: Any, x: Node) -> Node:
    exponent, result = abs(eqn.params["y"]), None
    while exponent:
        if exponent & 1:
            result = x if result is None else result * x
        x, exponent = x * x, exponent >> 1
    if result is None:
        return broadcast(constant(1), x.shape)
    return result if eqn.params["y"] > 0 else apply("divide", 1, result)


def _round(eqn: Any, x: Node) -> Node:
    if eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return apply("rint", x)
    whole = apply("trunc", x)
    return where(apply("less_equal", 0.5, apply("abs", x - whole)), whole + apply("sign", x), whole)


def _convert(eqn: Any, x: Node) -> Node:
    source, target = kind(eqn.invars[0]), kind(eqn.outvars[0])
    if target == "b":
        return apply("not_equal", x, 0)
    if source == "f" and target != "f":
        limits = np.iinfo(eqn.outvars[0].aval.dtype)
        return where(is_nan(x), 0, clip(apply("trunc", x), float(limits.min), float(limits.max)))
    return x


def _shift_right(eqn: Any, x: Node, bits: Node) -> Node:
    if (kind(eqn.outvars[0]) == "u") != (eqn.primitive.name == "shift_right_logical"):
        raise Unsupported("This shift depends on how integers are stored: use arithmetic.")
    return apply("floor", x / apply("rint", apply("exp2", bits)))


RULES: dict[str, Callable[..., Any]] = {
    **{name: _direct(name) for name in _SAME_NAME},
    **{name: _direct(op) for name, op in _RENAMED.items()},
    "gt": lambda eqn, a, b: apply("less", b, a),
    "ge": lambda eqn, a, b: apply("less_equal", b, a),
    "lt_to": lambda eqn, a, b: sorts_before(a, b),
    "le_to": lambda eqn, a, b: apply("equal", sorts_before(b, a), 0),
    "and": _logical(lambda a, b: a * b),
    "or": _logical(lambda a, b: apply("maximum", a, b)),
    "xor": _logical(lambda a, b: apply("not_equal", a, b)),
    "not": _logical(lambda x: apply("equal", x, 0)),
    "is_finite": lambda eqn, x: apply("less", apply("abs", x), np.inf),
    "fma": lambda eqn, a, b, c: a * b + c,
    "fmuladd": lambda eqn, a, b, c: a * b + c,
    "polynomial": lambda eqn, x, *terms: functools.reduce(lambda y, c: y * x + c, terms[::-1]),
    "log2": lambda eqn, x: apply("log", x) / np.log(2),
    "sinpi": lambda eqn, x: apply("sin", apply("fmod", x, 2) * np.pi),
    "cospi": lambda eqn, x: apply("cos", apply("fmod", x, 2) * np.pi),
    "square": lambda eqn, x: x * x,
    "one_minus_square": lambda eqn, x: (x + 1) * apply("subtract", 1, x),
    "rsqrt": lambda eqn, x: apply("divide", 1, apply("sqrt", x)),
    "clamp": lambda eqn, low, x, high: clip(x, low, high),
    "select_n": lambda eqn, index, *cases: select(index, list(cases)),
    "div": _divide,
    "integer_pow": _integer_power,
    "round": _round,
    "convert_element_type": _convert,
    "shift_right_logical": _shift_right,
    "shift_right_arithmetic": _shift_right,
}
