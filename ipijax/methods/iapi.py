"""Integral advantage policy iteration: algorithm 2."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ipijax.critics.rows import Rows
from ipijax.flow.window import Window
from ipijax.methods.action_dependent import ActionDependent, OverActions
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import chunked_map
from ipijax.tracing.compiler import total
from ipijax.tracing.types import (
    Action,
    Array,
    Parameters,
    Policy,
)


class IAPI(ActionDependent):
    """Equation (39) with Z = R − a(x, U) + a(x, π(x)), under a(x, π(x)) = 0, equation (40).

    The advantage a is learned beside v and maximised, so no model is needed. See `Settings`,
    `OffPolicy` and `ActionDependent` for the settings.
    """

    @property
    def gain(self) -> Array:
        return 1 / self.time_scale

    def action_degrees(self, actions: int) -> tuple[int, ...]:
        return (0, *super().action_degrees(actions))

    def row(self, window: Window, policy: Policy, plant: Plant) -> Rows:
        rate, target = plant.discount_rate, jax.vmap(policy)(window.x)
        integral = window.integral(rate)
        advantage = self.gain * (self.action_features(window.u) - self.action_features(target))
        weights = jnp.column_stack([window.difference(rate), integral[:, None] * advantage])
        return Rows(window.x, weights, total(integral * jax.vmap(plant.reward)(window.x, window.u)))

    def constraints(self, policy: Policy) -> tuple[Rows, ...]:
        states, grid = self.plan.anchors or self.plan.starts
        weights = chunked_map(
            lambda x: jnp.append(0.0, self.action_basis.features(policy(x))), states
        )
        if self.basis.linear and not self.recipe:
            # Each counts as one window does. As the paper weighs them, they bend a fit at kinks.
            weights *= self.window * self.gain
        return (Rows(states[:, None], weights[:, None], jnp.zeros(len(states)), grid=grid),)

    def readout(self, u: Action, reference: Array) -> Array:
        return jnp.append(
            1.0, self.action_basis.features(u) - self.action_basis.features(reference)
        )

    def extras(self, critic: Parameters) -> dict[str, Callable[..., Array]]:
        return {"advantage": OverActions(self.basis, self.action_basis, critic, self.gain)}
