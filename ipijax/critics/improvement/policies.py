"""The policies that improvement gives. Each is a pytree, called on one state."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.critics import Basis, Critic
from ipijax.critics.improvement.maximiser import Maximiser
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import at_limits, clip, scatter
from ipijax.tracing.compiler import total
from ipijax.tracing.types import (
    Action,
    Array,
    Flag,
    Parameters,
    Policy,
    State,
)


class Greedy(eqx.Module):
    """argmax R(x, u) + ∇v(x)·f_c(x, u), equation (26), in the closed form (30) where it holds."""

    basis: Critic
    critic: Parameters
    plant: Plant
    maximiser: Maximiser

    def __call__(self, x: State) -> Array:
        plant, costate = self.plant, self.basis.slope(self.critic, x)

        def gain(u: Action) -> Array:
            return total(costate * plant.coupling(x, u))

        if plant.penalty is not None and plant.coupling.formula.degree(1) <= 1:
            slope = jax.grad(gain)(self.maximiser.action_range.centre)
            return self.maximiser.separable(slope, plant.penalty)
        return self.maximiser(
            lambda u: plant.reward(x, u) + gain(u), plant.action_degree, self._apart()
        )

    def _apart(self) -> Flag | bool:
        """Whether the actions may be chosen one by one, which is so for all states or none."""
        plant, m = self.plant, self.plant.actions.size
        if m == 1 or plant.coupling.formula.degree(1) > 1 or plant.action_degree > 2:
            return False
        if plant.reward.formula.piecewise(0):  # A few states then say nothing of the others.
            return False
        bend = jax.hessian(lambda u, x: plant.reward(x, u))
        states = jax.vmap(plant.states.at)(scatter(8, plant.states.size))
        bends = jax.vmap(bend, (None, 0))(self.maximiser.action_range.centre, states)
        return jnp.all(jnp.where(np.eye(m, dtype=bool)[None], bends <= 0, bends == 0))


class FromSlope(eqx.Module):
    """σ(c(x)), equation (53), where c(x) is the critic times a scale for each action."""

    basis: Critic
    critic: Parameters
    scale: Array
    penalty: Any
    maximiser: Maximiser

    def __call__(self, x: State) -> Array:
        slope = self.scale * self.basis.apply(self.critic, x)[1:]
        return self.maximiser.separable(slope, self.penalty)


class BestOfTable(eqx.Module):
    """argmax of the action features weighted by the critic's last outputs: (41) and (43)."""

    basis: Critic
    action_basis: Basis
    critic: Parameters
    scale: Array
    maximiser: Maximiser

    def __call__(self, x: State) -> Array:
        table = self.scale * self.basis.apply(self.critic, x)[-self.action_basis.count :]
        maximiser, degree = self.maximiser, self.action_basis.polynomial_degree
        if (summit := self.action_basis.summit(table)) is not None:
            return clip(summit, maximiser.limits.low, maximiser.limits.high)
        if degree > 2:  # Such a fit says nothing beyond the actions that were tried.
            maximiser = Maximiser(maximiser.action_range, maximiser.action_range, True)
        return maximiser(lambda u: total(table * self.action_basis.features(u)), degree)


class Tabled(eqx.Module):
    """Interpolation between the actions that were chosen at a grid's nodes."""

    basis: Critic
    actions: Array
    limits: Box

    def __call__(self, x: State) -> Array:
        return at_limits(self.basis.apply(self.actions, x), self.limits.low, self.limits.high)


class Either(eqx.Module):
    """One of two policies, chosen by a flag, so that one compiled round serves both."""

    use_first: Array
    first: Policy
    second: Policy

    def __call__(self, x: State) -> Array:
        return _either(self, x)


@jax.jit
def _either(choice: Either, x: State) -> Array:
    return jax.lax.cond(choice.use_first, lambda x: choice.first(x), lambda x: choice.second(x), x)
