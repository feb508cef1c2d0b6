"""The scale of a network, and the windows on which it learns."""

import dataclasses
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from ipijax.critics import Critic
from ipijax.critics.boundary import Boundary
from ipijax.interfaces.method import Method
from ipijax.problem.modes import Modes, may_reduce, slow_modes
from ipijax.problem.plant import Plant
from ipijax.problem.regulator import Regulator
from ipijax.search.survey import Survey, rates
from ipijax.tracing.arrays import scatter
from ipijax.tracing.checks import constant, is_traced
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Action,
    Array,
    Scalar,
)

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
    coupling: Array
    feedback: Array
    cost: Array


def sized(critic: Critic, plant: Plant, scales: Survey, optimise: bool, is_value: bool) -> Critic:
    """The critic with outputs of the value's size, and what is known where the policy must rest."""
    rate, goal, best = constant((plant.discount_rate, scales.goal, scales.best_reward))
    peaks = is_value and not is_traced(scales) and np.isfinite(best) and (optimise or rate == 0)
    level = best / rate if peaks and rate > 0 else scales.level * is_value
    regulator = scales.regulator
    curvature = regulator.cost if peaks and regulator and regulator.exists else None
    known = Boundary.at(goal, plant)._replace(
        level=level, peaks=np.array(bool(peaks)), curvature=curvature
    )
    return critic.sized(scales.units.reward / jnp.maximum(rate, 0.1 / scales.units.time), known)


def with_modes(plant: Plant, scales: Survey) -> Survey:
    """The scales with the plant's slow modes, if a few of them are all that matters."""
    regulator = scales.regulator
    if not (regulator and regulator.exists and may_reduce(plant)):
        return scales
    linear = jax.device_get(linearised(plant, regulator))
    settling = _settling(plant, linear)
    modes = slow_modes(plant.states, regulator.state, linear.drift, regulator.cost, settling)
    if modes.basis is None:
        return scales
    # Even draws from the box are rough, and every entry of a rough state moves fast.
    return scales._replace(modes=modes, slow_time=np.array(max(scales.slow_time, settling)))


def _settling(plant: Plant, linear: _Linearised) -> Scalar:
    """The slowest time constant of LQR's loop, under the discount."""
    n = plant.own
    drift, feedback = (np.asarray(matrix)[:n, :n] for matrix in (linear.drift, linear.feedback))
    growth = np.linalg.eigvals(drift - feedback).real.max()
    if plant.sampling is not None:
        period = float(constant(plant.sampling.time))
        step = scipy.linalg.expm(period * np.block([[drift, -feedback], [np.zeros((n, 2 * n))]]))
        growth = np.log(np.abs(np.linalg.eigvals(step[:n, :n] + step[:n, n:])).max()) / period
    return 1 / (constant(plant.discount_rate) - growth)


@compiled_with(light=True)
def _fastest_time(plant: Plant, modes: Modes, action: Action) -> Scalar:
    """That of the plant in its slow modes."""
    shares = scatter(64, plant.states.size)
    states = jax.vmap(lambda s: modes.project(plant.states.at(modes.spread(s))))(shares)
    return 1 / rates(modes.reduce(plant), states, jnp.tile(action, (len(states), 1)))[0]


def for_optimised_windows(plant: Plant, method: Method, scales: Survey) -> Method:
    """The method with windows for the trajectory optimiser, and its network scaled to them."""
    steps, time = method.steps or _STEPS, scales.units.time
    if scales.modes.basis is not None:
        time = np.asarray(_fastest_time(plant, scales.modes, scales.goal.action))
    linear = linearised(*constant((plant, scales.regulator)))
    settling, longest = scales.slow_time, time / 4
    if not is_traced((scales, linear)) and scales.regulator.exists:  # type: ignore[union-attr]
        settling, feedback = _settling(plant, linear), np.asarray(linear.feedback)
        # A held action cannot stand in for a feedback that is faster than its step.
        longest = 1 / (np.abs(np.linalg.eigvals(feedback)).max() + 1e-300)
    elif scales.two_speed:
        longest = np.inf * time
    xp: ModuleType = jnp if is_traced((settling, longest, time)) else np
    step = xp.maximum(xp.minimum(_WINDOW * settling / _STEPS, longest), _SHORTEST * time)
    step = step if method.window is None else method.window / steps
    implicit = (
        not is_traced(step) and step > (_IMPLICIT if method.window is None else _STABLE) * time
    )
    integrator = method.integrator or ("rodas3" if implicit else "rk4")
    if integrator == "rk4" and method.window is None:
        step = xp.minimum(step, _STABLE * time)
    if plant.sampling and not is_traced((step, plant.sampling)):  # Never a longer one than need be.
        step = np.asarray(plant.sampling.nearest(step))
    # The value of a typical start is about its cost over two time constants.
    cost = jnp.where(linear.cost > 0, linear.cost, scales.units.reward)
    network = dataclasses.replace(
        method.basis, scale=2 * cost * settling, heads=_HEADS, modes=scales.modes
    )
    window = np.array(steps) * step if method.window is None else method.window
    return dataclasses.replace(
        method, basis=network, window=window, steps=steps, integrator=integrator
    )


@compiled_with(light=True)
def linearised(plant: Plant, regulator: Regulator) -> _Linearised:
    goal = regulator.state, regulator.action
    drift, coupling = jax.jacfwd(lambda x, u: plant.dynamics(x, u), (0, 1))(*goal)
    states = jax.vmap(plant.states.at)(scatter(256, plant.states.size))

    def lost(x: Array) -> Scalar:
        local = regulator.near(x)
        return jnp.abs(plant.reward(local.state, local.action) - plant.reward(x, local.action))

    cost = jnp.nanmean(jax.vmap(lost)(states))
    return _Linearised(drift, coupling, coupling @ regulator.gain, cost)
