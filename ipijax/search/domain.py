"""Widening the domain for paths that leave the box, and carrying an answer over to it."""

import jax
import numpy as np

from ipijax.critics import Basis
from ipijax.interfaces.method import Method
from ipijax.interfaces.plan import Weights
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.search.attempt import Attempt, bench_of
from ipijax.tracing.arrays import Points, chunked_map
from ipijax.tracing.compiler import compiled
from ipijax.tracing.types import (
    Array,
    Parameters,
)

_MARGIN = 0.1
_MOST_GROWTH = 4.0  # Half-widths of the box, on each side.
_MOST_BATCHES = 4


def widened_domain(plant: Plant, attempt: Attempt, margin: float = _MARGIN) -> Box:
    """The box, widened on the sides where the attempt's paths leave it."""
    box, verdict = plant.states, jax.device_get(attempt.verdict)
    below, above = box.low - verdict.low, verdict.high - box.high
    free = ~np.array(box.periodic)
    below, above = (
        free * np.minimum((1 + margin) * side, _MOST_GROWTH * box.radius) for side in (below, above)
    )
    return Box(box.low - below, box.high + above, box.periodic)


def visited_states(plant: Plant, attempt: Attempt) -> np.ndarray:
    """The states along the attempt's paths that matter, brought into its domain."""
    paths, domain = attempt.paths, attempt.method.plan.domain
    states = paths.states[bench_of(plant, attempt.method).relevant(paths)]
    wrapped = domain.low + (states - domain.low) % (2 * domain.radius)
    return np.where(domain.periodic, wrapped, np.clip(states, domain.low, domain.high))


def along_paths(plant: Plant, method: Method, attempt: Attempt) -> Method:
    """Start half of the windows in the box, and half on the attempt's closed-loop paths.

    This covers what the value in the box depends on and nothing else, which in many dimensions is
    a tiny part of the widened box.
    """
    starts = method.plan.starts
    if starts.grid is not None or method.basis.compact:
        return method
    count, visited = len(starts.states), np.zeros((0, plant.states.size))
    bench = bench_of(plant, attempt.method)
    for seed in range(4, 4 + _MOST_BATCHES):
        if len(visited) < count:
            paths = jax.device_get(bench.follow(attempt.policy, bench.starts(seed)))
            states = paths.states[1:][(bench.relevant(paths) & np.isfinite(paths.returns))[1:]]
            inside = (np.abs(method.plan.domain.normalise(states)) <= 1) | plant.states.periodic
            visited = np.vstack([visited, states[inside.all(axis=1)]])
    generator = np.random.default_rng(0)
    # Paths dwell at the goal; favour the states that add something to the box.
    outside = np.abs(plant.states.normalise(visited)).max(axis=1, initial=0) > 1
    chosen = visited[np.argsort(generator.random(len(visited)) / (1 + 3 * outside))[: count // 2]]
    shares = (method.plan.domain.normalise(starts.states[: count - len(chosen)]) + 1) / 2
    return method.with_plan(starts=Points(np.vstack([plant.states.at(shares), chosen])))


def watching(method: Method, attempt: Attempt) -> Method:
    """Move half of the method's starts to those from which the attempt's policy was lost."""
    starts, paths = np.array(method.plan.starts.states), attempt.paths
    lost = paths.states[0, ~np.isfinite(paths.returns) & paths.kept]
    if len(lost):
        starts[::2] = np.resize(lost, starts[::2].shape)
    return method.with_plan(starts=Points(starts))


def resuming(method: Method, attempt: Attempt) -> Method:
    """Start from the attempt's weights, projected on the method's basis."""
    assert attempt.run is not None
    start = _project(
        method.basis, attempt.method.basis, attempt.run.weights, method.plan.starts.states
    )
    return method.with_plan(start=start)


@compiled
def _project(new: Basis, old: Basis, weights: Weights, states: Array) -> Weights:
    def carried(matrix: Parameters) -> Parameters:
        if matrix is None:
            return None
        return new.project(
            lambda points: chunked_map(lambda x: old.apply(matrix, x), points), states
        )

    return Weights(*map(carried, weights))
