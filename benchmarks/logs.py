"""Learning from logs: accuracy against noise, and cost against the number of rows."""

import dataclasses
import functools
from typing import Any

import numpy as np

import ipijax as ipi

from . import recordings
from .measure import isolated, once, peak_megabytes, run_parts

ROUTES = {"no_method": None, "ICPI": ipi.ICPI()}


def chain(noise: float, seeds: int = 10) -> dict[str, Any]:
    """The mean excess cost on a third-order plant, beside least squares followed by LQR."""
    problem = recordings.regulator(3, 1)
    logs = [recordings.chain(seed, noise) for seed in range(seeds)]
    gains = {
        name: [recordings.gain_of(ipi.solve(problem, method, data=log)) for log in logs]
        for name, method in ROUTES.items()
    }
    gains["least_squares"] = [recordings.identified_gain(log[0]) for log in logs]
    return {"noise": noise} | {
        name: np.mean([recordings.excess_cost(recordings.CHAIN, gain) for gain in found])
        for name, found in gains.items()
    }


def pendulum() -> dict[str, Any]:
    """The swing-up's mean return: with its true model, and from 200 logs at 1% noise."""
    known, logs = ipi.systems.pendulum(), recordings.pendulum(0, 0.01)
    problem = dataclasses.replace(known, dynamics=None)
    solutions = {name: ipi.solve(problem, method, data=logs) for name, method in ROUTES.items()}
    solutions["true_model"] = ipi.solve(known)
    return {name: recordings.swing_up(found.policy)[0] for name, found in solutions.items()}


def mechanism(name: str) -> dict[str, Any]:
    """The error of a ready system's identified dynamics, from 40 logs at 0.5% noise."""
    known = getattr(ipi.systems, name)()
    model, seconds = once(functools.partial(ipi.identify, *recordings.unknown(known, 0)))
    return {"plant": name, "error": recordings.model_error(known, model), "first_s": seconds}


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
    "chain": lambda: [chain(noise) for noise in (0.0, 0.01, 0.03)],
    "pendulum": lambda: [pendulum()],
    "mechanisms": lambda: [isolated(mechanism, name) for name in ("cartpole", "acrobot")],
    "wide": lambda: [isolated(wide)],
    "rows": lambda: [isolated(with_rows, count) for count in (100_000, 1_000_000)],
}

if __name__ == "__main__":
    run_parts("logs", __doc__, PARTS)
