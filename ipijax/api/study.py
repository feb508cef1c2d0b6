"""The paper's pendulum study, section 5: all five methods, and its two figures."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ipijax import paper, plot
from ipijax.api.compare import timed_solve
from ipijax.api.rollout import Rollout, rollout
from ipijax.api.solution import Solution
from ipijax.systems import pendulum

START = (1.1 * np.pi, 0.0)


def swing_up_time(path: Rollout, within: float = 0.3) -> float:
    """The time from which the pendulum stays this near upright; infinite if it does not."""
    away = np.abs((np.asarray(path.x[:, 0]) + np.pi) % (2 * np.pi) - np.pi) > within
    times = np.append(path.t, np.inf)
    return float(times[np.flatnonzero(away).max(initial=-1) + 1])


def run(folder: Path, names: tuple[str, ...] = paper.NAMES, iterations: int = 10) -> bool:
    """Solve, print a line for each method and write the figures. Returns whether all succeeded."""
    folder.mkdir(parents=True, exist_ok=True)
    problem, solutions, paths = pendulum(), {}, {}
    print(f"The pendulum from (1.1π, 0), after {iterations} iterations; times include compilation.")
    print(f"{'method':8}{'time (s)':>10}{'value':>10}{'return':>10}{'swing-up (s)':>14}")
    for name in names:
        solution, seconds = timed_solve(problem, paper.method(name), iterations=iterations)
        if not solution.success:
            print(solution)
            return False
        path = rollout(problem, solution.policy, START, 10.0)
        solutions[solution.method.name], paths[solution.method.name] = solution, path
        print(
            f"{solution.method.name:8}{seconds:10.2f}{float(solution.value(START)):10.2f}"
            f"{float(path.discounted_return):10.2f}{swing_up_time(path):14.2f}",
            flush=True,
        )
    for file, figure in (
        ("fig1_values.png", _values(solutions)),
        ("fig2_swing_up.png", _paths(paths)),
    ):
        figure.savefig(folder / file, dpi=130)
        print(f"Wrote {folder / file}")
    return True


def _values(solutions: dict[str, Solution]) -> Figure:
    figure = Figure(figsize=(3.6 * len(solutions), 3.2), layout="constrained")
    axs = figure.subplots(1, len(solutions), squeeze=False)[0]
    for ax, (name, solution) in zip(axs, solutions.items(), strict=True):
        plot.value(solution, ax, vmin=-45, vmax=45).set(
            title=name, xlabel="angle (rad)", ylabel="velocity (rad/s)"
        )
    return figure


def _paths(paths: dict[str, Rollout]) -> Figure:
    figure = Figure(figsize=(7, 5), layout="constrained")
    angle, velocity = plot.trajectories(paths, figure.subplots(2, sharex=True))
    angle.set_ylabel("angle (rad)")
    velocity.set(xlabel="time (s)", ylabel="velocity (rad/s)")
    return figure
