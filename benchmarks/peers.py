"""Regret against time for ipijax and its peers, with trajectory optimisation as the yardstick.

It needs the ``peers`` and ``rl`` extras. From each start the optimiser begins at the best
controller's path, so it finds the best return in that basin, which need not be the global optimum.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

import ipijax as ipi

from . import controllers, symbolic, yardsticks
from .measure import RESULTS, fastest, isolated, once, peak_megabytes, publish
from .plants import masses

# A path that costs more than this many mean best costs is lost, and counts as that much.
LOST = 10


class Case(NamedTuple):
    problem: Callable[[], ipi.Problem]
    model: Callable[[Any, Any], tuple[Any, Any]]
    times: np.ndarray
    starts: int = 50
    learned: bool = False  # Whether receding-horizon control and PPO take part.


SWING = 12 * np.linspace(0, 1, 241) ** 1.5
CASES = {
    "pendulum": Case(ipi.systems.pendulum, symbolic.pendulum, np.linspace(0, 6, 151)),
    "cartpole": Case(ipi.systems.cartpole, symbolic.cartpole, SWING, 20, True),
    "acrobot": Case(ipi.systems.acrobot, symbolic.acrobot, SWING, 20, True),
    "quadrotor": Case(ipi.systems.quadrotor, symbolic.quadrotor, SWING[::2] / 2, 20, True),
    "satellite": Case(ipi.systems.satellite, symbolic.satellite, 16 * np.linspace(0, 1, 121) ** 3),
    "masses": Case(lambda: masses(6), symbolic.masses, 14 * np.linspace(0, 1, 81) ** 2),
}


def contest(name: str) -> list[dict[str, Any]]:
    case, rows, paths = CASES[name], [], []
    problem = case.problem()
    box = problem.states
    starts = box.at(np.random.default_rng(0).random((case.starts, box.size)))

    def enter(solver: str, policy: Any, seconds: float, **more: Any) -> None:
        paths.append(yardsticks.simulate(problem, policy, starts, case.times))
        act = jax.jit(lambda x: policy(x))
        rows.append({"solver": solver, "seconds": seconds, **more})
        rows[-1]["action_us"] = 1e6 * fastest(lambda: act(starts[0]), 0.2)

    solution, first = once(lambda: ipi.solve(problem, throw=False))
    enter("ipijax", solution.policy, first, peak_MB=peak_megabytes(), result=solution.result.name)
    goal = ipi.lqr(problem)
    yardsticks.linearised(problem, goal.state, goal.action)
    enter("clipped LQR", *once(lambda: yardsticks.linearised(problem, goal.state, goal.action)))
    if box.size == 2:
        enter("ipijax, repeated", *once(lambda: ipi.solve(problem).policy))
        for size, step in ((100, 0.05), (200, 0.035), (400, 0.025)):
            solver = yardsticks.on_grid(problem, solution.method.plan.domain, size, step)
            solver()
            enter(f"grid {size}², repeated", *once(solver))
    if case.learned:
        for policy, seconds in controllers.proximal(problem, (30, 100)):
            enter("PPO", policy, seconds)
        returns, *path, each, whole = controllers.receding(
            case.model, problem, starts, case.times[-1]
        )
        index = np.minimum(case.times / controllers.PERIOD, path[0].shape[1] - 1).astype(int)
        paths.append((returns, *(part[:, index] for part in path)))
        rows.append({"solver": "receding horizon", "seconds": whole, "action_us": 1e6 * each})

    returns = np.nan_to_num([path[0] for path in paths], nan=-np.inf)
    optimiser = yardsticks.optimised(case.model, problem, case.times)
    guides = enumerate(paths[k] for k in returns.argmax(axis=0))
    best = np.fmax(returns.max(axis=0), [optimiser(g[1][i], g[2][i]).value for i, g in guides])
    top = problem.reward(goal.state, goal.action, problem.args) / (problem.discount_rate or np.inf)
    losses = (best - returns) / float(top - best.mean())
    scores = ({"regret": np.minimum(a, LOST).mean(), "lost": np.mean(a >= LOST)} for a in losses)
    return [{"plant": name, **row, **score} for row, score in zip(rows, scores, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="+", choices=list(CASES), default=list(CASES))
    names = parser.parse_args().plants
    figure = Figure(figsize=(4.5 * len(names), 4), layout="constrained")
    for ax, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for solver, rows in publish(f"peers_{name}", isolated(contest, name)).groupby("solver"):
            ax.loglog(rows.seconds, rows.regret, "o-", label=solver)
        ax.set(title=name, xlabel="seconds", ylabel="regret")
        ax.legend()
    figure.savefig(RESULTS / "peers.png")


if __name__ == "__main__":
    main()
