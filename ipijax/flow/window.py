"""One window of motion, and how it is simulated."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.flow.solvers import Integrator, is_implicit, march
from ipijax.problem.plant import Plant
from ipijax.tracing.types import (
    Action,
    Array,
    Policy,
    Scalar,
    State,
)


class Window(NamedTuple):
    """States and actions at J times from 0 to Δt, or a batch of such along a leading axis.

    Attributes:
        t: (J,).
        x: (J, n).
        u: (J, m).
        quadrature: (J,) weights that integrate over the window.
    """

    t: Array
    x: State
    u: Action
    quadrature: Array

    def integral(self, rate: Scalar) -> Array:
        """The weights of I(Z) = ∫ exp(−rate·t) Z dt."""
        return self.quadrature * jnp.exp(-rate * self.t)

    def difference(self, rate: Scalar) -> Array:
        """The weights of D(v) = v(X₀) − exp(−rate·Δt) v(X_Δt)."""
        first, last = np.eye(len(self.t))[[0, -1]]
        return first - last * jnp.exp(-rate * self.t[-1])


class Stepping(NamedTuple):
    """How windows are integrated. With ``trapezoid`` only their two ends are kept."""

    steps: int
    trapezoid: bool
    integrator: Integrator

    @property
    def stiff(self) -> bool:
        return is_implicit(self.integrator)


def simulate(
    plant: Plant, act: Callable[[Array, Array], Array], x: State, duration: Scalar, how: Stepping
) -> Window:
    """The window from x under the actions ``act(t, x)``."""

    def action(t: Array, x: State) -> Array:
        return plant.limit(act(t, x))

    states = march(
        lambda t, x: plant.dynamics(x, action(t, x)), x, duration, how.steps, how.integrator
    )
    if how.trapezoid:
        states, shares = jnp.stack([x, states[-1]]), np.ones(2)
    else:
        shares = np.array([1, *[4, 2] * (how.steps // 2 - 1), 4, 1.0])  # Simpson's rule
    t = duration * np.linspace(0, 1, len(shares))
    return Window(t, states, jax.vmap(action)(t, states), duration * (shares / shares.sum()))


def simulate_held(
    plant: Plant, policy: Policy, x: State, duration: Scalar, how: Stepping
) -> Window:
    """As `simulate`, asking a costly policy once in each step and not five times.

    The action for a step is the policy's at a prediction of the step's midpoint.
    """
    h = duration / how.steps

    def advance(
        state: tuple[Array, Array], _: None
    ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        x, u = state
        u = plant.limit(policy(x if how.stiff else x + h / 2 * plant.dynamics(x, u)))
        states = march(lambda t, x: plant.dynamics(x, u), x, h, 2, how.integrator)
        return (states[-1], u), (states, u)

    states, actions = jax.lax.scan(advance, (x, plant.limit(policy(x))), length=how.steps)[1]
    times = (np.arange(how.steps)[:, None] + np.array([0, 0.5, 1])).ravel()
    quadrature = h / 6 * np.tile([1.0, 4, 1], how.steps)
    return Window(
        h * times, states.reshape(len(times), -1), jnp.repeat(actions, 3, axis=0), quadrature
    )
