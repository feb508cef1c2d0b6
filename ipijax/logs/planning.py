"""Filling in a method's settings for one basis on one set of logs."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array

from ..arrays import scatter
from ..automatic.memory import require_memory
from ..bases import Basis, Polynomials
from ..fitters.instruments import Group, Instruments
from ..methods import IQPI
from ..methods.base import Method
from ..methods.plan import Plan, Points
from ..problem.box import Box
from ..problem.goal import Units
from ..problem.plant import Plant
from ..windows.window import Window
from .actions import action_range, known_part, with_action_basis
from .excitation import Excitation, excitation, whitener
from .ladder import Rung, is_local
from .scales import sensor_noise, spread, thinned, time_scale
from .sliding import Sliding, bucket, slide
from .steps import Steps
from .target import Target

_LOCAL_RIDGE = 1e-3


class LoggedPlan(Plan):
    """A `Plan` whose windows are steps of logs. See `Rung` for the flags."""

    everywhere: bool = eqx.field(static=True, default=False)
    affine: bool = eqx.field(static=True, default=True)
    steps: Any = None

    def describe(self, window: Array) -> str:
        assert isinstance(self.fitter, Instruments)
        return (
            f"{np.count_nonzero(self.fitter.chunks.height):,} of length {float(window):.3g} sliding "
            f"over {int(self.steps):,} logged steps, fitted by instrumental variables"
        )


class Setup(NamedTuple):
    """A planned method, with what was measured on the logs on the way."""

    method: Method
    steps: Steps
    sliding: Sliding
    noise: np.ndarray
    excitation: Excitation


def planned(plant: Plant, method: Method, steps: Steps, rung: Rung, target: Target) -> Setup:
    """The method with every setting chosen for these steps."""
    box, m, local = plant.states, plant.actions.size, is_local(rung.basis)
    noise = sensor_noise(steps, box)
    measured = _rounded(time_scale(steps, box, noise))
    scale = measured if method.time_scale is None else float(method.time_scale)
    method = dataclasses.replace(method, time_scale=np.array(scale))
    method = with_action_basis(plant, method, rung.affine)
    if isinstance(method, IQPI) and (method.beta, method.kappa1, method.kappa2) == (None,) * 3:
        # A large κ keeps the kinks of the advantage out of the part of q that holds the value.
        method = dataclasses.replace(method, kappa2=np.array(64 / scale))
    usual = action_range(plant, method, steps, rung.affine)
    method = method.complete(plant, usual)

    visited = _extent(steps, box)
    low, high = np.minimum(visited.low, box.low), np.maximum(visited.high, box.high)
    domain, degrees = Box(low, high, box.periodic), method.action_degrees(m)
    basis = rung.basis.place(domain if local else visited, for_actions=len(degrees) > 1)
    require_memory(8.0 * 30 * basis.count**2, len(steps.dt), basis.count * len(degrees))
    ridge = method.ridge if method.ridge is not None else _LOCAL_RIDGE if local else basis.ridge
    anchors = steps.x[thinned(len(steps.dt), max(512, 4 * basis.count)), 0]
    goal = target.goal
    plan = LoggedPlan(
        domain=domain,
        usual=usual,
        starts=Points(anchors),
        actions=None,
        anchors=Points(np.resize(anchors, (bucket(len(anchors)), box.size))),
        units=Units(method.time_scale, target.units.action, target.units.reward),
        goal=goal,
        fitter=None,  # type: ignore[arg-type]
        start=None,
        inertia=np.array(4 / scale),
        decay=np.array(0.5),
        rounds=np.array(60),
        stiff=False,
        everywhere=rung.everywhere,
        affine=rung.affine,
        steps=np.array(len(steps.dt)),
    )
    method = dataclasses.replace(method, basis=basis, ridge=ridge, plan=plan)

    known, constant, idle, fitted = known_part(plant, method, anchors, rung.affine)
    groups = _groups(basis, degrees, fitted)
    unknowns = sum(len(outputs) * len(features) for outputs, features in groups)
    require_memory(8.0 * 30 * unknowns**2, len(steps.dt), unknowns)
    if method.window is None:
        length = _window(steps, box, basis, measured, unknowns)
        method = dataclasses.replace(method, window=np.array(length))
    sliding, padded = slide(steps, float(method.window)), bucket(len(steps.dt))
    chunks, rows = sliding.chunks(basis.count, padded)
    logged = one_step_windows(steps)
    readouts = np.asarray(_readouts(method, logged))
    fitter = Instruments(
        chunks=chunks,
        clock=np.pad(sliding.clock, (0, padded - len(steps.dt)), constant_values=-1.0),
        readouts=readouts,
        whitener=None,
        known=known,
        constant=constant,
        pins=np.append(True, np.full(box.size + m, target.isolated)),
        idle=idle,
        ridge=np.array(ridge),
        damping=np.array(0.5 * local),
        groups=groups,
        rows=rows,
    )
    shares = scatter(128, box.size + m, seed=4)
    probes = box.at(shares[:, : box.size]), usual.at(shares[:, box.size :])
    gram, asked = jax.device_get(_gram(method, fitter, logged, *probes))
    white = whitener(gram[: -m - 1, : -m - 1], local)
    found = excitation(plant, method, steps, sliding, noise, gram, asked, len(groups[0][1]))
    fitter = fitter.with_(whitener=white)
    plan = dataclasses.replace(plan, fitter=fitter, logged=logged, starts=Points(logged.x[:, 0]))
    return Setup(dataclasses.replace(method, plan=plan), steps, sliding, noise, found)


def one_step_windows(steps: Steps) -> Window:
    """Each step as a window under the trapezoid rule, padded with steps that no taper covers."""
    index = np.arange(bucket(len(steps.dt))) % len(steps.dt)
    dt = steps.dt[index, None]
    return Window(dt * [0.0, 1.0], steps.x[index], steps.u[index], dt * [0.5, 0.5])


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _extent(steps: Steps, box: Box) -> Box:
    """Where the steps are. An axis that is periodic or never moves keeps the box's ends."""
    low, high = np.quantile(steps.x[thinned(len(steps.dt)), 0], [0.002, 0.998], axis=0)
    own = (high - low > 1e-9 * box.radius) & ~np.array(box.periodic)
    return Box(np.where(own, low, box.low), np.where(own, high, box.high), box.periodic)


def _window(steps: Steps, box: Box, basis: Basis, scale: float, unknowns: int) -> float:
    """As long as the features stay coherent, and short enough to leave plenty of equations."""
    length = 1.5 * scale
    if is_local(basis):
        cells = 2 * basis.domain.radius / np.array(basis.shape)  # type: ignore[attr-defined]
        length = min(length, 1.2 * scale / np.max(spread(steps, box) / cells))
    elif isinstance(basis, Polynomials):
        length *= 2 / max(basis.degree, 2)
    durations = np.add.reduceat(steps.dt, steps.bounds[:-1])
    typical = np.sum(durations**2) / durations.sum()
    return _rounded(min(length, typical / 2, durations.sum() / unknowns))


def _groups(basis: Basis, degrees: tuple[int, ...], fitted: np.ndarray) -> tuple[Group, ...]:
    mask = basis.active(degrees)
    mask = np.ones((len(degrees), basis.count), bool) if mask is None else mask
    groups: dict[tuple[int, ...], list[int]] = {}
    for k in np.flatnonzero(fitted & mask.any(axis=1)).tolist():
        groups.setdefault(tuple(np.flatnonzero(mask[k]).tolist()), []).append(k)
    return tuple((tuple(outputs), features) for features, outputs in groups.items())


def _readout(method: Method, u: Array) -> Array:
    return method.readout(u, method.plan.usual.centre)


@jax.jit
def _readouts(method: Method, logged: Window) -> Array:
    return jax.vmap(lambda u: _readout(method, u.mean(0)))(logged.u) * logged.t[:, 1:]


@jax.jit
def _gram(
    method: Method, fitter: Instruments, logged: Window, x: Array, u: Array
) -> tuple[Array, Array]:
    """The Gram matrix of the instruments, the actions and one; and the instruments at (x, u)."""
    actions = jax.vmap(method.plan.usual.normalise)(logged.u.mean(1))
    extra = jax.numpy.hstack([actions, np.ones((len(actions), 1))]) * logged.t[:, 1:]

    def instruments(x: Array, u: Array) -> Array:
        return fitter.pack(method.basis.features(x)[:, None] * _readout(method, u)[None, :])

    return fitter.gram(method.basis, logged.x, extra), jax.vmap(instruments)(x, u)
