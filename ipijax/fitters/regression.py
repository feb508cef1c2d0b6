"""Fitting a network to the values and costates of optimised windows.

Fitting slopes beside values is Sobolev training (Czarnecki et al., 2017). The policy reads only
the slope, and a costate tells n times as much as a value does.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..bases import Network
from .rows import Equations, Fitter, Guidance
from .soap import descend, scheduled_rate, soap_state

#: Windows that go more half-widths than this from the box's centre are not learned.
FARTHEST = 4.0

_STEPS, _BATCH = 80, 256
_REMEMBERED = 8  # Rounds.
# The weights of the misses in slope and in action, beside that in value. More blunts the kinks.
_SLOPE_WEIGHT, _ACTION_WEIGHT = 0.07, 0.12
# The loss is the absolute miss, so that kinks do not outweigh the rest, rounded off below this.
_ROUNDING = 0.02
# The shares of the starts that go on from where the policy went, that return to where it lost
# most, and of the fresh ones that lie near the goal.
_VISITED, _HARD, _NEAR = 0.4, 0.3, 0.2
# No loss counts for more than this in drawing hard starts, or a few would take every draw.
_HARDEST = 0.05
_JOLT = 0.03  # Half-widths.


class _Samples(NamedTuple):
    """In single precision, with the value measured from the network's level."""

    states: Array
    values: Array
    costates: Array
    leverage: Array
    usable: Array


class _Progress(NamedTuple):
    starts: Array
    samples: _Samples
    moments: Any
    rounds: Any


class Regression(Fitter):
    """Gradient steps on the windows of the last few rounds, and the choice of the next starts.

    A round's own windows are first learned in the next, so its steps and its windows need not wait
    for each other, and XLA runs them side by side.

    Attributes:
        rate: The peak learning rate.
        rounds: The length of its schedule.
        rows: The samples in a round, and the number of actions.
    """

    rate: Any
    rounds: Any
    rows: tuple[int, int] = eqx.field(static=True)

    scheduled: ClassVar[bool] = True

    def memory(self, basis: Network, unknowns: int) -> float:
        n = basis.domain.size
        return 4.0 * basis.count * (int(self.rounds) + 20) + 64.0 * self.rows[0] * (n + 2) * (
            self.rows[1] + 2
        )

    def begin(self, basis: Network, critic: Any, states: Array) -> tuple[Any, _Progress]:
        critic = jax.tree.map(lambda leaf: leaf.astype(np.float32), critic)
        (count, m), n = self.rows, basis.domain.size
        blank = (
            np.zeros((_REMEMBERED, count, *s), np.float32) for s in [(n,), (), (n,), (n, m), ()]
        )
        return critic, _Progress(states, _Samples(*blank), soap_state(critic), np.array(0))

    def starts(self, progress: _Progress) -> Array:
        return progress.starts

    def resumed(self, basis: Network) -> Self:
        return dataclasses.replace(self, rate=np.array(2e-3), rounds=np.array(50))

    def fit(self, basis: Network, equations: Equations, previous: Any, viscosity: Array) -> Any:
        raise TypeError("A Network is fitted over many rounds, not in one.")

    def advance(
        self, basis: Network, equations: Equations, previous: Any, viscosity: Array, progress: Any
    ) -> tuple[Any, _Progress]:
        rows, guidance, previous = jax.lax.stop_gradient(
            (equations.bellman, equations.guidance, previous)
        )
        keys = jax.random.split(jax.random.fold_in(jax.random.key(basis.seed + 1), progress.rounds))
        known = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), progress.samples)
        filled = jnp.clip(progress.rounds, 1, _REMEMBERED) * self.rows[0]

        def loss(critic: Any, draws: Array) -> Array:
            batch = jax.tree.map(lambda leaf: leaf[draws], known)
            return jnp.mean(jax.vmap(lambda sample: _miss(basis, critic, sample))(batch))

        draws = jax.random.randint(keys[0], (_STEPS, _BATCH), 0, filled)
        rate = self.rate * scheduled_rate(progress.rounds, self.rounds)
        critic, moments = descend(loss, previous, progress.moments, draws, rate)

        new = _samples(basis, rows.points[:, 0], rows.target, guidance)
        slot = progress.rounds % _REMEMBERED
        samples = jax.tree.map(
            lambda kept, leaf: jnp.asarray(kept).at[slot].set(leaf), progress.samples, new
        )
        values = new.values.reshape(len(progress.starts), -1)[:, 0]
        starts = _next_starts(basis, progress.starts, values, guidance, keys[1])
        return critic, _Progress(starts, samples, moments, progress.rounds + 1)


def _samples(basis: Network, states: Array, values: Array, guidance: Guidance) -> _Samples:
    """In units of the network's scale and of the box."""
    radius, scale = basis.domain.radius[None, :], basis.scale
    parts = (
        jax.vmap(basis.embed)(states),
        (values - basis.level) / scale,
        guidance.costates * radius / scale,
        guidance.leverage / radius[..., None] * jnp.sqrt(scale),
    )
    size = sum(jnp.abs(part).reshape(len(states), -1).sum(1) for part in parts)
    usable = (size < 1e6) & (jax.vmap(basis.domain.distance)(states) < FARTHEST)
    kept = jax.vmap(lambda usable, *row: [jnp.where(usable, a, 0) for a in row])(usable, *parts)
    return _Samples(*(part.astype(np.float32) for part in (*kept, usable)))


def _size(basis: Network, value: Array) -> Array:
    """What a miss is measured against. Misses count for more near a goal, where the value is flat."""
    return jnp.ones_like(value) if basis.pin is None else jnp.sqrt(jnp.abs(value)) + 0.2


def _miss(basis: Network, critic: Any, sample: _Samples) -> Array:
    value, slope = jax.value_and_grad(lambda z: basis.unscaled(critic, z)[0])(sample.states)
    off = slope - sample.costates
    squares = (
        (value - sample.values) ** 2,
        jnp.mean(off**2) / 4,
        jnp.sum((off @ sample.leverage) ** 2),
    )
    misses = jnp.sqrt(jnp.stack(squares) / _size(basis, sample.values) ** 2 + _ROUNDING**2)
    return sample.usable * misses @ np.float32([1, _SLOPE_WEIGHT, _ACTION_WEIGHT])


def _next_starts(
    basis: Network, starts: Array, values: Array, guidance: Guidance, key: Array
) -> Array:
    box, (count, steps, n) = basis.domain, guidance.visited.shape
    keys = jax.random.split(key, 3)
    draws = jax.random.uniform(keys[0], (count, n + 3))
    fresh = jax.vmap(box.at)(1.05 * draws[:, :n] - 0.025)
    if basis.pin is not None:
        fresh = jnp.where(draws[:, n, None] < _NEAR, 0.3 * fresh + 0.7 * basis.pin[None, :], fresh)
    visited = guidance.visited[
        np.arange(count), (steps * (1 + 7 * draws[:, n + 1]) / 8).astype(int)
    ]
    losses = jnp.nan_to_num(guidance.gains / basis.scale / _size(basis, values))
    chances = jnp.clip(losses, 0, _HARDEST) * (jax.vmap(box.distance)(starts) < 1.3) + 1e-9
    hard = starts[jax.random.choice(keys[1], count, (count,), p=chances)]
    kind = draws[:, n + 2]
    again = jnp.where(kind[:, None] < _VISITED, visited, hard)
    again += _JOLT * box.radius[None, :] * jax.random.normal(keys[2], again.shape)
    taken = (kind < _VISITED + _HARD) & (jax.vmap(box.distance)(again) < FARTHEST)
    return jnp.where(taken[:, None], jax.vmap(box.wrap)(again), fresh)
