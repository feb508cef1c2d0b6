"""Small linear solves in users' functions, written out as arithmetic.

A mechanical model solves with its mass matrix at every call. Over a batch of states that is one
LAPACK call for each, ten times slower than the arithmetic, and it hides that the result is linear
in the action.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from ..compiler import total

_MOST_UNKNOWNS = 9


def written_out(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """A program for the same operands and result, if the equation is a small linear solve."""
    if eqn.primitive.name != "custom_linear_solve" or len(eqn.outvars) != 1:
        return None
    kinds: list[Any] = [atom.aval for atom in eqn.invars]
    shape, count = kinds[-1].shape, math.prod(kinds[-1].shape)
    if not 0 < count <= _MOST_UNKNOWNS or kinds[-1].dtype != np.float64:
        return None
    product = core.jaxpr_as_fun(eqn.params["jaxprs"].matvec)

    def solve(*operands: Array) -> Array:
        constants = operands[: eqn.params["const_lengths"].matvec]
        columns = jax.vmap(lambda e: product(*constants, e.reshape(shape))[0].ravel())
        return (operands[-1].ravel() @ _inverse(columns(jnp.eye(count)))).reshape(shape)

    return jax.make_jaxpr(solve)(*(jax.ShapeDtypeStruct(k.shape, k.dtype) for k in kinds))


def _inverse(matrix: Array) -> Array:
    """Gauss–Jordan elimination with partial pivoting."""
    n = len(matrix)
    table, place = jnp.hstack([matrix, jnp.eye(n)]), np.arange(n)[:, None]
    for k in range(n):
        chosen = place == k + jnp.argmax(jnp.abs(table[k:, k]))
        pivot = total(jnp.where(chosen, table, 0))
        table, pivot = jnp.where(chosen, table[k], table), pivot / pivot[k]
        table = jnp.where(place == k, pivot, table - table[:, k, None] * pivot)
    return table[:, n:]
