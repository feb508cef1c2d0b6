"""Timing, memory and reporting for the benchmarks."""

import argparse
import functools
import json
import multiprocessing
import os
import platform
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import pandas as pd

jax.config.update("jax_enable_x64", True)

RESULTS = Path("results")


def once(function: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and the seconds until it was ready."""
    began = time.perf_counter()
    result = jax.block_until_ready(function())
    return result, time.perf_counter() - began


def fastest(function: Callable[[], Any], seconds: float = 1.0) -> float:
    """The least time of at least two calls, and of as many more as fit in ``seconds``."""
    times = [once(function)[1] for _ in range(2)]
    while sum(times) < seconds:
        times.append(once(function)[1])
    return min(times)


def peak_megabytes() -> float:
    """The most memory that this process has held: on its accelerator, if it has one."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        statistics.get("peak_bytes_in_use", resident * (1 if sys.platform == "darwin" else 1024))
        / 1e6
    )


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call in a fresh process, so that compilation and peak memory are the call's own."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # They slow NumPy.
        os.environ.pop(name, None)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def machine() -> str:
    device = jax.devices()[0].device_kind
    return f"{device}, {os.cpu_count()} {platform.machine()} cores, jax {jax.__version__}"


def _markdown(table: pd.DataFrame) -> str:
    header, *rows = table.to_csv(sep="|", index=False, float_format="%.3g").splitlines()
    rule = "|".join(["---"] * len(table.columns))
    return "".join(f"|{line}|\n" for line in (header, rule, *rows))


def publish(name: str, rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Print a table, and write it as JSON and as Markdown for the manual."""
    RESULTS.mkdir(exist_ok=True)
    record = {"machine": machine(), "rows": rows}
    (RESULTS / f"{name}.json").write_text(json.dumps(record, indent=1, default=float))
    table = pd.DataFrame(rows)
    (RESULTS / f"{name}.md").write_text(_markdown(table), "utf-8")
    print(f"\n{name} on {machine()}")
    print(table.to_string(index=False, float_format="{:.4g}".format, na_rep=""), flush=True)
    return table


def run_parts(name: str, description: str, parts: dict[str, Callable[[], list[Any]]]) -> None:
    """Publish the parts of a benchmark that the command line chooses."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    for part in parser.parse_args().parts:
        publish(f"{name}_{part}", parts[part]())


def _in_turn(trial: Callable[[int], Any], seeds: list[int]) -> list[Any]:
    return [trial(seed) for seed in seeds]


def run_draws(
    trial: Callable[[int], Any], description: str, draws: int, families: int
) -> list[Any]:
    """The trials that the command line asks for. A family shares one process, and its programs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--draws", type=int, default=draws)
    parser.add_argument("--jobs", type=int, default=1, help="families to run at once")
    options = parser.parse_args()
    seeds = list(range(options.first, options.first + options.draws))
    by_family = [seeds[k::families] for k in range(min(families, len(seeds)))]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, max_tasks_per_child=1) as pool:
        parts = pool.map(functools.partial(_in_turn, trial), by_family)
        return [row for part in parts for row in part]
