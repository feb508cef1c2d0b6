"""Integral Q-policy iteration: algorithms 3a and 3b."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from ipijax.critics.rows import Rows
from ipijax.flow.window import Window
from ipijax.methods.action_dependent import ActionDependent, OverActions
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.checks import is_traced, optional_floats, require_positive
from ipijax.tracing.compiler import total
from ipijax.tracing.types import (
    Action,
    Array,
    Parameters,
    Policy,
    Scalar,
    State,
)


class IQPI(ActionDependent):
    """Equation (42) with Z = κ₁R − κ₂q(x, U) + κ₃q(x, π(x)), where κ₃ = κ₂ − ln(β/γ).

    One function q = κ₁(v + a/κ₂) is learned and maximised, so no model is needed. See `Settings`,
    `OffPolicy` and `ActionDependent` for the other settings.

    Args:
        beta: β, the weighting per unit of time; γ by default. Given alone it selects algorithm
            3b, κ₁ = κ₂ = ln(β/γ), unless that is zero.
        kappa1: κ₁. If only one of the two is given the other equals it; by default both are one
            over the time scale.
        kappa2: κ₂, of the same sign.
    """

    beta: Scalar = eqx.field(default=None, converter=optional_floats)
    kappa1: Scalar = eqx.field(default=None, converter=optional_floats)
    kappa2: Scalar = eqx.field(default=None, converter=optional_floats)

    leads_with_value: ClassVar[bool] = False

    def __check_init__(self) -> None:
        require_positive(self.beta, "beta")
        given = [kappa for kappa in (self.kappa1, self.kappa2) if kappa is not None]
        if given and not is_traced(given) and not 0 < given[0] * given[-1] < jnp.inf:
            raise ValueError("kappa1 and kappa2 must be finite, not zero, and of the same sign.")

    @property
    def gain(self) -> Array:
        return self.kappa2

    def complete(self, plant: Plant, action_range: Box) -> Self:
        default = 1 / self.time_scale
        if self.beta is not None:
            simplified = jnp.log(self.beta) + plant.discount_rate
            default = jnp.where(jnp.abs(simplified) > 1e-9 * default, simplified, default)
        given = [kappa for kappa in (self.kappa1, self.kappa2) if kappa is not None] or [default]
        return dataclasses.replace(
            super().complete(plant, action_range), kappa1=given[0], kappa2=given[-1]
        )

    def for_logs(self, action_degree: int) -> Self:
        method = super().for_logs(action_degree)
        if (self.beta, self.kappa1, self.kappa2) != (None,) * 3:
            return method
        # A large κ keeps the kinks of the advantage out of the part of q that holds the value.
        return dataclasses.replace(method, kappa2=64 / self.time_scale)

    def row(self, window: Window, policy: Policy, plant: Plant) -> Rows:
        # The critic is q/κ₁, so this is (42) divided by κ₁.
        rate = plant.discount_rate if self.beta is None else -jnp.log(self.beta)
        kappa3, integral = self.kappa2 + rate - plant.discount_rate, window.integral(rate)
        taken = self.action_features(window.u)
        target = self.action_features(jax.vmap(policy)(window.x))
        weights = (window.difference(rate) - kappa3 * integral)[:, None] * target
        weights += self.kappa2 * integral[:, None] * taken
        return Rows(window.x, weights, total(integral * jax.vmap(plant.reward)(window.x, window.u)))

    def readout(self, u: Action, reference: Array) -> Array:
        return self.action_basis.features(u)

    def value(self, critic: Parameters, policy: Policy) -> Callable[[Array], Array]:
        return _OnPolicy(OverActions(self.basis, self.action_basis, critic, jnp.ones(())), policy)

    def extras(self, critic: Parameters) -> dict[str, Callable[..., Array]]:
        return {"q": OverActions(self.basis, self.action_basis, critic, self.kappa1)}


class _OnPolicy(eqx.Module):
    """v(x) = q(x, π(x))/κ₁, equation (45)."""

    q: OverActions
    policy: Policy

    def __call__(self, x: State) -> Array:
        return self.q(x, self.policy(x))
