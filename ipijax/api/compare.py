"""Comparing methods on one problem."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from ipijax.api.display import Table, tabulated
from ipijax.api.solution import Solution
from ipijax.api.solve import solve
from ipijax.methods import Method
from ipijax.problem.problem import Problem


def compare(
    problem: Problem, methods: Iterable[Method] | Mapping[str, Method], **options: Any
) -> Table:
    """Solve with each method twice, and tabulate how it did.

    The columns are ``compile_time`` (the first call less the second) and ``run_time`` (the second)
    in seconds, ``error``, ``closed_loop_return`` (the mean from the box, or NaN from logs) and
    ``result``. A method that fails or refuses the problem has a row that says why.

    Args:
        methods: Methods, or a mapping from the names of the rows to methods.
        options: Further arguments of `solve`.
    """
    named = methods.items() if isinstance(methods, Mapping) else [(_name(m), m) for m in methods]
    rows, refusals = [], []
    for name, method in named:
        try:
            first = timed_solve(problem, method, **options)[1]
        except ValueError as refusal:
            refusals.append(refusal)
            rows.append({"method": name, "result": f"refused: {refusal}"})
            continue
        solution, second = timed_solve(problem, method, **options)
        rows.append(
            {
                "method": name,
                "compile_time": max(first - second, 0.0),
                "run_time": second,
                "error": float(solution.error),
                "closed_loop_return": float(solution.verdict.mean_return),
                "result": solution.result.name,
            }
        )
    if len(refusals) == len(rows):
        raise refusals[0] if refusals else ValueError("compare needs at least one method.")
    columns = ["method", "compile_time", "run_time", "error", "closed_loop_return", "result"]
    return tabulated(rows, columns=columns).set_index("method")


def timed_solve(problem: Problem, method: Method | None, **options: Any) -> tuple[Solution, float]:
    """A solution, failed or not, and the seconds that it took."""
    began = time.perf_counter()
    solution = jax.block_until_ready(solve(problem, method, **{**options, "throw": False}))
    return solution, time.perf_counter() - began


def _name(method: Method) -> str:
    if not isinstance(method, Method):
        raise TypeError(f"compare needs methods such as IPI(), not {method!r}.")
    return method.name
