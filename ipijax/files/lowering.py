"""Turning a JAX function of one state into a portable program.

The function's jaxpr is walked once. Calls are inlined, scans become loops, and every other
primitive goes through its rule. What does not depend on the state is computed on the spot.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from ipijax.files import graph
from ipijax.files.graph import Node, Unsupported
from ipijax.files.program import Program
from ipijax.files.rules import RULES
from ipijax.files.rules.arithmetic import select, sign_bit
from ipijax.files.schedule import schedule

MAX_UNROLLED = 256

# Floats stand in for these types. Constants of any other type are left to JAX to compute.
_PLAIN = {"float64", "int64", "int32", "bool"}
_CARRIED = _PLAIN | {"float32", "uint64", "uint32"}
_CALLS = (
    *("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat", "remat2", "checkpoint"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
)
_REWRITE = "Write that part of the model with ordinary `jax.numpy` arithmetic, or with a table."
_NO_CALLBACKS = "A file cannot call back into Python. " + _REWRITE


def lower(function: Callable[[jax.Array], Any], states: int) -> Program:
    """The program for a function of a state. Raises `Unsupported` if there is none."""
    # JAX caches traces by the function's identity; a fresh lambda sees today's globals.
    traced = jax.jit(lambda x: function(x)).trace(jax.ShapeDtypeStruct((states,), np.float64))
    (output,) = _walk(traced.lojax.jaxpr, [Node("state", (states,))])
    return schedule(_node(output), states)


def _walk(closed: Any, args: Sequence[Any]) -> list[Any]:
    """The outputs of a jaxpr. Each value is a node, or a constant array in its own type."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True))
    values.update(zip(jaxpr.invars, args, strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        try:
            results = _equation(eqn, [read(var) for var in eqn.invars])
        except Unsupported as error:
            reason = f"it uses the operation `{eqn.primitive.name}`. {error}"
            shapes = [getattr(var.aval, "shape", ()) for var in eqn.outvars]
            results = [Node("refused", shape, reason=reason) for shape in shapes]
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _node(value: Any) -> Node:
    if isinstance(value, Node):
        return value
    dtype = getattr(value, "dtype", None) or np.asarray(value).dtype
    if str(dtype).startswith(("key", "complex")):
        reason = f"it computes with values of type {dtype}. {_REWRITE}"
        return Node("refused", np.shape(value), reason=reason)
    return graph.constant(value)


def _equation(eqn: Any, args: list[Any]) -> list[Any]:
    name = eqn.primitive.name
    if (
        name == "reduce_precision"
        and eqn.params["mantissa_bits"] < np.finfo(eqn.invars[0].aval.dtype).nmant
    ):
        raise Unsupported("It has no portable form. " + _REWRITE)
    if name in _CONTROL:
        return _CONTROL[name](eqn, args)
    if "callback" in name:
        raise Unsupported(_NO_CALLBACKS)
    if eqn.effects:
        raise Unsupported("A file cannot have side effects. " + _REWRITE)
    types = {str(getattr(var.aval, "dtype", "token")) for var in (*eqn.invars, *eqn.outvars)}
    if any(isinstance(arg, Node) and arg.data is None for arg in args):
        return _by_rule(eqn, args, types)
    if types <= _PLAIN and name in RULES:
        with contextlib.suppress(Unsupported):
            return _by_rule(eqn, args, types)
    return _by_jax(eqn, args)


def _by_rule(eqn: Any, args: list[Any], types: set[str]) -> list[Node]:
    if eqn.primitive.name not in RULES:
        raise Unsupported("It has no portable form. " + _REWRITE)
    if not types <= _CARRIED:
        raise Unsupported(f"Type {min(types - _CARRIED)} is not carried: compute in real float64.")
    results = RULES[eqn.primitive.name](eqn, *map(_node, args))
    results = results if isinstance(results, list) else [results]
    return [
        graph.apply("single", result) if var.aval.dtype == np.float32 else result
        for result, var in zip(results, eqn.outvars, strict=True)
    ]


def _by_jax(eqn: Any, args: list[Any]) -> list[Any]:
    arrays = [
        arg.data.astype(var.aval.dtype) if isinstance(arg, Node) and arg.data is not None else arg
        for arg, var in zip(args, eqn.invars, strict=True)
    ]
    if any(True for _ in jaxprs_in_params(eqn.params)) and "scatter" not in eqn.primitive.name:
        raise Unsupported("It has no portable form. " + _REWRITE)
    results = eqn.primitive.bind(*arrays, **eqn.params)
    return list(results) if eqn.primitive.multiple_results else [results]


def _call(eqn: Any, args: list[Any]) -> list[Any]:
    if eqn.params.get("name") == "signbit" and eqn.invars[0].aval.dtype.kind == "f":
        return [sign_bit(_node(args[0]))]  # JAX's own version reads the float's bits.
    key = next(key for key in ("jaxpr", "call_jaxpr", "call") if key in eqn.params)
    return _walk(eqn.params[key], args)


def _linear_solve(eqn: Any, args: list[Any]) -> list[Any]:
    lengths = eqn.params["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    own, right = args[start : start + lengths.solve], args[sum(lengths) :]
    return _walk(eqn.params["jaxprs"].solve, own + right)


def _platform(eqn: Any, args: list[Any]) -> list[Any]:
    """Choose the branch that serves every platform, or else the one for the CPU."""
    platforms = eqn.params["platforms"]
    if None in platforms:
        return [graph.constant(platforms.index(None))]
    return [graph.constant(next((i for i, p in enumerate(platforms) if "cpu" in p), 0))]


def _cond(eqn: Any, args: list[Any]) -> list[Any]:
    index, branches = _node(args[0]), eqn.params["branches"]
    if index.data is not None:
        return _walk(branches[int(np.clip(index.data, 0, len(branches) - 1))], args[1:])
    results = [_walk(branch, args[1:]) for branch in branches]
    return [select(index, [_node(x) for x in cases]) for cases in zip(*results, strict=True)]


def _scan(eqn: Any, args: list[Any]) -> list[Any]:
    """A loop that also carries the stacked outputs, and fills in one row of them in each pass."""
    params, length = eqn.params, eqn.params["length"]
    if "ft_in" in params:  # From jax 0.11.
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    else:
        fixed, carried = params["num_consts"], params["num_carry"]
    initial = [_node(x) for x in args[fixed : fixed + carried]]
    inputs = [_node(x) for x in args[fixed + carried :]]
    stacks = [graph.broadcast(graph.constant(0), var.aval.shape) for var in eqn.outvars[carried:]]

    def body(counter: Node, carries: list[Node]) -> list[Node]:
        row = graph.constant(length - 1) - counter if params["reverse"] else counter
        rows = []
        for x in inputs:
            offsets = np.arange(x.size // length).reshape(x.shape[1:])
            rows.append(graph.take(x, row * offsets.size + offsets))
        results = [*map(_node, _walk(params["jaxpr"], [*args[:fixed], *carries[:carried], *rows]))]
        for i in range(carried, len(results)):
            counts = np.arange(length).reshape(-1, *[1] * len(results[i].shape))
            results[i] = graph.where(graph.apply("equal", row, counts), results[i], carries[i])
        return results

    return graph.repeat(length, initial + stacks, body)


def _while(eqn: Any, args: list[Any]) -> list[Any]:
    """Unroll a loop whose number of passes turns out not to depend on the state."""
    split = eqn.params["cond_nconsts"]
    start = split + eqn.params["body_nconsts"]
    carries = args[start:]
    for _ in range(MAX_UNROLLED + 1):
        going = _node(_walk(eqn.params["cond_jaxpr"], args[:split] + carries)[0]).data
        if going is None:
            break
        if not going.any():
            return carries
        carries = _walk(eqn.params["body_jaxpr"], args[split:start] + carries)
    raise Unsupported(
        "A loop needs a fixed number of passes: use `lax.scan`, or `lax.fori_loop` with Python "
        "integers as bounds."
    )


_CONTROL: dict[str, Callable[[Any, list[Any]], list[Any]]] = {
    **dict.fromkeys(_CALLS, _call),
    "custom_linear_solve": _linear_solve,
    "platform_index": _platform,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
}
