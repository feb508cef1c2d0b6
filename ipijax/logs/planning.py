"""Filling in a method's settings for one basis on one set of logs."""

import dataclasses
from typing import NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.core.rounds import first_continuation
from ipijax.critics import Basis, Gaussians
from ipijax.critics.boundary import Boundary
from ipijax.fitters.instruments import Group, Instruments
from ipijax.flow.window import Window
from ipijax.interfaces.method import Method
from ipijax.interfaces.plan import Plan
from ipijax.logs.actions import action_degree, explored_range, known_part
from ipijax.logs.excitation import Excitation, excitation, whitener
from ipijax.logs.freedom import Measured
from ipijax.logs.levels import Level
from ipijax.logs.scales import spread, thinned
from ipijax.logs.sliding import Sliding, padded_length, slide
from ipijax.logs.steps import Steps
from ipijax.logs.target import Target
from ipijax.problem.box import Box
from ipijax.problem.goal import Units
from ipijax.problem.plant import Plant
from ipijax.search.memory import require_memory
from ipijax.sources.followed import Logged
from ipijax.tracing.arrays import Points, scatter
from ipijax.tracing.compiler import compiled
from ipijax.tracing.types import (
    Array,
    Count,
    Flag,
    Scalar,
)

_LOCAL_RIDGE = 1e-3


class LoggedPlan(Plan):
    """A `Plan` whose windows are steps of logs.

    Attributes:
        everywhere: See `Level`, also for ``affine`` and ``rests``.
        eased: Whether the rounds start with continuation.
        longest: The longest window that leaves enough equations.
        steps: The number of steps used.
    """

    source: Logged
    fitter: Instruments
    everywhere: Flag = eqx.field(kw_only=True)
    affine: Flag = eqx.field(kw_only=True)
    rests: Flag = eqx.field(kw_only=True)
    eased: Flag = eqx.field(kw_only=True)
    longest: Scalar = eqx.field(default=None)
    steps: Count = eqx.field(kw_only=True)

    def level(self, method: Method) -> Level:
        """The choices that gave this plan."""
        everywhere, affine, rests = bool(self.everywhere), bool(self.affine), bool(self.rests)
        return Level(method.basis, everywhere, affine, 1.0, rests, bool(self.eased))

    def describe(self, window: Array) -> str:
        count = np.count_nonzero(self.fitter.chunks.height)
        return (
            f"{count:,} of length {float(window):.3g} sliding over {int(self.steps):,} logged "
            "steps, fitted by instrumental variables"
        )


def plan_of(method: Method) -> LoggedPlan:
    return cast(LoggedPlan, method.plan)


class Setup(NamedTuple):
    """A planned method, with what was measured on the logs on the way."""

    method: Method
    steps: Steps
    sliding: Sliding
    noise: np.ndarray
    excitation: Excitation
    trust: np.ndarray


def planned_for_logs(
    plant: Plant,
    method: Method,
    measured: Measured,
    level: Level,
    target: Target,
    trust: np.ndarray,
    balance: np.ndarray,
    excited: float,
) -> Setup:
    """The method with every setting chosen for these steps, and windows within ``excited``."""
    box, m, local = plant.states, plant.actions.size, level.basis.local
    chosen = method.plan.chosen if method.plan else method.unset
    steps, (noise, times) = measured.steps, measured.scales
    scale = _rounded(times.min()) if method.time_scale is None else float(method.time_scale)
    method = dataclasses.replace(method, time_scale=np.array(scale))
    method = method.for_logs(action_degree(plant, level.affine))
    action_range = explored_range(plant, method, steps, level.affine)
    method = method.complete(plant, action_range)

    visited = _extent(steps, box)
    low, high = np.minimum(visited.low, box.low), np.maximum(visited.high, box.high)
    domain, degrees = Box(low, high, box.periodic), method.action_degrees(m)
    basis = level.basis.place(domain if local else visited, for_actions=len(degrees) > 1)
    require_memory(8.0 * 30 * basis.count**2, len(steps.dt), basis.count * len(degrees))
    ridge = method.ridge if method.ridge is not None else _LOCAL_RIDGE if local else basis.ridge
    count = max(512, 4 * basis.count)
    anchors = steps.x[np.resize(thinned(len(steps.dt), count), count), 0]
    goal = target.goal
    plan = LoggedPlan(
        source=Logged(logged := one_step_windows(steps)),
        chosen=chosen,
        domain=domain,
        action_range=action_range,
        starts=Points(anchors),
        anchors=Points(anchors),
        units=Units(method.time_scale, target.units.action, target.units.reward),
        goal=goal,
        fitter=None,  # type: ignore[arg-type]
        continuation=np.array(first_continuation(method.time_scale) * level.continuation),
        rounds=np.array(60),
        everywhere=np.array(level.everywhere),
        affine=np.array(level.affine),
        rests=np.array(level.rests),
        eased=np.array(level.continuation),
        steps=np.array(len(steps.dt)),
    )
    method = dataclasses.replace(method, basis=basis, ridge=ridge, plan=plan)

    known, constant, idle, fitted = known_part(plant, method, anchors, level.affine)
    groups = _groups(basis, degrees, fitted)
    unknowns = sum(len(outputs) * len(features) for outputs, features in groups)
    require_memory(8.0 * 30 * unknowns**2, len(steps.dt), unknowns)
    longest = min(_longest_window(steps, unknowns), excited if method.model_free else np.inf)
    if method.window is None:
        length = min(_rounded(level.window_factor * _window(steps, box, basis, times)), longest)
        method = dataclasses.replace(method, window=np.array(length))
    sliding, padded = slide(steps, float(method.window)), padded_length(len(steps.dt))
    sliding = sliding._replace(height=trust * balance * sliding.height)
    chunks, blocks, rows = sliding.chunks(basis.count, padded)
    readouts = np.asarray(_readouts(method, logged))
    fitter = Instruments(
        chunks=chunks,
        blocks=blocks,
        clock=np.pad(sliding.clock, (0, padded - len(steps.dt)), constant_values=-1.0),
        readouts=readouts,
        known=known,
        constant=constant,
        idle=idle,
        ridge=np.array(ridge),
        damping=np.array(0.5 * local),
        groups=groups,
        rows=rows,
    )
    shares = scatter(128, box.size + m, seed=4)
    probes = box.at(shares[:, : box.size]), action_range.at(shares[:, box.size :])
    undiscounted = plant.discount_rate == 0
    stationary = np.array(goal.found and target.isolated and (undiscounted or level.rests))
    boundary = Boundary(goal, np.zeros(()), undiscounted, stationary, np.array(False))
    gram, asked, pins = jax.device_get(_gram(method, fitter, logged, boundary, *probes))
    white = whitener(gram[: -m - 1, : -m - 1], local)
    found = excitation(plant, method, measured, sliding, gram, asked, len(groups[0][1]))
    fitter = dataclasses.replace(fitter, whitener=white, pins=pins)
    plan = dataclasses.replace(
        plan, fitter=fitter, longest=np.array(longest), starts=Points(logged.x[:, 0])
    )
    return Setup(dataclasses.replace(method, plan=plan), steps, sliding, noise, found, trust)


def one_step_windows(steps: Steps) -> Window:
    """Each step as a window under the trapezoid rule, padded with steps that no taper covers."""
    index = np.arange(padded_length(len(steps.dt))) % len(steps.dt)
    dt = steps.dt[index, None]
    return Window._make([dt * [0.0, 1.0], steps.x[index], steps.u[index], dt * [0.5, 0.5]])


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _extent(steps: Steps, box: Box) -> Box:
    """Where the steps are. An axis that is periodic or never moves keeps the box's ends."""
    low, high = np.quantile(steps.x[thinned(len(steps.dt)), 0], [0.002, 0.998], axis=0)
    own = (high - low > 1e-9 * box.radius) & ~np.array(box.periodic)
    return Box(np.where(own, low, box.low), np.where(own, high, box.high), box.periodic)


def _window(steps: Steps, box: Box, basis: Basis, times: np.ndarray) -> float:
    """About as long as the features stay coherent."""
    if basis.local:
        cells = 2 * basis.domain.radius / np.array(cast(Gaussians, basis).shape)
        return float(min(1.5 * times.min(), 2.5 * times.min() / np.max(spread(steps, box) / cells)))
    typical = min(np.exp(np.log(times).mean()), 4 * times.min())
    return 3 * typical / max(np.nan_to_num(basis.polynomial_degree, posinf=2), 2)


def _longest_window(steps: Steps, unknowns: int) -> float:
    durations = np.add.reduceat(steps.dt, steps.bounds[:-1])
    return _rounded(min(np.sum(durations**2) / durations.sum() / 2, durations.sum() / unknowns))


def _groups(basis: Basis, degrees: tuple[int, ...], fitted: np.ndarray) -> tuple[Group, ...]:
    mask = basis.active(degrees)
    mask = np.ones((len(degrees), basis.count), bool) if mask is None else mask
    groups: dict[tuple[int, ...], list[int]] = {}
    for k in np.flatnonzero(fitted & mask.any(axis=1)).tolist():
        groups.setdefault(tuple(np.flatnonzero(mask[k]).tolist()), []).append(k)
    return tuple((tuple(outputs), features) for features, outputs in groups.items())


def _readout(method: Method, u: Array) -> Array:
    return method.readout(u, method.plan.action_range.centre)


@compiled
def _readouts(method: Method, logged: Window) -> Array:
    return jax.vmap(lambda u: _readout(method, u.mean(0)))(logged.u) * logged.t[:, 1:]


@compiled
def _gram(
    method: Method, fitter: Instruments, logged: Window, boundary: Boundary, x: Array, u: Array
) -> tuple[Array, Array, Array]:
    """The Gram matrix of instruments, actions and one; the instruments at (x, u); the pins."""
    actions = jax.vmap(method.plan.action_range.normalise)(logged.u.mean(1))
    extra = jnp.hstack([actions, np.ones((len(actions), 1))]) * logged.t[:, 1:]

    def instruments(x: Array, u: Array) -> Array:
        return fitter.pack(method.basis.features(x)[:, None] * _readout(method, u)[None, :])

    radii = method.plan.domain.radius, method.plan.action_range.radius
    pins = boundary.rows(method.readout, *radii).design(method.basis).T
    return fitter.gram(method.basis, logged.x, extra), jax.vmap(instruments)(x, u), pins
