"""Measuring an answer on the logs themselves, by leaving out one block of them at a time."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.critics.rows import Rows
from ipijax.flow.window import Window
from ipijax.interfaces.method import Method
from ipijax.logs.actions import action_terms
from ipijax.logs.planning import Setup, plan_of
from ipijax.logs.scales import powers, thinned
from ipijax.problem.plant import Plant
from ipijax.sources.followed import off_policy_rows
from ipijax.tracing.arrays import chunked_map, scatter
from ipijax.tracing.compiler import compiled, compiled_with
from ipijax.tracing.types import (
    Action,
    Array,
    Parameters,
    Policy,
    State,
)

_POINTS = 256
_MOST_WINDOWS = 1000
_STENCIL = 0.05
_OUTLIER = 4


class Residuals(NamedTuple):
    """Held-out residuals of the windows, as shares of how much the windowed reward varies.

    Attributes:
        total: Their rms.
        fitted: The rms with no window held out.
        noise: The rms that white sensor noise alone would give.
        windows: How many windows effectively share in these.
        bend: The share of their variance that terms of higher order in the action explain.
        curve: The share that low powers of the state explain.
        trust: For each window a weight up to 1, which is small if it is an outlier.
    """

    total: float
    fitted: float
    noise: float
    windows: float
    bend: float
    curve: float
    trust: np.ndarray


class Probes(NamedTuple):
    """The answer, and then each block's replica of it, along the leading axis.

    Attributes:
        values: At points of the box.
        actions: At the same points.
        curvatures: The value's Hessian at the goal, in half-widths of the box.
        resting: The reward that the answer's policy earns at the goal.
    """

    values: np.ndarray
    actions: np.ndarray
    curvatures: np.ndarray
    resting: float


def measure(
    plant: Plant, setup: Setup, policy: Policy, critic: Parameters, improving: bool
) -> tuple[Residuals, Probes]:
    """Refit the policy's critic without each block, and try it on that block."""
    method, steps = setup.method, setup.steps
    logged = plan_of(method).source.windows
    rows, earned = _rows(plant, method, policy, logged)
    replicas = _leave_out(method, rows)
    chunks = plan_of(method).fitter.chunks
    used = np.nonzero(chunks.height)
    used = tuple(axis[np.argsort(chunks.start[used], kind="stable")] for axis in used)
    held_out = np.asarray(_residuals(method, rows, replicas))[used]

    critics = np.broadcast_to(critic, replicas.shape)
    clean = np.asarray(_residuals(method, rows, critics))[used]
    del rows
    shaken = _rows(plant, method, policy, _shaken(logged, setup))[0]
    noise = np.nan_to_num(np.asarray(_residuals(method, shaken, critics))[used] - clean)
    del shaken

    tapers, rewards = setup.sliding.matrix(), np.asarray(earned)[: len(steps.dt)]
    swings = tapers @ ((rewards - np.average(rewards, weights=steps.dt)) * steps.dt)
    size = _rms(swings / np.sqrt(setup.trust)) + 1e-300
    trust = _trust(held_out, tapers, rewards, setup)
    bend, curve = _patterns(plant, setup, tapers, held_out)
    # An outlier still counts, by its size and not its square: it may be the basis's fault.
    sizes = [_rms(part / np.sqrt(setup.trust)) / size for part in (held_out, clean, noise)]
    windows = float(np.sum(np.abs(swings)) ** 2 / (swings @ swings + 1e-300))
    residuals = Residuals(sizes[0], sizes[1], sizes[2], windows, bend, curve, trust)
    critics = np.concatenate([np.asarray(critic)[None], replicas])
    return residuals, _probe(plant, _bare(method), policy, critics, improving)


def evenness(plant: Plant, setup: Setup, probes: Probes) -> np.ndarray:
    """Weights that give each window the same sensor noise, which enters through a quadratic ∇v."""
    steps, radius, tapers = setup.steps, plant.states.radius, setup.sliding.matrix()
    slopes = (steps.x[:, 0] - setup.method.plan.goal.state) / radius @ probes.curvatures[0]
    variances = (
        tapers @ (steps.dt * (slopes**2 @ (setup.noise / radius) ** 2)) / (tapers @ steps.dt)
    )
    return 1 / np.sqrt(0.1 + variances / (variances.mean() + 1e-300))


def deviation(replicas: np.ndarray) -> np.ndarray:
    """The jackknife's standard error, for an answer followed by its replicas."""
    return np.sqrt(max(len(replicas) - 2, 1) * np.var(replicas[1:], axis=0))


def _rms(values: np.ndarray) -> float:
    return np.sqrt(np.mean(values**2))


def _patterns(
    plant: Plant, setup: Setup, tapers: Any, residuals: np.ndarray
) -> tuple[float, float]:
    """The shares of the residuals' variance that follow the action and the state."""
    if not np.isfinite(residuals).all():
        return 0.0, 1.0
    steps, some = setup.steps, thinned(len(residuals), _MOST_WINDOWS)
    touched = np.unique(tapers[some].indices)
    tapers, residuals = tapers[some][:, touched], residuals[some]
    x, u, dt = steps.x[touched, 0], steps.u[touched].mean(1), steps.dt[touched, None]
    smooth = tapers @ (dt * powers(x))
    linear, bent = (
        tapers @ (dt * terms)
        for terms in action_terms(x, u, plant.states, setup.method.plan.action_range)
    )
    affine = np.hstack([smooth, linear])
    bend = _explained(residuals, np.hstack([affine, bent])) - _explained(residuals, affine)
    # Windows overlap, so each term explains several windows' worth by chance.
    return bend - 4 * bent.shape[1] / len(bent), _explained(residuals, smooth)


def _explained(residuals: np.ndarray, terms: np.ndarray) -> float:
    left = residuals - terms @ np.linalg.lstsq(terms, residuals)[0]
    return float(1 - left @ left / (residuals @ residuals + 1e-300))


def _trust(residuals: np.ndarray, tapers: Any, rewards: np.ndarray, setup: Setup) -> np.ndarray:
    """Cauchy's weights. A disturbance enters through ∇v, which grows as the root of the cost."""
    dt = setup.steps.dt
    areas = tapers @ dt
    costs = tapers @ ((rewards.max() - rewards) * dt) / areas
    sizes = np.abs(residuals) / areas / np.sqrt(costs + costs.mean() + 1e-300)
    return 1 / np.sqrt(1 + (sizes / (_OUTLIER * np.median(sizes) + 1e-300)) ** 2)


def _shaken(logged: Window, setup: Setup) -> Window:
    """The windows with a second dose of sensor noise."""
    draws = np.random.default_rng(0).standard_normal((len(logged.x) + 1, len(setup.noise)))
    return logged._replace(x=logged.x + setup.noise * np.stack([draws[:-1], draws[1:]], axis=1))


def _probe(
    plant: Plant, method: Method, policy: Policy, critics: np.ndarray, improving: bool
) -> Probes:
    box, n = plant.states, plant.states.size
    i, j = np.array(list(itertools.combinations_with_replacement(range(n), 2))).T
    moves = np.eye(n)[i] + np.eye(n)[j]
    stencil = _STENCIL * box.radius * np.vstack([np.zeros(n), moves, -moves])
    points = np.vstack([box.at(scatter(_POINTS, n, seed=1)), method.plan.goal.state + stencil])
    values, actions, resting = jax.device_get(
        _answers(plant, method, policy, critics, points, improving)
    )
    middle, ahead, behind = np.split(values[:, _POINTS:], [1, 1 + len(moves)], axis=1)
    curvatures = np.zeros((len(critics), n, n))
    curvatures[:, i, j] = curvatures[:, j, i] = (ahead + behind - 2 * middle) / _STENCIL**2
    axes = np.diagonal(curvatures, axis1=1, axis2=2) / 4
    curvatures = (curvatures - axes[:, :, None] - axes[:, None, :]) / 2
    return Probes(values[:, :_POINTS], actions[:, :_POINTS], curvatures, float(resting))


@compiled
def _rows(plant: Plant, method: Method, policy: Policy, logged: Window) -> tuple[Rows, Array]:
    """The policy's Bellman equations, and its own reward at each step."""
    rewards = chunked_map(lambda x: _reward(plant, method, x, policy(x)), logged.x[:, 0])
    return off_policy_rows(plant, method, policy, logged), rewards


def _bare(method: Method) -> Method:
    """The method without its logs, so that their length forces no new compilation."""
    return method.with_plan(source=None, fitter=None, starts=method.plan.anchors)


@compiled
def _leave_out(method: Method, rows: Rows) -> Array:
    return plan_of(method).fitter.leave_out(method.basis, rows)


@compiled
def _residuals(method: Method, rows: Rows, critics: Array) -> Array:
    return plan_of(method).fitter.residuals(method.basis, rows, critics)


@compiled_with("improving")
def _answers(
    plant: Plant, method: Method, policy: Policy, critics: Array, points: Array, improving: bool
) -> tuple[Array, Array, Array]:
    seen = plant.seen_by(method.model_free)

    def answer(critic: Array) -> tuple[Array, Array]:
        own = method.policy(method.improve(critic, seen), seen) if improving else policy
        actions = jax.vmap(own)(points)
        outputs = jax.vmap(method.basis.apply, (None, 0))(critic, points)
        return jnp.sum(outputs * jax.vmap(method.readout)(actions, actions), axis=1), actions

    values, actions = jax.lax.map(answer, critics)
    return values, actions, _reward(plant, method, points[_POINTS], actions[0, _POINTS])


def _reward(plant: Plant, method: Method, x: State, u: Action) -> Array:
    """Just inside the limits, at which rounding may leave a barrier undefined."""
    return plant.reward(x, u + 1e-12 * (plant.limit(method.plan.action_range.centre) - u))
