"""Derivatives of the optimal value on random problems, beside the multipliers of CasADi and IPOPT.

A miss is the greatest error in p·∂v/∂p, as a share of the greatest such product. In the state
it is the same, with the box's half-widths for p.
"""

from typing import Any

import casadi
import jax
import numpy as np

import ipijax as ipi

from .families import FAMILIES, draw
from .measure import once, publish, run_draws
from .reliability import EXACT, closed_loop, knots
from .yardsticks import optimised

STARTS, KNOTS = 3, 300


def trial(seed: int) -> list[dict[str, Any]]:
    """One row for each of a few random starts, from which the optimiser converges."""
    name, drawn = draw(seed)
    solution = ipi.solve(problem := drawn.problem(), throw=False)
    # IPOPT cannot take the kinks of the fuel's reward, and rounding them changes the derivatives.
    if name == "fuel" or not solution.success:
        return []
    names = sorted(drawn.parameters)
    symbols, numbers = casadi.SX.sym("p", len(names)), [drawn.parameters[key] for key in names]

    def model(x: Any, u: Any) -> tuple[Any, Any]:
        parameters = dict(zip(names, casadi.vertsplit(symbols), strict=True))
        rates, cost = drawn.model(x, u, parameters, EXACT)
        return casadi.vertcat(*rates), -cost

    starts = drawn.states.at(np.random.default_rng(seed).random((STARTS, drawn.states.size)))
    times, rows, slope = knots(drawn, KNOTS), [], jax.grad(solution.value)
    radius = drawn.states.radius
    best_near = optimised(model, problem, times, True, parameters=(symbols, numbers))
    for states, actions in zip(
        *closed_loop(drawn, solution.policy, starts, times)[1:], strict=True
    ):
        optimum = best_near(states, actions)
        study, seconds = once(lambda x=states[0]: solution.sensitivity(x))
        table, true = study.table.loc[names], optimum.in_parameters
        misses, size = np.abs(table.derivative.to_numpy() - true), np.abs(numbers * true).max()
        in_state = np.asarray(slope(states[0])) * radius
        row = {
            "seed": seed,
            "family": name,
            "basis": str(solution.method.basis),
            "seconds": seconds,
            "miss": np.max(numbers * misses) / size,
            "state_miss": np.abs(in_state - optimum.in_state * radius).max()
            / np.abs(in_state).max(),
            "stated": np.max(numbers * table.error.to_numpy()) / size,
            # The optimiser's own derivatives are no truer than this.
            "covered": np.mean(misses <= table.error.to_numpy() + 1e-3 * size / np.abs(numbers)),
        }
        rows += [row] * bool(np.isfinite(optimum.value))
    return rows


def summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    misses = np.array([row["miss"] for row in rows])
    return {
        "problems": len({row["seed"] for row in rows}),
        "starts": len(rows),
        "within_1%": np.sum(misses <= 0.01),
        "nan": np.sum(np.isnan(misses)),
        "median_miss": np.nanmedian(misses),
        "worst_miss": np.nanmax(misses),
        "state_within_1%": sum(row["state_miss"] <= 0.01 for row in rows),
        "covered": np.mean([row["covered"] for row in rows]),
    }


if __name__ == "__main__":
    rows = [row for part in run_draws(trial, __doc__, 60, len(FAMILIES)) for row in part]
    publish("derivatives_draws", rows)
    publish("derivatives", [summary(rows)])
