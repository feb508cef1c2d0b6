"""Keeping sums out of a faulty pass in XLA's CPU compiler.

In jax 0.10.2 and 0.11.2 that compiler hands large sums, with the elementwise work before them, to
a library that silently gets some of them wrong. The sum of log1p(x) + log1p(−x) is one, and that of
a squared product another (https://github.com/jax-ml/jax/issues/39103). Under a user's transform the
pass cannot be turned off. But it never reaches across a rounding, so the operands of every sum and
product of matrices are rounded here to the precision that they have already.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, linear_util
from jaxtyping import PyTree

from ipijax.tracing.types import (
    Array,
)

_SUMS = ("reduce_sum", "dot_general")

# JAX's caches know a program by its identity, so each is rewritten once. None means unchanged.
_REWRITTEN: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def guarded(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The function with all its sums protected: in loops, branches and derivative rules too."""

    @functools.wraps(function)
    def call(*args: PyTree, **kwargs: Any) -> Any:
        program, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        results = core.jaxpr_as_fun(_protected(program))()
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _protected(item: Any) -> Any:
    """A program, or any parameter of an operation. It is the same object if it holds no sum."""
    if isinstance(item, core.Jaxpr | core.ClosedJaxpr):
        if item not in _REWRITTEN:
            new = _program(item)
            _REWRITTEN[item], _REWRITTEN[new] = new, None
        return item if _REWRITTEN[item] is None else _REWRITTEN[item]
    if isinstance(item, tuple):
        parts = [_protected(part) for part in item]
        if any(new is not old for new, old in zip(parts, item, strict=True)):
            return getattr(item, "_make", tuple)(parts)
    return item


def _program(program: Any) -> Any:
    if not isinstance(program, core.Jaxpr):
        inner = _protected(program.jaxpr)
        return program if inner is program.jaxpr else program.replace(jaxpr=inner)
    equations = [_equation(eqn) for eqn in program.eqns]
    unchanged = all(new is old for new, old in zip(equations, program.eqns, strict=True))
    return program if unchanged else program.replace(eqns=equations)


def _equation(eqn: Any) -> Any:
    kinds = tuple(atom.aval for atom in eqn.invars)
    if eqn.primitive.name in _SUMS and all(jnp.issubdtype(k.dtype, jnp.floating) for k in kinds):
        call = _rounded_call(eqn.primitive, tuple(eqn.params.items()), kinds)
        return eqn.replace(primitive=call.primitive, params=call.params)
    params = {name: _protected(value) for name, value in eqn.params.items()}
    if "jvp_jaxpr_fun" in params:
        rule = params["jvp_jaxpr_fun"]
        params["jvp_jaxpr_fun"] = linear_util.wrap_init(
            lambda *zeros: _protected(tuple(rule.call_wrapped(*zeros))), debug_info=rule.debug_info
        )
    unchanged = all(params[name] is value for name, value in eqn.params.items())
    return eqn if unchanged else eqn.replace(params=params)


@functools.lru_cache(maxsize=4096)
def _rounded_call(primitive: Any, params: tuple[Any, ...], kinds: tuple[Any, ...]) -> Any:
    """An equation that calls the operation on rounded operands."""

    def rounded_sum(*operands: Array) -> Array:
        formats = [jnp.finfo(operand.dtype) for operand in operands]
        pairs = zip(operands, formats, strict=True)
        rounded = [jax.lax.reduce_precision(x, f.nexp, f.nmant) for x, f in pairs]
        return primitive.bind(*rounded, **dict(params))

    (call,) = jax.make_jaxpr(jax.jit(rounded_sum))(*kinds).jaxpr.eqns
    _REWRITTEN[call.params["jaxpr"]] = None
    return call
