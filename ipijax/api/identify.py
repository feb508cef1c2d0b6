"""The entry point `identify`."""

import dataclasses
from typing import Any

from ipijax import logs
from ipijax.logs.steps import read_steps
from ipijax.models.evidence import MOST_WEIGHTS, Evidence
from ipijax.models.model import Model
from ipijax.problem.episode import Logs, as_episodes
from ipijax.problem.problem import Problem
from ipijax.problem.tracing import trace_problem, with_real_args
from ipijax.search.progress import Progress
from ipijax.verdict.result import MESSAGES, SolveError

_EXTENSIONS = ("constraints", "target", "horizon", "terminal_reward", "parameters", "sample_time")


def identify(problem: Problem, data: Logs) -> Model:
    """Fit a continuous-time model to logs, by the error of its simulations.

    With no dynamics, held-out simulation chooses among an affine model, sparse nonlinear terms and
    a small network. A coupling given as ``ControlAffine(None, g)`` is kept. With whole dynamics,
    the numbers in ``args`` are fitted, starting from their given values. A delay of the actions
    and a lag of each sensor are estimated too.

    Args:
        problem: Its box says which states are angles. Without a discount, the model rests at the
            reward's peak if the logs allow that.
        data: An `Episode` or a list of them, which may have been logged in closed loop.

    Raises:
        SolveError: The logs are too short, their actions are only a feedback of the state, or no
            model explains them. In that last case the error's ``solution`` is the best model.
    """
    problem, evidence = evidence_of(problem, data)
    if evidence.weights > MOST_WEIGHTS:
        raise ValueError(
            f"A model of this plant has {evidence.weights:,} weights or numbers in args, and "
            f"identify fits at most {MOST_WEIGHTS}. Take known numbers out of args, or use "
            "solve(problem, data=...), which needs no model."
        )
    with Progress("identify", None) as progress:
        model = evidence.model(problem.args, evidence.plant.dynamics is not None, progress)
    if not isinstance(model, Model):
        raise SolveError(f"{model.name}: {MESSAGES[model]}")
    if not model.explains:
        advice = "Check the dynamics, or give nearer guesses in args. " * (model.kind == "given")
        raise SolveError(
            f"UNEXPLAINED: No model that was tried explains the logs. {advice}A state or an input "
            f"may be missing from them, or sampled too slowly: record it.\n{model}",
            model,
        )
    return model


def evidence_of(problem: Problem, data: Logs) -> tuple[Problem, Evidence]:
    """The problem as it is to be fitted, and its checked logs."""
    episodes = as_episodes(data)
    problem = logs.sized(problem, episodes)
    if isinstance(problem, Problem):
        plain: dict[str, Any] = dict.fromkeys(_EXTENSIONS)
        problem = dataclasses.replace(problem, **plain)
    plant = trace_problem(problem)
    logs.refuse_transforms(plant)
    if plant.dynamics is not None:
        problem, plant = with_real_args(problem, plant)
    evidence = Evidence.of(plant, read_steps(episodes, plant.states, plant.actions.size))
    if plant.dynamics is not None and not evidence.is_defined:
        raise ValueError(
            "The dynamics return NaN or infinity along the logs, with the numbers now in args: "
            f"{problem.args}. The fit starts from those, so give each a rough, finite guess."
        )
    return problem, evidence
