"""The policies that improvement gives. Each is a pytree, called on one state."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from ..bases import Basis, Polynomials
from ..problem.plant import Plant
from .maximiser import Maximiser


class Greedy(eqx.Module):
    """argmax R(x, u) + ∇v(x)·f_c(x, u), equation (26), in the closed form (30) where it holds."""

    basis: Basis
    critic: Any
    plant: Plant
    maximiser: Maximiser

    def __call__(self, x: Array) -> Array:
        return best_action(self.plant, self.maximiser, x, self.basis.slope(self.critic, x))


def best_action(plant: Plant, maximiser: Maximiser, x: Array, costate: Array) -> Array:
    """The action that maximises the Hamiltonian."""

    def gain(u: Array) -> Array:
        return jnp.sum(costate * plant.coupling(x, u))

    if plant.penalty is not None and plant.coupling.formula.degree(1) <= 1:
        return maximiser.separable(jax.grad(gain)(maximiser.usual.centre), plant.penalty)
    return maximiser(lambda u: plant.reward(x, u) + gain(u), plant.action_degree)


class FromSlope(eqx.Module):
    """σ(c(x)), equation (53), where c(x) is the critic times a scale for each action."""

    basis: Basis
    critic: Any
    scale: Array
    penalty: Any
    maximiser: Maximiser

    def __call__(self, x: Array) -> Array:
        slope = self.scale * self.basis.combine(self.critic, x)[1:]
        return self.maximiser.separable(slope, self.penalty)


class BestOfTable(eqx.Module):
    """argmax of the action features weighted by the critic's last outputs: (41) and (43)."""

    basis: Basis
    action_basis: Basis
    critic: Any
    scale: Array
    maximiser: Maximiser

    def __call__(self, x: Array) -> Array:
        table = self.scale * self.basis.combine(self.critic, x)[-self.action_basis.count :]
        maximiser, degree = self.maximiser, float("inf")
        if isinstance(self.action_basis, Polynomials):
            degree = self.action_basis.degree
        if degree > 2:  # Such a fit says nothing beyond the actions that were tried.
            maximiser = Maximiser(maximiser.usual, maximiser.usual, True)
        return maximiser(lambda u: jnp.sum(table * self.action_basis.features(u)), degree)


class Either(eqx.Module):
    """One of two policies, chosen by a flag, so that one compiled round serves both."""

    use_first: Array
    first: Any
    second: Any

    def __call__(self, x: Array) -> Array:
        return jax.lax.cond(self.use_first, lambda x: self.first(x), lambda x: self.second(x), x)
