"""How far outside the box a policy still brings the state back."""

import dataclasses

import jax
import numpy as np

from ipijax.flow.segment import Outcome
from ipijax.tracing.arrays import scatter
from ipijax.tracing.types import (
    Policy,
)
from ipijax.verdict.bench import Bench
from ipijax.verdict.judge import Simulated

#: The boxes from whose faces paths start, as multiples of the problem's.
SIZES = np.array([1.1, 1.25, 1.5, 2.0, 3.0])
_MOST_STEPS = 2000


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
    # Where the model is undefined, as it is for a negative level, there is nothing to recover from.
    meaningless = (paths.outcomes == Outcome.UNDEFINED) & (paths.ends == starts).all(axis=1)
    slack = 0.01 * box.radius
    back = (paths.ends >= verdict.low - slack) & (paths.ends <= verdict.high + slack) | ~free
    held = np.isin(paths.outcomes, [Outcome.FINITE, Outcome.UNDECIDED]) & back.all(axis=1)
    least_lost = sizes[~(held | meaningless)].min(initial=np.inf)
    recovers = SIZES[least_lost > SIZES].max(initial=1)
    return dataclasses.replace(verdict, recovers=recovers)
