"""Small linear solves in users' functions, written out as arithmetic.

A mechanical model solves with its mass matrix at every call. Over a batch of states that is one
LAPACK call for each, which is slower than the arithmetic and hides that the result is linear in the
action.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ipijax.tracing.linalg import MOST_WRITTEN_OUT, written_inverse
from ipijax.tracing.types import (
    Array,
)


def written_out(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """A program for the same operands and result, if the equation is a small linear solve."""
    if eqn.primitive.name != "custom_linear_solve" or len(eqn.outvars) != 1:
        return None
    kinds: list[Any] = [atom.aval for atom in eqn.invars]
    shape, count = kinds[-1].shape, math.prod(kinds[-1].shape)
    if not 0 < count <= MOST_WRITTEN_OUT or kinds[-1].dtype != np.float64:
        return None
    product = core.jaxpr_as_fun(eqn.params["jaxprs"].matvec)

    def solve(*operands: Array) -> Array:
        constants = operands[: eqn.params["const_lengths"].matvec]
        columns = jax.vmap(lambda e: product(*constants, e.reshape(shape))[0].ravel())
        return (operands[-1].ravel() @ written_inverse(columns(jnp.eye(count)))).reshape(shape)

    return jax.make_jaxpr(solve)(*(jax.ShapeDtypeStruct(k.shape, k.dtype) for k in kinds))
