"""Integral C-policy iteration: algorithm 5."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.critics.improvement.policies import FromSlope
from ipijax.critics.rows import Rows
from ipijax.flow.window import Window
from ipijax.interfaces.method import OffPolicy, Outputs
from ipijax.interfaces.plan import Weights
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.checks import is_traced, optional_floats
from ipijax.tracing.compiler import total
from ipijax.tracing.types import (
    Action,
    Array,
    Parameters,
    Policy,
)


class ICPI(OffPolicy):
    """Equation (39) with Z = R(x, π) − c(x)·(U − π(x)), equation (52); then π = σ(c), (53).

    The C-function c = F_c'∇v is learned beside v, so no model is needed. The dynamics must be
    affine in the action and the reward `Separable`. See `Settings` and `OffPolicy` for the other
    settings.

    Args:
        actions: The actions u₀, u₁, … with which windows start, one a row. Their differences must
            span the action space, condition (54).
    """

    actions: Any = eqx.field(default=None, converter=optional_floats)

    model_free: ClassVar[bool] = True
    needs_affine: ClassVar[bool] = True

    def bind(self, plant: Plant) -> Self:
        m = plant.actions.size
        if plant.penalty is None:
            raise ValueError(
                "ICPI needs dynamics that are affine in the action and a reward given as "
                "Separable(state_reward, penalty), but this reward is a plain function. Declare "
                "it so, or use IAPI or IQPI, which need neither."
            )
        if self.actions is not None and (self.actions.shape[1:] or (1,)) != (m,):
            raise ValueError(
                f"ICPI's actions must have shape (count, {m}), not {self.actions.shape}."
            )
        counts = self.samples[plant.states.size :] if isinstance(self.samples, tuple) else ()
        spanning = 1 not in counts
        if self.actions is not None and not is_traced((self.actions, plant.actions)):
            feasible = np.clip(self.actions.reshape(-1, m), plant.actions.low, plant.actions.high)
            steps = feasible - feasible[:1]
            spanning = np.linalg.matrix_rank(steps / (np.abs(steps).max(0) + 1e-300)) == m
        if not spanning:
            raise ValueError(
                f"ICPI's actions break condition (54): their differences must span all {m} "
                f"directions of the action. Give at least {m + 1} feasible ones, not in one plane."
            )
        return super().bind(plant)

    def trial_actions(self, action_range: Box, states: int) -> Array:
        if self.actions is not None:
            return self.actions.reshape(1, -1, action_range.size)
        return action_range.at(np.eye(action_range.size + 1, action_range.size, -1))[None]

    def action_degrees(self, actions: int) -> tuple[int, ...]:
        return (0, *[1] * actions)

    def row(self, window: Window, policy: Policy, plant: Plant) -> Rows:
        rate = plant.discount_rate
        integral, target = window.integral(rate), jax.vmap(policy)(window.x)
        offsets = integral[:, None] * (window.u - target) * self._scale[None, :]
        weights = jnp.column_stack([window.difference(rate), offsets])
        return Rows(window.x, weights, total(integral * jax.vmap(plant.reward)(window.x, target)))

    def readout(self, u: Action, reference: Array) -> Array:
        return jnp.append(1.0, (u - reference) / self.plan.action_range.radius)

    def policy(self, weights: Weights, plant: Plant) -> Policy:
        return FromSlope(
            self.basis, weights.critic, self._scale, plant.penalty, self.maximiser(plant)
        )

    def extras(self, critic: Parameters) -> dict[str, Callable[..., Array]]:
        return {"c": Outputs(self.basis, critic, self._scale, None)}

    @property
    def _scale(self) -> Array:
        """c over the critic's outputs, which are all in the value's units."""
        return 1 / (self.time_scale * self.plan.action_range.radius)
