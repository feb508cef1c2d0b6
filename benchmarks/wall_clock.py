"""The paper's experiment, ten iterations of each algorithm, against tuned NumPy."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import ipijax as ipi
from ipijax.core import evaluation
from ipijax.interfaces.source import Request
from ipijax.problem.tracing import trace_problem

from . import numpy_baseline
from .measure import RESULTS, fastest, isolated, once, peak_megabytes, publish

ROUNDS = 10


def with_numpy(name: str) -> dict[str, float]:
    return {"numpy_s": fastest(lambda: numpy_baseline.run(name, ROUNDS))}


def with_ipijax(name: str) -> tuple[dict[str, float], dict[str, float]]:
    problem, method = ipi.systems.pendulum(), ipi.paper.method(name)

    @jax.jit
    def solved(problem: ipi.Problem) -> Any:
        solution = ipi.solve(problem, method, iterations=ROUNDS, throw=False)
        return solution.policy, solution.value, solution.method

    (policy, _, planned), first = once(lambda: solved(problem))
    totals = {"first_s": first, "repeated_s": fastest(lambda: solved(problem))}
    totals["peak_MB"] = peak_megabytes()
    totals["cholesky_s"] = cholesky_floor(planned.blank(trace_problem(problem)).critic.size)
    return totals, stages(trace_problem(problem), planned, policy.single)


def stages(plant: Any, method: ipi.Method, policy: Any) -> dict[str, float]:
    """Milliseconds for each stage of one round, each compiled on its own."""
    times = {}

    def stage(name: str, function: Any, *inputs: Any) -> Any:
        compiled = jax.jit(function)
        result = compiled(*inputs)
        times[f"{name}_ms"] = 1e3 * fastest(lambda: compiled(*inputs), 0.2)
        return result

    def fit(plant: Any, method: ipi.Method, policy: Any, rows: Any) -> Any:
        asked = evaluation.equations(plant, method, policy, rows)
        return method.plan.fitter.fit(method.basis, asked, method.blank(plant).critic, 0.0)

    def supply(plant: Any, method: ipi.Method, policy: Any, windows: Any) -> Any:
        return source.supply(plant, method, windows, Request(policy, None, 0, False)).rows

    source = method.plan.source
    windows = stage("windows_once", lambda *inputs: source.prepare(*inputs), plant, method)
    rows = stage("rows", supply, plant, method, policy, windows)
    critic = stage("fit", fit, plant, method, policy, rows)
    stage(
        "improve",
        lambda method, critic, plant: method.improve(critic, plant),
        method,
        critic,
        plant,
    )
    return times


def cholesky_floor(size: int) -> float:
    """The seconds of ten factorisations and nothing else."""

    def factorise(shift: Any, _: None) -> Any:
        matrix = jnp.eye(size) + shift
        factor = jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False)
        return jax.scipy.linalg.solve_triangular(factor, jnp.ones(size), lower=True)[0], None

    rounds = jax.jit(lambda shift: jax.lax.scan(factorise, shift, length=ROUNDS)[0])
    rounds(1.0)
    return fastest(lambda: rounds(1.0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=ipi.paper.NAMES, default=ipi.paper.NAMES)
    rows, parts = [], []
    for name in parser.parse_args().methods:
        totals, split = isolated(with_ipijax, name)
        row = {"method": name.upper(), **totals, **isolated(with_numpy, name)}
        row["speed_up"] = row["numpy_s"] / row["repeated_s"]
        rows.append(row)
        parts.append({"method": name.upper(), **split})
    table = publish("wall_clock", rows)
    publish("wall_clock_stages", parts)

    figure = Figure(figsize=(7, 4), layout="constrained")
    ax, places = figure.subplots(), np.arange(len(table))
    labels = {"first_s": "ipijax, first call", "repeated_s": "ipijax, repeated", "numpy_s": "NumPy"}
    for k, (column, label) in enumerate(labels.items()):
        ax.bar(places + 0.27 * (k - 1), table[column], 0.27, label=label, log=True)
    ax.set(xticks=places, xticklabels=table.method, ylabel="seconds for ten iterations")
    ax.legend()
    figure.savefig(RESULTS / "wall_clock.png")


if __name__ == "__main__":
    main()
