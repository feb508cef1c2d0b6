"""Where a grid's nodes go: over all that paths may reach, and closest where accuracy pays."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from ipijax.critics import Grid
from ipijax.critics.grid import MOST_GRADING
from ipijax.problem.barrier import Barrier
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.search.attempt import Attempt
from ipijax.tracing.arrays import scatter
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Action,
    Array,
    State,
    States,
)

# In widths on each side: how far a first grid looks beyond the box, and a later one beyond paths.
_SURVEYED, _MARGIN = 1.5, 0.2
# The shares of the nodes that cover the box, follow the paths and gather at the goal.
_IN_BOX, _ON_PATHS, _AT_GOAL = 0.46, 0.32, 0.22
# As much again gathers where paths come within so many half-widths of a constraint.
_AT_EDGES, _CLOSE = 0.3, 0.05
# In half-widths: where the gathering at the goal levels off.
_CORE = 0.025
_THINNING = 3.0
_BINS = 4096
_REACHES = np.linspace(0, 1, 4097)


def grid_domain(
    plant: Plant, barrier: Barrier, foci: States, action: Action, visited: np.ndarray | None
) -> Box:
    """The box with the goal and the visited states, widened as far as the model is defined."""
    box = plant.states
    states = np.vstack(
        [
            box.low,
            box.high,
            foci if visited is None else visited,
            foci[: bool(plant.ending) * len(foci)],
        ]
    )
    low, high = states.min(0), states.max(0)
    margin = (_SURVEYED if visited is None else _MARGIN) * (high - low)
    sides = ~np.array(box.periodic) * np.stack([low - margin - box.low, high + margin - box.high])
    sides[:, plant.own :] = 0
    shares = np.asarray(_defined_shares(plant, barrier, action, sides))
    return Box(box.low + shares[0] * sides[0], box.high + shares[1] * sides[1], box.periodic)


@compiled_with(light=True)
def _defined_shares(plant: Plant, barrier: Barrier, action: Action, sides: Array) -> Array:
    """How much of each side's widening has any state at which the functions are finite,
    and which is not far beyond a constraint.
    """
    box = plant.states
    states = jax.vmap(box.at)(scatter(8, box.size))

    def defined(axis: Array, end: Array, side: Array, share: Array, x: State) -> Array:
        x = jnp.where(axis, end + share * side, x)
        finite = jnp.isfinite(plant.reward(x, action) + jnp.sum(plant.dynamics(x, action)))
        if plant.constraints is None:
            return finite
        return finite & jnp.all(plant.constraints(x) > -_MARGIN * barrier.sizes)

    def reach(axis: Array, end: Array, side: Array) -> Array:
        each = jax.vmap(lambda s: jax.vmap(lambda x: defined(axis, end, side, s, x))(states).any())
        return jnp.max(_REACHES * jnp.cumprod(each(_REACHES) | (_REACHES == 0)))

    axes = jax.vmap(reach, (0, None, None))
    ends = jnp.stack([box.low, box.high])
    return jax.vmap(axes, (None, 0, 0))(np.eye(box.size, dtype=bool), ends, sides)


def close_to_edges(plant: Plant, barrier: Barrier, visited: np.ndarray | None) -> np.ndarray:
    if plant.constraints is None or visited is None:
        return np.zeros((0, plant.states.size))
    margins = np.asarray(jax.vmap(plant.constraints)(visited))
    return visited[(margins < _CLOSE * barrier.sizes).any(axis=1)]


def is_thin(plant: Plant) -> bool:
    """Whether a grid's last axis is known beforehand to need few nodes."""
    return plant.own < plant.states.size == 3


def shared_out(plant: Plant, grid: Grid, scout: Attempt) -> Grid:
    """A grid of as many nodes, with few on an axis along which the value is nearly straight.

    An actuator's lag makes such an axis, and so do the time and a parameter.
    Nodes are scarce only with three axes, and allowing one
    thin axis and no other shape lets like problems share their compiled programs.
    """
    old = scout.method.basis
    if len(old.shape) != 3:
        return grid
    visits = np.histogramdd(scout.paths.states[0], old.knots)[0] > 0
    table = np.asarray(scout.critic).reshape(old.shape)
    bends = [np.gradient(np.gradient(table, axis=k), axis=k)[:-1, :-1, :-1] for k in range(3)]
    sizes = np.array([np.mean(np.abs(bend[visits])) for bend in bends])
    # Errors go as the bend over the square of the nodes, so the thin axis still errs little.
    thin = sizes < np.median(sizes) / _THINNING**2.5
    thin = np.arange(3) == 2 if is_thin(plant) else thin
    shape = grid.size * np.where(thin, 1 / _THINNING, _THINNING**0.5)
    return Grid(tuple(max(round(size), 9) for size in shape)) if thin.any() else grid


def graded(
    grid: Grid, box: Box, foci: States, visited: np.ndarray | None, close: np.ndarray
) -> Grid:
    """The placed grid, with a node amid where paths end, and the rest spread by the shares above.

    ``close`` holds the visited states that are close to a constraint.
    """
    knots = []
    for k, size in enumerate(grid.shape):
        edges = np.linspace(grid.domain.low[k], grid.domain.high[k], _BINS + 1)
        x, radius = (edges[1:] + edges[:-1]) / 2, box.radius[k]
        outside = np.maximum(np.abs(x - box.centre[k]) / radius - 1, 0)
        parts = [(_IN_BOX, 1 / (1 + 2 * outside) ** 2)]
        for share, states in ((_AT_GOAL, foci), (_AT_EDGES, close)):
            distance = np.abs(x - states[:: len(states) // 256 + 1, k, None]) / radius
            distance = np.minimum(distance, 2 - distance) if box.periodic[k] else distance
            parts += [(share, np.mean(1 / (distance + _CORE), axis=0))] if len(states) else []
        if visited is not None:
            counts = np.histogram(visited[:, k], edges)[0].astype(float)
            parts += [(_ON_PATHS, np.sqrt(scipy.ndimage.gaussian_filter1d(counts, _BINS / 32)))]
        density = sum(share * part / part.mean() for share, part in parts)
        density = np.minimum(density / np.mean(density), MOST_GRADING / 3)
        knots.append(_through(edges, density, float(np.median(foci[:, k])), size))
    return grid.graded(knots)


def _through(edges: np.ndarray, density: np.ndarray, point: float, size: int) -> np.ndarray:
    """Nodes of about this density, one of them at the point unless that is at an end or beyond."""
    mass = np.append(0, np.cumsum(density)) / density.sum()
    at = np.interp(point, edges, mass)
    node = round(at * (size - 1))
    if not 0 < node < size - 1:
        return np.interp(np.linspace(0, 1, size), mass, edges)
    knots = np.interp(np.interp(np.arange(size), [0, node, size - 1], [0, at, 1]), mass, edges)
    knots[[0, node, -1]] = edges[0], point, edges[-1]
    return knots
