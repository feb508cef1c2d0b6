"""Regret against time for ipijax, LQR and a grid solver, with trajectory optimisation as yardstick.

It needs the ``peers`` extra. From each start the optimiser begins at the best controller's path, so
it finds the best return in that basin, which need not be the global optimum.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import casadi
import numpy as np
from matplotlib.figure import Figure

import ipijax as ipi

from . import yardsticks
from .measure import RESULTS, isolated, once, peak_megabytes, publish
from .plants import masses


def _pendulum(x: Any, u: Any) -> tuple[Any, Any]:
    penalty = sum(12.5 * (1 + side * u / 5) * casadi.log(1 + side * u / 5) for side in (1, -1))
    turn = 9.8 * casadi.sin(x[0]) - 0.01 * x[1] - u * casadi.cos(x[0])
    return casadi.vertcat(x[1], turn), 100 * casadi.cos(x[0]) - penalty


def _cartpole(x: Any, u: Any) -> tuple[Any, Any]:
    sin, cos = casadi.sin(x[1]), casadi.cos(x[1])
    push = (u + 0.05 * x[3] ** 2 * sin) / 1.1
    turn = (9.8 * sin - push * cos) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    cost = 10 * (1 - cos) + x[0] ** 2 + 0.1 * casadi.sumsqr(x[2:]) + 0.05 * u**2
    return casadi.vertcat(x[2:], push - 0.05 * turn * cos / 1.1, turn), -cost


def _satellite(x: Any, u: Any) -> tuple[Any, Any]:
    q, rate, inertia = x[:4], x[4:], casadi.DM([0.1029, 0.1263, 0.0292])
    product = casadi.vertcat(-casadi.dot(q[1:], rate), q[0] * rate + casadi.cross(q[1:], rate))
    turn = (casadi.cross(inertia * rate, rate) + u) / inertia
    slope = casadi.vertcat(product / 2 - (casadi.sumsqr(q) - 1) * q, turn)
    return slope, -2 * casadi.sumsqr(x - np.eye(7)[0]) - casadi.sumsqr(u)


def _masses(x: Any, u: Any) -> tuple[Any, Any]:
    q, padded = x[:6], casadi.vertcat(0, x[:6], 0)
    force = -3 * q - q**3 - 0.1 * x[6:] + padded[:6] + padded[2:] + u
    return casadi.vertcat(x[6:], force), -casadi.sumsqr(x) - casadi.sumsqr(u)


class Case(NamedTuple):
    problem: Callable[[], ipi.Problem]
    model: Callable[[Any, Any], tuple[Any, Any]]
    goal: np.ndarray
    times: np.ndarray
    reach: Any = 1.0  # The share of the box from which starts are drawn.


CASES = {
    "pendulum": Case(ipi.systems.pendulum, _pendulum, np.zeros(2), np.linspace(0, 6, 151)),
    "cartpole": Case(
        ipi.systems.cartpole,
        _cartpole,
        np.zeros(4),
        16 * np.linspace(0, 1, 201) ** 1.5,
        np.array([1 / 3, 1, 1 / 6, 1 / 5]),
    ),
    "satellite": Case(
        ipi.systems.satellite, _satellite, np.eye(7)[0], 16 * np.linspace(0, 1, 121) ** 3
    ),
    "masses": Case(lambda: masses(6), _masses, np.zeros(12), 14 * np.linspace(0, 1, 81) ** 2),
}


def contest(name: str) -> list[dict[str, Any]]:
    case = CASES[name]
    problem = case.problem()
    box = problem.states
    starts = box.centre + case.reach * box.radius * np.random.default_rng(0).uniform(
        -1, 1, (50, box.size)
    )
    solution, first = once(lambda: ipi.solve(problem))
    extras = {"ipijax": {"peak_MB": peak_megabytes(), "error": float(solution.error)}}
    policies = {"ipijax": (solution.policy, first)}
    yardsticks.linearised(problem, case.goal)
    policies["LQR"] = once(lambda: yardsticks.linearised(problem, case.goal))
    if box.size == 2:
        policies["ipijax, repeated"] = once(lambda: ipi.solve(problem).policy)
        for size, step in ((100, 0.05), (200, 0.035), (400, 0.025)):
            solver = yardsticks.on_grid(problem, solution.method.plan.domain, size, step)
            solver()
            policies[f"grid {size}², repeated"] = once(solver)

    paths = {
        key: yardsticks.simulate(problem, p, starts, case.times) for key, (p, _) in policies.items()
    }
    returns = np.array([path[0] for path in paths.values()])
    guides = [list(paths.values())[k] for k in np.nanargmax(returns, axis=0)]
    optimiser = yardsticks.optimised(case.model, problem, case.times)
    optimal, seconds = once(
        lambda: [optimiser(g[1][i], g[2][i]).value for i, g in enumerate(guides)]
    )
    best = np.nanmax(np.vstack([returns, optimal]), axis=0)
    rows = [
        {
            "solver": key,
            "seconds": policies[key][1],
            "regret": np.mean(best - found),
            **extras.get(key, {}),
        }
        for key, found in zip(policies, returns, strict=True)
    ]
    rows.append(
        {
            "solver": f"CasADi, {np.isfinite(optimal).sum()} of 50",
            "seconds": seconds,
            "regret": np.nanmean(best - optimal),
        }
    )
    return [{"plant": name, "best_return": best.mean(), **row} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="+", choices=list(CASES), default=list(CASES))
    names = parser.parse_args().plants
    figure = Figure(figsize=(4.5 * len(names), 4), layout="constrained")
    for ax, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for row in publish(f"peers_{name}", isolated(contest, name))[:-1].itertuples():
            ax.loglog(row.seconds, row.regret, "o", label=row.solver)
        ax.set(title=name, xlabel="seconds", ylabel="mean regret")
        ax.legend()
    figure.savefig(RESULTS / "peers.png")


if __name__ == "__main__":
    main()
