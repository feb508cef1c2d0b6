"""Checks and conversions shared by the entry points."""

from collections.abc import Iterable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.tracing.types import (
    Numbers,
)


def require_x64() -> None:
    """Raise unless JAX computes in double precision."""
    if not jax.config.read("jax_enable_x64"):
        raise ValueError(
            "ipijax needs JAX's 64-bit mode, which is off: its least-squares problems cannot be "
            "solved in single precision. Put this line before you create any array:\n"
            '    jax.config.update("jax_enable_x64", True)'
        )


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf belongs to one of JAX's transforms."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_transformed(tree: PyTree) -> bool:
    """Whether computing with ``tree`` gives traced results, as it always does under ``jit``."""
    return is_traced(tree) or is_traced(jax.lax.full((), 0.0))


def constant(tree: PyTree) -> PyTree:
    """The tree without derivatives.

    Under ``grad`` alone that makes it concrete again, so work on it reuses the programs that
    ordinary calls have compiled.
    """

    def stopped(leaf: PyTree) -> PyTree:
        if not is_traced(leaf):
            return leaf
        leaf = jax.lax.stop_gradient(leaf)
        return leaf if is_traced(leaf) else np.asarray(leaf)

    return jax.tree.map(stopped, tree)


def recast(tree: PyTree, dtype: type) -> PyTree:
    """The tree in another precision. NumPy does it if it can, since JAX would compile for each."""

    def converted(leaf: PyTree) -> PyTree:
        if is_traced(leaf) or leaf.dtype == dtype:
            return leaf.astype(dtype)
        return jax.device_put(np.asarray(leaf, dtype))

    return jax.tree.map(converted, tree)


def underivable(value: Numbers) -> PyTree:
    """The value, such that any derivative that passes through it is NaN."""
    return _underivable(value) if is_traced(value) else value


_underivable = jax.custom_jvp(lambda value: value)
_underivable.defjvps(lambda change, *_: change * np.nan)


def as_floats(value: Numbers | None, name: str = "the value") -> PyTree:
    """A double-precision array, held by NumPy unless it is traced."""
    if is_traced(value):
        return jnp.asarray(value, float)
    try:
        if value is None or isinstance(value, str) or np.iscomplexobj(value):
            raise TypeError
        return np.array(value, float)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a real number or an array of them, not {value!r}."
        ) from None


def optional_floats(value: Numbers) -> PyTree:
    """`as_floats` for a setting that may be left out."""
    return None if value is None else as_floats(value, "This setting")


def require_positive(value: Numbers | None, name: str) -> None:
    """Raise unless a setting is left out, traced, or one finite positive number."""
    if value is None:
        return
    if np.ndim(value) != 0 or not (is_traced(value) or 0 < np.asarray(value) < np.inf):
        raise ValueError(f"{name} must be one finite positive number, not {value}.")


def as_count(value: Numbers, name: str, least: int = 1) -> int:
    """A whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be a Python integer, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def as_counts(value: Numbers, name: str, least: int = 1) -> int | tuple[int, ...]:
    """One count, or one for each axis."""
    if np.ndim(value) == 0:
        return as_count(value, name, least)
    return tuple(as_count(count, name, least) for count in cast(Iterable[int], value))


def per_axis(value: Numbers, axes: int, name: str) -> tuple[Any, ...]:
    """Repeat one setting for every axis, or check that there is one for each."""
    if not isinstance(value, tuple):
        return (value,) * axes
    if len(value) != axes:
        raise ValueError(
            f"{name} has {len(value)} entries for {axes} axes. Give one number, or one per axis."
        )
    return value
