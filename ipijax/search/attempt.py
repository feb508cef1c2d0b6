"""One attempt at an answer with a planned method: run it, then judge it."""

import abc
import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ipijax.core.evaluation import fit_critic
from ipijax.core.feasible import Everywhere, Feasible
from ipijax.core.loop import Run, iterate
from ipijax.core.rounds import acting_policy
from ipijax.core.values import Anchored, LookingAhead
from ipijax.critics.boundary import Boundary
from ipijax.critics.improvement.regulated import regulated, unregulated
from ipijax.flow.paths import Paths
from ipijax.interfaces.method import Method
from ipijax.problem.box import Box
from ipijax.problem.goal import find_goal
from ipijax.problem.plant import Plant
from ipijax.problem.regulator import Regulator
from ipijax.tracing.checks import constant, is_traced, is_transformed
from ipijax.tracing.types import (
    Array,
    Parameters,
    Policy,
    Scalar,
    Value,
)
from ipijax.verdict.bench import ROUGH, Bench
from ipijax.verdict.judge import judge, with_contest
from ipijax.verdict.rivals import contest
from ipijax.verdict.safety import with_safety


class Attempt(NamedTuple):
    """A fitted value and a policy with their verdict.

    Attributes:
        initial: The policy that the rounds began with, or the one that was evaluated.
        evaluated: The policy that the critic was fitted for.
        run: The rounds, unless a policy was only evaluated.
        paths: The closed loop's paths, if it was judged by simulation.
        held_out: What leaving out blocks of the logs showed, if it was judged by that.
    """

    method: Method
    initial: Policy
    critic: Parameters
    value: Value
    evaluated: Policy
    policy: Any
    run: Run | None
    verdict: Any = None
    paths: Any = None
    held_out: Any = None


class Judge(abc.ABC):
    """Turns evidence into a verdict."""

    @abc.abstractmethod
    def __call__(self, task: "Task", found: Attempt) -> Attempt:
        """The attempt with its evidence and its verdict."""


class BySimulation(Judge):
    """Follows the closed loop from the common starts, unless the attempt has its paths already."""

    def __call__(self, task: "Task", found: Attempt) -> Attempt:
        method, bench = found.method, bench_of(task.plant, found.method)
        inputs = constant((method.plan.domain, found.value, found.policy, task.tolerance))
        domain, critic, policy, tolerance = inputs
        value = constant(judged_value(task.plant, found)) if method.plan.horizon else critic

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


class Task(NamedTuple):
    """What the attempts of one call share.

    Attributes:
        policy: The user's initial policy, or the one to evaluate.
        rounds: How many to make: ``None`` to converge, 0 to evaluate the policy.
        report: Called after each round. It returns true when time is up.
        regulator: LQR at the goal, unless the call evaluates, follows a recipe or has no model.
        enough: A regret below which no network trains on, since the model itself is in doubt.
    """

    plant: Plant
    policy: Policy | None
    tolerance: Scalar
    rounds: int | None
    report: Callable[[], bool]
    regulator: Regulator | None = None
    judge: Judge = BySimulation()
    enough: float = 0.0


def attempt(task: Task, method: Method, initial: Policy) -> Attempt:
    """Iterate from the initial policy, or evaluate it."""
    plant, aimed = task.plant, _aimed(task, method)
    if task.rounds != 0:
        softened = method.plan.barrier.soften(plant, method.plan.fitter.firmness())
        run = iterate(softened, aimed, initial, task.rounds, task.report)
        return concluded(task, method, initial, run)
    if method.plan.fitter.incremental:  # Its rounds all evaluate the one policy.
        critic = iterate(plant, aimed, initial, None, task.report, frozen=True).critic
    else:
        prepared, blank = method.plan.source.prepare(plant, method), method.blank(plant).critic
        critic = fit_critic(plant, aimed, initial, prepared, blank)
    value = _anchored(task, method, method.value(critic, initial))
    return judged(task, Attempt(method, initial, critic, value, initial, initial, None))


def concluded(task: Task, method: Method, initial: Policy, run: Run) -> Attempt:
    """The judged attempt that a run gives."""
    plant, rounds = task.plant, task.rounds
    evaluated = policy = method.policy(run.weights, plant.seen_by(method.model_free))
    if rounds is not None:
        acting = acting_policy(plant, method, initial, run.evaluated)
        evaluated = acting.first if rounds == 1 else acting.second
    if task.regulator is not None and (rounds or plant.timed) and holds_everywhere(plant, method):
        policy = unregulated(policy, task.regulator)
    elif task.regulator is not None:
        handover = np.zeros(()) if rounds else method.plan.handover
        policy = regulated(policy, task.regulator, region_of(plant, method), handover)
        if plant.has_only_lqr:
            radius = jnp.where(task.regulator.exists, jnp.inf, policy.radius)
            policy = dataclasses.replace(policy, radius=radius)
    value = _anchored(task, method, method.value(run.critic, evaluated))
    return judged(task, Attempt(method, initial, run.critic, value, evaluated, policy, run))


def judged(task: Task, found: Attempt) -> Attempt:
    return task.judge(task, found)


def bench_of(plant: Plant, method: Method) -> Bench:
    return Bench.of(constant(plant), constant(method.plan), method.recipe)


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
    if task.regulator is not None:
        lqr, given = baselines(task, found)
        found = contested(task, found, lqr.returns, (given or lqr).returns)
    return with_edge_searched(task, found)


def feasible_set(plant: Plant, found: Attempt) -> Feasible | Everywhere:
    plan = found.method.plan
    if plan.watch is None:
        return Everywhere()
    return constant(Feasible(plant, found.policy, plan.barrier, plan.watch, plan.stiff))


def with_edge_searched(task: Task, found: Attempt) -> Attempt:
    """The attempt after the search for violations, if there are constraints."""
    feasible = feasible_set(task.plant, found)
    if not isinstance(feasible, Feasible):
        return found
    bench = bench_of(task.plant, found.method)
    return found._replace(verdict=with_safety(found.verdict, bench, feasible, found.paths))


def holds_everywhere(plant: Plant, method: Method) -> bool:
    """A quadratic is the true value of a linear loop beyond its domain too."""
    return plant.has_quadratic_value and method.basis.extrapolates


def judged_value(plant: Plant, found: Attempt) -> Value:
    plan = found.method.plan
    if plan.horizon is None:
        return found.value
    return LookingAhead(found.value, plant, found.policy, plan.horizon, plan.stiff)


def region_of(plant: Plant, method: Method) -> Box:
    """The domain and the box together, since the method may have been planned for another box."""
    box, domain = constant((plant.states, method.plan.domain))
    xp: ModuleType = jnp if is_traced((box, domain)) else np
    return Box(xp.minimum(box.low, domain.low), xp.maximum(box.high, domain.high), box.periodic)


def _anchored(task: Task, method: Method, value: Value) -> Value:
    """With parameters the constant differs for each value, and no fit pins them all."""
    plant, regulator = task.plant, task.regulator
    if method.plan.goal.track is None:
        return (
            value
            if method.plan.fitter.anchors
            else Anchored(value, Boundary.at(method.plan.goal, plant))
        )
    boundary = Boundary.at(method.plan.goal if regulator is None else regulator.goal, plant)
    rests = regulator is not None and regulator.exists
    return Anchored(value, boundary._replace(fixes_slope=boundary.fixes_slope | rests))


def _aimed(task: Task, method: Method) -> Method:
    """The method with this plant's own goal, since it may have been planned for another."""
    plant, plan, regulator = task.plant, method.plan, task.regulator
    if plant.dynamics is None or plant.ending is not None:
        return method
    if plant.ranges is not None:
        return method if regulator is None else method.with_plan(goal=regulator.goal)
    if regulator is not None and not is_transformed((plant, method)):
        steady = regulator.steady and (regulator.stationary or plant.discount_rate > 0)
        return method.with_plan(
            goal=regulator.goal if steady else plan.goal._replace(found=np.False_)
        )
    wanted = np.True_ & (plant.discount_rate == 0)
    return method.with_plan(goal=find_goal(plant, plan.goal, plan.units, wanted))
