"""Improvement by gradient ascent through an actor network, appendix D.3."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from ..arrays import clip
from ..bases import Basis
from ..problem.box import Box


class Actor(eqx.Module):
    """σ(φ(x) @ weights), where σ is a tanh between two finite limits and otherwise a clip."""

    basis: Basis
    weights: Array
    limits: Box

    def __call__(self, x: Array) -> Array:
        y, low, high = self.basis.combine(self.weights, x), self.limits.low, self.limits.high
        finite = jnp.isfinite(low) & jnp.isfinite(high)
        box = Box(jnp.where(finite, low, -1.0), jnp.where(finite, high, 1.0))
        return clip(
            jnp.where(finite, box.centre + box.radius * jnp.tanh(y / box.radius), y), low, high
        )


def train(
    basis: Basis,
    action_basis: Basis,
    table: Array,
    states: Array,
    limits: Box,
    optimizer: optax.GradientTransformation,
    steps: int,
) -> Array:
    """The actor's weights after ascending Σ table[s]·ψ(actor(states[s])) from zero.

    The critic enters only through ``table``, its coefficients of the action features ψ at each
    state, which is contracted once.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    def loss(weights: Array) -> Array:
        actions = jax.vmap(Actor(basis, weights, limits))(states)
        return -jnp.sum(table * jax.vmap(action_basis.features)(actions))

    def advance(state: tuple[Array, Any], _: None) -> tuple[tuple[Array, Any], None]:
        weights, memory = state
        value, gradient = jax.value_and_grad(loss)(weights)
        update, memory = optimizer.update(
            gradient, memory, weights, value=value, grad=gradient, value_fn=loss
        )
        return (optax.apply_updates(weights, update), memory), None

    start = jax.tree.map(jnp.asarray, basis.initial(limits.size))
    return jax.lax.scan(advance, (start, optimizer.init(start)), length=steps)[0][0]
