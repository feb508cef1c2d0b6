"""Random ordinary problems, solved with no settings and scored against CasADi and IPOPT."""

import types
from typing import Any

import casadi
import numpy as np

import ipijax as ipi

from .families import FAMILIES, Draw, draw
from .measure import once, publish, run_draws
from .yardsticks import optimised, simulate

STARTS, KNOTS, FINER = 16, 100, 10

_FUNCTIONS = {name: getattr(casadi, name) for name in ("sin", "cos", "exp", "log", "sqrt", "tanh")}
EXACT = types.SimpleNamespace(**_FUNCTIONS, abs=casadi.fabs)
SMOOTH = types.SimpleNamespace(**_FUNCTIONS, abs=lambda x: casadi.sqrt(x**2 + 4e-4))


def knots(drawn: Draw, count: int) -> np.ndarray:
    """Times that lie closest at the start, where paths move fastest."""
    times = np.append(0, np.geomspace(1, 8, count).cumsum())
    return times * drawn.duration / times[-1]


def closed_loop(drawn: Draw, policy: Any, starts: np.ndarray, times: np.ndarray) -> list[Any]:
    """The returns, with the last stretch's mean reward going on for ever, and the paths."""
    problem, rate = drawn.problem(), drawn.discount_rate
    fine = np.interp(np.arange(FINER * (len(times) - 1) + 1) / FINER, np.arange(len(times)), times)
    returns, states, actions = simulate(problem, policy, starts, fine)
    if rate:
        earlier = simulate(problem, policy, starts, np.minimum(fine, times[-5]))[0]
        returns = returns + (returns - earlier) / np.expm1(rate * (times[-1] - times[-5]))
    return [np.nan_to_num(returns, nan=-np.inf), states[:, ::FINER], actions[:, ::FINER]]


def trial(seed: int) -> dict[str, Any]:
    """Solve one draw, and find the best return from each of a few random starts."""
    name, drawn = draw(seed)
    problem, generator = drawn.problem(), np.random.default_rng(seed)
    solution, seconds = once(lambda: ipi.solve(problem, throw=False))
    starts = drawn.states.at(generator.random((STARTS, drawn.states.size)))
    times = knots(drawn, KNOTS)

    def model(x: Any, u: Any, functions: Any = EXACT) -> tuple[Any, Any]:
        rates, cost = drawn.model(x, u, drawn.parameters, functions)
        return casadi.vertcat(*rates), -cost

    # The optimiser starts from the paths of the policy, of LQR, and of two constant actions.
    ours, *path = closed_loop(drawn, solution.policy, starts, times)
    guesses, lqr = [path], np.full(STARTS, -np.inf)
    try:
        lqr, *path = closed_loop(drawn, ipi.lqr(problem), starts, times)
        guesses.append(path)
    except ValueError:
        pass
    low, high = np.nanpercentile(guesses[0][1], [0, 100], axis=(0, 1))
    for push in (low, high):
        kicked = simulate(problem, lambda x, push=push: push, starts, times[:13])[1:]
        later = closed_loop(drawn, solution.policy, kicked[0][:, -1], times)[1:]
        guesses.append(
            [np.hstack([a[:, :-1], b[:, :-12]]) for a, b in zip(kicked, later, strict=True)]
        )
    best_near = optimised(model, problem, times, True, lambda x, u: model(x, u, SMOOTH))
    plans = np.array(
        [[best_near(*p).value for p in zip(*map(np.nan_to_num, g), strict=True)] for g in guesses]
    )
    best = np.fmax.reduce([*plans, ours, lqr])
    cost = max(best.max(), 0) - best.mean()
    return {
        "seed": seed,
        "family": name,
        "result": solution.result.name,
        "basis": str(solution.method.basis),
        "seconds": seconds,
        "regret": float(solution.regret),
        "excess": np.mean(best - ours) / cost,
        "lqr_excess": np.mean(best - lqr) / cost,
        "optimised": np.isfinite(plans).any(axis=0).mean(),
    }


def summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    successes = [row["excess"] for row in rows if row["result"] == "SUCCESS"]
    return {
        "draws": len(rows),
        "successes": len(successes),
        "within_2%": sum(excess <= 0.02 for excess in successes),
        "worst_success": max(successes, default=np.nan),
        # Less than this separates two simulations of one controller.
        "worse_than_lqr": sum(row["excess"] > row["lqr_excess"] + 1e-4 for row in rows),
        "median_s": np.median([row["seconds"] for row in rows]),
        "longest_s": max(row["seconds"] for row in rows),
    }


if __name__ == "__main__":
    rows = run_draws(trial, __doc__, 100, len(FAMILIES))
    publish("reliability_draws", rows)
    publish("reliability", [summary(rows)])
