"""Loss against time for the five methods, with no settings, on the paper's pendulum."""

import logging
import re
import time
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import ipijax as ipi

from .measure import RESULTS, isolated, once, publish


class Returns(logging.Handler):
    """The time and the mean return of each candidate, from the solver's log."""

    def __init__(self) -> None:
        super().__init__()
        self.began, self.seen = time.perf_counter(), list[tuple[float, float]]()

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.search(r"mean return (\S+),", record.getMessage()):
            self.seen.append((time.perf_counter() - self.began, float(found[1])))


def solved(method: ipi.Method) -> tuple[str, list[tuple[float, float]]]:
    logger, returns = logging.getLogger("ipijax"), Returns()
    logger.setLevel(logging.INFO)
    logger.addHandler(returns)
    solution, seconds = once(lambda: ipi.solve(ipi.systems.pendulum(), method, throw=False))
    return solution.result.name, [*returns.seen, (seconds, float(solution.verdict.mean_return))]


def main() -> None:
    best = isolated(solved, ipi.IPI(basis=ipi.Splines(176)))[1][-1][1]
    figure, rows = Figure(layout="constrained"), list[dict[str, Any]]()
    ax = figure.subplots()
    for kind in (ipi.IPI, ipi.IEPI, ipi.ICPI, ipi.IAPI, ipi.IQPI):
        result, seen = isolated(solved, kind())
        times, returns = np.transpose(seen)
        losses = best - np.maximum.accumulate(returns)
        ax.semilogy(times, losses, "o-", drawstyle="steps-post", label=kind.__name__)
        last = {"seconds": times[-1], "loss": best - returns[-1]}
        rows.append({"method": kind.__name__, "result": result, **last})
    publish("five_methods", rows)
    ax.set(xlabel="seconds, compilation included", ylabel="loss of mean return")
    ax.legend()
    figure.savefig(RESULTS / "five_methods.png")


if __name__ == "__main__":
    main()
