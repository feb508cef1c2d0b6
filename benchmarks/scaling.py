"""How cost grows: with parameters differentiated, with samples, with states and with problems."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ipijax as ipi

from .measure import fastest, isolated, once, peak_megabytes, run_parts
from .plants import masses, stable_linear


def gradient() -> list[dict[str, Any]]:
    """One checked evaluation of a pendulum with 20 Fourier coefficients, and its gradient."""
    pendulum, harmonics = ipi.systems.pendulum(), np.arange(1.0, 21)

    def dynamics(x: Any, u: Any, args: Any) -> Any:
        ripple = args["ripple"] @ jnp.sin(harmonics * x[0])
        return pendulum.dynamics(x, u, args) + jnp.array([0, ripple])

    rows, ripple = [], 0.01 / harmonics
    for name in ipi.paper.NAMES:

        def value(ripple: Any, name: str = name) -> Any:
            problem = dataclasses.replace(
                pendulum, dynamics=dynamics, args=pendulum.args | {"ripple": ripple}
            )
            method = ipi.paper.method(name)
            found = ipi.evaluate(problem, lambda x: jnp.sin(x[:1]), method, throw=False)
            return found.value([1, 0]), found.success

        plain, slope = jax.jit(value), jax.jit(jax.grad(value, has_aux=True))
        one, both = (fastest(lambda f=f: f(ripple)) for f in (plain, slope))
        differences, many = once(functools.partial(_differences, plain, ripple))
        miss = np.linalg.norm(differences - slope(ripple)[0]) / np.linalg.norm(differences)
        ratios = {"gradient_ratio": both / one, "differences_ratio": many / one}
        rows.append({"method": name.upper(), "evaluation_s": one, **ratios, "disagreement": miss})
    return rows


def _differences(function: Any, at: np.ndarray, step: float = 1e-2) -> np.ndarray:
    steps = step * np.eye(len(at))
    return np.array([function(at + d)[0] - function(at - d)[0] for d in steps]) / (2 * step)


def with_samples(count: int) -> dict[str, Any]:
    """One dense evaluation, and its share of the machine's rate of matrix multiplication."""
    method = ipi.IEPI(basis=ipi.Gaussians(24), samples=count, recipe=True)

    @jax.jit
    def value(problem: ipi.Problem) -> Any:
        return ipi.evaluate(problem, lambda x: jnp.sin(x[:1]), method, throw=False).value([1, 0])

    seconds, peak = fastest(lambda: value(ipi.systems.pendulum())), peak_megabytes()
    square, product = (
        jnp.asarray(np.random.default_rng(0).random((2000, 2000))),
        jax.jit(jnp.matmul),
    )
    best_rate = 2000**3 / fastest(lambda: product(square, square))
    share = count * 24**4 / seconds / best_rate
    return {"samples": count, "seconds": seconds, "peak_MB": peak, "matmul_share": share}


def with_states(states: int) -> dict[str, Any]:
    """The chain of masses, or past 12 states a linear plant, solved with no settings."""
    problem = masses(states // 2) if states <= 12 else ipi.lqr_problem(*stable_linear(states, 5))
    solution, seconds = once(lambda: ipi.solve(problem))
    outcome = {"basis": str(solution.method.basis), "error": float(solution.error)}
    return {"states": states, "first_s": seconds, "peak_MB": peak_megabytes(), **outcome}


def sweeps(counts: tuple[int, ...] = (20, 1000)) -> list[dict[str, Any]]:
    """Pendulums of different gravity by the paper's IEPI, each with its verdict."""
    method = ipi.paper.method("iepi")

    @jax.jit
    def values(gravities: Any) -> Any:
        problems = jax.vmap(lambda g: ipi.systems.pendulum(g=g))(gravities)
        return jax.vmap(lambda s: s.value([1, 0]))(ipi.sweep(problems, method, iterations=10))

    def seconds(gravities: np.ndarray) -> float:
        compiled = values.lower(gravities).compile()
        return once(lambda: compiled(gravities))[1]

    return [{"problems": n, "seconds": seconds(np.linspace(8, 12, n))} for n in counts]


PARTS = {
    "gradient": lambda: isolated(gradient),
    "samples": lambda: [isolated(with_samples, count) for count in (30_000, 300_000)],
    "states": lambda: [isolated(with_states, states) for states in (2, 4, 6, 8, 12, 30)],
    "sweep": lambda: isolated(sweeps),
}

if __name__ == "__main__":
    run_parts("scaling", __doc__, PARTS)
