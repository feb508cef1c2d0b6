"""The value that users get from an attempt, and the loop that gives its derivatives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.core.slopes import Loop
from ipijax.core.values import Confined
from ipijax.flow.paths import Paths
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.search.attempt import Attempt, bench_of, holds_everywhere, judged_value, region_of
from ipijax.tracing.arrays import span
from ipijax.tracing.checks import constant, is_traced, is_transformed
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Array,
    Scalar,
    Value,
)
from ipijax.verdict.recovery import towards, trusted_share, with_recovery

# Each derivative of a fit loses one to two digits. Below the first error the action's derivative is
# true to 5%. Below the second, the policy's own path gives the optimal value's to well within 1%.
_SMOOTH, _NEARLY_EXACT = 1e-4, 1e-5
_ENDS = 15


class Reported(NamedTuple):
    """A value, its closed loop if there is a model, and where it is known if not everywhere."""

    value: Value
    loop: Loop | None
    region: Box | None


def closed_loop(plant: Plant, found: Attempt, rounds: int | None) -> Loop:
    """The attempt's loop, from which the derivatives of its value come."""
    plan, paths = found.method.plan, found.paths
    smooth = is_smooth(plant, found, _NEARLY_EXACT) & (
        found.run is None or found.run.differentiable
    )
    rough = not plan.fitter.differentiable or not (is_traced(smooth) or smooth)
    duration, spread = _extent(paths, constant(plan.units.time))
    return Loop(
        plant=plant,
        policy=found.policy,
        value=judged_value(plant, found),
        critic=found.value,
        units=constant(plan.units),
        barrier=plan.barrier,
        duration=duration,
        ends=paths.ends[:_ENDS],
        spread=spread,
        smooth=None if rough else smooth,
        optimal=rounds is None and not found.method.recipe and (rough or is_traced(smooth)),
        two_speed=plan.two_speed,
        stiff=plan.stiff,
        switching=plan.fitter.switching,
    )


@compiled_with(light=True)
def _extent(paths: Paths, time_scale: Scalar) -> tuple[Array, Array]:
    # A cost is a square, so a state, and with it a derivative, takes twice as long to settle.
    returns = jnp.where(paths.kept, paths.returns, paths.returns[jnp.argmax(paths.kept)])
    return 2.5 * jnp.max(paths.settling_times(time_scale, 1e-3)), span(returns)


def is_smooth(plant: Plant, found: Attempt, error: float = _SMOOTH) -> Any:
    """Whether the fit is close enough, by a basis rich enough, to bear two derivatives."""
    n, basis = plant.states.size, found.method.basis
    # A quadratic may hold the value by luck, and nothing of how the value changes.
    rich = plant.linear_quadratic or basis.count > (n + 1) * (n + 2) // 2
    # The goal's track and the Riccati gain of a held action have no derivatives.
    rich = rich and not (plant.ranges or plant.has_only_lqr)
    return (found.verdict.error < error) & (rich and found.method.plan.horizon is None)


def _is_exact(plant: Plant, found: Attempt) -> bool:
    """Whether the fit is the value at every state."""
    linear = found.run is not None or (
        not plant.timed and found.policy.function.formula.degree(0) <= 1
    )
    return linear and holds_everywhere(plant, found.method)


def tried_outside(plant: Plant, found: Attempt) -> Attempt:
    """The attempt with its policy and its value tried from beyond the box.

    Under a transform the trials would be compiled afresh, so the value keeps to the box.
    """
    if found.method.recipe:
        return found
    if is_transformed((plant, found.policy)):
        return found._replace(method=found.method.with_plan(trust=np.zeros(())))
    bench, verdict = bench_of(plant, found.method), jax.device_get(found.verdict)
    if found.run is not None:
        found = found._replace(verdict=with_recovery(verdict, bench, found.policy))
    box, region = bench.plant.states, region_of(plant, found.method)
    wider = np.any(region.radius > box.radius)
    if not (wider and np.isfinite(verdict.mean_return)) or _is_exact(plant, found):
        return found._replace(method=found.method.with_plan(trust=np.ones(())))
    policy, value = constant((found.policy, judged_value(plant, found)))
    inside, worst = np.asarray(found.paths.returns), float(verdict.worst)
    share = trusted_share(bench, region, policy, value, inside, worst)
    return found._replace(method=found.method.with_plan(trust=np.array(share)))


def reported(plant: Plant, found: Attempt, rounds: int | None) -> Reported:
    """The value that was judged, with true derivatives, and NaN where nothing was fitted."""
    method, value = found.method, judged_value(plant, found)
    if found.paths is None:
        return Reported(value, None, None)
    loop = closed_loop(plant, found, rounds)
    if _is_exact(plant, found) or method.recipe:
        return Reported(value, loop, region_of(plant, method) if method.recipe else None)
    # Where only the state can vary, a smooth fit's own slope is true, and far cheaper.
    if not rounds or not method.plan.fitter.differentiable:
        value = loop if is_traced((plant, found.policy)) or loop.smooth is None else value
    region = towards(constant(plant.states), region_of(plant, method), constant(method.plan.trust))
    return Reported(Confined(value, region), loop, region)
