"""How far, and in how many steps, the value and `feasible` follow the closed loop."""

import dataclasses

import numpy as np

from ipijax.flow.paths import Paths
from ipijax.interfaces.plan import Horizon
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.search.attempt import Attempt, Task, judged
from ipijax.search.progress import Progress
from ipijax.search.standings import error, misfit
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Scalar,
)
from ipijax.verdict.result import Code

# A value that looks ahead follows the loop until all but this share of each return is earned.
_LEFT_TO_CRITIC = 1e-3
# Its steps in each time scale. Beyond the second, they are refined only to meet the tolerance.
_STEP_RATES = (16, 128, 1024)
_MOST_STEPS = 2**14
# With a constraint or an end the aim is this much finer than the tolerance, unless steps are dear.
_FINER = 100
# A path within this many half-widths of its end has no more edges to meet.
_ARRIVED = 0.02
# The back-offs that a step of `feasible` moves at full speed, before it is cut short near an edge.
# A table's action swings from limit to limit within a back-off, and a network's does not.
_TABLE_STRIDE, _NETWORK_STRIDE = 0.3, 2.5


def looking_ahead(task: Task, best: Attempt, progress: Progress) -> Attempt:
    """The attempt with a value that follows the closed loop before it asks the critic."""
    duration = np.asarray(_settled_by(best.paths, best.method.plan.units.time))
    tried = [best]
    if task.plant.constraints is not None:  # A start that breaks one may take much longer.
        faded = -np.log(_LEFT_TO_CRITIC) / (task.plant.discount_rate or np.inf)
        tried, duration = [], np.maximum(3 * duration, np.minimum(faded, 30 * duration))
    coarse = not task.plant.conditions or (best.run is not None and not best.method.basis.linear)
    for rate in _STEP_RATES:
        horizon = _horizon(best, task.plant, duration, rate, whole=True)
        if tried and horizon.steps == getattr(tried[-1].method.plan.horizon, "steps", 0):
            break  # It takes one step a sample already.
        tried += [judged(task, best._replace(method=best.method.with_plan(horizon=horizon)))]
        progress.stage(f"value looks ahead {horizon.steps} steps: error {error(tried[-1]):.2g}")
        aim = task.tolerance / (1 if rate > _STEP_RATES[0] else 2 if coarse else _FINER)
        if error(tried[-1]) <= aim or horizon.steps == _MOST_STEPS:
            break
    ahead = min(tried, key=lambda found: (error(found) > task.tolerance, misfit(found)))
    verdict = {name: getattr(ahead.verdict, name) for name in ("error", "worst")}
    if best.verdict.code in (Code.INACCURATE, Code.SUCCESS):
        verdict |= {"code": ahead.verdict.code, "witness": ahead.verdict.witness}
    return ahead._replace(verdict=dataclasses.replace(best.verdict, **verdict))


def watched(plant: Plant, found: Attempt) -> Attempt:
    """The attempt with a horizon for `feasible`, whose steps move less than a back-off."""
    plan = found.method.plan
    duration = np.asarray(_arrived_by(found.paths, plant.states, plan.units.time))
    stride = _TABLE_STRIDE if found.method.basis.linear else _NETWORK_STRIDE
    horizon = _horizon(
        found, plant, duration, 1 / (stride * plan.barrier.depth * plan.barrier.share)
    )
    return found._replace(method=found.method.with_plan(watch=horizon))


@compiled_with(light=True)
def _settled_by(paths: Paths, time_scale: Scalar) -> Scalar:
    return paths.settling_times(time_scale, _LEFT_TO_CRITIC).max()


@compiled_with(light=True)
def _arrived_by(paths: Paths, box: Box, time_scale: Scalar) -> Scalar:
    return paths.arrival_times(box, time_scale, _ARRIVED).max()


def _horizon(
    found: Attempt, plant: Plant, duration: Scalar, rate: Scalar | float, whole: bool = False
) -> Horizon:
    """At least ``rate`` steps to a time scale. A power of two lets like problems share programs.

    With ``whole``, no step is shorter than a sample.
    """
    plan = found.method.plan
    duration = plant.states.high[-1] if plant.timed else duration  # No run outlasts its horizon.
    span = float(duration / (plan.slow_time if plan.stiff else plan.units.time))
    steps = min(2 ** int(np.ceil(np.log2(rate * max(span, 8)))), _MOST_STEPS)
    if plant.sampling is not None and whole:
        steps = min(steps, 2 ** int(np.ceil(np.log2(max(duration / plant.sampling.time, 1)))))
    return Horizon(np.array(duration), steps)
