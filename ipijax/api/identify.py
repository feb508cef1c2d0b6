"""The entry point `identify`."""

import dataclasses

from ipijax import logs
from ipijax.logs.steps import read_steps
from ipijax.models.model import MOST_WEIGHTS, Evidence, Model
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
        SolveError: The logs are too short, or their actions are only a feedback of the state.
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
    return model


def evidence_of(problem: Problem, data: Logs) -> tuple[Problem, Evidence]:
    """The problem as it is to be fitted, and its checked logs."""
    episodes = as_episodes(data)
    problem = logs.sized(problem, episodes)
    if isinstance(problem, Problem):
        problem = dataclasses.replace(problem, **dict.fromkeys(_EXTENSIONS))
    plant = trace_problem(problem)
    logs.refuse_transforms(plant)
    if plant.dynamics is not None:
        problem, plant = with_real_args(problem, plant)
    return problem, Evidence.of(plant, read_steps(episodes, plant.states, plant.actions.size))
