"""Filling in a method's settings for one critic on one domain."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.flow.solvers import is_implicit
from ipijax.interfaces.fitter import Fitter
from ipijax.interfaces.method import Method
from ipijax.interfaces.plan import Plan
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.search.memory import require_memory
from ipijax.search.schemes import Counts, Scheme, scheme_of
from ipijax.search.survey import Survey
from ipijax.sources.followed import Behaviour
from ipijax.tracing.arrays import Points, points_in
from ipijax.tracing.checks import constant, is_traced
from ipijax.tracing.types import Array

# In units of the time scale. Short windows make least squares exact to about nine digits.
_SHORT_WINDOW = 0.02
_RECIPE_ROUNDS = 30


def planned(
    plant: Plant,
    method: Method,
    scales: Survey,
    domain: Box | None,
    optimise: bool = True,
    scheme: Scheme | None = None,
    ridge: float | None = None,
) -> Method:
    """The method with its critic placed on the domain, if one is given, and all else chosen."""
    n, m = plant.states.size, plant.actions.size
    scheme = scheme or scheme_of(method.basis, method, scales)
    chosen, ridge = method.unset, ridge if method.ridge is None else method.ridge
    time_scale = scales.units.time if method.time_scale is None else method.time_scale
    method = dataclasses.replace(method, time_scale=time_scale, ridge=ridge)
    method = method.complete(plant, scales.action_range)
    degrees = method.action_degrees(m)
    if domain:
        method = dataclasses.replace(method, basis=method.basis.place(domain, len(degrees) > 1))
    method = scheme.adapt(plant, method, scales, optimise)
    critic, fitter = method.basis, scheme.fitter(method, scales)
    require_memory(fitter.memory(critic, critic.count), 0, critic.count * len(degrees))
    mask = critic.active(degrees)
    unknowns = critic.count * len(degrees) if mask is None else int(mask.sum())
    method = _with_stepping(method, scales, fitter)
    if plant.sampling and not fitter.long_window(critic) and scheme.source.evaluates:
        method = dataclasses.replace(method, window=constant(plant.sampling.time))

    state_counts, action_counts = _split(method, n, m)
    each = math.prod(action_counts or method.trial_actions(scales.action_range, 1).shape[1:2])
    state_counts = state_counts or scheme.samples(critic, -(-unknowns // each))
    windows = each * int(np.prod(state_counts, dtype=object))
    nodes = 2 if method.stepping.trapezoid else method.steps + 1
    rows = 32.0 * windows * nodes * (n + m + len(degrees))
    require_memory(fitter.memory(critic, unknowns) + rows, windows, unknowns)

    starts, source = scheme.starts(critic, state_counts), scheme.source
    if plant.ending is not None and starts.grid is None and not scheme.at_knots:
        starts = Points(_some_at_the_end(plant, starts.states, scales.goal.state))
    if not method.on_policy:
        source = Behaviour(_actions(method, scales.action_range, len(starts.states), action_counts))
    anchors, box = getattr(method, "anchors", None), critic.domain
    plan = Plan(
        domain=scheme.domain(critic),
        action_range=scales.action_range,
        starts=starts,
        anchors=None if anchors is None else points_in(box.low, box.high, anchors),
        units=scales.units._replace(time=time_scale),
        goal=scales.goal,
        source=source,
        fitter=fitter,
        stride=np.array(scheme.stride) if scheme.stride and not method.recipe else None,
        rounds=np.array(_RECIPE_ROUNDS if method.recipe else scheme.rounds),
        stiff=(scales.stiff and not method.recipe) or is_implicit(method.integrator),
        slow_time=scales.slow_time,
        two_speed=scales.two_speed,
        modes=scales.modes,
        barrier=scales.barrier,
        extensions=plant.extensions,
        sampling=plant.sampling,
        chosen=chosen,
    )
    samples = None if scheme.at_knots else method.samples or state_counts
    return dataclasses.replace(
        method, plan=plan, samples=samples, ridge=getattr(fitter, "ridge", None)
    )


def _some_at_the_end(plant: Plant, starts: Array, end: Array) -> Array:
    """Short windows seldom reach the end, so every eighth starts there."""
    axes = np.arange(len(end)) >= (len(end) - 1 if plant.timed else 0)
    return jnp.where(
        (np.arange(len(starts)) % 8 == 0)[:, None] & axes[None, :], end[None, :], starts
    )


def _with_stepping(method: Method, scales: Survey, fitter: Fitter) -> Method:
    long = fitter.long_window(method.basis)
    if long and method.model_free:  # The action's effect is learned to first order in the window.
        long /= 8
    window, length = method.window, long or 8 * _SHORT_WINDOW
    if window is None:
        length = long * max(1, scales.stiffness / 4) if long else _SHORT_WINDOW
        window = length * method.time_scale
    elif not is_traced((window, scales)):
        length = float(window / scales.units.time)
    pairs = math.ceil(length / (long / 2 if long else 2 * _SHORT_WINDOW) - 1e-9)
    steps = method.steps or 2 * min(pairs, 4 if long else 32)
    integrator = method.integrator or ("rodas3" if length > steps and not method.recipe else "rk4")
    return dataclasses.replace(method, window=window, steps=steps, integrator=integrator)


def _split(method: Method, n: int, m: int) -> tuple[Counts | None, tuple[int, ...]]:
    """The counts of starting states, and those of starting actions if they form a grid."""
    samples = method.samples
    if not isinstance(samples, tuple):
        return samples, ()
    if len(samples) not in ((n,) if method.on_policy else (n, n + m)):
        raise ValueError(
            f"samples has {len(samples)} entries for {n} states and {m} actions. Give one number, "
            "or a count for each state and, for an off-policy method, optionally for each action."
        )
    return samples[:n], samples[n:]


def _actions(method: Method, action_range: Box, states: int, counts: tuple[int, ...]) -> Array:
    if counts and getattr(method, "actions", None) is None:
        actions = points_in(action_range.low, action_range.high, counts).states[None]
    else:
        actions = method.trial_actions(action_range, states)
    broadcast = jnp.broadcast_to if isinstance(actions, jax.Array) else np.broadcast_to
    return broadcast(actions, (states, *actions.shape[1:]))
