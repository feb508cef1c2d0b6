"""The closed loop's vector field, and one step under a held action."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from ipijax.flow.solvers import Rodas3
from ipijax.problem.plant import Plant
from ipijax.tracing.types import (
    Action,
    Policy,
    State,
)

# A path that ends on a face of the box, as an emptying tank's does, oversteps it by the solver's
# error, and the model may be undefined there. This many half-widths count as on the face.
_OVERSTEP = 1e-7


def closed_loop_rates(
    plant: Plant, policy: Callable[[Array], Array], t: Array, x: Array
) -> tuple[Array, Array]:
    """ẋ and the discounted reward."""
    inside = plant.states.nearest(x)
    x = jnp.where(jnp.abs(x - inside) < _OVERSTEP * plant.states.radius, inside, x)
    u = policy(x)
    return plant.dynamics(x, u), jnp.exp(-plant.discount_rate * t) * plant.reward(x, u)


def with_cheap_slope(policy: Policy, plant: Plant) -> Policy:
    """The policy, with a Jacobian that takes a pass for each action and not for each state."""
    if 4 * plant.actions.size > plant.states.size:
        return policy

    def linearised(x: State) -> Action:
        fixed = jax.lax.stop_gradient(x)
        slope, u = jax.jacrev(lambda y: (policy(y),) * 2, has_aux=True)(fixed)
        return u + slope @ (x - fixed)

    return linearised


def held_step(plant: Plant, x: Array, u: Array, h: Array, stiff: bool) -> tuple[Array, Array]:
    """The state and the discounted return after holding u for a time h, to third order.

    Grids and trajectory optimisers take millions of these, so the three stages of Kutta's rule are
    written out for the compiler to fuse.
    """
    if stiff:
        end = Rodas3().advance(lambda t, y: plant.dynamics(y, u), 0.0, x, h)[0]
        middle = (x + end) / 2
    else:
        first = plant.dynamics(x, u)
        second = plant.dynamics(x + h / 2 * first, u)
        third = plant.dynamics(x + h * (2 * second - first), u)
        end = x + h / 6 * (first + 4 * second + third)
        middle = (x + end) / 2 + h / 8 * (first - third)
    # Simpson's rule, scaled to be exact for a constant reward at any discount.
    decay = plant.discount_rate * h
    fade = jnp.exp(-decay / 2)
    length = h * jnp.where(decay > 1e-6, (1 - fade**2) / jnp.maximum(decay, 1e-6), 1 - decay / 2)
    rewards = plant.reward(x, u) + fade * (
        4 * plant.reward(middle, u) + fade * plant.reward(end, u)
    )
    return end, length * rewards / (1 + fade * (4 + fade))
