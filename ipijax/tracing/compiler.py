"""Compiling the core.

Ordinary calls are compiled with options, one of which turns off the faulty pass that
`ipijax.tracing.guard` describes. Under a user's transform no option can be set, and the guard
stands in.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ipijax.tracing.checks import is_transformed
from ipijax.tracing.guard import guarded
from ipijax.tracing.types import (
    Array,
)

_F = TypeVar("_F", bound=Callable[..., PyTree])

_CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_use_fusion_emitters": False,  # Compiles in two thirds of the time.
}
_UNOPTIMISED = {"xla_backend_optimization_level": 0}  # In a third of that again.
_MOST_UNROLLED = 16


def compiled(function: _F, static: tuple[str, ...] = (), light: bool = False) -> _F:
    """``jax.jit``, with the core's compiler options wherever JAX allows them.

    ``light`` marks a function that does so little work that optimising it would never pay.
    """
    nested = jax.jit(guarded(function), static_argnames=static)
    outermost = functools.cache(
        lambda: jax.jit(function, static_argnames=static, compiler_options=_options(light))
    )

    @functools.wraps(function)
    def call(*args: PyTree, **kwargs: Any) -> PyTree:
        return (nested if is_transformed((args, kwargs)) else outermost())(*args, **kwargs)

    return cast(_F, call)


def compiled_with(*static: str, light: bool = False) -> Callable[[_F], _F]:
    """`compiled` as a decorator with settings: the names of static arguments, and ``light``."""
    return lambda function: compiled(function, static, light)


def _options(light: bool) -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    return dict(filter(_is_known, _CPU_OPTIONS.items())) | (_UNOPTIMISED if light else {})


@functools.cache
def _is_known(option: tuple[str, Any]) -> bool:
    """Whether this version of XLA has the option."""
    try:
        jax.jit(lambda: 0).lower().compile(dict([option]))
    except jax.errors.JaxRuntimeError:
        return False
    return True


def total(terms: Array) -> Array:
    """The sum over the first axis, written out if it is short, so that it fuses over a batch."""
    if 0 < len(terms) <= _MOST_UNROLLED:
        return functools.reduce(operator.add, jnp.unstack(terms))
    return jnp.sum(terms, axis=0)
