"""The peers (LQR, grid value iteration, trajectory optimisation) and the simulator that scores."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import casadi
import control
import jax
import jax.numpy as jnp
import numpy as np

import ipijax as ipi
from ipijax.flow.solvers import march
from ipijax.problem.tracing import trace_problem

Policy = Callable[[Any], Any]


def simulate(
    problem: ipi.Problem, policy: Policy, starts: Any, times: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Returns, and states and actions at the given times, by RK4 with eight steps between them."""
    plant = trace_problem(problem)

    def interval(y: Any, span: Any) -> tuple[Any, Any]:
        def field(t: Any, y: Any) -> Any:
            x, u = y[:-1], plant.limit(policy(y[:-1]))
            return jnp.append(
                plant.dynamics(x, u),
                jnp.exp(-plant.discount_rate * (span[0] + t)) * plant.reward(x, u),
            )

        return (march(field, y, span[1] - span[0], 8, "rk4")[-1],) * 2

    def path(x: Any) -> tuple[Any, ...]:
        y = jax.lax.scan(interval, jnp.append(x, 0.0), np.c_[times[:-1], times[1:]])[1]
        states = jnp.vstack([x, y[:, :-1]])
        return y[-1, -1], states, jax.vmap(lambda x: plant.limit(policy(x)))(states)

    return tuple(map(np.asarray, jax.jit(jax.vmap(path))(starts)))


def linearised(problem: ipi.Problem, goal: Any, rest: Any) -> Policy:
    """python-control's LQR for the plant's linearisation at the goal."""
    plant = trace_problem(problem)
    A, B = jax.jacfwd(lambda x, u: plant.dynamics(x, u), (0, 1))(goal, rest)
    Q, R = (-jax.hessian(lambda x, u: plant.reward(x, u), k)(goal, rest) / 2 for k in (0, 1))
    shifted = A - plant.discount_rate / 2 * np.eye(len(goal))
    gain = control.lqr(*map(np.asarray, (shifted, B, Q, R)))[0]
    return lambda x: rest - gain @ plant.states.offset(x, goal)


def on_grid(problem: ipi.Problem, domain: ipi.Box, size: int, step: float) -> Callable[[], Policy]:
    """Compiled value iteration with multilinear interpolation and 21 levels of one action."""
    plant, n = trace_problem(problem), domain.size
    cells = size - ~np.array(domain.periodic)
    nodes = domain.at(np.stack(np.indices([size] * n), -1).reshape(-1, n) / cells)
    levels, discount = (
        np.linspace(plant.actions.low, plant.actions.high, 21),
        np.exp(-plant.discount_rate * step),
    )
    sides, strides = np.array(list(itertools.product([0, 1], repeat=n))), size ** np.arange(n)[::-1]

    def transition(x: Any, u: Any) -> tuple[Any, ...]:
        middle = x + step / 2 * plant.dynamics(x, u)
        place = (domain.normalise(x + step * plant.dynamics(middle, u)) + 1) / 2 * cells
        place = jnp.where(np.array(domain.periodic), place, jnp.clip(place, 0, cells))
        below = jnp.floor(place)
        weights = jnp.prod(jnp.where(sides, place - below, 1 - place + below), axis=1)
        return (
            step * discount**0.5 * plant.reward(middle, u),
            (below.astype(int) + sides) % size @ strides,
            weights,
        )

    def backed_up(values: Any, moves: tuple[Any, ...]) -> Any:
        rewards, index, weights = moves
        return rewards + discount * sum(
            values[index[..., k]] * weights[..., k] for k in range(2**n)
        )

    choices = jax.vmap(transition, (None, 0))

    @jax.jit
    def iterate(nodes: Any) -> Any:
        moves, sweeps = (
            jax.vmap(choices, (0, None))(nodes, levels),
            int(np.log(1e-4) / np.log(discount)),
        )
        return jax.lax.fori_loop(
            0, sweeps, lambda _, v: backed_up(v, moves).max(1), jnp.zeros(len(nodes))
        )

    def solved() -> Policy:
        values = iterate(nodes).block_until_ready()
        return lambda x: jnp.asarray(levels)[jnp.argmax(backed_up(values, choices(x, levels)))]

    return solved


Model = Callable[[Any, Any], tuple[Any, Any]]


class Optimum(NamedTuple):
    """The best return, and its derivatives in the start and in the model's parameters."""

    value: float
    in_state: np.ndarray
    in_parameters: np.ndarray


def optimised(
    model: Model,
    problem: ipi.Problem,
    times: np.ndarray,
    rests: bool = False,
    smoothed: Model | None = None,
    parameters: tuple[Any, Any] | None = None,
) -> Callable[[np.ndarray, np.ndarray], Optimum]:
    """CasADi and IPOPT: the best return near a guess, by multiple shooting with linear actions.

    Args:
        model: The dynamics and the reward in CasADi's symbols.
        rests: Whether the path must end in a steady state, whose reward then goes on for ever.
        smoothed: The model with its reward's kinks rounded, to optimise on but not to score with.
        parameters: A vector of symbols that the model uses, and their values.
    """
    plant, count = trace_problem(problem), len(times)
    n, m, rate = plant.states.size, plant.actions.size, float(plant.discount_rate)
    x, ends, span = casadi.SX.sym("x", n), casadi.SX.sym("u", m, 2), casadi.SX.sym("t", 2)
    h, z = span[1] - span[0], casadi.MX.sym("z", n + m, count)
    symbols, numbers = parameters or (casadi.SX.sym("p", 0), [])
    p = casadi.MX.sym("p", len(numbers))

    def transcribed(model: Model) -> dict[str, Any]:
        def field(share: float, y: Any) -> Any:
            slope, reward = model(y[:n], (1 - share) * ends[:, 0] + share * ends[:, 1])
            return h * casadi.vertcat(slope, casadi.exp(-rate * (span[0] + share * h)) * reward)

        y = casadi.vertcat(x, 0)
        for share in (0, 0.5):
            k1 = field(share, y)
            k2 = field(share + 0.25, y + k1 / 4)
            k3 = field(share + 0.25, y + k2 / 4)
            y += (k1 + 2 * k2 + 2 * k3 + field(share + 0.5, y + k3 / 2)) / 12
        shoot = casadi.Function("shoot", [x, ends[:, 0], ends[:, 1], span, symbols], [y])
        spans = np.c_[times[:-1], times[1:]].T
        shots = shoot.map(count - 1)(z[:n, :-1], z[n:, :-1], z[n:, 1:], spans, p)
        cost, gaps = -casadi.sum2(shots[n, :]), casadi.vec(shots[:n, :] - z[:n, 1:])
        if rests:
            last = casadi.Function("last", [x, ends[:, 0], symbols], model(x, ends[:, 0]))
            slope, reward = last(z[:n, -1], z[n:, -1], p)
            cost -= reward * (np.exp(-rate * times[-1]) / rate if rate else 0)
            gaps = casadi.vertcat(gaps, slope)
        return {"x": casadi.vec(z), "f": cost, "g": gaps, "p": p}

    ipopt = {"print_level": 0, "sb": "yes", "max_iter": 100}
    quiet = {"print_time": False, "show_eval_warnings": False, "ipopt": ipopt}
    solver = casadi.nlpsol("solver", "ipopt", transcribed(smoothed or model), quiet)
    cost = casadi.Function("cost", [z, p], [transcribed(model)["f"]])

    def best(states: np.ndarray, actions: np.ndarray) -> Optimum:
        low, high = (
            np.tile(np.append(np.full(n, far), (1 - 1e-7) * limit), (count, 1))
            for far, limit in ((-np.inf, plant.actions.low), (np.inf, plant.actions.high))
        )
        low[0, :n] = high[0, :n] = states[0]
        guess = np.c_[states, actions].ravel()
        found = solver(x0=guess, p=numbers, lbx=low.ravel(), ubx=high.ravel(), lbg=0, ubg=0)
        value = -float(cost(found["x"].reshape(z.shape), numbers))
        slopes = np.ravel(found["lam_x"])[:n], np.ravel(found["lam_p"])
        return Optimum(value if solver.stats()["success"] else np.nan, *slopes)

    return best
