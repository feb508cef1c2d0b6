"""Bringing a rigid satellite to rest at a given attitude: the example of the ADPT toolbox."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.problem.box import Box
from ipijax.problem.penalties import QuadraticPenalty
from ipijax.problem.problem import Problem
from ipijax.problem.structure import ControlAffine, Separable
from ipijax.tracing.checks import as_floats
from ipijax.tracing.types import (
    Array,
    Numbers,
    State,
)


def satellite(
    *, inertia: Numbers = (0.1029, 0.1263, 0.0292), discount_rate: Numbers = 0.0
) -> Problem:
    """q̇ = ½ q⊗Ω − (‖q‖² − 1)q and JΩ̇ = (JΩ)×Ω + u, for the state (q, Ω) and J = diag(inertia).

    The cost is 2‖x − e₁‖² + ‖u‖². The box has q₀ in [0.85, 1.05], the rest of q in ±0.3 and Ω
    in ±1.
    """
    return Problem(
        dynamics=ControlAffine(_drift, _coupling),
        reward=Separable(_state_reward, QuadraticPenalty(np.ones(3))),
        states=Box([0.85, *[-0.3] * 3, *[-1] * 3], [1.05, *[0.3] * 3, *[1] * 3]),
        discount_rate=discount_rate,
        args={"inertia": as_floats(inertia, "inertia")},
    )


def _drift(x: State, args: PyTree) -> Array:
    q, rate, inertia = x[:4], x[4:], args["inertia"]
    product = jnp.append(-q[1:] @ rate, q[0] * rate + jnp.cross(q[1:], rate))
    return jnp.concatenate(
        [product / 2 - (q @ q - 1) * q, jnp.cross(inertia * rate, rate) / inertia]
    )


def _coupling(x: State, args: PyTree) -> Array:
    return jnp.vstack([jnp.zeros((4, 3)), jnp.diag(1 / args["inertia"])])


def _state_reward(x: State, args: PyTree) -> Array:
    return -2 * jnp.sum((x - np.eye(7)[0]) ** 2)
