"""Swinging up a pole on a cart."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.problem.box import Box
from ipijax.problem.penalties import QuadraticPenalty
from ipijax.problem.problem import Problem
from ipijax.problem.structure import Separable
from ipijax.tracing.types import (
    Action,
    Array,
    Numbers,
    Scalar,
    State,
)


def cartpole(
    *,
    cart_mass: Numbers = 1.0,
    pole_mass: Numbers = 0.1,
    half_length: Numbers = 0.5,
    g: Numbers = 9.8,
    limit: Scalar | float = 10.0,
    discount_rate: Numbers = 0.5,
) -> Problem:
    """The state is (p, θ, ṗ, θ̇) with θ = 0 upright, and the action a force with |u| ≤ limit.

    The cost is 10(1 − cos θ) + p² + 0.1ṗ² + 0.1θ̇² + 0.05u², and the box ±(3, π, 6, 10).
    """
    corner = np.array([3, np.pi, 6, 10])
    return Problem(
        dynamics=_dynamics,
        reward=Separable(_state_reward, QuadraticPenalty(0.05)),
        states=Box(-corner, corner, periodic=[False, True, False, False]),
        actions=Box(-limit, limit),
        discount_rate=discount_rate,
        args={"cart_mass": cart_mass, "pole_mass": pole_mass, "half_length": half_length, "g": g},
    )


def _dynamics(x: State, u: Action, args: PyTree) -> Array:
    sin, cos, length = jnp.sin(x[1]), jnp.cos(x[1]), args["half_length"]
    total = args["cart_mass"] + args["pole_mass"]
    share = args["pole_mass"] / total
    push = u[0] / total + share * length * x[3] ** 2 * sin
    turn = (args["g"] * sin - push * cos) / (length * (4 / 3 - share * cos**2))
    return jnp.array([x[2], x[3], push - share * length * turn * cos, turn])


def _state_reward(x: State, args: PyTree) -> Array:
    return -(10 * (1 - jnp.cos(x[1])) + x[0] ** 2 + 0.1 * x[2] ** 2 + 0.1 * x[3] ** 2)
