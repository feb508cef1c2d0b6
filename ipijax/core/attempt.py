"""One attempt at an answer with a planned method: run it, then judge it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import span
from ..checks import constant, is_traced, is_transformed
from ..compiler import compiled_with
from ..flow.paths import Paths
from ..improvement.regulated import regulated, unregulated
from ..methods.base import Method, Policy
from ..problem.box import Box
from ..problem.goal import find_goal
from ..problem.plant import Plant
from ..problem.regulator import Regulator
from ..verdict.bench import ROUGH, Bench
from ..verdict.judge import judge, with_contest
from ..verdict.rivals import contest
from .evaluation import fit_critic
from .loop import Run, iterate
from .rounds import acting_policy
from .slopes import Loop
from .values import Confined, LookingAhead, Value

# Each derivative of a fit loses one to two digits. Below the first error the action's derivative is
# true to 5%. Below the second, the policy's own path gives the optimal value's to well within 1%.
_SMOOTH, _NEARLY_EXACT = 1e-4, 1e-5
_ENDS = 15


class Task(NamedTuple):
    """What the attempts of one call share.

    Attributes:
        policy: The user's initial policy, or the one to evaluate.
        rounds: How many to make: ``None`` to converge, 0 to evaluate the policy.
        report: Called after each round. It returns true when time is up.
        regulator: LQR at the goal, unless the call evaluates or follows a recipe.
    """

    plant: Plant
    policy: Policy | None
    tolerance: Any
    rounds: int | None
    report: Callable[[], Any]
    regulator: Regulator | None = None


class Attempt(NamedTuple):
    """A fitted value and a policy with their verdict.

    ``run`` is ``None`` for an evaluation, and ``paths`` for an answer from logs.
    """

    method: Method
    initial: Policy
    critic: Any
    value: Value
    policy: Any
    verdict: Any
    run: Run | None
    paths: Any = None


def attempt(task: Task, method: Method, initial: Policy) -> Attempt:
    """Iterate from the initial policy, or evaluate it."""
    plant, aimed = task.plant, _aimed(task, method)
    if task.rounds != 0:
        return concluded(
            task, method, initial, iterate(plant, aimed, initial, task.rounds, task.report)
        )
    if method.plan.fitter.scheduled:  # Its rounds all evaluate the one policy.
        critic = iterate(plant, aimed, initial, None, task.report, frozen=True).critic
    else:
        prepared, blank = method.plan.source.prepare(plant, method), method.blank(plant).critic
        critic = fit_critic(plant, aimed, initial, prepared, blank)
    value = method.value(critic, initial)
    return judged(task, Attempt(method, initial, critic, value, initial, None, None))


def concluded(task: Task, method: Method, initial: Policy, run: Run) -> Attempt:
    """The judged attempt that a run gives."""
    plant, rounds = task.plant, task.rounds
    evaluated = policy = method.policy(run.weights, plant.seen_by(method.model_free))
    if rounds is not None:
        acting = acting_policy(plant, method, initial, run.evaluated)
        evaluated = acting.first if rounds == 1 else acting.second
    if task.regulator is not None and rounds and _holds_everywhere(plant, method):
        policy = unregulated(policy, task.regulator)
    elif task.regulator is not None:
        handover = np.zeros(()) if rounds else method.plan.handover
        policy = regulated(policy, task.regulator, region_of(plant, method), handover)
    value = method.value(run.critic, evaluated)
    return judged(task, Attempt(method, initial, run.critic, value, policy, None, run))


def bench_of(plant: Plant, method: Method) -> Bench:
    return Bench.of(constant(plant), constant(method.plan), method.recipe)


def judged(task: Task, found: Attempt) -> Attempt:
    """The attempt with a verdict on its value, from its paths if it has them already."""
    method, bench = found.method, bench_of(task.plant, found.method)
    inputs = constant((method.plan.domain, found.value, found.policy, task.tolerance))
    domain, critic, policy, tolerance = inputs
    value = constant(_looking_ahead(task.plant, found)) if method.plan.horizon else critic

    def on(paths: Paths) -> Attempt:
        fitted = found.run is not None and method.plan.stand_in is None
        claims = value, critic, policy
        verdict = judge(bench, domain, method.needs_affine, *claims, paths, tolerance, fitted)
        return found._replace(verdict=verdict, paths=paths)

    if found.paths is not None:
        return on(found.paths)
    if method.basis.accuracy < ROUGH and not is_transformed((bench, inputs)):
        rough = on(bench.follow(policy))
        if rough.verdict.error > 100 * ROUGH:  # Finer simulation would show nothing new.
            return rough
    return on(bench.follow(policy, accuracy=min(method.basis.accuracy, ROUGH)))


def baselines(task: Task, found: Attempt) -> tuple[Paths, Paths | None]:
    """The paths of clipped LQR, and those of the user's initial policy if there is one."""
    bench, given = bench_of(task.plant, found.method), constant(task.policy)
    return bench.follow(constant(found.policy).alone()), given and bench.follow(given)


def contested(task: Task, found: Attempt, lqr_returns: Array, known: Array) -> Attempt:
    """The attempt with its regret, given the best returns that other controllers have earned."""
    bench, policy = bench_of(task.plant, found.method), constant(found.policy)
    result = contest(bench, policy, found.paths, lqr_returns, known)
    return found._replace(verdict=with_contest(found.verdict, result, constant(task.tolerance)))


def single_attempt(task: Task, method: Method) -> Attempt:
    """One attempt with its whole verdict, under any transform."""
    initial = task.policy or task.regulator
    assert initial is not None
    found = attempt(task, method, initial)
    if task.regulator is None:
        return found
    lqr, given = baselines(task, found)
    return contested(task, found, lqr.returns, (given or lqr).returns)


def closed_loop(plant: Plant, found: Attempt, rounds: int | None) -> Loop:
    """The attempt's loop, from which the derivatives of its value come."""
    plan, paths = found.method.plan, found.paths
    smooth = is_smooth(plant, found, _NEARLY_EXACT) & (
        found.run is None or found.run.differentiable
    )
    rough = plan.fitter.scheduled or not (is_traced(smooth) or smooth)
    duration, spread = _extent(paths, constant(plan.units.time))
    return Loop(
        plant=plant,
        policy=found.policy,
        value=_looking_ahead(plant, found),
        critic=found.value,
        units=constant(plan.units),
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
def _extent(paths: Paths, time_scale: Array) -> tuple[Array, Array]:
    # A cost is a square, so a state, and with it a derivative, takes twice as long to settle.
    return 2.5 * jnp.max(paths.settling_times(time_scale, 1e-3)), span(paths.returns)


def is_smooth(plant: Plant, found: Attempt, error: float = _SMOOTH) -> Any:
    """Whether the fit is close enough, by a basis rich enough, to bear two derivatives."""
    n, basis = plant.states.size, found.method.basis
    # A quadratic may hold the value by luck, and nothing of how the value changes.
    rich = plant.linear_quadratic or basis.count > (n + 1) * (n + 2) // 2
    return (found.verdict.error < error) & (rich and found.method.plan.horizon is None)


def reported_value(plant: Plant, found: Attempt, rounds: int | None) -> Value:
    """The value that was judged, with true derivatives, and NaN where nothing was fitted."""
    method, value = found.method, _looking_ahead(plant, found)
    linear = found.run is not None or found.policy.function.formula.degree(0) <= 1
    if found.paths is None or (linear and _holds_everywhere(plant, method)) or method.recipe:
        return value
    if not rounds or method.plan.fitter.scheduled:
        loop = closed_loop(plant, found, rounds)
        # Where only the state can vary, a smooth fit's own slope is true, and far cheaper.
        value = loop if is_traced((plant, found.policy)) or loop.smooth is None else value
    return Confined(value, region_of(plant, method))


def _holds_everywhere(plant: Plant, method: Method) -> bool:
    """A quadratic is the true value of a linear loop beyond its domain too."""
    return plant.linear_quadratic and method.basis.extrapolates


def _looking_ahead(plant: Plant, found: Attempt) -> Value:
    plan = found.method.plan
    if plan.horizon is None:
        return found.value
    return LookingAhead(found.value, plant, found.policy, plan.horizon, plan.stiff)


def region_of(plant: Plant, method: Method) -> Box:
    """The domain and the box together, since the method may have been planned for another box."""
    box, domain = constant((plant.states, method.plan.domain))
    xp: Any = jnp if is_traced((box, domain)) else np
    return Box(xp.minimum(box.low, domain.low), xp.maximum(box.high, domain.high), box.periodic)


def _aimed(task: Task, method: Method) -> Method:
    """The method with this plant's own goal, since it may have been planned for another."""
    plant, plan, regulator = task.plant, method.plan, task.regulator
    if regulator is not None and not is_transformed((plant, method)):
        steady = regulator.steady and (regulator.stationary or plant.discount_rate > 0)
        return method.with_plan(
            goal=regulator.goal if steady else plan.goal._replace(found=np.False_)
        )
    wanted = np.True_ & (plant.discount_rate == 0)
    return method.with_plan(goal=find_goal(plant, plan.goal, plan.units, wanted))
