"""Constraints, targets and horizons, each solved with no settings and checked by another simulator.

It needs the ``peers`` extra. The optimiser is IPOPT with the constraints at every node.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import casadi
import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import ipijax as ipi

from .measure import isolated, once, run_parts

Row = dict[str, Any]


def solved(problem: ipi.Problem) -> tuple[ipi.Solution, Row]:
    solution, seconds = once(lambda: ipi.solve(problem, throw=False))
    return solution, {"result": solution.result.name, "seconds": seconds}


def uniform(problem: ipi.Problem, count: int) -> np.ndarray:
    box = problem.states
    return np.random.default_rng(0).uniform(box.low, box.high, (count, box.size))


def simulate(
    problem: ipi.Problem, act: Any, starts: Any, duration: float, steps: int = 8000
) -> Any:
    """Costs, states and actions under ``act(x, t)``, by Heun's third-order rule."""
    h, args = duration / steps, problem.args

    def slope(t: Any, y: Any) -> Any:
        u = act(y[:-1], t)
        cost = -jnp.exp(-problem.discount_rate * t) * problem.reward(y[:-1], u, args)
        return jnp.append(problem.dynamics(y[:-1], u, args), cost)

    def advance(y: Any, t: Any) -> tuple[Any, Any]:
        first = slope(t, y)
        third = slope(t + 2 * h / 3, y + 2 * h / 3 * slope(t + h / 3, y + h / 3 * first))
        return y + h * (first + 3 * third) / 4, (y[:-1], act(y[:-1], t))

    def path(x: Any) -> Any:
        end, (states, actions) = jax.lax.scan(advance, jnp.append(x, 0), h * np.arange(steps))
        return end[-1], states, actions

    return tuple(map(np.asarray, jax.jit(jax.vmap(path))(starts)))


def optimiser(
    model: Any, margin: Any, problem: ipi.Problem, times: np.ndarray
) -> Callable[..., float]:
    """The least cost near a guess, with an action held between the times."""
    n, m, rate = problem.states.size, problem.actions.size, float(problem.discount_rate)
    y, u, span = casadi.SX.sym("y", n + 1), casadi.SX.sym("u", m), casadi.SX.sym("t", 2)
    slope, cost = model(y[:n], u)
    field = casadi.Function(
        "f", [y, u, span], [casadi.vertcat(*slope, casadi.exp(-rate * span[0]) * cost)]
    )
    end, h = y, (span[1] - span[0]) / 2
    for k in range(2):
        middle = span + (k + 0.5) * h
        k1 = field(end, u, middle - h / 2)
        k2 = field(end + h / 2 * k1, u, middle)
        k3 = field(end + h / 2 * k2, u, middle)
        end += h / 6 * (k1 + 2 * k2 + 2 * k3 + field(end + h * k3, u, middle + h / 2))
    shoot = casadi.Function("shoot", [y, u, span], [end]).map(len(times) - 1)
    edges = casadi.Function("edges", [y], [casadi.vertcat(*margin(y))]).map(len(times) - 1)
    opti = casadi.Opti()
    states, actions = opti.variable(n, len(times)), opti.variable(m, len(times) - 1)
    start, zeros = opti.parameter(n), np.zeros((1, len(times) - 1))
    ends = shoot(casadi.vertcat(states[:, :-1], zeros), actions, np.c_[times[:-1], times[1:]].T)
    opti.minimize(casadi.sum2(ends[n, :]))
    opti.subject_to([states[:, 0] == start, casadi.vec(ends[:n, :] - states[:, 1:]) == 0])
    opti.subject_to(casadi.vec(edges(casadi.vertcat(states[:, 1:], zeros))) >= 0)
    for k, (low, high) in enumerate(zip(problem.actions.low, problem.actions.high, strict=True)):
        opti.subject_to(opti.bounded(low, actions[k, :], high))
    opti.solver("ipopt", {"print_time": False}, {"print_level": 0, "sb": "yes", "max_iter": 200})

    def best(guessed_states: np.ndarray, guessed_actions: np.ndarray) -> float:
        rows = np.round(times / times[-1] * (len(guessed_states) - 1)).astype(int)
        opti.set_value(start, guessed_states[0])
        opti.set_initial(states, guessed_states[rows].T)
        opti.set_initial(actions, guessed_actions[rows[:-1]].T)
        try:
            return float(opti.solve().value(opti.f))
        except RuntimeError:
            return np.nan

    return best


def stated(
    model: Any, margin: Any, states: ipi.Box, actions: ipi.Box, rate: float, **more: Any
) -> ipi.Problem:
    """A problem from functions that serve JAX and CasADi alike."""
    return ipi.Problem(
        lambda x, u, args: jnp.stack(model(x, u, jnp)[0]),
        lambda x, u, args: -model(x, u, jnp)[1],
        states,
        actions,
        rate,
        constraints=margin and (lambda x, args: jnp.stack(margin(x))),
        **more,
    )


def kept(model: Any, margin: Any, problem: ipi.Problem, duration: float, saved: Any = None) -> Row:
    """Violations from starts called feasible or known to be savable, and the cost above IPOPT's."""
    (solution, row), x = solved(problem), uniform(problem, 1500)
    called = np.asarray(solution.feasible(x))
    truly = called if saved is None else saved(x)
    starts = np.vstack([x[called][:500], x[truly & ~called]])
    costs, states, actions = simulate(problem, lambda x, t: solution.policy(x), starts, duration)
    times = duration * np.linspace(0, 1, 201) ** 1.7
    best = optimiser(lambda x, u: model(x, u, casadi), margin, problem, times)
    least = np.array([best(states[k], actions[k]) for k in range(24)])
    known, margins = np.isfinite(least), np.min(margin(states.T), axis=(0, 1))
    return row | {
        "feasible": called.mean(),
        "covers": np.nan if saved is None else called[truly].mean(),
        "least_margin": margins[: min(called.sum(), 500)].min(),
        "least_if_savable": margins.min(),
        "excess": costs[:24][known].sum() / least[known].sum() - 1,
        "optimised": known.sum(),
    }


def _cart(x: Any, u: Any, m: Any) -> Any:
    return [x[1], u[0]], (x[0] - 0.9) ** 2 + 0.1 * x[1] ** 2 + 0.1 * u[0] ** 2


WALL = stated(_cart, lambda x: [1 - x[0]], ipi.Box([-2, -2], [1, 2]), ipi.Box([-1], [1]), 0.0)


def wall() -> Row:
    def saved(x: Any) -> Any:
        return x[:, 0] + np.maximum(x[:, 1], 0) ** 2 / 2 <= 1

    return kept(_cart, lambda x: [1 - x[0]], WALL, 16, saved)


def price() -> Row:
    problem = dataclasses.replace(
        WALL, constraints=lambda x, a: a["wall"] - x[0], args={"wall": 1.0}
    )
    problem = dataclasses.replace(
        problem, reward=lambda x, u, a: -_near(x, u, jnp)[1], discount_rate=0.5
    )
    (solution, row), times = solved(problem), 20 * np.linspace(0, 1, 401) ** 1.7
    starts = np.array([[-1.5, 0.0], [0.0, 1.0], [0.5, -1.0]])
    _, states, actions = simulate(problem, lambda x, t: solution.policy(x), starts, 20)
    sides = [
        optimiser(lambda x, u: _near(x, u, casadi), lambda x, at=at: [at - x[0]], problem, times)
        for at in (0.99, 1.01)
    ]
    true = np.array(
        [(sides[0](*g) - sides[1](*g)) / 0.02 for g in zip(states, actions, strict=True)]
    )
    found = np.array([solution.sensitivity(x).table.derivative["wall"] for x in starts])
    return row | {"price": true.mean(), "worst_miss": np.abs(found / true - 1).max()}


def _near(x: Any, u: Any, m: Any) -> Any:
    """The cart, drawn to a place beyond its wall."""
    return [x[1], u[0]], (x[0] - 1.5) ** 2 + 0.1 * x[1] ** 2 + 0.1 * u[0] ** 2


def _reactor(x: Any, u: Any, m: Any) -> Any:
    rate, resting = 7.2e10 * m.exp(-8750 / x[1]) * x[0], 1 / (1 + 7.2e10 * np.exp(-25))
    warming = 350 - x[1] + 5e4 / 239 * (rate + (u[0] - x[1]) / 100)
    jacket = 350 - 100 * (1 - resting)
    cost = 100 * (x[0] - resting) ** 2 + (x[1] - 350) ** 2 / 100 + (u[0] - jacket) ** 2 / 1000
    return [1 - x[0] - rate, warming], cost


def reactor() -> Row:
    def margin(x: Any) -> Any:
        return [359 - x[1]]

    def saved(x: Any) -> Any:
        cooled = simulate(problem, lambda x, t: np.array([250.0]), x, 1, 2000)[1]
        return cooled[..., 1].max(axis=1) < 358.8

    problem = stated(_reactor, margin, ipi.Box([0.3, 335], [0.7, 358]), ipi.Box([250], [350]), 0.0)
    return kept(_reactor, margin, problem, 6, saved)


def parking() -> Row:
    def model(x: Any, u: Any, m: Any) -> Any:
        cost = x[0] ** 2 + x[1] ** 2 + (1 - m.cos(x[2])) / 2 + 0.1 * (u[0] ** 2 + u[1] ** 2)
        return [u[0] * m.cos(x[2]), u[0] * m.sin(x[2]), u[1]], cost

    def margin(x: Any) -> Any:
        return [(x[0] + 1) ** 2 + x[1] ** 2 - 0.16]

    box = ipi.Box([-2.5, -2.5, -np.pi], [2.5, 2.5, np.pi], [False, False, True])
    problem = stated(model, margin, box, ipi.Box([-1, -2], [1, 2]), 0.1)
    return kept(model, margin, problem, 20, lambda x: margin(x.T)[0] > 0)


def cartpole() -> Row:
    def model(x: Any, u: Any, m: Any) -> Any:
        sin, cos = m.sin(x[1]), m.cos(x[1])
        push = (u[0] + 0.05 * x[3] ** 2 * sin) / 1.1
        turn = (9.8 * sin - push * cos) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        cost = 10 * (1 - cos) + x[0] ** 2 + 0.1 * (x[2] ** 2 + x[3] ** 2) + 0.05 * u[0] ** 2
        return [x[2], x[3], push - 0.05 * turn * cos / 1.1, turn], cost

    def margin(x: Any) -> Any:
        return [1.5 - x[0], 1.5 + x[0]]

    box = ipi.Box([-3, -np.pi, -6, -10], [3, np.pi, 6, 10], [False, True, False, False])
    return kept(model, margin, stated(model, margin, box, ipi.Box([-10], [10]), 0.5), 12)


def arrival(problem: ipi.Problem, duration: float, shortest: Callable[[Any], Any]) -> Row:
    (solution, row), x = solved(problem), uniform(problem, 400)
    states = simulate(problem, lambda x, t: solution.policy(x), x, duration)[1]
    inside = np.asarray(jax.vmap(jax.vmap(lambda x: problem.target(x, None)))(states)) <= 0
    times = inside.argmax(axis=1) * duration / inside.shape[1]
    return row | {
        "arrive": inside.any(axis=1).mean(),
        "excess": times.mean() / shortest(x).mean() - 1,
    }


def minimum_time() -> Row:
    def by_switching_curve(x: Any) -> Any:
        side = np.sign(x[:, 0] + x[:, 1] * np.abs(x[:, 1]) / 2)
        return side * x[:, 1] + 2 * np.sqrt(side * x[:, 0] + x[:, 1] ** 2 / 2)

    box, limits = ipi.Box([-2, -2], [2, 2]), ipi.Box([-1], [1])
    ball = {"target": lambda x, args: x @ x - 0.05**2}
    problem = stated(lambda x, u, m: ([x[1], u[0]], 1.0), None, box, limits, 0.0, **ball)
    return arrival(problem, 10, by_switching_curve)


def dubins() -> Row:
    radius, turn = 0.25, 0.5

    def shortest(x: Any) -> Any:
        """Over turn–straight and turn–turn paths to points of the circle."""
        angles = np.linspace(0, 2 * np.pi, 720)
        ends = radius * np.exp(1j * angles)[None] - (x[:, :1] + 1j * x[:, 1:2])
        lengths = []
        for seen in (ends * np.exp(-1j * x[:, 2:]), np.conj(ends * np.exp(-1j * x[:, 2:]))):
            centred = seen / turn - 1j
            far, swept = np.abs(centred), np.angle(centred) + np.pi / 2
            with np.errstate(invalid="ignore"):
                straight = np.sqrt(far**2 - 1)
                lengths += [(swept - np.arctan(straight)) % (2 * np.pi) + straight]
                second, back = np.arccos((5 - far**2) / 4), np.arccos((3 + far**2) / (4 * far))
                lengths += [(swept + back) % (2 * np.pi) + 2 * np.pi - second]
        return turn * np.nanmin(lengths, axis=(0, 2)) * (np.hypot(x[:, 0], x[:, 1]) > radius)

    def model(x: Any, u: Any, m: Any) -> Any:
        return [m.cos(x[2]), m.sin(x[2]), u[0] / turn], 1.0

    box = ipi.Box([-2, -2, -np.pi], [2, 2, np.pi], [False, False, True])
    disc = {"target": lambda x, args: x[:2] @ x[:2] - radius**2}
    return arrival(stated(model, None, box, ipi.Box([-1], [1]), 0.0, **disc), 10, shortest)


def riccati() -> Row:
    A, B, final = np.array([[0, 1, 0], [2, 0, 1], [0, 0, -1.0]]), np.eye(3)[:, 2:], 5 * np.eye(3)
    ends = {"horizon": 4.0, "terminal_reward": lambda x, args: -x @ final @ x}
    solution, row = solved(dataclasses.replace(ipi.lqr_problem(A, B, np.eye(3), 0.5), **ends))

    def earlier(_: float, flat: Any) -> Any:
        P = flat.reshape(3, 3)
        return (A.T @ P + P @ A - 2 * P @ B @ B.T @ P + np.eye(3)).ravel()

    costs = solve_ivp(earlier, (0, 4), final.ravel(), dense_output=True, rtol=1e-10, atol=1e-12).sol
    x, misses = np.array([0.5, -1, 0.3]), []
    for t in (0, 1, 2.5, 3.5, 3.95, 4):
        P = costs(4 - t).reshape(3, 3)
        misses += [solution.value(x, t) / (x @ P @ x) + 1]
        misses += [np.linalg.norm(solution.gain(x, t) - 2 * P[2:]) / np.linalg.norm(2 * P[2:])]
    return row | {"worst_miss": float(np.abs(misses).max())}


def oscillator(least: float | None, best: float) -> Row:
    def model(x: Any, u: Any, m: Any) -> Any:
        return [(1 - x[1] ** 2) * x[0] - x[1] + u[0], x[0]], x[0] ** 2 + x[1] ** 2 + u[0] ** 2

    margin = least and (lambda x: [x[0] - least])
    problem = stated(
        model, margin, ipi.Box([-1, -1.5], [1, 1.5]), ipi.Box([-0.3], [1]), 0.0, horizon=5
    )
    solution, row = solved(problem)
    costs, states, _ = simulate(problem, solution.policy, np.array([[0.0, 1.0]]), 5)
    misses = {
        "excess": costs[0] / best - 1,
        "value_miss": float(-solution.value([0, 1]) / best - 1),
    }
    return row | misses | {"least_x1": states[0, :, 0].min()}


PARTS = {
    **{
        f.__name__: f
        for f in (wall, reactor, parking, cartpole, minimum_time, dubins, riccati, price)
    },
    "oscillator": functools.partial(oscillator, None, 2.867),
    "bounded_oscillator": functools.partial(oscillator, -0.4, 2.954),
}

if __name__ == "__main__":
    run_parts("conditions", __doc__, {name: lambda f=f: [isolated(f)] for name, f in PARTS.items()})
