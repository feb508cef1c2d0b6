"""Swinging up two links by a motor at the elbow alone."""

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


def acrobot(
    *,
    mass: Numbers = 1.0,
    length: Numbers = 1.0,
    damping: Numbers = 0.1,
    g: Numbers = 9.81,
    limit: Scalar | float = 10.0,
    discount_rate: Numbers = 0.5,
) -> Problem:
    """Two like rods. The state is (θ, φ, θ̇, φ̇): the first from upright, the second from the first.

    The action is the elbow's torque, with |u| ≤ limit. The cost is
    10(2 − cos θ − cos(θ + φ)) + 0.1θ̇² + 0.1φ̇² + 0.05u², and the box ±(π, π, 4, 8).
    """
    corner = np.array([np.pi, np.pi, 4, 8])
    return Problem(
        dynamics=_dynamics,
        reward=Separable(_state_reward, QuadraticPenalty(0.05)),
        states=Box(-corner, corner, periodic=[True, True, False, False]),
        actions=Box(-limit, limit),
        discount_rate=discount_rate,
        args={"mass": mass, "length": length, "damping": damping, "g": g},
    )


def _dynamics(x: State, u: Action, args: PyTree) -> Array:
    """Torques are in units of a rod's mass times its length squared."""
    unit, sin, cos = args["mass"] * args["length"] ** 2, jnp.sin(x[1]), jnp.cos(x[1])
    upper, outer = (args["g"] / args["length"] * jnp.sin(a) / 2 for a in (x[0], x[0] + x[1]))
    shoulder = (
        3 * upper + outer + sin * x[3] * (2 * x[2] + x[3]) / 2 - args["damping"] * x[2] / unit
    )
    elbow = outer - sin * x[2] ** 2 / 2 + (u[0] - args["damping"] * x[3]) / unit
    whole, shared = 5 / 3 + cos, (2 + 3 * cos) / 6
    first = (shoulder - 3 * shared * elbow) / (whole - 3 * shared**2)
    return jnp.array([x[2], x[3], first, 3 * (elbow - shared * first)])


def _state_reward(x: State, args: PyTree) -> Array:
    return 10 * (jnp.cos(x[0]) + jnp.cos(x[0] + x[1]) - 2) - 0.1 * (x[2] ** 2 + x[3] ** 2)
