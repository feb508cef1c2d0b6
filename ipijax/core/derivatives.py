"""Derivatives of a fixed point, and the refusal of derivatives that would be wrong."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from ipijax.tracing.types import (
    Array,
)

# Terms below the first share of the right side are lost in the rounding of an ill-conditioned fit.
# If the last is above the second, the series does not converge.
_NEGLIGIBLE, _DOUBTFUL = 1e-8, 1e-3
_MOST_TERMS = 60


def implicit(advance: Callable[[Any], Any], point: Any, settled: Array) -> PyTree:
    """Give a fixed point w = advance(w) its derivatives in what ``advance`` closes over.

    By the implicit function theorem dw = (I − J)⁻¹ ∂advance, with J the Jacobian in w. Policy
    iteration is Newton's method up to the error of the fit, so J is small and the series
    I + J + J² + … converges within a few terms.

    If the weights have not ``settled`` they get a zero derivative. The value of the final policy
    is then still differentiated rightly to first order, since an optimal policy's value does not
    change with the policy (the envelope theorem).
    """
    flat, unravel = ravel_pytree(point)

    def series(operator: Callable[[Array], Array], right: Array) -> Array:
        right = jnp.where(settled, right, 0)
        size = jnp.linalg.norm(right) + 1e-300

        def one_more_term(so_far: Array, _: None) -> Array:
            return so_far + right / size - operator(so_far)

        iteration: optx.FixedPointIteration = optx.FixedPointIteration(
            0.0, _NEGLIGIBLE, optx.two_norm
        )
        found: optx.Solution = optx.fixed_point(
            one_more_term, iteration, right / size, max_steps=_MOST_TERMS, throw=False
        )
        return jnp.where(
            found.state.relative_error * _NEGLIGIBLE < _DOUBTFUL, size * found.value, jnp.nan
        )

    root = jax.lax.custom_root(
        lambda w: w - ravel_pytree(advance(unravel(w)))[0],
        flat,
        lambda _, w: w,
        lambda operator, right: jax.lax.custom_linear_solve(operator, right, series, series),
    )
    return unravel(root)


def tied_to(source: Any, tree: PyTree) -> PyTree:
    """The tree, with a derivative of zero in the source where it had none, for NaN to replace."""
    link = _link([leaf for leaf in jax.tree.leaves(source) if eqx.is_inexact_array(leaf)])
    return jax.tree.map(lambda leaf: leaf + link, tree)


@jax.custom_jvp
def _link(leaves: list[Array]) -> Array:
    return jnp.zeros(())


_link.defjvp(
    lambda primals, tangents: (_link(*primals), 0 * sum(map(jnp.sum, tangents[0]), jnp.zeros(())))
)


def differentiable_if(valid: Array | bool, tree: PyTree) -> PyTree:
    """The tree itself, with NaN for every derivative unless ``valid``."""
    factor = jnp.where(valid, 1.0, jnp.nan)
    return jax.tree.map(lambda x: _scale_tangent(x, factor) if eqx.is_inexact_array(x) else x, tree)


@jax.custom_jvp
def _scale_tangent(x: Array, factor: Array) -> Array:
    return x


@_scale_tangent.defjvp
def _scale_tangent_jvp(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
    return _scale_tangent(*primals), tangents[0] * primals[1]
