"""The closed loop's expansion about the goal, which for a linear one is the whole of it."""

import jax
import jax.numpy as jnp

from ipijax.critics.rows import Rows
from ipijax.interfaces.fitter import Expanded
from ipijax.interfaces.method import Method
from ipijax.interfaces.source import Request, Source, Supply
from ipijax.problem.plant import Plant
from ipijax.tracing.types import Array, Matrix, Scalar, State


class Expansion(Source[Method]):
    """Gives the motion to first order and the reward to second, in place of windows."""

    def supply(self, plant: Plant, method: Method, prepared: None, request: Request) -> Supply:
        origin, radius = method.plan.goal.state, method.basis.domain.radius
        zero, rate = jnp.zeros(len(origin)), plant.discount_rate

        def loop(z: State) -> tuple[State, Scalar]:
            x = origin + radius * z
            u = request.policy(x)
            return plant.dynamics(x, u) / radius, plant.reward(x, u)

        def first_order(z: State) -> tuple[tuple[State, State], tuple[Array, ...]]:
            (drift, reward), pull_back = jax.vjp(loop, z)
            (slope,) = pull_back((zero, jnp.ones(())))
            return (drift, slope), (drift, reward, slope)

        (jacobian, hessian), (drift, reward, slope) = jax.jacfwd(first_order, has_aux=True)(zero)
        # Undiscounted, the goal is at rest and earns nothing, so the constant may decay at will.
        held = rate > 0
        corner = jnp.where(held, 0, -1 / method.time_scale)
        motion = _bordered(corner, zero, held * drift, jacobian) - rate / 2 * jnp.eye(len(zero) + 1)
        reward = _bordered(held * reward, held * slope / 2, held * slope / 2, hessian / 2)
        expanded = Expanded(origin, method.time_scale, motion, reward)
        starts = method.plan.starts.states
        blank = Rows(starts[:, None], jnp.zeros((len(starts), 1, 1)), jnp.zeros(len(starts)))
        return Supply(blank, method.window, guidance=expanded)


def _bordered(corner: Scalar, top: State, side: State, matrix: Matrix) -> Matrix:
    return jnp.vstack([jnp.append(corner, top), jnp.column_stack([side, matrix])])
