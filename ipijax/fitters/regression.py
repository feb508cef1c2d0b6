"""Fitting a network to the values and costates of optimised windows.

Fitting slopes beside values is Sobolev training (https://arxiv.org/abs/1706.04859). The policy
reads only the slope, and a costate tells n times as much as a value does.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.critics import Critic, Network
from ipijax.fitters.soap import descend, scheduled_rate, soap_state
from ipijax.interfaces.fitter import Convergence, Equations, Guidance, Scheduled
from ipijax.tracing.checks import is_traced, recast
from ipijax.tracing.types import (
    Array,
    Count,
    Flag,
    Parameters,
    Scalar,
    State,
)

#: Windows that go more half-widths than this from the box's centre are not learned. A policy is
#: trusted to five at most, and must have learned from a little beyond.
FARTHEST = 6.0

_STEPS, _BATCH = 80, 256
_REMEMBERED = 8  # Rounds.
# The weights of the misses in slope and in action, beside that in value. More blunts the kinks.
_SLOPE_WEIGHT, _ACTION_WEIGHT = 0.07, 0.12
# The loss is the absolute miss, so that kinks do not outweigh the rest, rounded off below this.
_ROUNDING = 0.02
# The shares of the starts that go on from where the policy went, that return to where it lost
# most, that are among the plan's, and of the other fresh ones that lie near the goal.
_VISITED, _HARD, _WATCHED, _NEAR = 0.4, 0.25, 0.07, 0.2
# No window's loss counts for more than this, or a few would take every draw of hard starts.
_HARDEST = 0.05
# As the mean loss falls below this the schedule speeds up, to at most so many rounds in one.
_SLIGHT, _FASTEST = 6e-3, 3.5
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
    watched: Array
    samples: _Samples
    moments: PyTree
    rounds: Count
    clock: Array


class Regression(Scheduled):
    """Gradient steps on the windows of the last few rounds, and the choice of the next starts.

    Attributes:
        rate: The peak learning rate.
        rounds: The length of its schedule, which is cut short when the optimiser gains little.
        rows: The samples in a round, and the number of actions.
    """

    rate: Scalar
    rounds: Count
    rows: tuple[int, int] = eqx.field(static=True)

    def memory(self, basis: Network, unknowns: int) -> float:
        n = basis.domain.size
        return 4.0 * basis.count * (int(self.rounds) + 20) + 64.0 * self.rows[0] * (n + 2) * (
            self.rows[1] + 2
        )

    def init(
        self, basis: Network, critic: Parameters, states: Array
    ) -> tuple[Parameters, _Progress]:
        critic = recast(critic, np.float32)
        (count, m), (n,) = self.rows, jax.eval_shape(lambda x: basis.embed(x), states[0]).shape
        blank: Any = (
            np.zeros((_REMEMBERED, count, *s), np.float32) for s in [(n,), (), (n,), (n, m), ()]
        )
        return critic, _Progress(
            states, states, _Samples(*blank), soap_state(critic), np.array(0), np.zeros(())
        )

    def starts(self, progress: _Progress) -> Array:
        return progress.starts

    def terminate(
        self, basis: Critic, progress: _Progress, so_far: Convergence, most: Count
    ) -> Flag:
        return (
            progress.clock if is_traced(progress) else np.asarray(progress.clock)
        ) >= self.rounds

    def continued(self, rounds: int) -> Self:
        """The fitter for a further stage, gentle enough to keep what the last one learned."""
        return dataclasses.replace(self, rate=self.rate / 2, rounds=np.array(rounds))

    def resumed(self, basis: Network) -> Self:
        return dataclasses.replace(self, rate=np.array(2e-3), rounds=np.array(50))

    def step(
        self,
        basis: Network,
        equations: Equations,
        previous: Parameters,
        viscosity: Scalar,
        progress: PyTree,
    ) -> tuple[Parameters, _Progress]:
        rows, guidance, previous = jax.lax.stop_gradient(
            (equations.bellman, equations.guidance, previous)
        )
        keys = jax.random.split(jax.random.fold_in(jax.random.key(basis.seed + 1), progress.rounds))
        new = _samples(basis, rows.points[:, 0], rows.target, guidance)
        slot = progress.rounds % _REMEMBERED
        samples = jax.tree.map(lambda kept, leaf: kept.at[slot].set(leaf), progress.samples, new)
        known = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), samples)
        filled = jnp.minimum(progress.rounds + 1, _REMEMBERED) * self.rows[0]

        def loss(critic: Parameters, draws: Array) -> Array:
            batch = jax.tree.map(lambda leaf: leaf[draws], known)
            return jnp.mean(jax.vmap(lambda sample: _miss(basis, critic, sample))(batch))

        draws = jax.random.randint(keys[0], (_STEPS, _BATCH), 0, filled)
        rate = self.rate * scheduled_rate(progress.clock, self.rounds)
        critic, moments = descend(loss, previous, progress.moments, draws, rate)

        values = new.values.reshape(len(progress.starts), -1)[:, 0]
        losses = jnp.clip(
            jnp.nan_to_num(guidance.gains / basis.scale / _size(basis, values)), 0, _HARDEST
        )
        return critic, progress._replace(
            starts=_next_starts(
                basis, progress, guidance.visited, losses, equations.margins, keys[1]
            ),
            samples=samples,
            moments=moments,
            rounds=progress.rounds + 1,
            clock=progress.clock + jnp.clip(_SLIGHT / losses.mean(), 1, _FASTEST),
        )


def _samples(basis: Network, states: Array, values: Array, guidance: Guidance) -> _Samples:
    """In units of the network's scale and of the box."""
    radius, scale = basis.domain.radius[None, :], basis.scale
    along = jax.vmap(jax.vmap(basis.modes.along, 1, 1))
    parts = (
        jax.vmap(basis.embed)(states),
        (values - basis.level) / scale,
        jax.vmap(basis.modes.slope)(guidance.costates * radius) / scale,
        along(guidance.leverage / radius[..., None]) * jnp.sqrt(scale),
    )
    size = sum(jnp.abs(part).reshape(len(states), -1).sum(1) for part in parts)
    usable = (size < 1e6) & (jax.vmap(basis.domain.distance)(states) < FARTHEST)
    kept = jax.vmap(lambda usable, *row: [jnp.where(usable, a, 0) for a in row])(usable, *parts)
    return _Samples(*(part.astype(np.float32) for part in (*kept, usable)))


def _size(basis: Network, value: Array) -> Array:
    """What a miss is measured against: less near a goal, where the value is flat, and more where
    it is huge, as beyond a constraint.
    """
    size = jnp.ones_like(value) if basis.pin is None else jnp.sqrt(jnp.abs(value)) + 0.2
    return jnp.maximum(size, jnp.abs(value) / 2)


def _miss(basis: Network, critic: Parameters, sample: _Samples) -> Array:
    value, slope = jax.value_and_grad(lambda z: basis.unscaled(critic, z)[0])(sample.states)
    off = jnp.where(basis.moving, slope - sample.costates, 0)
    squares = (
        (value - sample.values) ** 2,
        jnp.mean(off**2) / 4,
        jnp.sum((off @ sample.leverage) ** 2),
    )
    misses = jnp.sqrt(jnp.stack(squares) / _size(basis, sample.values) ** 2 + _ROUNDING**2)
    return sample.usable * misses @ np.array([1, _SLOPE_WEIGHT, _ACTION_WEIGHT], np.float32)


def _next_starts(
    basis: Network,
    progress: _Progress,
    visited: Array,
    losses: Array,
    margins: Callable[[State], Array] | None,
    key: Array,
) -> Array:
    box, starts, (count, steps, n) = basis.domain, progress.starts, visited.shape
    keys = jax.random.split(key, 3)
    draws = jax.random.uniform(keys[0], (count, n + 3))
    fresh = jax.vmap(lambda shares: box.at(basis.modes.spread(1.05 * shares - 0.025)))(draws[:, :n])
    if basis.pin is not None:
        near = 0.3 * fresh + 0.7 * jax.vmap(basis.goal_for)(fresh)
        fresh = jnp.where(draws[:, n, None] < _NEAR, near, fresh)
    visited = visited[np.arange(count), (steps * (1 + 7 * draws[:, n + 1]) / 8).astype(int)]
    chances = losses * (jax.vmap(box.distance)(starts) < 1.3) + 1e-9
    hard = starts[jax.random.choice(keys[1], count, (count,), p=chances)]
    kind = jnp.digitize(draws[:, n + 2], np.cumsum([_VISITED, _HARD, _WATCHED]))
    again = jnp.where(
        kind[:, None] == 0, visited, jnp.where(kind[:, None] == 1, hard, progress.watched)
    )
    again += _JOLT * box.radius[None, :] * jax.random.normal(keys[2], again.shape)
    taken = (kind < 3) & (jax.vmap(box.distance)(again) < FARTHEST)
    starts = jnp.where(taken[:, None], jax.vmap(box.wrap)(again), fresh)
    if margins is None:
        return starts
    # Most starts beyond a constraint give way to others, since little is to be gained there.
    for shift in (1, 2):
        beyond = jax.vmap(margins)(starts).min(axis=1) < 0
        starts = jnp.where(beyond[:, None], jnp.roll(fresh, shift, axis=0), starts)
    return starts
