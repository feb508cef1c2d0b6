"""Solving and differentiating in one call."""

from ipijax.api.sensitivity_table import Sensitivity
from ipijax.api.solve import evaluate, solve
from ipijax.methods import Method
from ipijax.problem.problem import Problem
from ipijax.tracing.types import (
    Numbers,
    UserFunction,
)


def sensitivity(
    problem: Problem,
    x: Numbers | None = None,
    *,
    policy: UserFunction | None = None,
    method: Method | None = None,
    initial_policy: UserFunction | None = None,
) -> Sensitivity:
    """Solve the problem, and differentiate its value in every number of ``args``.

    If you have the solution already, ``solution.sensitivity(x)`` saves solving again.

    Args:
        x: A state, or states over which the value is averaged; by default points across the box.
        policy: The policy to hold fixed. Without it the controller is redesigned for each change.
        method: As for `solve`.
        initial_policy: As for `solve`.
    """
    if policy is None:
        return solve(problem, method, initial_policy=initial_policy).sensitivity(x)
    return evaluate(problem, policy, method).sensitivity(x)
