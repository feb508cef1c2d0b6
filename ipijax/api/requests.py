"""Checking what `solve` or `evaluate` is asked, before any work."""

import dataclasses

import numpy as np
from jax.sharding import Mesh

from ipijax import logs
from ipijax.interfaces.method import Method
from ipijax.methods import IPI
from ipijax.problem.episode import Episode
from ipijax.problem.plant import Plant
from ipijax.problem.problem import Problem
from ipijax.problem.tracing import trace_problem
from ipijax.search.survey import with_parts
from ipijax.tracing.checks import as_floats, constant, is_traced, is_transformed
from ipijax.tracing.types import Scalar

#: The error that counts as a success with a model: about what an engineer can read off a plot.
TOLERANCE = 0.01


def prepare(
    problem: Problem,
    method: Method | None,
    data: list[Episode] | None,
    mesh: Mesh | None,
    plain: bool,
) -> tuple[Plant, Method]:
    """The traced problem and its method. ``plain`` says that a number of rounds was asked for."""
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
    unfit = {
        "Learning from logs": data is not None,
        method.name: not method.on_policy,
        "A recipe": method.recipe,
        "iterations=": plain,
    }
    if plant.extensions and any(unfit.values()):
        raise ValueError(
            f"{max(unfit, key=unfit.__getitem__)} cannot serve a problem with "
            f"{' and '.join(plant.extensions)}. Solve it from a model, with the default method."
            + " identify(problem, data).stated_in(problem) gives it one."
            * (data is not None)
        )
    plan = method.plan
    shape = plant.states.periodic, plant.actions.size, plant.extensions
    if plan and (plan.domain.periodic, plan.action_range.size, plan.extensions) != shape:
        raise ValueError(
            "This method was planned for a problem with boxes of another shape, or with other "
            f"conditions. Pass {method.name}() to have it planned for this one."
        )
    if plan and plan.sampling and plant.sampling:
        sampling = dataclasses.replace(plan.sampling, time=plant.sampling.time)
        plant = dataclasses.replace(plant, sampling=sampling)
        method = method.with_plan(sampling=constant(sampling))
    elif plant.sampling and is_transformed(constant(plant)):
        raise ValueError(
            "A sample time is planned for with concrete numbers, which jit and vmap hide. Solve "
            "once outside the transform and pass solution.method."
        )
    else:
        plant = with_parts(plant)
    return plant, dataclasses.replace(method, mesh=mesh).bind(plant)


def tolerance_of(given: float | None, unlimited: bool, data: list[Episode] | None) -> Scalar:
    """The tolerance that was given, or else the default."""
    if given is None:
        default = TOLERANCE if data is None else logs.DEFAULT_TOLERANCE
        return np.array(np.inf if unlimited else default)
    limit = as_floats(given, "tolerance")
    if np.ndim(limit) or not (is_traced(limit) or limit > 0):
        raise ValueError(f"tolerance must be one positive number, not {given}.")
    return limit
