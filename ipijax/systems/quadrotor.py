"""Bringing a quadrotor to a hover."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.problem.box import Box
from ipijax.problem.problem import Problem
from ipijax.tracing.checks import as_floats
from ipijax.tracing.types import (
    Action,
    Array,
    Numbers,
    State,
)

_WEIGHTS = np.repeat([4, 2, 0.5, 0.05], 3)


def quadrotor(
    *,
    mass: Numbers = 0.5,
    arm: Numbers = 0.175,
    inertia: Numbers = (0.005, 0.005, 0.009),
    drag: Numbers = 0.025,
    g: Numbers = 9.81,
    limit: Numbers = 2.5,
    discount_rate: Numbers = 0.0,
) -> Problem:
    """The state is position, roll, pitch and yaw, velocity, and the body's rates, in SI units.

    The actions are the thrusts of four rotors in a plus, each from 0 to ``limit``. ``drag`` is a
    rotor's torque for each unit of thrust. The cost weighs the squares of the four groups of states
    by 4, 2, 0.5 and 0.05, and those of the thrusts' distances from a hover's by 1.
    """
    corner = np.array([2, 2, 2, 1, 0.8, 1.5, 2, 2, 2, 3, 3, 2])
    return Problem(
        dynamics=_dynamics,
        reward=_reward,
        states=Box(-corner, corner),
        actions=Box(np.zeros(4), limit),
        discount_rate=discount_rate,
        args={"mass": mass, "arm": arm, "inertia": as_floats(inertia), "drag": drag, "g": g},
    )


def _dynamics(x: State, u: Action, args: PyTree) -> Array:
    sin, cos, rates, inertia = jnp.sin(x[3:6]), jnp.cos(x[3:6]), x[9:], args["inertia"]
    yaw = (sin[0] * rates[1] + cos[0] * rates[2]) / cos[1]
    angles = [rates[0] + sin[1] * yaw, cos[0] * rates[1] - sin[0] * rates[2], yaw]
    forward, sideways = cos[0] * sin[1], -sin[0]
    up = [
        cos[2] * forward - sin[2] * sideways,
        sin[2] * forward + cos[2] * sideways,
        cos[0] * cos[1],
    ]
    push = jnp.stack(up) * jnp.sum(u) / args["mass"] - args["g"] * np.eye(3)[2]
    tilt, twist = args["arm"], args["drag"] * (u[0] + u[2] - u[1] - u[3])
    torque = jnp.stack([tilt * (u[1] - u[3]), tilt * (u[2] - u[0]), twist])
    spin = (torque - jnp.cross(rates, inertia * rates)) / inertia
    return jnp.concatenate([x[6:9], jnp.stack(angles), push, spin])


def _reward(x: State, u: Action, args: PyTree) -> Array:
    return -_WEIGHTS @ x**2 - jnp.sum((u - args["mass"] * args["g"] / 4) ** 2)
