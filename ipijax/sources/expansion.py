"""The closed loop's expansion about the goal, which for a linear one is the whole of it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ipijax.critics.rows import Rows
from ipijax.flow.field import held_step
from ipijax.interfaces.fitter import Expanded
from ipijax.interfaces.method import Method
from ipijax.interfaces.source import Request, Source, Supply
from ipijax.problem.plant import Plant
from ipijax.tracing.linalg import inverse
from ipijax.tracing.types import Array, Matrix, Scalar, State


class Expansion(Source[Method]):
    """Gives the motion to first order and the reward to second, in place of windows."""

    def supply(self, plant: Plant, method: Method, prepared: None, request: Request) -> Supply:
        critic = method.basis
        n = plant.states.size - plant.timed
        origin, radius = method.plan.goal.state[:n], critic.domain.radius[:n]

        def expand(to_go: Array) -> tuple[Matrix, Matrix]:
            def loop(z: State) -> tuple[State, Scalar]:
                x = jnp.concatenate([origin + radius * z, to_go])
                u = request.policy(x)
                return plant.dynamics(x, u)[:n] / radius, plant.reward(x, u)

            motion, reward = _expanded(loop, n)
            return motion - plant.discount_rate / 2 * jnp.eye(n + 1), reward

        def expand_held(period: Scalar) -> tuple[Matrix, Matrix]:
            """The motion and the reward whose midpoint window of the time scale is one sample."""

            def sample(z: State) -> tuple[State, Scalar]:
                x = origin + radius * z
                end, earned, _ = held_step(plant, x, request.policy(x), period, False)
                return (end - origin) / radius, earned

            (step, earned), eye = _expanded(sample, n), jnp.eye(n + 1)
            step = jnp.exp(-plant.discount_rate * period / 2) * jnp.asarray(step).at[0, 0].set(1)
            undone, h = 2 * inverse(step + eye), method.time_scale
            return 2 / h * (eye - undone), undone.T @ earned @ undone / h

        if (ending := plant.ending) is not None:
            middles = (critic.times[1:] + critic.times[:-1]) / 2
            paid = _expanded(lambda z: (z, ending.paid(jnp.append(origin + radius * z, 0))), n)[1]
            motions, rewards = jax.vmap(expand)(middles[:, None])
            expanded = Expanded(origin, jnp.diff(critic.times), motions, rewards, paid)
        else:
            motion, reward = (
                expand_held(plant.sampling.time) if plant.sampling else expand(jnp.zeros(0))
            )
            # Undiscounted, the goal is at rest and earns nothing, so the constant may decay at
            # will.
            kept = jnp.append(plant.discount_rate > 0, jnp.ones(n, bool))
            kept = kept[:, None] & kept[None, :]
            motion = jnp.where(kept, motion, -jnp.eye(n + 1) / method.time_scale)
            expanded = Expanded(origin, method.time_scale, motion, kept * reward, None)
        starts = method.plan.starts.states
        blank = Rows(starts[:, None], jnp.zeros((len(starts), 1, 1)), jnp.zeros(len(starts)))
        return Supply(blank, method.window, guidance=expanded)


def _expanded(loop: Callable[[State], tuple[State, Scalar]], n: int) -> tuple[Matrix, Matrix]:
    """The matrices of a motion and a reward about zero, in 1 followed by the state."""
    zero = jnp.zeros(n)

    def first_order(z: State) -> tuple[tuple[State, State], tuple[Array, ...]]:
        (drift, reward), pull_back = jax.vjp(loop, z)
        (slope,) = pull_back((zero, jnp.ones(())))
        return (drift, slope), (drift, reward, slope)

    (jacobian, hessian), (drift, reward, slope) = jax.jacfwd(first_order, has_aux=True)(zero)
    motion = _bordered(jnp.zeros(()), zero, drift, jacobian)
    return motion, _bordered(reward, slope / 2, slope / 2, hessian / 2)


def _bordered(corner: Scalar, top: State, side: State, matrix: Matrix) -> Matrix:
    return jnp.vstack([jnp.append(corner, top), jnp.column_stack([side, matrix])])
