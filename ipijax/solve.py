"""The entry points: `solve` and `evaluate`."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from . import logs
from .automatic.planning import planned
from .automatic.search import Search
from .automatic.survey import Survey, survey
from .checks import as_count, as_floats, constant, is_traced, is_transformed, require_positive
from .core.attempt import Attempt, attempt_evaluation, attempt_solve
from .core.derivatives import differentiable_if
from .core.rounds import opening_inertia
from .function import StateFunction
from .methods import IPI, Method
from .methods.action_dependent import OverActions
from .methods.base import Policy
from .problem.box import Box
from .problem.plant import Plant, trace_policy, trace_problem
from .problem.problem import Problem
from .progress import progress_bar
from .report import numbers
from .solution import Answer, Evaluation, History, Solution
from .verdict.faults import inspect
from .verdict.result import MESSAGES, Code, SolveError

# Past three states no grid is affordable, and the kinks of a value cannot be resolved as finely.
_TOLERANCE, _TOLERANCE_PAST_THREE_STATES = 0.01, 0.03

_A = TypeVar("_A", bound=Answer)


def solve(
    problem: Problem,
    method: Method | None = None,
    *,
    initial_policy: Callable[[Array], Any] | None = None,
    data: Any = None,
    iterations: int | None = None,
    tolerance: float | None = None,
    throw: bool = True,
    budget: float = 1.0,
    mesh: Mesh | None = None,
) -> Solution:
    """Find the policy that maximises ∫ exp(−discount_rate·t) R dt from every state of the box.

    Args:
        problem: What to solve.
        method: `IPI` (the default with a model), `IAPI`, `IQPI`, `IEPI` or `ICPI`. Under ``jit``,
            ``grad`` or ``vmap``, pass ``solution.method`` from an ordinary call.
        initial_policy: ``initial_policy(x)``; by default the feasible action nearest zero. It need
            not be admissible, unless ``iterations`` is given.
        data: A list of `Episode` to learn from in place of a model.
        iterations: Make exactly this many rounds from the initial policy.
        tolerance: The greatest ``error`` that counts as a success. By default 0.01, or 0.03 past
            three states; a recipe (``iterations`` or `ipijax.paper.method`) has none.
        throw: Whether a failure raises `SolveError`, or returns with ``success`` false.
        budget: Multiplies the size of the largest basis that refinement may try.
        mesh: Devices, on one host or several, to divide the windows among.
    """
    rounds = None if iterations is None else as_count(iterations, "iterations")
    require_positive(budget, "budget")
    plant, method = _prepare(problem, method, data, mesh)
    initial = trace_policy(initial_policy, plant)
    limit = _tolerance(
        tolerance, np.inf if method.recipe or rounds else _default_tolerance(plant, data)
    )
    with progress_bar(method.name, rounds) as bar:

        def run(method: Method) -> Attempt:
            return attempt_solve(plant, method, initial, limit, rounds, bar.update)

        if data is None:
            attempt = _answer(plant, method, initial, limit, budget, run, rounds, bar.update)
        else:
            attempt = logs.learn(plant, method, initial, data, limit, budget, rounds, bar.update)
    return _checked(_solution(plant, attempt, limit, rounds), throw)


def evaluate(
    problem: Problem,
    policy: Callable[[Array], Any],
    method: Method | None = None,
    *,
    data: Any = None,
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
    plant, method = _prepare(problem, method, data, mesh)
    traced = trace_policy(policy, plant)
    limit = _tolerance(tolerance, np.inf if method.recipe else _default_tolerance(plant, data))

    def run(method: Method) -> Attempt:
        return attempt_evaluation(plant, method, traced, limit)

    if data is None:
        attempt = _answer(plant, method, traced, limit, budget, run, 0, lambda: None)
    else:
        attempt = logs.learn(plant, method, traced, data, limit, budget, 0, lambda: None)
    n, m, valid = plant.states.size, plant.actions.size, attempt.verdict.code == Code.SUCCESS
    functions = {
        name: StateFunction(_guarded(valid, f), n, m if isinstance(f, OverActions) else None)
        for name, f in attempt.method.extras(attempt.critic).items()
    }
    value = StateFunction(_guarded(valid, attempt.value), n)
    return _checked(
        Evaluation(value, attempt.method, attempt.verdict, limit, plant.states, functions), throw
    )


def _prepare(
    problem: Problem, method: Method | None, data: Any, mesh: Mesh | None
) -> tuple[Plant, Method]:
    plant = trace_problem(problem if data is None else logs.sized(problem, data))
    if method is None:
        method = IPI() if data is None else logs.default_method(plant)
    if not isinstance(method, Method):
        raise TypeError(
            f"method must be one such as IPI(), with its parentheses, or paper.method('ipi'), not "
            f"{method!r}."
        )
    if plant.dynamics is None and data is None:
        raise ValueError(
            "The problem's dynamics are unknown, so it needs logs: pass data=episodes."
        )
    plan = method.plan
    if plan and (plan.domain.periodic, plan.usual.size) != (
        plant.states.periodic,
        plant.actions.size,
    ):
        raise ValueError(
            "This method was planned for a problem with boxes of another shape. Pass "
            f"{method.name}() to have it planned for this one."
        )
    return plant, dataclasses.replace(method, mesh=mesh).bind(plant)


def _default_tolerance(plant: Plant, data: Any) -> float:
    if data is not None:
        return logs.DEFAULT_TOLERANCE
    return _TOLERANCE if plant.states.size <= 3 else _TOLERANCE_PAST_THREE_STATES


def _tolerance(tolerance: float | None, default: float) -> Any:
    if tolerance is None:
        return np.array(default)
    limit = as_floats(tolerance, "tolerance")
    if np.ndim(limit) or not (is_traced(limit) or limit > 0):
        raise ValueError(f"tolerance must be one positive number, not {tolerance}.")
    return limit


def _answer(
    plant: Plant,
    method: Method,
    policy: Policy,
    tolerance: Any,
    budget: float,
    run: Callable[[Method], Attempt],
    rounds: int | None,
    report: Callable[[], Any],
) -> Attempt:
    """Plan the method as far as is needed, and run it. ``rounds`` is 0 for an evaluation."""
    transformed = is_transformed((plant, method, policy, tolerance))
    if method.plan is not None:
        if not transformed:
            _refuse_faults(plant, method, method.plan.usual)
        return run(method)
    if transformed:
        if method.basis is None:
            raise ValueError(
                "Choosing a basis needs concrete numbers, which jit, grad and vmap hide. Solve "
                "once outside the transform and pass solution.method, or give the method a basis."
            )
        method = planned(plant, method, survey(plant), plant.states)
        plain = method.recipe or method.plan.fitter.scheduled
        return run(
            method if plain else method.with_plan(inertia=opening_inertia(method.time_scale))
        )

    scales: Survey = jax.device_get(survey(plant))
    _refuse_faults(plant, method, scales.usual)
    if method.recipe or (rounds and method.basis is not None):
        return run(planned(plant, method, scales, plant.states))
    aim = float(tolerance) if tolerance < np.inf else _default_tolerance(plant, None)
    found = Search(plant, method, scales, policy, rounds != 0, aim, budget, report).run()
    return found if aim == tolerance and not rounds else run(found.method)


def _refuse_faults(plant: Plant, method: Method, usual: Box) -> None:
    code, x, u = jax.device_get(inspect(plant, usual, method.needs_affine))
    if code != Code.SUCCESS:
        located = code in (Code.DYNAMICS_NOT_FINITE, Code.REWARD_NOT_FINITE)
        place = f" One such point is x = {numbers(x)}, u = {numbers(u)}." if located else ""
        raise ValueError(MESSAGES[Code(int(code))] + place)


def _guarded(valid: Array, tree: Any) -> Any:
    return differentiable_if(valid, tree) if is_traced(tree) else tree


def _solution(plant: Plant, attempt: Attempt, tolerance: Any, rounds: int | None) -> Solution:
    run, method, n = attempt.run, attempt.method, plant.states.size
    assert run is not None
    valid = attempt.verdict.code == Code.SUCCESS
    history = History(
        run.changes, run.trail, run.first, attempt.initial, method, plant.seen_by(method.model_free)
    )
    if rounds is None and not method.recipe:
        # Solving again with this method resumes from the answer, steadied by inertia.
        fitter = method.plan.fitter.resumed(method.basis)
        inertia = (not fitter.scheduled) * opening_inertia(method.time_scale)
        start = constant(run.weights)
        method = method.with_plan(start=start, fitter=fitter, inertia=inertia, decay=np.array(0.5))
    return Solution(
        value=StateFunction(_guarded(valid, attempt.value), n),
        method=method,
        verdict=attempt.verdict,
        tolerance=tolerance,
        states=plant.states,
        policy=StateFunction(_guarded(valid & run.differentiable, attempt.policy), n),
        iterations=run.rounds,
        history=_guarded(valid & run.differentiable, history),
        settled=run.differentiable,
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
