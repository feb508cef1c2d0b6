"""A policy in closed loop with every member of an ensemble, each with its delay and its lags."""

import dataclasses
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.core.slopes import Loop
from ipijax.critics.improvement.regulated import Regulated
from ipijax.flow.delay import delayed
from ipijax.flow.field import held_step
from ipijax.models.equations import TIMING, Equations, sensed
from ipijax.models.late import Anticipating, Corrected
from ipijax.models.model import Model
from ipijax.problem.plant import Plant
from ipijax.problem.regulator import Regulator
from ipijax.search.training import linearised
from ipijax.tracing.arrays import scatter
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import Array, Count, Matrix, Policy, Scalar, State, States, Value
from ipijax.verdict.bench import Bench

_STARTS = 40
# A run lasts this many times as long as the slowest start takes to come within so many half-widths
# of its end, and is watched for its last quarter.
_PATIENCE, _ARRIVED, _LAST_SHARE = 4, 0.02, 0.25
# Steps in the plant's time scale, and in the quickest time constant of its feedback.
_IN_A_TIME_SCALE, _IN_A_FEEDBACK = 8, 4
_FEWEST_STEPS, _MOST_STEPS, _RING = 400, 20_000, 256


def regulator_of(loop: Loop) -> Regulator:
    return cast(Regulated, loop.policy).regulator


class Runs(NamedTuple):
    """For each model and start. Distances are in half-widths of the box.

    Attributes:
        returns: What the readings earn.
        last: The mean reward over the last part of the run.
        moving: How far the state strays in that part.
        farthest: Its greatest distance from the middle of the box.
    """

    returns: Array
    last: Array
    moving: Array
    farthest: Array


@dataclasses.dataclass
class Trials:
    """The common starts and steps. ``loop`` is the one that was designed on the model."""

    model: Model
    loop: Loop
    starts: States
    step: Scalar
    steps: Count
    coupling: Matrix

    @classmethod
    def of(cls, model: Model, loop: Loop, bench: Bench) -> Self:
        paths, time = jax.device_get(bench.follow(loop.policy)), float(bench.units.time)
        arrivals = np.asarray(paths.arrival_times(bench.plant.states, time, _ARRIVED))
        arrival = (
            arrivals[paths.settled].max() if paths.settled.any() else loop.duration / _PATIENCE
        )
        late = max(model.delay, 0) + model.lag.max()
        duration = _PATIENCE * (max(float(arrival), time) + 4 * late)
        linear = jax.device_get(linearised(bench.plant, regulator_of(loop)))
        rate = np.abs(np.linalg.eigvals(np.nan_to_num(linear.feedback))).max()
        wanted = duration * max(
            _IN_A_TIME_SCALE / time * (not loop.two_speed), _IN_A_FEEDBACK * rate
        )
        longest = np.max(model.full.with_weights(model.members).delay)
        step = max(duration / np.clip(wanted, _FEWEST_STEPS, _MOST_STEPS), longest / (_RING - 2))
        starts = np.delete(paths.states[0], slice(_STARTS, bench.count), axis=0)
        return cls(
            model, loop, starts, np.array(step), np.array(int(duration / step)), linear.coupling
        )

    def anticipating(self, share: float) -> Anticipating:
        """The designed policy, looking ahead by this share of the model's delay and lags."""
        lead, regulator = (
            share * (max(self.model.delay, 0) + self.model.lag),
            regulator_of(self.loop),
        )
        slope = regulator.gain @ (lead[:, None] * np.nan_to_num(self.coupling))
        relaxation = np.linalg.pinv(np.eye(len(slope)) * (2 - regulator.exists) + slope)
        return Anticipating(self.loop.policy, self.loop.plant, lead, relaxation)

    def run(self, policy: Policy) -> Runs:
        """On the model with no delay or lag, on the model with them, and then on each member."""
        like = self.model.full.weights
        prompt = like.flat() * (1 - like.filled(**TIMING))
        weights = np.vstack([prompt, like.flat(), self.model.members])
        return self._run(policy, weights, np.tile(self.starts, (len(weights), 1, 1)))

    def corrected(self, policy: Policy, value: Value) -> Corrected:
        """The policy's value on the model with its delay and lags, from the designed value."""
        box, rows = self.loop.plant.states, len(self.model.members) + 2
        starts = box.at(scatter(rows * len(self.starts), box.size, seed=7))
        weights = np.tile(self.model.full.weights.flat(), (rows, 1))
        runs = self._run(policy, weights, starts.reshape(rows, -1, box.size))
        return Corrected.fitted(value, box, starts, runs.returns.ravel())

    def _run(self, policy: Policy, weights: Array, starts: Array) -> Runs:
        loop = self.loop
        inputs = loop.plant, policy, self.model.full, weights, starts, self.step, self.steps
        return jax.device_get(_run(*inputs, stiff=loop.stiff or loop.two_speed))


class _Run(NamedTuple):
    x: State
    reading: State
    asked: jax.Array
    mark: State
    found: Runs


@compiled_with("stiff")
def _run(
    plant: Plant,
    policy: Policy,
    equations: Equations,
    weights: Array,
    starts: Array,
    h: Scalar,
    steps: Count,
    stiff: bool,
) -> Runs:
    box, watched = plant.states, jnp.floor((1 - _LAST_SHARE) * steps)

    def one(own: Array, start: State) -> Runs:
        member = equations.with_weights(own)
        moving, lags = dataclasses.replace(plant, dynamics=member), jnp.maximum(member.lags, 0)

        def advance(k: Count, now: _Run) -> _Run:
            u = plant.limit(policy(now.reading))
            asked, acting = delayed(now.asked, k, u, member.delay / h)
            x = held_step(moving, now.x, acting, h, stiff).end
            reading, last, found = sensed(now.reading, now.x, x, h, lags), k >= watched, now.found
            reward = plant.reward((now.reading + reading) / 2, u)
            found = Runs(
                found.returns + h * reward * jnp.exp(-plant.discount_rate * h * (k + 0.5)),
                found.last + jnp.where(last, reward / (steps - watched), 0),
                jnp.where(last, jnp.maximum(found.moving, box.distance(x, now.mark)), 0),
                jnp.maximum(found.farthest, box.distance(x)),
            )
            return _Run(x, reading, asked, jnp.where(last, now.mark, x), found)

        ring, nothing = jnp.zeros((_RING, plant.actions.size)), Runs._make(jnp.zeros(4))
        found = jax.lax.fori_loop(0, steps, advance, _Run(start, start, ring, start, nothing)).found
        rate = plant.discount_rate
        later = jnp.where(rate > 0, found.last * jnp.exp(-rate * h * steps) / rate, 0)
        return found._replace(returns=found.returns + later)

    return jax.vmap(jax.vmap(one, (None, 0)))(weights, starts)
