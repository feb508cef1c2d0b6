"""Faults in the problem itself, found by probing its functions inside the boxes."""

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.problem.box import Box
from ipijax.problem.ending import Ending
from ipijax.problem.penalties import QuadraticPenalty
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import numbers, scatter
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.ranges import in_words
from ipijax.tracing.types import (
    Array,
    Flag,
)
from ipijax.verdict.result import MESSAGES, Code


def first_fault(*pairs: tuple[Flag | np.bool_, Code]) -> Array:
    """The code of the first condition that holds, or success."""
    return jnp.select([held for held, _ in pairs], [int(code) for _, code in pairs], 0)


def refuse_faults(plant: Plant, action_range: Box, needs_affine: bool) -> None:
    """Raise for any fault that `inspect` finds."""
    code, x, u = jax.device_get(inspect(plant, action_range, needs_affine))
    if code != Code.SUCCESS:
        located = code in (
            Code.DYNAMICS_NOT_FINITE,
            Code.REWARD_NOT_FINITE,
            Code.CONDITION_NOT_FINITE,
        )
        state = numbers(x[: plant.own]) + in_words(plant.parameters, x[plant.own :])
        place = f" One such point is x = {state}, u = {numbers(u)}." * located
        raise ValueError(MESSAGES[Code(int(code))] + place)


@compiled_with("needs_affine", light=True)
def inspect(plant: Plant, action_range: Box, needs_affine: bool) -> tuple[Array, Array, Array]:
    """A code, and a state and an action at which a function is not finite, if there are any."""
    n, m = plant.states.size, plant.actions.size
    shares = scatter(512, n + 2 * m, seed=2)
    x = jax.vmap(plant.states.at)(shares[:, :n])
    u, other = (
        jax.vmap(lambda s: plant.limit(action_range.at(s)))(s) for s in np.hsplit(shares[:, n:], 2)
    )
    bad_reward = ~jnp.isfinite(jax.vmap(plant.reward)(x, u))
    bad_dynamics, bent = jnp.zeros(len(x), bool), jnp.array(False)
    model = plant.dynamics or plant.coupling
    if model is not None:
        f = jax.vmap(model)
        bad_dynamics = ~jnp.isfinite(f(x, u)).all(axis=1)
        if needs_affine:
            bend = 0.3 * f(x, u) + 0.7 * f(x, other) - f(x, 0.3 * u + 0.7 * other)
            bent = jnp.any(jnp.abs(bend).max(0) > 1e-9 * jnp.abs(f(x, u)).max(0))
    bad_condition, empty = jnp.zeros(len(x), bool), jnp.array(False)
    ending = plant.ending or Ending(None, None, None)
    for term in filter(None, (plant.constraints, ending.target, ending.reward)):
        bad_condition |= ~jnp.isfinite(jax.vmap(term)(x).reshape(len(x), -1)).all(axis=1)
    if ending.target is not None:
        empty = jnp.greater(ending.target(ending.inside(plant.states)), 0) | jnp.all(
            jax.vmap(ending.target)(x) <= 0
        )
    code = first_fault(
        (~_well_formed(plant), Code.MALFORMED),
        (bad_dynamics.any(), Code.DYNAMICS_NOT_FINITE),
        (bad_reward.any(), Code.REWARD_NOT_FINITE),
        (bad_condition.any(), Code.CONDITION_NOT_FINITE),
        (bent, Code.NOT_AFFINE),
        (empty, Code.UNREACHED),
    )
    where = jnp.argmax(4 * bad_dynamics + 2 * bad_reward + bad_condition)
    return code, x[where], u[where]


def _well_formed(plant: Plant) -> Array:
    """What the constructors check, for numbers that were traced when they ran."""
    valid = (plant.discount_rate >= 0) & jnp.isfinite(plant.states.radius).all()
    for box in (plant.states, plant.actions):
        valid &= jnp.all(box.low < box.high)
    if plant.penalty is None:
        return valid
    weight = plant.penalty.weight
    if weight.ndim < 2:
        return valid & jnp.all(weight > 0)
    if isinstance(plant.penalty, QuadraticPenalty):
        return valid & jnp.isfinite(jnp.linalg.cholesky(weight)).all()
    return valid & jnp.all(jnp.sign(weight) == jnp.eye(len(weight)))
