"""How far outside the box a policy still brings the state back, and its value still holds."""

import dataclasses

import jax
import numpy as np

from ipijax.flow.paths import Paths
from ipijax.flow.segment import Outcome
from ipijax.problem.box import Box
from ipijax.tracing.arrays import scatter
from ipijax.tracing.types import (
    Array,
    Policy,
    Scalar,
    Value,
)
from ipijax.verdict.bench import Bench
from ipijax.verdict.judge import Simulated, values_at

#: The boxes from whose faces paths start, as multiples of the problem's.
SIZES = np.array([1.1, 1.25, 1.5, 2.0, 3.0])
_MOST_STEPS = 2000
# Beyond the box a value may miss by this share of its range, or by as much as it does inside.
_MOST_MISS = 0.03
# The starts are sparse, so the first miss is seen late.
_SHORT_OF_A_MISS = 0.7


def with_recovery(verdict: Simulated, bench: Bench, policy: Policy) -> Simulated:
    """The verdict with the largest of those boxes up to which every path comes back."""
    box, count = bench.plant.states, len(bench.starts())
    free = ~np.array(box.periodic) & (np.arange(box.size) < bench.plant.own)
    if bench.plant.conditions or not (free.any() and np.isfinite(verdict.mean_return)):
        return verdict
    ways, sizes = 2 * scatter(count, box.size, seed=7) - 1, np.resize(SIZES, count)
    ways = np.where(free, ways * (sizes / np.abs(ways * free).max(axis=1))[:, None], ways)
    starts = box.centre + box.radius * ways
    paths = jax.device_get(bench.follow(policy, starts, most_steps=_MOST_STEPS))
    slack = 0.01 * box.radius
    back = (paths.ends >= verdict.low - slack) & (paths.ends <= verdict.high + slack) | ~free
    held = np.isin(paths.outcomes, [Outcome.FINITE, Outcome.UNDECIDED]) & back.all(axis=1)
    least_lost = sizes[~(held | _meaningless(paths))].min(initial=np.inf)
    recovers = SIZES[least_lost > SIZES].max(initial=1)
    return dataclasses.replace(verdict, recovers=recovers)


def towards(box: Box, region: Box, share: Scalar) -> Box:
    """The box, widened by this share of the way to the region."""
    low, high = (
        b + (1 - share) * (a - b) for a, b in ((box.low, region.low), (box.high, region.high))
    )
    return Box(low, high, box.periodic)


def trusted_share(
    bench: Bench, region: Box, policy: Policy, value: Value, inside: np.ndarray, worst: float
) -> float:
    """How far `towards` the region the value is true, given the returns from the box and its miss.

    A fit is weighted to where paths go, so it can be wild in the corners of the region that holds
    them. Most starts are therefore on faces and corners.
    """
    box, count = bench.plant.states, len(inside)
    ways = np.clip(2 * scatter(count, box.size, seed=8) - 0.5, 0, 1)
    shares = np.arange(1, count + 1) / count
    nested = box.at(ways) + shares[:, None] * (region.at(ways) - box.at(ways))
    paths = jax.device_get(bench.follow(policy, nested, most_steps=_MOST_STEPS))
    claimed, finite = np.asarray(values_at(value, nested)), inside[np.isfinite(inside)]
    spans = np.fmax(np.ptp(finite), finite.max() - claimed)
    wrong = np.abs(claimed - paths.returns) > max(_MOST_MISS, worst) * spans
    wrong &= paths.kept & ~_meaningless(paths) & (paths.outcomes != Outcome.UNDECIDED)
    return _SHORT_OF_A_MISS * shares[wrong].min() if wrong.any() else 1.0


def _meaningless(paths: Paths) -> Array:
    """Whether the model is undefined at each start, as it is for a negative level."""
    return (paths.outcomes == Outcome.UNDEFINED) & (paths.ends == paths.states[0]).all(axis=1)
