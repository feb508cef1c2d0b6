"""Filling in a method's settings for one basis on one domain."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import lattice, scatter
from ..bases import Splines
from ..checks import is_traced
from ..fitters.collocation import Collocation
from ..fitters.least_squares import LeastSquares
from ..methods.base import Method, OffPolicy
from ..methods.plan import Plan, Points
from ..problem.box import Box
from ..problem.plant import Plant
from .memory import require_memory
from .survey import Survey

# In units of the time scale. Short windows make least squares exact to about nine digits;
# collocation needs windows that cross a few cells.
_SHORT_WINDOW = 0.02
_LONG_WINDOW = 0.4
_STIFF_RATIO = 200
_STRIDE = 0.1


def planned(plant: Plant, method: Method, scales: Survey, domain: Box) -> Method:
    """The method with its basis placed on the domain and every other setting chosen."""
    n, m = plant.states.size, plant.actions.size
    time_scale = scales.units.time if method.time_scale is None else method.time_scale
    method = dataclasses.replace(method, time_scale=time_scale).complete(plant, scales.usual)
    degrees = method.action_degrees(m)
    basis = method.basis.place(domain, for_actions=len(degrees) > 1)
    ridge = basis.ridge if method.ridge is None else method.ridge
    collocate = isinstance(basis, Splines) and not isinstance(method, OffPolicy)
    collocate = collocate and method.samples is None and method.ridge is None
    fitter = Collocation() if collocate else LeastSquares(ridge)
    require_memory(fitter.memory(basis, basis.count), 0, basis.count * len(degrees))
    mask = basis.active(degrees)
    unknowns = basis.count * len(degrees) if mask is None else int(mask.sum())
    method = _with_stepping(dataclasses.replace(method, basis=basis), scales, collocate)

    state_counts, action_counts = _split(method, n, m)
    each = 1
    if isinstance(method, OffPolicy):
        each = (
            math.prod(action_counts)
            if action_counts
            else method.trial_actions(scales.usual, 1).shape[1]
        )
    if state_counts is None:
        state_counts = basis.count if collocate else max(256, 4 * basis.count, 6 * unknowns // each)
    windows = each * (math.prod(state_counts) if isinstance(state_counts, tuple) else state_counts)
    per_window = (
        32.0 * (2 if method.stepping.trapezoid else method.steps + 1) * (n + m + len(degrees))
    )
    require_memory(fitter.memory(basis, unknowns) + windows * per_window, windows, unknowns)

    starts = Points(lattice(basis.knots)) if collocate else _points(domain, state_counts)
    anchors = getattr(method, "anchors", None)
    plan = Plan(
        domain=domain,
        usual=scales.usual,
        starts=starts,
        actions=_actions(method, scales.usual, len(starts.states), action_counts),
        anchors=None if anchors is None else _points(domain, anchors),
        units=scales.units._replace(time=time_scale),
        goal=scales.goal,
        fitter=fitter,
        stride=None if collocate or method.recipe else np.array(_STRIDE),
        start=None,
        inertia=np.zeros(()),
        decay=np.array(0.5),
        rounds=np.array(30 if method.recipe else 60 if collocate else 200),
        stiff=method.integrator == "rodas3"
        or (not method.recipe and _stiffness(scales) > _STIFF_RATIO),
    )
    if collocate:
        return dataclasses.replace(method, plan=plan)
    return dataclasses.replace(
        method, plan=plan, ridge=ridge, samples=method.samples or state_counts
    )


def _stiffness(scales: Survey) -> float:
    return 1.0 if is_traced(scales) else float(scales.slow_time / scales.units.time)


def _with_stepping(method: Method, scales: Survey, collocate: bool) -> Method:
    window, length = method.window, 8 * _SHORT_WINDOW
    if window is None:
        length = _LONG_WINDOW * max(1, _stiffness(scales) / 4) if collocate else _SHORT_WINDOW
        window = length * method.time_scale
    elif not is_traced((window, scales)):
        length = float(window / scales.units.time)
    pairs = math.ceil(length / (_LONG_WINDOW / 2 if collocate else 2 * _SHORT_WINDOW) - 1e-9)
    steps = method.steps or 2 * min(pairs, 8 if collocate else 32)
    integrator = method.integrator or ("rodas3" if length > steps and not method.recipe else "rk4")
    return dataclasses.replace(method, window=window, steps=steps, integrator=integrator)


def _split(method: Method, n: int, m: int) -> tuple[Any, tuple[int, ...]]:
    """The counts of starting states, and those of starting actions if they form a grid."""
    samples = method.samples
    if not isinstance(samples, tuple):
        return samples, ()
    if len(samples) not in ((n, n + m) if isinstance(method, OffPolicy) else (n,)):
        raise ValueError(
            f"samples has {len(samples)} entries for {n} states and {m} actions. Give one number, "
            "or a count for each state and, for an off-policy method, optionally for each action."
        )
    return samples[:n], samples[n:]


def _points(box: Box, counts: int | tuple[int, ...]) -> Points:
    if not isinstance(counts, tuple):
        return Points(box.at(scatter(counts, box.size)))
    shares = [np.linspace(0, 1, count) if count > 1 else np.array([0.5]) for count in counts]
    axes = tuple((1 - share) * box.low[k] + share * box.high[k] for k, share in enumerate(shares))
    return Points(lattice(axes), axes)


def _actions(method: Method, usual: Box, states: int, counts: tuple[int, ...]) -> Any:
    if not isinstance(method, OffPolicy):
        return None
    on_grid = counts and getattr(method, "actions", None) is None
    actions = (
        _points(usual, counts).states[None] if on_grid else method.trial_actions(usual, states)
    )
    xp: Any = jnp if isinstance(actions, jax.Array) else np
    return xp.broadcast_to(actions, (states, *actions.shape[1:]))
