"""Holding an exothermic stirred tank at an unstable temperature.

The model is from Seborg, Edgar, Mellichamp and Doyle, "Process Dynamics and Control".
"""

import jax.numpy as jnp
from jaxtyping import PyTree

from ipijax.problem.box import Box
from ipijax.problem.problem import Problem
from ipijax.tracing.types import (
    Action,
    Array,
    Numbers,
    State,
)

# The rise of temperature for each mol/L that reacts, in K.
_HEATING = 5e4 / 239


def reactor(
    *,
    wanted: Numbers = 350.0,
    feed: Numbers = 350.0,
    cooling: Numbers = 500 / 239,
    discount_rate: Numbers = 0.0,
) -> Problem:
    """The state is the concentration in mol/L and the temperature in K, and time is in minutes.

    The action is the jacket's temperature, from 250 to 350 K. ``feed`` is the inflow's temperature,
    and ``cooling`` the rate of exchange with the jacket. The cost is the squared distance from the
    steady state at the ``wanted`` temperature, in units of 0.1 mol/L, 10 K and a jacket's 31.6 K.
    """
    return Problem(
        dynamics=_dynamics,
        reward=_reward,
        states=Box([0.3, 335], [0.7, 358]),
        actions=Box(250, 350),
        discount_rate=discount_rate,
        args={"wanted": wanted, "feed": feed, "cooling": cooling},
    )


def _rate_constant(temperature: Array) -> Array:
    return 7.2e10 * jnp.exp(-8750 / temperature)


def _dynamics(x: State, u: Action, args: PyTree) -> Array:
    reacting = _rate_constant(x[1]) * x[0]
    warming = args["feed"] - x[1] + _HEATING * reacting + args["cooling"] * (u[0] - x[1])
    return jnp.array([1 - x[0] - reacting, warming])


def _reward(x: State, u: Action, args: PyTree) -> Array:
    wanted = args["wanted"]
    level = 1 / (1 + _rate_constant(wanted))
    jacket = wanted - (args["feed"] - wanted + _HEATING * (1 - level)) / args["cooling"]
    return -100 * (x[0] - level) ** 2 - (x[1] - wanted) ** 2 / 100 - (u[0] - jacket) ** 2 / 1000
