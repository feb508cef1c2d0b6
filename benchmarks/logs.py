"""Learning from logs: accuracy against noise, and cost against the number of rows."""

import dataclasses
from typing import Any

import numpy as np

import ipijax as ipi

from . import recordings
from .measure import isolated, once, peak_megabytes, run_parts


def chain(noise: float, seeds: int = 20) -> dict[str, Any]:
    """The worst excess cost on a third-order plant, beside identification followed by LQR."""
    logs = [recordings.chain(seed, noise) for seed in range(seeds)]
    solutions = [ipi.solve(recordings.regulator(3, 1), data=log, throw=False) for log in logs]
    learned = [recordings.gain_of(solution) for solution in solutions]
    identified = [recordings.identified_gain(log[0]) for log in logs]
    ours, theirs = (
        max(recordings.excess_cost(recordings.CHAIN, gain) for gain in gains)
        for gains in (learned, identified)
    )
    return {
        "noise": noise,
        "excess_cost": ours,
        "identify_then_lqr": theirs,
        "gain_error": np.abs(learned - recordings.best_gain(recordings.CHAIN)).max(),
        "successes": sum(bool(solution.success) for solution in solutions),
    }


def pendulum(noise: float | None, seeds: int = 5) -> dict[str, Any]:
    """Median closed-loop returns of the swing-up: from logs, or for ``None`` from the model."""
    known = ipi.systems.pendulum()
    if noise is None:
        solutions = [ipi.solve(known)]
    else:
        problem = dataclasses.replace(known, dynamics=None)
        logs = (recordings.pendulum(seed, noise) for seed in range(seeds))
        solutions = [ipi.solve(problem, data=log, throw=False) for log in logs]
    mean, upright = np.median([recordings.swing_up(s.policy) for s in solutions], axis=0)
    passed = sum(bool(solution.success) for solution in solutions)
    return {"noise": noise, "mean_return": mean, "upright": upright, "successes": passed}


def wide() -> dict[str, Any]:
    """A plant with 30 states and 5 actions, from 500 logs of one second."""
    plant = recordings.random_plant(0, 30, 5)
    logs = recordings.bursts(plant, 0, 500)
    solution, seconds = once(lambda: ipi.solve(recordings.regulator(30, 5), data=logs))
    miss = np.abs(recordings.gain_of(solution) - recordings.best_gain(plant)).max()
    return {"gain_error": miss, "first_s": seconds, "peak_MB": peak_megabytes()}


def with_rows(count: int) -> dict[str, Any]:
    """The chain at 1% noise."""
    problem, logs = recordings.regulator(3, 1), recordings.chain(0, 0.01, count // 2000)
    first, second = (once(lambda: ipi.solve(problem, data=logs))[1] for _ in range(2))
    return {"rows": count, "first_s": first, "repeated_s": second, "peak_MB": peak_megabytes()}


PARTS = {
    "chain": lambda: [chain(noise) for noise in (0.0, 0.001, 0.01, 0.03)],
    "pendulum": lambda: [pendulum(noise) for noise in (None, 0.0, 0.01)],
    "wide": lambda: [isolated(wide)],
    "rows": lambda: [isolated(with_rows, count) for count in (100_000, 1_000_000)],
}

if __name__ == "__main__":
    run_parts("logs", __doc__, PARTS)
