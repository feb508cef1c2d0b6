"""Each feature through the call that users make, on a small problem and on a large one."""

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ipijax as ipi

from .measure import fastest, isolated, once, peak_megabytes, publish

#: The masses in the chain, the starts and queries, the swept problems, and the logged rows.
SIZES = {"small": (1, 1, 4, 2_000), "large": (3, 1_000, 32, 50_000)}


def _dynamics(x: Any, u: Any, args: Any) -> Any:
    """A chain of masses on hardening springs, tied at one end and pushed at the other."""
    places, speeds = jnp.split(x, 2)
    stretches = jnp.diff(places, prepend=0)
    forces = jnp.diff(stretches + args["hardening"] * stretches**3, append=u)
    return jnp.concatenate([speeds, forces - 0.3 * speeds])


def _reward(x: Any, u: Any, args: Any) -> Any:
    return -x @ x - u @ u


def chain(masses: int, hardening: Any = 0.1) -> ipi.Problem:
    states = ipi.Box(-0.5, np.full(2 * masses, 0.5))
    free = ipi.Box([-np.inf], [np.inf])
    return ipi.Problem(_dynamics, _reward, states, free, 0.1, {"hardening": hardening})


def _logged(problem: ipi.Problem, rows: int) -> ipi.Episode:
    """Steps of a random force, at 20 Hz and with 1% of noise."""
    generator, period = np.random.default_rng(0), 0.05
    forces = generator.uniform(-0.3, 0.3, (rows // 20, 1)).repeat(20, axis=0)

    def advance(x: Any, u: Any) -> tuple[Any, Any]:
        midway = x + period / 2 * _dynamics(x, u, problem.args)
        return x + period * _dynamics(midway, u, problem.args), x

    x = np.asarray(jax.lax.scan(advance, problem.states.centre, forces)[1])
    noise = 0.01 * x.std(0) * generator.normal(size=x.shape)
    return ipi.Episode(period * np.arange(rows), x + noise, forces)


def timed(size: str) -> list[dict[str, Any]]:
    """The features in turn in one process, so each finds what the earlier ones have compiled."""
    masses, starts, problems, logged = SIZES[size]
    problem, rows = chain(masses), []
    x = problem.states.at(np.random.default_rng(1).random((starts, 2 * masses)))

    def enter(feature: str, call: Callable[[], Any]) -> Any:
        result, first = once(call)
        again = once(call)[1]
        again = fastest(call, 0.2) if again < 0.1 else again
        times = {"first_s": first, "repeated_s": again, "peak_MB": peak_megabytes()}
        rows.append({"size": size, "feature": feature, **times})
        return result

    solution = enter("solve", lambda: ipi.solve(problem))
    enter("policy", lambda: solution.policy(x))
    enter("rollout", lambda: ipi.rollout(problem, solution.policy, x, 10.0))
    with tempfile.TemporaryDirectory() as folder:
        enter("save", lambda: ipi.save(Path(folder, "saved"), solution))
        enter("export", lambda: ipi.export_policy(solution, Path(folder, "policy.c")))
    enter("evaluate", lambda: ipi.evaluate(problem, lambda x: -x[-1:]))
    slope = jax.grad(lambda k: ipi.solve(chain(masses, k), solution.method).value(x[0]))
    enter("gradient", lambda: slope(0.1))
    batch = [chain(masses, k) for k in np.linspace(0.08, 0.12, problems)]
    enter("sweep", lambda: ipi.sweep(batch, solution.method))
    unknown, logs = dataclasses.replace(problem, dynamics=None), _logged(problem, logged)
    enter("logs", lambda: ipi.solve(unknown, data=logs, throw=False))
    return rows


if __name__ == "__main__":
    publish("features", [row for size in SIZES for row in isolated(timed, size)])
