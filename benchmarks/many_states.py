"""A stiff PDE of 64 cells against trajectory optimisation, and a regulator of 300 states."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, optimize

import ipijax as ipi

from .measure import isolated, once, peak_megabytes, run_parts
from .plants import allen_cahn, stable_linear

CELLS = 64
STEPS = np.geomspace(0.002, 0.06, 600)


def pde() -> dict[str, Any]:
    problem = allen_cahn(CELLS)
    solution, seconds = once(lambda: ipi.solve(problem, throw=False))
    megabytes, rest = peak_megabytes(), (np.zeros(CELLS), np.zeros(1))
    linear = np.asarray(jax.jacfwd(lambda x: problem.dynamics(x, rest[1], None))(rest[0]))
    rates, modes = np.linalg.eigh(linear)

    def run(act: Any, x: Any, inputs: Any) -> tuple[Any, Any]:
        """The cost and the actions, by the exponential midpoint rule."""

        def moved(x: Any, y: Any, u: Any, h: Any) -> Any:
            forcing = modes.T @ (problem.dynamics(y, u, None) - linear @ y)
            spread = jnp.expm1(h * rates) / rates
            return modes @ (jnp.exp(h * rates) * (modes.T @ x) + spread * forcing)

        def advance(x: Any, now: Any) -> tuple[Any, Any]:
            h, u = now[0], act(x, now[1])
            middle = moved(x, x, u, h / 2)
            return moved(x, middle, u, h), (-h * problem.reward(middle, u, None), u)

        costs, actions = jax.lax.scan(advance, x, (STEPS, inputs))[1]
        return costs.sum(), actions

    # The optimiser corrects LQR, so that the unstable plant stays well conditioned.
    lqr, weights = ipi.lqr(problem), np.sqrt(STEPS)[:, None]
    corrected = jax.jit(
        jax.value_and_grad(lambda w, x: run(lambda x, v: lqr(x) + v, x, w[:, None] / weights)[0])
    )
    waves = np.cos(np.pi * np.outer(np.arange(4), (np.arange(CELLS) + 0.5) / CELLS))
    sizes = np.random.default_rng(0).uniform(-1, 1, (20, 4)) * [2, 1, 0.6, 0.4]
    starts, zero = np.clip(1 + sizes @ waves, -1, 3), np.zeros(len(STEPS))
    best = np.array(
        [optimize.minimize(corrected, zero, (x,), "L-BFGS-B", jac=True).fun for x in starts]
    )

    def excess(policy: Any) -> float:
        costs = jax.vmap(lambda x: run(lambda x, _: policy(x), x, zero)[0])(starts)
        return float(costs.mean() / best.mean() - 1)

    return {
        "result": solution.result.name,
        "seconds": seconds,
        "peak_MB": megabytes,
        "regret": float(solution.regret),
        "excess": excess(solution.policy),
        "lqr_excess": excess(lqr),
    }


def regulator() -> dict[str, Any]:
    A, B, Q, R = stable_linear(300, 10)
    solution, seconds = once(lambda: ipi.solve(ipi.lqr_problem(A, B, Q, R)))
    cost, scipy_seconds = once(lambda: linalg.solve_continuous_are(A, B, Q, R))
    miss = np.linalg.norm(solution.gain(np.zeros(300)) - B.T @ cost) / np.linalg.norm(B.T @ cost)
    return {
        "seconds": seconds,
        "peak_MB": peak_megabytes(),
        "gain_error": miss,
        "scipy_seconds": scipy_seconds,
    }


if __name__ == "__main__":
    parts = {"pde": lambda: [isolated(pde)], "regulator": lambda: [isolated(regulator)]}
    run_parts("many_states", __doc__, parts)
