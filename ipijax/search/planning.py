"""Filling in a method's settings for one basis on one domain."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..arrays import Points, lattice, scatter
from ..bases import Basis, Grid, Network, Splines
from ..checks import is_traced
from ..fitters.collocation import Collocation, MonotoneCollocation
from ..fitters.descent import ROUNDS, Descent
from ..fitters.least_squares import LeastSquares
from ..fitters.regression import FARTHEST, Regression
from ..fitters.rows import Fitter
from ..fitters.sweeps import Sweeps
from ..methods.base import Method, OffPolicy
from ..methods.plan import Plan
from ..problem.box import Box
from ..problem.plant import Plant
from ..sources.base import Source
from ..sources.followed import Behaviour, OnPolicy
from ..sources.look_ahead import LookAhead
from ..sources.optimised import Optimised, rows_in_window
from .memory import require_memory
from .survey import Survey
from .training import for_optimised_windows, scaled

# In units of the time scale. Short windows make least squares exact to about nine digits.
_SHORT_WINDOW = 0.02
_STRIDE = 0.1
_DESCENT_RATE, _REGRESSION_RATE = 6e-3, 1e-2
# The least rounds on a first grid, and sweeps in each. A better choice spreads by one window in a
# round and a value by one in a sweep, so both counts grow with the nodes on an axis.
_GRID_ROUNDS, _SWEEPS = 60, 40
_DESCENT_SAMPLES, _OPTIMISED_WINDOWS = 2048, 384
#: The rounds in which a network first learns from optimised windows.
FIRST_ROUNDS = 280


def planned(
    plant: Plant,
    method: Method,
    scales: Survey,
    domain: Box | None,
    optimise: bool = True,
    monotone: bool = False,
    ridge: float | None = None,
) -> Method:
    """The method with its basis placed on the domain, if one is given, and all else chosen."""
    n, m = plant.states.size, plant.actions.size
    chosen, ridge = method.unset, ridge if method.ridge is None else method.ridge
    time_scale = scales.units.time if method.time_scale is None else method.time_scale
    method = dataclasses.replace(method, time_scale=time_scale, ridge=ridge).complete(
        plant, scales.usual
    )
    degrees = method.action_degrees(m)
    basis = method.basis.place(domain, len(degrees) > 1) if domain else method.basis
    domain = basis.domain
    if isinstance(basis, Network):
        basis = scaled(basis, plant, scales, optimise, method.leads_with_value)
        if optimises_windows(method, scales.regulator):
            method = for_optimised_windows(plant, dataclasses.replace(method, basis=basis), scales)
            basis = method.basis
    fitter = MonotoneCollocation() if monotone else _fitter(method, basis, scales)
    direct, guided = isinstance(fitter, LeastSquares), isinstance(fitter, Regression)
    require_memory(fitter.memory(basis, basis.count), 0, basis.count * len(degrees))
    mask = basis.active(degrees)
    unknowns = basis.count * len(degrees) if mask is None else int(mask.sum())
    method = _with_stepping(dataclasses.replace(method, basis=basis), scales, fitter)

    state_counts, action_counts = _split(method, n, m)
    each = math.prod(action_counts)
    if isinstance(method, OffPolicy) and not action_counts:
        each = method.trial_actions(scales.usual, 1).shape[1]
    on_knots = isinstance(fitter, Collocation | Sweeps)
    if on_knots:
        state_counts = basis.count
    elif state_counts is None:
        enough = max(256, 4 * basis.count, 6 * unknowns // each)
        state_counts = enough if direct else _OPTIMISED_WINDOWS if guided else _DESCENT_SAMPLES
    windows = each * int(np.prod(state_counts, dtype=object))
    nodes = 2 if method.stepping.trapezoid else method.steps + 1
    rows = 32.0 * windows * nodes * (n + m + len(degrees))
    require_memory(fitter.memory(basis, unknowns) + rows, windows, unknowns)

    starts = Points(lattice(basis.knots)) if on_knots else _points(domain, state_counts)
    if guided:  # The policy is first lost at corners, which even draws all but never come near.
        starts = Points(domain.at(np.round(scatter(len(starts.states), n))))
    anchors = getattr(method, "anchors", None)
    stiff = not method.recipe and scales.stiff
    plan = Plan(
        domain=_widened(domain, FARTHEST) if guided else domain,
        usual=scales.usual,
        starts=starts,
        actions=_actions(method, scales.usual, len(starts.states), action_counts),
        anchors=None if anchors is None else _points(domain, anchors),
        units=scales.units._replace(time=time_scale),
        goal=scales.goal,
        source=_source(method, fitter),
        fitter=fitter,
        stride=np.array(_STRIDE) if direct and not method.recipe else None,
        start=None,
        inertia=np.zeros(()),
        decay=np.array(0.5),
        rounds=np.array(30 if method.recipe else 150 if direct else 60),
        stiff=stiff or method.integrator == "rodas3",
        slow_time=scales.slow_time,
        two_speed=scales.two_speed,
        chosen=chosen,
    )
    samples = None if on_knots else method.samples or state_counts
    return dataclasses.replace(
        method, plan=plan, samples=samples, ridge=getattr(fitter, "ridge", None)
    )


def _source(method: Method, fitter: Fitter) -> Source:
    if isinstance(method, OffPolicy):
        return Behaviour()
    if isinstance(fitter, Regression):
        return Optimised()
    return LookAhead() if isinstance(fitter, Sweeps) else OnPolicy()


def _fitter(method: Method, basis: Basis, scales: Survey) -> Fitter:
    if isinstance(basis, Grid) and collocates(method):
        level = np.zeros(()) if scales.regulator is None else scales.regulator.level
        rounds, sweeps = max(_GRID_ROUNDS, 3 * max(basis.shape) // 4), max(basis.shape) // 8
        return Sweeps(np.array(rounds), np.array(max(sweeps, _SWEEPS)), level)
    if isinstance(basis, Network) and optimises_windows(method, scales.regulator):
        rows = int(np.prod(method.samples or _OPTIMISED_WINDOWS)) * rows_in_window(method.steps)
        return Regression(
            np.array(_REGRESSION_RATE),
            np.array(basis.rounds or FIRST_ROUNDS),
            (rows, scales.usual.size),
        )
    if isinstance(basis, Network):
        return Descent(np.array(_DESCENT_RATE), np.array(basis.rounds or ROUNDS))
    if isinstance(basis, Splines) and collocates(method):
        return Collocation()
    return LeastSquares(basis.ridge if method.ridge is None else method.ridge)


def optimises_windows(method: Method, regulator: Any) -> bool:
    """Whether a network learns from optimised windows. There is a regulator only in a solve."""
    return regulator is not None and not isinstance(method, OffPolicy)


def _widened(box: Box, factor: float) -> Box:
    reach = box.radius * np.where(box.periodic, 0, factor - 1)
    return Box(box.low - reach, box.high + reach, box.periodic)


def collocates(method: Method) -> bool:
    """Whether a local basis is fitted at its knots, by on-policy windows that start there."""
    return not isinstance(method, OffPolicy) and method.samples is None and method.ridge is None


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
