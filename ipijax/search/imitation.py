"""A small network that imitates a policy, on the states that its own closed loop visits.

That is DAgger: Ross, Gordon and Bagnell (2011), https://arxiv.org/abs/1011.0686.
"""

import dataclasses
from collections.abc import Iterator
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.critics import Network
from ipijax.critics.improvement.regulated import WIDE_HANDOVER, Regulated, regulated
from ipijax.fitters.soap import descend, scheduled_rate, soap_state
from ipijax.problem.box import Box
from ipijax.tracing.arrays import chunked_map, clip, scatter
from ipijax.tracing.checks import recast
from ipijax.tracing.compiler import compiled
from ipijax.tracing.types import Action, Array, Parameters, Policy, Scalar, State, States
from ipijax.verdict.substitute import MOST_LOSS, Trial

_STAGES, _ROUNDS, _STEPS, _BATCH, _RATE = 4, 60, 80, 512, 8e-3
# In each stage: states from the whole box, and from paths, which are jolted by so many half-widths.
_SPREAD, _VISITED, _JOLTS = 2**14, 3 * 2**14, np.array([0.0, 0.003, 0.01, 0.04])
# The loss is the absolute miss, so that a switch stays sharp, rounded off below this share of the
# action range.
_ROUNDING = 0.01
# Weights are whole numbers up to this, and so take two bytes in memory and about four in C.
_LEVELS = 2047


class _Rounded(eqx.Module):
    """A linear layer whose weights are whole multiples of a step."""

    weight: Array
    bias: Array
    step: Scalar

    @staticmethod
    def of(layer: eqx.nn.Linear) -> "_Rounded":
        weight, bias = (np.asarray(part, float) for part in (layer.weight, layer.bias))
        step = max(np.abs(weight).max(), np.abs(bias).max()) / _LEVELS
        return _Rounded(np.round(weight / step) + 0, np.round(bias / step) + 0, np.array(step))

    def __call__(self, inputs: Array) -> Array:
        return self.step * (self.weight @ inputs + self.bias)


class _Actor(eqx.Module):
    network: Network
    weights: Parameters
    centre: Action
    limits: Box

    def __call__(self, x: State) -> Action:
        u = self.centre + self.network.apply(self.weights, x)
        return clip(u, self.limits.low, self.limits.high)


@dataclasses.dataclass
class Imitation:
    """Makes small policies for a trial. Each hands over to LQR near the goal."""

    trial: Trial

    @property
    def _original(self) -> Regulated:
        return cast(Regulated, self.trial.original)

    def count(self, width: int) -> int:
        return self._network(width).count

    def blank(self, width: int) -> Regulated:
        """A policy that takes as much space as a trained one."""
        network = self._network(width)
        return self._policy(network, network.init(self.trial.bench.action_range.size))

    def candidates(self, width: int | None) -> Iterator[Regulated]:
        """LQR if it will do, and then a network of this width, as often as it gets better."""
        trial, bench, lqr = self.trial, self.trial.bench, self._original.alone()
        if lqr.regulator.exists and trial.loss(lqr) < MOST_LOSS / 4:
            yield lqr
        if width is None:
            return
        network, generator = self._network(width), np.random.default_rng(0)
        weights = recast(network.init(bench.action_range.size), np.float32)
        acting, least, states = self._original, np.inf, np.zeros((0, bench.plant.states.size))
        for stage in range(_STAGES):
            # Half are kept from the last stage, so that the shapes and their program stay the same.
            new = self._states(acting, stage, generator)
            states = np.vstack([generator.permutation(states)[: len(new)] if stage else new, new])
            draws = generator.integers(0, len(states), (_ROUNDS, _STEPS, _BATCH), np.int32)
            lessons = _lessons(self._original, network, bench.action_range, states)
            weights = _trained(network, weights, *lessons, draws, np.array(_RATE / (1 + stage)))
            acting, loss = self._best_handover(self._policy(network, weights))
            if loss < least and (loss < MOST_LOSS / 4 or stage > 0):
                least = loss
                yield acting

    def _network(self, width: int) -> Network:
        box, region = self.trial.bench.plant.states, self._original.region
        known = np.isfinite(region.radius)
        ends = np.where(known, region.low, box.low), np.where(known, region.high, box.high)
        network = Network(width).place(Box(*ends, box.periodic))
        return network.as_actor(self.trial.bench.action_range.radius)

    def _policy(self, network: Network, weights: Parameters) -> Regulated:
        bench, layers = self.trial.bench, tuple(map(_Rounded.of, weights))
        actor = _Actor(network, layers, bench.action_range.centre, bench.plant.actions)
        return jax.device_get(regulated(actor, self._original.regulator, network.domain))

    def _best_handover(self, policy: Regulated) -> tuple[Regulated, float]:
        regulator = policy.regulator
        widest = np.minimum(WIDE_HANDOVER, regulator.reach) * regulator.exists
        radii = {float(policy.radius), float(widest), float(widest) / 4}
        options = [dataclasses.replace(policy, radius=np.array(radius)) for radius in sorted(radii)]
        losses = np.nan_to_num([self.trial.loss(option) for option in options], nan=np.inf)
        return options[np.argmin(losses)], losses.min()

    def _states(self, acting: Policy, stage: int, generator: np.random.Generator) -> States:
        bench, box = self.trial.bench, self.trial.bench.plant.states
        visited = []
        for seed in range(20 + 4 * stage, 24 + 4 * stage):
            paths = jax.device_get(bench.follow(acting, bench.starts(seed)))
            visited += [paths.states[np.asarray(bench.relevant(paths))]]
        if (edge := self.trial.safe[1]) is not None:
            paths = jax.device_get(bench.follow(self._original, edge))
            visited += [paths.states[paths.weights > 0]]
        chosen = generator.choice(np.vstack(visited), _VISITED)
        chosen += (
            generator.choice(_JOLTS, (_VISITED, 1))
            * box.radius
            * generator.normal(size=chosen.shape)
        )
        return np.vstack([box.at(scatter(_SPREAD, box.size, 20 + stage)), chosen])


@compiled
def _lessons(
    original: Regulated, network: Network, action_range: Box, states: States
) -> tuple[Array, Array, Array]:
    """The network's inputs, the actions in half-widths, and which limit each is at, if any."""
    states, limits = jax.vmap(original.region.nearest)(states), original.regulator.actions

    def lesson(x: State) -> tuple[Array, ...]:
        u, slack = original(x), 1e-6 * action_range.radius
        side = 1.0 * (u >= limits.high - slack) - (u <= limits.low + slack)
        parts = network.embed(x), action_range.normalise(u), side
        return tuple(jnp.nan_to_num(part).astype(np.float32) for part in parts)

    return chunked_map(lesson, states)


@compiled
def _trained(
    network: Network,
    weights: Parameters,
    inputs: Array,
    actions: Array,
    sides: Array,
    draws: Array,
    rate: Scalar,
) -> Parameters:
    def loss(weights: Parameters, batch: Array) -> Scalar:
        misses = jax.vmap(network.unscaled, (None, 0))(weights, inputs[batch]) - actions[batch]
        # Beyond a limit is as good as at it, and a little beyond is safer.
        misses -= 5 * _ROUNDING * sides[batch]
        return jnp.mean(
            jnp.sqrt(jnp.where(misses * sides[batch] > 0, 0, misses) ** 2 + _ROUNDING**2)
        )

    def one_round(so_far: PyTree, now: tuple[Array, Array]) -> tuple[PyTree, None]:
        scheduled = rate * scheduled_rate(now[0], np.array(_ROUNDS))
        return descend(loss, so_far[0], so_far[1], now[1], scheduled), None

    first = weights, soap_state(weights)
    return jax.lax.scan(one_round, first, (np.arange(_ROUNDS), draws))[0][0]
