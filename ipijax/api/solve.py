"""The entry points: `solve` and `evaluate`."""

import dataclasses
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from ipijax import logs
from ipijax.api.requests import TOLERANCE, prepare, tolerance_of
from ipijax.api.routes import ENOUGH, by_the_better_route
from ipijax.api.sensitivity_table import Study
from ipijax.api.solution import Answer, Evaluation, History, Solution, of_state
from ipijax.core.derivatives import differentiable_if
from ipijax.core.rounds import first_continuation
from ipijax.methods import Method
from ipijax.methods.action_dependent import OverActions
from ipijax.problem.episode import Episode, Logs, as_episodes
from ipijax.problem.plant import Plant
from ipijax.problem.problem import Problem
from ipijax.problem.regulator import find_regulator
from ipijax.problem.tracing import trace_policy
from ipijax.search.attempt import (
    Attempt,
    Task,
    feasible_set,
    single_attempt,
)
from ipijax.search.driver import Search
from ipijax.search.planning import planned
from ipijax.search.progress import Progress
from ipijax.search.reported import is_smooth, reported, tried_outside
from ipijax.search.survey import Survey, survey
from ipijax.search.training import with_modes
from ipijax.tracing.checks import (
    as_count,
    constant,
    is_traced,
    is_transformed,
    require_positive,
)
from ipijax.tracing.function import StateFunction
from ipijax.tracing.types import (
    Array,
    Scalar,
    UserFunction,
)
from ipijax.verdict.faults import refuse_faults
from ipijax.verdict.judge import USABLE
from ipijax.verdict.result import MESSAGES, Code, SolveError

_A = TypeVar("_A", bound=Answer)
_T = TypeVar("_T")


def solve(
    problem: Problem,
    method: Method | None = None,
    *,
    initial_policy: UserFunction | None = None,
    data: Logs | None = None,
    iterations: int | None = None,
    tolerance: float | None = None,
    throw: bool = True,
    budget: float = 1.0,
    mesh: Mesh | None = None,
    time_limit: float | None = None,
) -> Solution:
    """Find the policy that maximises ∫ exp(−discount_rate·t) R dt from every state of the box.

    Args:
        problem: What to solve.
        method: `IPI` (the default with a model), `IAPI`, `IQPI`, `IEPI` or `ICPI`. Under ``jit``,
            ``grad`` or ``vmap``, pass ``solution.method`` from an ordinary call.
        initial_policy: ``initial_policy(x)``; by default LQR, or with ``iterations``, a recipe or
            logs the feasible action nearest zero. Only ``iterations`` needs it to be admissible.
        data: A list of `Episode` to learn from. With no method, the answer is the better of one
            from a model fitted to them and a model-free one. A named method is model-free.
        iterations: Make exactly this many rounds from the initial policy.
        tolerance: The greatest ``error`` that counts as a success. By default 0.01; a recipe
            (``iterations`` or `ipijax.paper.method`) has none. Above 0.03 it also allows that
            much ``regret``.
        throw: Whether a failure raises `SolveError`, or returns with ``success`` false.
        budget: Multiplies the size of the largest basis that refinement may try.
        mesh: Devices, on one host or several, to divide the windows among.
        time_limit: Seconds, after which the best answer so far is judged and returned. The round
            in hand and the judging are finished first.
    """
    rounds = None if iterations is None else as_count(iterations, "iterations")
    require_positive(budget, "budget")
    require_positive(time_limit, "time_limit")
    episodes = None if data is None else as_episodes(data)
    identified = isinstance(method, Method) and method.plan and method.plan.identified
    routed = episodes is not None and rounds is None and (method is None or identified)
    given = None if routed else method
    prepared = prepare(problem, given, episodes, mesh, rounds is not None)
    with Progress("solve" if routed else prepared[1].name, rounds, time_limit) as progress:

        def solved(stated: Problem, episodes: list[Episode] | None) -> Solution:
            both = prepare(stated, None, episodes, mesh, False) if routed else prepared
            asked = _Asked(initial_policy, rounds, tolerance, budget, ENOUGH * bool(routed))
            return _solved(stated, *both, episodes, asked, progress)

        if episodes is None or not routed:
            return _checked(solved(problem, episodes), throw)
        limit = tolerance_of(tolerance, False, episodes)
        return _checked(by_the_better_route(problem, episodes, solved, limit, progress), throw)


class _Asked(NamedTuple):
    """As in `solve`, and for ``enough`` in `Task`."""

    initial_policy: UserFunction | None
    rounds: int | None
    tolerance: float | None
    budget: float
    enough: float


def _solved(
    problem: Problem,
    plant: Plant,
    method: Method,
    data: list[Episode] | None,
    asked: _Asked,
    progress: Progress,
) -> Solution:
    """The answer of one method, from the plant's model or else from the logs alone."""
    initial_policy, rounds, tolerance, budget, enough = asked
    # A search starts from LQR; plain rounds start where the paper's do.
    searching = data is None and rounds is None and not method.recipe
    initial = None if searching and initial_policy is None else trace_policy(initial_policy, plant)
    limit = tolerance_of(tolerance, method.recipe or rounds is not None, data)
    if progress.limited and is_transformed(constant((plant, method, initial, limit))):
        raise ValueError("time_limit cannot be kept under jit or vmap. Leave it out there.")
    if data is None:
        attempt = _answer(
            Task(plant, initial, limit, rounds, progress.round, enough=enough),
            method,
            budget,
            progress,
        )
        attempt = tried_outside(plant, attempt)
    else:
        assert initial is not None
        attempt = logs.learn(plant, method, initial, data, limit, budget, rounds, progress.round)
    return _solution(problem, plant, attempt, limit, rounds)


def evaluate(
    problem: Problem,
    policy: UserFunction,
    method: Method | None = None,
    *,
    data: Logs | None = None,
    tolerance: float | None = None,
    throw: bool = True,
    budget: float = 1.0,
    mesh: Mesh | None = None,
) -> Evaluation:
    """Find the return ∫ exp(−discount_rate·t) R dt of ``policy(x)`` from every state of the box.

    Actions beyond the limits are clipped to them. The other arguments are those of `solve`.
    """
    if policy is None:
        raise TypeError("evaluate needs a policy: a function from a state to an action.")
    require_positive(budget, "budget")
    data = None if data is None else as_episodes(data)
    plant, method = prepare(problem, method, data, mesh, False)
    traced = trace_policy(policy, plant)
    limit = tolerance_of(tolerance, method.recipe, data)
    with Progress(method.name, None) as progress:
        if data is None:
            attempt = _answer(
                Task(plant, traced, limit, 0, progress.round), method, budget, progress
            )
            attempt = tried_outside(plant, attempt)
        else:
            attempt = logs.learn(plant, method, traced, data, limit, budget, 0, progress.round)
    n, m, valid = plant.states.size, plant.actions.size, attempt.verdict.code == Code.SUCCESS
    functions = {
        name: StateFunction(_guarded(valid, f), n, m if isinstance(f, OverActions) else None)
        for name, f in attempt.method.extras(attempt.critic).items()
    }
    value, study = _value(problem, plant, attempt, 0)
    feasible = of_state(plant, feasible_set(plant, attempt))
    return _checked(
        Evaluation(
            value,
            attempt.method,
            attempt.verdict,
            limit,
            problem.states,
            feasible,
            study,
            functions,
        ),
        throw,
    )


def _answer(task: Task, method: Method, budget: float, progress: Progress) -> Attempt:
    """Plan the method as far as is needed, and run it."""
    if task.rounds == 0 and method.plan and not method.plan.source.evaluates:
        method = method.replace()
    plant, rounds, plan = task.plant, task.rounds, method.plan
    transformed = is_transformed((plant, method, task.policy, task.tolerance))
    regulate = rounds != 0 and not method.recipe
    if plan is not None:
        if not transformed:
            refuse_faults(plant, plan.action_range, method.needs_affine)
        inputs = constant((plan.barrier.soften(plant), plan.goal, plan.units))
        regulator = find_regulator(*inputs) if regulate else None
        return single_attempt(task._replace(regulator=regulator), method)
    if transformed and (method.basis is None or plant.constraints):
        raise ValueError(
            "Choosing a basis needs concrete numbers, which jit, grad and vmap hide. Solve "
            "once outside the transform and pass solution.method, or without constraints give the "
            "method a basis."
        )
    scales: Survey = (
        survey(plant, regulate) if transformed else jax.device_get(survey(plant, regulate))
    )
    task = task._replace(regulator=scales.regulator)
    if not transformed:
        refuse_faults(plant, scales.action_range, method.needs_affine)
    if transformed or method.recipe or (rounds and method.basis is not None):
        method = planned(plant, method, scales, plant.states)
        if transformed and not (method.recipe or method.plan.fitter.incremental):
            method = method.with_plan(continuation=first_continuation(method.time_scale))
        return single_attempt(task, method)

    scales = with_modes(plant, scales)
    progress.stage(scales.describe())
    aim = task.tolerance if task.tolerance < np.inf else np.array(TOLERANCE)
    converging = task._replace(tolerance=aim, rounds=0 if rounds == 0 else None)
    found = Search(converging, method, scales, budget, progress).run(rounds is None)
    if rounds:
        return single_attempt(task, found.method.with_plan(horizon=None, stand_in=None))
    return found if aim == task.tolerance else _without_limits(found)


def _without_limits(found: Attempt) -> Attempt:
    """The attempt as judged with no tolerance, under which any admissible policy passes."""
    passes = found.verdict.code in USABLE
    code = np.array(int(Code.SUCCESS)) if passes else found.verdict.code
    return found._replace(verdict=dataclasses.replace(found.verdict, code=code))


def _value(
    problem: Problem, plant: Plant, attempt: Attempt, rounds: int | None
) -> tuple[StateFunction, Study | None]:
    value, loop, region = reported(plant, attempt, rounds)
    value = _guarded(attempt.verdict.code == Code.SUCCESS, value)
    study = None if loop is None else Study.of(problem, loop, region, attempt.verdict.worst)
    return of_state(plant, value), study


def _guarded(valid: Array, tree: _T) -> _T:
    return differentiable_if(valid, tree) if is_traced(tree) else tree


def _solution(
    problem: Problem, plant: Plant, attempt: Attempt, tolerance: Scalar, rounds: int | None
) -> Solution:
    run, method = attempt.run, attempt.method
    assert run is not None
    valid = attempt.verdict.code == Code.SUCCESS
    settled = run.differentiable
    if rounds is None and not method.recipe and attempt.paths is not None:
        settled = settled & is_smooth(plant, attempt)
    history = History(
        run.changes,
        run.trail,
        run.first,
        attempt.initial,
        method,
        plant.seen_by(method.model_free),
        problem.horizon,
    )
    if rounds is None and not method.recipe and method.plan.fitter.resumes:
        # Solving again with this method resumes from the answer, steadied by continuation.
        fitter = method.plan.fitter.resumed(method.basis)
        continuation = (not fitter.incremental) * first_continuation(method.time_scale)
        start = constant(run.weights)
        method = method.with_plan(
            start=start, fitter=fitter, continuation=continuation, decay=np.array(0.5)
        )
    value, study = _value(problem, plant, attempt, rounds)
    return Solution(
        value=value,
        method=method,
        verdict=attempt.verdict,
        tolerance=tolerance,
        states=problem.states,
        feasible=of_state(plant, feasible_set(plant, attempt)),
        study=study,
        policy=of_state(plant, _guarded(valid & settled, attempt.policy)),
        iterations=run.rounds,
        history=_guarded(valid & settled, history),
        settled=settled,
    )


def _checked(answer: _A, throw: bool) -> _A:
    """Raise for a failure: now if its code is known, and otherwise when the program runs."""
    code = answer.verdict.code
    if not throw:
        return answer
    if is_traced(code):
        messages = [f"{code.name}: {MESSAGES[code]}" for code in Code]
        return eqx.branched_error_if(answer, jnp.asarray(code != Code.SUCCESS), code, messages)
    if code != Code.SUCCESS:
        raise SolveError(str(answer), answer)
    return answer
