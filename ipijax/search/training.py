"""The scale of a network, and the windows on which it learns."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import scatter
from ..bases import Network
from ..checks import constant, is_traced
from ..compiler import compiled_with
from ..methods.base import Method
from ..problem.plant import Plant
from .survey import Survey

_STEPS = 24
# A window spans this many of the slowest time constants of LQR's loop. Shorter ones see too little
# of a swing, and longer ones need more sweeps.
_WINDOW = 1.6
# In time scales: the shortest step worth taking, the longest explicit one that is stable, and the
# one beyond which implicit steps cost less than the shorter windows of explicit ones.
_SHORTEST, _STABLE, _IMPLICIT = 1 / 16, 1.5, 12
# One head for each way of reaching the goal that may meet at a kink.
_HEADS = 3


class _Linearised(NamedTuple):
    """LQR's loop is ẋ = (drift − feedback) δx. ``cost`` is the mean reward lost over the box."""

    drift: Array
    feedback: Array
    cost: Array


def scaled(
    network: Network, plant: Plant, scales: Survey, optimise: bool, may_pin: bool
) -> Network:
    """The network with outputs of the value's size, pinned at a goal where the policy must rest."""
    rate, goal, best = constant((plant.discount_rate, scales.goal.state, scales.best_reward))
    scale = scales.units.reward / jnp.maximum(rate, 0.1 / scales.units.time)
    pinned = may_pin and not is_traced(scales) and np.isfinite(best) and (optimise or rate == 0)
    level: Any = np.zeros(())
    root, regulator = None, scales.regulator
    if pinned and rate > 0:
        level = best / rate
    elif may_pin and regulator is not None:
        level = regulator.level
    if pinned and regulator is not None and regulator.exists:
        sizes, directions = np.linalg.eigh(regulator.cost)
        root = (np.sqrt(np.maximum(sizes, 0)) * directions).T
    pin = goal if pinned else None
    return dataclasses.replace(network, scale=scale, level=level, pin=pin, root=root, heads=1)


def for_optimised_windows(plant: Plant, method: Method, scales: Survey) -> Method:
    """The method with windows for the trajectory optimiser, and its network scaled to them."""
    steps, time = method.steps or _STEPS, scales.units.time
    linear = _linearised(*constant((plant, scales.regulator)))
    settling, longest = scales.slow_time, time / 4
    if not is_traced((scales, linear)) and scales.regulator.exists:  # type: ignore[union-attr]
        drift, feedback = np.asarray(linear.drift), np.asarray(linear.feedback)
        settling = 1 / (
            constant(plant.discount_rate) - np.linalg.eigvals(drift - feedback).real.max()
        )
        # A held action cannot stand in for a feedback that is faster than its step.
        longest = 1 / (np.abs(np.linalg.eigvals(feedback)).max() + 1e-300)
    elif scales.two_speed:
        longest = np.inf * time
    xp: Any = jnp if is_traced((settling, longest, time)) else np
    step = xp.maximum(xp.minimum(_WINDOW * settling / _STEPS, longest), _SHORTEST * time)
    step = step if method.window is None else method.window / steps
    implicit = (
        not is_traced(step) and step > (_IMPLICIT if method.window is None else _STABLE) * time
    )
    integrator = method.integrator or ("rodas3" if implicit else "rk4")
    if integrator == "rk4" and method.window is None:
        step = xp.minimum(step, _STABLE * time)
    # The value of a typical start is about its cost over two time constants.
    cost = jnp.where(linear.cost > 0, linear.cost, scales.units.reward)
    network = dataclasses.replace(method.basis, scale=2 * cost * settling, heads=_HEADS)
    window = np.array(steps) * step if method.window is None else method.window
    return dataclasses.replace(
        method, basis=network, window=window, steps=steps, integrator=integrator
    )


@compiled_with(light=True)
def _linearised(plant: Plant, regulator: Any) -> _Linearised:
    goal = regulator.state, regulator.action
    drift, coupling = jax.jacfwd(lambda x, u: plant.dynamics(x, u), (0, 1))(*goal)
    states = jax.vmap(plant.states.at)(scatter(256, plant.states.size))
    rewards = jax.vmap(plant.reward, (0, None))(states, regulator.action)
    cost = jnp.nanmean(jnp.abs(plant.reward(*goal) - rewards))
    return _Linearised(drift, coupling @ regulator.gain, cost)
