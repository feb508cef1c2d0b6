"""Learning from logs: accuracy against noise, and cost against the number of rows.

python -m benchmarks.logs [chain] [pendulum] [wide] [rows]
"""

import argparse
import dataclasses
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

import ipijax as ipi

from . import recordings


def chain(seeds: int = 20) -> None:
    """The worst excess cost on a third-order plant, beside identification followed by LQR."""
    print(f"\nChain, 20 s of log: worst excess cost over {seeds} seeds")
    print(
        f"{'noise':>7}{'ipijax':>10}{'identify, then LQR':>20}{'gain error':>12}{'successes':>11}"
    )
    problem, best = recordings.regulator(3, 1), recordings.best_gain(recordings.CHAIN)
    for noise in (0.0, 0.001, 0.01, 0.03):
        logs = [recordings.chain(seed, noise) for seed in range(seeds)]
        solutions = [ipi.solve(problem, data=log, throw=False) for log in logs]
        learned = [recordings.gain_of(solution) for solution in solutions]
        identified = [recordings.identified_gain(log[0]) for log in logs]
        ours, theirs = (
            max(recordings.excess_cost(recordings.CHAIN, gain) for gain in gains)
            for gains in (learned, identified)
        )
        miss, passed = np.abs(learned - best).max(), sum(bool(s.success) for s in solutions)
        print(f"{noise:>7.1%}{ours:>10.1e}{theirs:>20.1e}{miss:>12.1e}{passed:>11}", flush=True)


def pendulum(seeds: int = 5) -> None:
    """Closed-loop returns of the swing-up, beside those of the solution with the model."""
    known = ipi.systems.pendulum()
    problem = dataclasses.replace(known, dynamics=None)
    print(f"\nPendulum, 200 logs of 1 s: median over {seeds} seeds")
    print(f"{'':>16}{'mean return':>13}{'upright':>9}{'successes':>11}")
    mean, upright = recordings.swing_up(ipi.solve(known).policy)
    print(f"{'with the model':>16}{mean:>13.3f}{upright:>9.0%}", flush=True)
    for noise in (0.0, 0.01):
        logs = (recordings.pendulum(seed, noise) for seed in range(seeds))
        solutions = [ipi.solve(problem, data=log, throw=False) for log in logs]
        mean, upright = np.median([recordings.swing_up(s.policy) for s in solutions], axis=0)
        passed = sum(bool(s.success) for s in solutions)
        print(f"{noise:>10.0%} noise{mean:>13.3f}{upright:>9.0%}{passed:>11}", flush=True)


def wide() -> None:
    """A plant with 30 states and 5 actions."""
    plant = recordings.random_plant(0, 30, 5)
    logs, start = recordings.bursts(plant, 0, 500), time.perf_counter()
    solution = ipi.solve(recordings.regulator(30, 5), data=logs)
    seconds = time.perf_counter() - start
    miss = np.abs(recordings.gain_of(solution) - recordings.best_gain(plant)).max()
    print(f"\n30 states, 5 actions, 500 logs of 1 s: gain error {miss:.1e} in {seconds:.1f} s")


def rows() -> None:
    """Time and peak memory, each size in a process of its own."""
    print("\nChain at 1% noise")
    print(f"{'rows':>10}{'first call, s':>15}{'second, s':>11}{'peak, GB':>10}")
    for count in (100_000, 1_000_000):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            first, second, peak = pool.submit(_cost, count).result()
        print(f"{count:>10,}{first:>15.1f}{second:>11.1f}{peak:>10.2f}", flush=True)


def _cost(count: int) -> tuple[float, float, float]:
    jax.config.update("jax_enable_x64", True)
    logs, seconds = recordings.chain(0, 0.01, count // 2000), []
    for _ in range(2):
        start = time.perf_counter()
        ipi.solve(recordings.regulator(3, 1), data=logs)
        seconds.append(time.perf_counter() - start)
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds[0], seconds[1], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main() -> None:
    parts = {part.__name__: part for part in (chain, pendulum, wide, rows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(parts)}")
    jax.config.update("jax_enable_x64", True)
    device = jax.devices()[0]
    print(f"Device: {device.platform} ({device.device_kind}), jax {jax.__version__}")
    for name in chosen:
        parts[name]()  # type: ignore[operator]


if __name__ == "__main__":
    main()
