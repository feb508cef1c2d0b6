"""The torque-limited pendulum of the paper's section 5."""

import math

import jax.numpy as jnp
from jaxtyping import PyTree

from ipijax.problem.box import Box
from ipijax.problem.penalties import SaturatingPenalty
from ipijax.problem.problem import Problem
from ipijax.problem.structure import ControlAffine, Separable
from ipijax.tracing.types import (
    Array,
    Numbers,
    State,
)

_LN_10 = math.log(10)


def pendulum(
    *,
    g: Numbers = 9.8,
    damping: Numbers = 0.01,
    limit: Numbers = 5.0,
    height_reward: Numbers = 100.0,
    weight: Numbers = 1.0,
    discount_rate: Numbers = _LN_10,
    variant: str = "paper",
) -> Problem:
    """θ̈ = g sin θ − damping·θ̇ − u cos θ, with θ = 0 upright and |u| ≤ limit.

    The reward is height_reward·cos θ less the saturating penalty (31) of the given weight. The
    box is [−π, π] × [−6, 6]. With ``variant="slides"`` the torque enters as + u, as in the
    authors' slides.
    """
    if variant not in _COUPLINGS:
        raise ValueError(f'variant must be "paper" or "slides", not {variant!r}.')
    return Problem(
        dynamics=ControlAffine(_drift, _COUPLINGS[variant]),
        reward=Separable(_state_reward, SaturatingPenalty(limit, weight)),
        states=Box([-math.pi, -6], [math.pi, 6], periodic=[True, False]),
        discount_rate=discount_rate,
        args={"g": g, "damping": damping, "height_reward": height_reward},
    )


def _drift(x: State, args: PyTree) -> Array:
    return jnp.array([x[1], args["g"] * jnp.sin(x[0]) - args["damping"] * x[1]])


def _state_reward(x: State, args: PyTree) -> Array:
    return args["height_reward"] * jnp.cos(x[0])


_COUPLINGS = {
    "paper": lambda x, args: jnp.array([[0.0], [-jnp.cos(x[0])]]),
    "slides": lambda x, args: jnp.array([[0.0], [1.0]]),
}
