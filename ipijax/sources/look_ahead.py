"""Windows from the nodes of a grid, each holding the action that is best over that window.

This is the semi-Lagrangian scheme of Falcone and Ferretti, "Semi-Lagrangian Approximation Schemes
for Linear and Hamilton–Jacobi Equations" (2013), https://doi.org/10.1137/1.9781611973051.
It compares values and takes no slope, so kinks
and jumps in the value, the reward or the dynamics cannot mislead it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.critics import Critic, Grid
from ipijax.critics.grid import blend, entry
from ipijax.critics.rows import Rows
from ipijax.flow.field import Step, held_motion, held_step, until_end
from ipijax.interfaces.method import Method
from ipijax.interfaces.source import Request, Source, Supply
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import chunked_map, corners, scatter
from ipijax.tracing.compiler import compiled
from ipijax.tracing.types import (
    Action,
    Array,
    Count,
    Flag,
    Scalar,
    State,
)

# Each window ends in an interpolation, which blurs, and holds one action, which is blunt. The two
# errors balance when it crosses this many cells for each root of the nodes on an axis.
_CELLS = 0.25
# The closing rounds choose actions over this share of a window, as befits a feedback law.
_CLOSING_SHARE = 0.3
# They also refine each action so many times, with ever narrower probes. An error in the action
# costs the value only its square, but it is all there in the policy's gain.
_CLOSING_PASSES, _NARROWING = 3, 0.12
# The cost of leaving the domain by its whole width, and of meeting NaN, in typical values.
_LEAVING, _FORBIDDEN = 10.0, 100.0
_CHUNK = 2**15


class Schedule(Protocol):
    """What this source asks of its fitter."""

    level: Scalar

    def lengthening(self, rounds: Count) -> Scalar: ...

    def closing(self, rounds: Count) -> Flag: ...


class _Choice(NamedTuple):
    action: Array
    worth: Array


class LookAhead(Source[Method]):
    """Improves the policy at each node while it makes the node's window."""

    def prepare(self, plant: Plant, method: Method) -> Array:
        return _durations(*jax.lax.stop_gradient((plant, method)))

    def blank_actions(self, basis: Critic, actions: int) -> PyTree:
        return basis.init(actions)

    def supply(self, plant: Plant, method: Method, prepared: Array, request: Request) -> Supply:
        plant, method, request = jax.lax.stop_gradient((plant, method, request))
        plan, grid, values = method.plan, method.basis, request.critic[:, 0]
        cells, typical = _cells(grid, values), plan.units.reward * plan.slow_time
        normal, longest, fitter = prepared[:, 0], prepared[:, 1], cast(Schedule, plan.fitter)
        lengths = normal * (longest / normal) ** fitter.lengthening(request.rounds)
        lengths *= jnp.where(fitter.closing(request.rounds), _CLOSING_SHARE, 1)
        lengths = jnp.maximum(lengths, plant.sampling.time) if plant.sampling else lengths
        floor = fitter.level - _FORBIDDEN * typical

        def window(x: State, h: Scalar, u: Action) -> tuple[Step, Scalar]:
            """The step, and what it is worth beyond that: nothing, unless the run is over."""
            motion = held_motion(plant, x, u, h, plan.stiff)
            end, earned, keep = (
                held_step(plant, x, u, h, plan.stiff)
                if plant.sampling
                else until_end(plant, motion, h)
            )
            overshoot = jnp.max(jnp.abs(end - plan.domain.nearest(end)) / plan.domain.radius) / 2
            step = Step(end, earned - _LEAVING * typical * overshoot * (keep > 0), keep)
            return step, _beyond_the_end(plant, x, motion.step, typical)

        def node(x: State, h: Scalar) -> tuple[Rows, Array]:
            def worth(u: Action) -> Array:
                (end, earned, keep), beyond = window(x, h, u)
                total = earned + beyond + keep * _interpolated(grid, cells, end)
                return jnp.where(jnp.isfinite(total), total, -jnp.inf)

            u = request.policy(x)
            u = jnp.where(request.frozen, u, _best(plant, method, worth, u, request.rounds))
            end, earned, keep = window(x, h, u)[0]
            usable = jnp.isfinite(earned)
            weights = jnp.stack([1.0, jnp.where(usable, -keep, 0)])[:, None]
            points = jnp.stack([x, _equivalent(grid, cells, jnp.where(usable, end, x))])
            return Rows(points, weights, jnp.where(usable, earned, floor)), u

        rows, actions = chunked_map(
            node, plan.starts.states, lengths, chunk=_CHUNK, mesh=method.mesh
        )
        return Supply(rows, lengths, actions)


def _beyond_the_end(plant: Plant, x: State, free: Step, typical: Scalar) -> Scalar:
    """Where the run is over no action matters, but the policy nearby is interpolated from them.

    So they act as if it went on for one more window, and make for the target's depths.
    """
    if (ending := plant.ending) is None:
        return jnp.zeros(())
    worth = free.earned + free.keep * ending.paid(free.end)
    if ending.target is not None:
        deeper = -typical * ending.target(free.end) / (jnp.abs(ending.target(x)) + 1e-30)
        worth = jnp.where(ending.target(x) <= 0, deeper, worth)
    return jnp.where(ending.over(x), worth, 0)


@compiled
def _durations(plant: Plant, method: Method) -> Array:
    """For each node, the time to cross a few cells, and the most that one step integrates well."""
    plan, radius = method.plan, plant.states.radius
    widths = jnp.stack(
        jnp.meshgrid(*(jnp.asarray(jnp.gradient(k)) for k in method.basis.knots), indexing="ij"), -1
    )
    actions = jax.vmap(plant.limit)(
        jnp.stack([plan.goal.action, plan.action_range.low, plan.action_range.high])
    )

    def duration(x: State, width: Array) -> Array:
        speed = jnp.nanmean(jnp.abs(jax.vmap(plant.dynamics, (None, 0))(x, actions)), axis=0)
        jacobian = jax.jacfwd(plant.dynamics)(x, actions[0]) * radius[None, :] / radius[:, None]
        # The norm of the square bounds the fastest mode, and ignores a chain of integrators.
        fastest = 0.0 if plan.stiff else jnp.sqrt(jnp.max(jnp.abs(jacobian @ jacobian)))
        rates = jnp.append(fastest, speed / width / (_CELLS * np.sqrt(method.basis.shape)))
        rates = jnp.maximum(jnp.where(jnp.isfinite(rates), rates, 0), 1 / method.window)
        return 1 / jnp.stack([rates.max(), rates[0]])

    return chunked_map(duration, plan.starts.states, widths.reshape(-1, len(radius)), chunk=_CHUNK)


def _cells(grid: Grid, values: Array) -> Array:
    """A row for each cell: its corners' values, and its second difference along each axis.

    The difference is van Leer's harmonic mean of those at the cell's two ends, which vanishes
    beside a kink. Linear interpolation alone would charge each window for the value's curvature.
    See https://doi.org/10.1016/0021-9991(74)90019-9.
    """
    table, n = values.reshape(grid.shape), len(grid.shape)
    columns = [jnp.roll(values, -corner) for corner in grid.corners]
    for axis, knots in enumerate(grid.knots):
        width = jnp.diff(knots)
        slopes = jnp.diff(jnp.moveaxis(table, axis, -1)) / width.reshape(*[1] * (n - 1), -1)
        bends = jnp.diff(slopes) / (width[1:] + width[:-1]).reshape(*[1] * (n - 1), -1)
        bends = jnp.pad(bends, [(0, 0)] * (n - 1) + [(1, 2)], mode="edge")
        a, b = bends[..., :-1], bends[..., 1:]
        mean = jnp.where(a * b > 0, 2 * a * b / (a + b), 0)
        mean *= jnp.append(width, 0).reshape(*[1] * (n - 1), -1) ** 2
        mean = jnp.moveaxis(mean, -1, axis)
        for other in set(range(n)) - {axis}:
            mean = (mean + jnp.roll(mean, -1, other)) / 2
        columns.append(mean.ravel())
    return jnp.stack(columns, axis=1)


def _interpolated(grid: Grid, cells: Array, x: State) -> Array:
    """The value at x with its curvature, as far as that makes no new peak."""
    cell, count = grid.locate(x), len(grid.corners)
    row = jnp.unstack(entry(cells, cell.node))
    bulge = sum(t * (t - 1) * bend for t, bend in zip(cell.shares, row[count:], strict=True))
    peak = functools.reduce(jnp.maximum, row[:count])
    return jnp.minimum(blend(list(row[:count]), cell.shares) + bulge, peak)


def _equivalent(grid: Grid, cells: Array, x: State) -> Array:
    """The point of x's cell where linear interpolation gives that value.

    A row that ends there is of second order, and still an average with positive weights.
    """
    cell, count = grid.locate(x), len(grid.corners)
    row = jnp.unstack(entry(cells, cell.node))
    slopes = jax.grad(blend, 1)(list(row[:count]), cell.shares)
    point = []
    for t, bend, slope, ends in zip(cell.shares, row[count:], slopes, cell.ends, strict=True):
        t += t * (t - 1) * jnp.clip(bend / jnp.where(slope == 0, jnp.inf, slope), -1, 1)
        point.append(ends[0] + t * (ends[1] - ends[0]))
    return jnp.stack(point)


def _best(
    plant: Plant, method: Method, worth: Callable[[Array], Array], u: Action, rounds: Count
) -> Array:
    """An action at least as good as u: the best of a few far ones, refined along each axis.

    Each round tries other actions, so that the rounds together search the whole range.
    """
    action_range, limits, rest = method.plan.action_range, plant.actions, method.plan.goal.action
    m, turn = len(u), rounds % 64
    near, far, ends = scatter(64, m, seed=1), scatter(32, m, seed=2), corners(m, 32)
    low, high = (
        jnp.where(jnp.isfinite(limit), limit, action_range.centre + side * 8 * action_range.radius)
        for limit, side in ((limits.low, -1), (limits.high, 1))
    )
    wide = jnp.where(turn % 2 == 0, entry(far, turn // 2), entry(ends, turn // 2 % len(ends)))
    others = jnp.stack(
        [u, rest, 2 * rest - u, action_range.at(entry(near, turn)), low + wide * (high - low)]
    )

    def better(best: _Choice, action: Array) -> tuple[_Choice, _Choice]:
        action = plant.limit(action)
        new = _Choice(action, worth(action))
        return jax.tree.map(functools.partial(jnp.where, new.worth > best.worth), new, best), new

    def refine(k: Count, best: _Choice) -> _Choice:
        """Probe both ways, and then try the summit of the parabola through the three points."""
        centre, reach = best, action_range.radius + jnp.abs(best.action - action_range.centre)
        axis = 1.0 * (np.arange(m) == k % m)
        move = axis * reach * 0.3 * 0.4 ** (turn % 4) * _NARROWING ** (k // m)
        best, probes = jax.lax.scan(better, best, centre.action + jnp.stack([move, -move]))
        # Narrow probes would creep up to a cliff in the value, so only their summit counts.
        best = jax.tree.map(functools.partial(jnp.where, k < m), best, centre)
        moves, gains = (
            jnp.sum(probes.action - centre.action[None], axis=1),
            probes.worth - centre.worth,
        )
        slopes = gains / moves
        summit = (slopes[0] * moves[1] - slopes[1] * moves[0]) / (2 * (slopes[0] - slopes[1]))
        summit = jnp.where(slopes[0] < slopes[1], summit, (moves[0] + moves[1]) / 4)
        return better(best, centre.action + axis * summit)[0]

    best = jax.lax.scan(better, _Choice(plant.limit(rest), jnp.array(-jnp.inf)), others)[0]
    # Where the motion can jump, as under dry friction, a narrow parabola fits the steps' chatter.
    most = 1 if plant.dynamics.formula.piecewise(0, 1) else _CLOSING_PASSES
    passes = jnp.where(cast(Schedule, method.plan.fitter).closing(rounds), most, 1)
    return jax.lax.fori_loop(0, m * passes, refine, best).action
