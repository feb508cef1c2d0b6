"""Fitting a critic by gradient descent, on windows that follow the closed loop."""

from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from ipijax.critics import Critic
from ipijax.critics.rows import Rows
from ipijax.fitters.soap import descend, scheduled_rate, soap_state
from ipijax.interfaces.fitter import Equations, Scheduled
from ipijax.tracing.checks import recast
from ipijax.tracing.types import (
    Array,
    Count,
    Parameters,
    Scalar,
)

#: The default length of the schedule.
ROUNDS = 1100

_STEPS = 16
_BATCH = 512
_RESTARTS = 0.3
_FARTHEST = 3.0  # Half-widths of the domain.
_HUBER = 0.04
_FLOOR = 0.1
_JOLT = 0.04


class _Progress(NamedTuple):
    states: Array
    moments: PyTree
    key: Array
    rounds: Count


class Descent(Scheduled):
    """Each round takes gradient steps with the critic frozen at the windows' ends.

    A round so carries the value back by one window only, and the policy improves after each: the
    horizon grows from zero, and no admissible start is needed. Windows begin where the
    last ones ended, and a share of them restart in the box, so that the network spends its
    capacity where the closed loop goes.

    Attributes:
        rate: The peak learning rate, which falls along a cosine to the last round.
        rounds: The length of that schedule.
    """

    rate: Scalar
    rounds: Count

    anchors: ClassVar[bool] = False

    def memory(self, basis: Critic, unknowns: int) -> float:
        return 8.0 * basis.count * (int(self.rounds) + 10)

    def long_window(self, basis: Critic) -> float:
        return 0.8

    def init(
        self, basis: Critic, critic: Parameters, states: Array
    ) -> tuple[Parameters, _Progress]:
        critic = recast(critic, np.float32)
        return critic, _Progress(
            states, soap_state(critic), jax.random.PRNGKey(basis.training[1]), np.array(0)
        )

    def starts(self, progress: _Progress) -> Array:
        return progress.states

    def resumed(self, basis: Critic) -> Self:
        return type(self)(np.array(5e-4), np.array(max((basis.training[0] or ROUNDS) // 4, 1)))

    def step(
        self,
        basis: Critic,
        equations: Equations,
        previous: Parameters,
        viscosity: Scalar,
        progress: PyTree,
    ) -> tuple[Parameters, _Progress]:
        rows, constraints, previous = jax.lax.stop_gradient((*equations[:2], previous))
        key, *keys = jax.random.split(progress.key, 5)
        rate = self.rate * scheduled_rate(progress.rounds, self.rounds)

        def part(nodes: slice, target: Array) -> Rows:
            directions = None if rows.directions is None else rows.directions[:, nodes]
            return Rows(rows.points[:, nodes], rows.weights[:, nodes], target, directions)

        frozen = jax.vmap(lambda row: row.residual(basis, previous))(
            part(slice(-1, None), rows.target)
        )
        sizes = jnp.full(len(frozen), basis.scale)
        if basis.peak is not None:  # Misses count for more near the goal, where the value is flat.
            sizes = jnp.sqrt(basis.scale * jnp.abs(frozen + basis.level)) + _FLOOR * basis.scale
        groups = [(part(slice(-1), -frozen), sizes)]
        groups += [(g.batch, jnp.full(len(g.target), basis.scale)) for g in constraints]

        def loss(critic: Parameters, draws: Array) -> Array:
            def misses(group: tuple[Rows, Array]) -> Array:
                batch, size = jax.tree.map(lambda leaf: leaf[draws % len(leaf)], group)
                return jax.vmap(lambda row: row.residual(basis, critic))(batch) / size

            # Beyond a small miss the loss is linear, so that kinks do not outweigh the rest.
            return jnp.mean(optax.huber_loss(jnp.concatenate([*map(misses, groups)]), delta=_HUBER))

        draws = jax.random.randint(keys[0], (_STEPS, _BATCH), 0, 2**30)
        critic, moments = descend(loss, previous, progress.moments, draws, rate)

        index, each = np.arange(len(progress.states)), len(rows.target) // len(progress.states)
        ends = rows.points[each * index + index % each, -1]
        # Paths soon collapse on a slow manifold, and the policy needs the slope across it.
        jolts = _JOLT * basis.domain.radius[None, :] * jax.random.normal(keys[3], ends.shape)
        ends = jax.vmap(basis.domain.wrap)(ends + jolts)
        fresh = jax.vmap(basis.domain.at)(jax.random.uniform(keys[1], ends.shape))
        astray = jnp.abs(jax.vmap(basis.domain.normalise)(ends)).max(axis=1) > _FARTHEST
        restart = astray | (jax.random.uniform(keys[2], astray.shape) < _RESTARTS)
        states = jnp.where(restart[:, None], fresh, ends)
        return critic, _Progress(states, moments, key, progress.rounds + 1)
