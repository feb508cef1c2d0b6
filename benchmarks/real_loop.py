"""Set points, payloads, sampling and small C, each solved with no settings and simulated apart.

It needs a C compiler and the ``gym`` extra.
"""

import ctypes
import dataclasses
import functools
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import ipijax as ipi

from .conditions import Row, simulate, solved, uniform
from .measure import isolated, once, run_parts
from .plants import planar_quadrotor, weak_pendulum

# Calls the policy from states in turn, and gives the seconds for one call.
_TIMER = """
#include <time.h>
#include "policy.h"
double seconds(const float *states, int count) {
    float u[POLICY_ACTIONS];
    clock_t began = clock();
    for (int k = 0; k < 20000; ++k) policy(states + k % count * POLICY_STATES, u);
    return (double)(clock() - began) / CLOCKS_PER_SEC / 20000;
}
"""


def offset_with_integral_action(solution: ipi.Solution, wanted: float) -> float:
    """The manual's recipe, on a reactor whose feed is 5 K hotter than modelled."""
    plant = ipi.systems.reactor(feed=355.0)

    def loop(t: float, y: np.ndarray) -> np.ndarray:
        asked = solution.policy(y[:2], wanted=wanted) + y[2]
        u = np.clip(asked, 250, 350)
        trim = 5 * (wanted - y[1]) + 10 * (u - asked)
        return np.append(plant.dynamics(y[:2], u, plant.args), trim)

    return abs(solve_ivp(loop, (0, 30), [0.5, 345, 0], rtol=1e-7, atol=1e-7).y[1, -1] - wanted)


def set_points() -> Row:
    problem = dataclasses.replace(ipi.systems.reactor(), parameters={"wanted": (345, 355)})
    (solution, row), starts, figures = solved(problem), uniform(problem, 100), []
    for wanted in (345.0, 347.3, 351.9, 355.0):
        alone = ipi.systems.reactor(wanted=wanted)
        policies = functools.partial(solution.policy, wanted=wanted), ipi.solve(alone).policy
        ours, best = (simulate(alone, lambda x, t, p=p: p(x), starts, 10) for p in policies)
        offset, excess = np.abs(ours[1][:, -1, 1] - wanted).max(), ours[0].sum() / best[0].sum() - 1
        figures += [(offset, excess, offset_with_integral_action(solution, wanted))]
    return row | dict(zip(("offset", "excess", "hot_offset"), np.max(figures, 0), strict=True))


def payloads() -> Row:
    problem = dataclasses.replace(planar_quadrotor(), parameters={"mass": (0.4, 0.7)})
    (solution, row), offsets = solved(problem), []
    for mass in (0.4, 0.47, 0.62, 0.7):
        act = functools.partial(solution.policy, mass=mass)
        ends = simulate(planar_quadrotor(mass), lambda x, t, a=act: a(x), uniform(problem, 50), 25)
        offsets += [np.abs(jax.vmap(problem.states.wrap)(ends[1][:, -1])).max()]
    return row | {"regret": float(solution.regret), "offset": np.max(offsets)}


def gymnasium() -> Row:
    from examples.gymnasium_pendulum import mean_return, problem

    solution, row = solved(problem)
    return row | {"mean_return": mean_return(solution.policy)}


def held_costs(problem: ipi.Problem, act: Callable[[Any], Any], starts: np.ndarray) -> np.ndarray:
    """Over 15 s, with each action of the batched policy held for a sample, or else for 2 ms."""
    period = float(problem.sample_time or 0.002)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(0, 0, None))
    def advance(y: Any, u: Any, t: Any) -> Any:
        def slope(y: Any, t: Any) -> Any:
            cost = -jnp.exp(-problem.discount_rate * t) * problem.reward(y[:-1], u, problem.args)
            return jnp.append(problem.dynamics(y[:-1], u, problem.args), cost)

        first = slope(y, t)
        second = slope(y + period / 3 * first, t + period / 3)
        return y + period * (first + 3 * slope(y + 2 * period / 3 * second, t + 2 * period / 3)) / 4

    y = np.pad(starts, ((0, 0), (0, 1)))
    for t in np.arange(0, 15, period):
        y = np.asarray(advance(y, act(y[:, :-1]), t))
    return y[:, -1]


def in_c(make: Callable[[], ipi.Problem]) -> Row:
    problem, folder = make(), tempfile.TemporaryDirectory()
    (solution, row), source = solved(problem), Path(folder.name, "policy.c")
    options = {"dtype": "float32", "max_bytes": 32_000, "header": True}
    exporting = once(lambda: ipi.export_policy(solution, source, **options))[1]
    source.with_name("timer.c").write_text(_TIMER)
    for command in (
        "cc -std=c99 -O2 -fPIC -fstack-usage -c policy.c",
        "cc -O2 -fPIC -shared policy.o timer.c -lm -o policy.so",
    ):
        subprocess.run(command.split(), cwd=folder.name, check=True)
    library, starts = ctypes.CDLL(str(source.with_suffix(".so"))), uniform(problem, 100)
    library.seconds.restype = ctypes.c_double

    def compiled(states: np.ndarray) -> np.ndarray:
        actions = np.empty((len(states), problem.actions.size), np.float32)
        for x, u in zip(states.astype(np.float32), actions, strict=True):
            library.policy(x.ctypes, u.ctypes)
        return actions.astype(float)

    ours, exact = (held_costs(problem, act, starts).sum() for act in (compiled, solution.policy))
    sizes = subprocess.check_output(["size", source.with_suffix(".o")], text=True)
    return row | {
        "export_s": exporting,
        "source_bytes": source.stat().st_size,
        "compiled_bytes": int(re.findall(r"\d+", sizes)[3]),
        "stack_bytes": int(source.with_suffix(".su").read_text().split()[-2]),
        "call_us": 1e6 * library.seconds(starts.astype(np.float32).ctypes, len(starts)),
        "excess": ours / exact - 1,
    }


PARTS: dict[str, Callable[[], Row]] = {
    "set_points": set_points,
    "payloads": payloads,
    "gymnasium": gymnasium,
    "pendulum_in_c": functools.partial(in_c, functools.partial(weak_pendulum, sample_time=0.02)),
    "cartpole_in_c": functools.partial(in_c, ipi.systems.cartpole),
}

if __name__ == "__main__":
    run_parts("real_loop", __doc__, {k: lambda f=f: [isolated(f)] for k, f in PARTS.items()})
