"""Improvement by gradient ascent through an actor network, appendix D.3."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from ipijax.critics import Basis, Critic
from ipijax.problem.box import Box
from ipijax.tracing.arrays import Points, clip
from ipijax.tracing.compiler import total
from ipijax.tracing.types import (
    Array,
    State,
)


class Actor(eqx.Module):
    """σ(φ(x) @ weights), where σ is a tanh between two finite limits and otherwise a clip."""

    basis: Critic
    weights: Array
    limits: Box

    def __call__(self, x: State) -> Array:
        return _squashed(self.basis.apply(self.weights, x), self.limits)


def _squashed(y: Array, limits: Box) -> Array:
    low, high = limits.low, limits.high
    finite = jnp.isfinite(low) & jnp.isfinite(high)
    box = Box(jnp.where(finite, low, -1.0), jnp.where(finite, high, 1.0))
    return clip(jnp.where(finite, box.centre + box.radius * jnp.tanh(y / box.radius), y), low, high)


def train(
    actor: Actor,
    action_basis: Basis,
    table: Array,
    anchors: Points,
    optimizer: optax.GradientTransformation,
    steps: int,
) -> Array:
    """The actor's weights after ascending Σ table[s]·ψ(actor(anchors[s])).

    The critic enters only through ``table``, its coefficients of the action features ψ at each
    state, which is contracted once.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    basis, limits = actor.basis, actor.limits
    table = table.T  # With the states last, the sums below run as vector code.

    def gains(outputs: Array) -> Array:
        actions = jax.vmap(_squashed, (0, None))(outputs, limits)
        return total(table * action_basis.table(actions))

    def loss(weights: Array) -> Array:
        return -jnp.sum(gains(basis.at(weights, anchors)))

    def slope(weights: Array) -> Array:
        # Each state's gain depends on its own outputs alone, so forward mode gives all the slopes
        # in one pass for each action.
        outputs, pull_back = jax.vjp(lambda w: basis.at(w, anchors), weights)
        slopes = jax.jacfwd(lambda shift: gains(outputs + shift[None, :]))(jnp.zeros(limits.size))
        return pull_back(-slopes)[0]

    def advance(state: tuple[Array, PyTree], _: None) -> tuple[tuple[Array, PyTree], None]:
        weights, memory = state
        value, gradient = loss(weights), slope(weights)
        update, memory = optimizer.update(
            gradient, memory, weights, value=value, grad=gradient, value_fn=loss
        )
        return (optax.apply_updates(weights, update), memory), None

    start = jax.tree.map(jnp.asarray, actor.weights)
    return jax.lax.scan(advance, (start, optimizer.init(start)), length=steps)[0][0]
