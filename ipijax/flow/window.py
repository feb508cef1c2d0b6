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

    The action for a step is the policy's at a prediction of the step's midpoint. With a sample
    time it is that at the step's start, as in the real loop.
    """
    h, sampling, each = duration / how.steps, plant.sampling, how._replace(steps=2, trapezoid=False)
    if sampling is not None:
        each = Stepping(2 * sampling.parts, False, "rodas3" if sampling.stiff else how.integrator)

    def advance(last: tuple[State, Action], begin: Scalar) -> tuple[tuple[State, Action], Window]:
        x, u = last
        u = plant.limit(policy(x if how.stiff or sampling else x + h / 2 * plant.dynamics(x, u)))
        part = simulate(plant, lambda t, x: u, x, h, each)
        return (part.x[-1], u), part._replace(t=begin + part.t)

    first = x, jnp.zeros(plant.actions.size) if sampling else plant.limit(policy(x))
    parts = jax.lax.scan(advance, first, h * np.arange(how.steps))[1]
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), parts)
