"""Problems with known solutions, and a simulator that shares no code with the library."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import solve_continuous_are

import ipijax as ipi
from ipijax.tracing import compiler


def jit(function):
    """``jax.jit`` for programs that take far longer to optimise than to run."""
    # XLA's faulty pass stays on, as it does under a user's own jit.
    options = {k: v for k, v in compiler._options(light=True).items() if "ynn" not in k}
    return jax.jit(function, compiler_options=options)


class Known(NamedTuple):
    problem: ipi.Problem
    value: Any
    horizon: float = 15.0


def riccati(A, B, Q, R, rate=0.0):
    """P and K of the discounted regulator."""
    A, B, Q, R = (np.atleast_2d(np.asarray(m, float)) for m in (A, B, Q, R))
    P = solve_continuous_are(A - rate / 2 * np.eye(len(A)), B, Q, R)
    return P, np.linalg.solve(R, B.T @ P)


def gain(policy, n):
    return -np.asarray(policy(np.eye(n))).T


def quadratic_form(value, n):
    """P such that value(x) = −x'Px."""
    eye = np.eye(n)
    diagonal = np.asarray(value(eye))
    return -(np.asarray(value(eye[:, None] + eye)) - diagonal[:, None] - diagonal) / 2


def relative(found, true):
    return np.linalg.norm(np.asarray(found) - true) / np.linalg.norm(true)


def uniform(problem, count=100, seed=0):
    box = problem.states
    return np.random.default_rng(seed).uniform(box.low, box.high, (count, box.size))


def simulate(problem, policy, starts, duration, steps=2000):
    """Discounted returns and final states, by Kutta's 3/8 rule."""
    h = duration / steps

    def slope(t, y):
        x, u = y[:-1], policy(y[:-1])
        reward = jnp.exp(-problem.discount_rate * t) * problem.reward(x, u, problem.args)
        return jnp.append(problem.dynamics(x, u, problem.args), reward)

    def advance(y, t):
        k1 = slope(t, y)
        k2 = slope(t + h / 3, y + h * k1 / 3)
        k3 = slope(t + 2 * h / 3, y + h * (k2 - k1 / 3))
        k4 = slope(t + h, y + h * (k1 - k2 + k3))
        return y + h * (k1 + 3 * k2 + 3 * k3 + k4) / 8, None

    def run(x):
        return jax.lax.scan(advance, jnp.append(x, 0.0), h * np.arange(steps))[0]

    ends = jax.jit(jax.vmap(run))(starts)
    return ends[:, -1], ends[:, :-1]


def value_error(known, solution):
    """The rms error of the value over the box, as a share of its range."""
    x = uniform(known.problem, 300)
    true = np.asarray(jax.vmap(known.value)(x))
    return np.sqrt(np.mean((solution.value(x) - true) ** 2)) / np.ptp(true)


def regret(known, solution):
    x = uniform(known.problem)
    true = np.asarray(jax.vmap(known.value)(x))
    return np.mean(true - simulate(known.problem, solution.policy, x, known.horizon)[0]) / np.ptp(
        true
    )


def scalar(dynamics, reward=lambda x, u, args: -x @ x - u @ u, radius=1.0, limit=np.inf, rate=0.0):
    return ipi.Problem(dynamics, reward, ipi.Box([-radius], [radius]), ipi.Box(-limit, limit), rate)


def vamvoudakis(coupling=2.0):
    """Vamvoudakis and Lewis (2010). The zero policy is not admissible."""

    def dynamics(x, u, args):
        g = jnp.cos(2 * x[0]) + args["coupling"]
        return jnp.array([x[1] - x[0], -x[0] / 2 - x[1] * (1 - g**2) / 2 + g * u[0]])

    reward = ipi.Separable(lambda x, args: -x @ x, ipi.QuadraticPenalty(1.0))
    problem = ipi.Problem(dynamics, reward, ipi.Box([-1, -1], [1, 1]), args={"coupling": coupling})
    return Known(problem, lambda x: -(x[0] ** 2) / 2 - x[1] ** 2)


def non_affine():
    def value(x):
        y = x[0] ** 2
        return -(y**2 + y * jnp.sqrt(1 + y**2) + jnp.arcsinh(y)) / 2

    return Known(scalar(lambda x, u, args: u + x * u**2, radius=1.5), value)


def bang_bang():
    problem = scalar(
        lambda x, u, args: u * (1 - jnp.abs(x)),
        lambda x, u, args: 3 * (jnp.abs(x[0]) - 1),
        limit=1.0,
        rate=1.0,
    )
    return Known(problem, lambda x: 1.5 * (jnp.abs(x[0]) - 1))


def ramsey(rate=0.05):
    """Smith (2006): the optimal consumption is a fixed share of capital."""
    share = (rate + 0.035) / 0.3
    problem = ipi.Problem(
        lambda x, u, args: x**0.3 - 0.05 * x - u,
        lambda x, u, args: u[0] ** 0.7 / 0.7,
        ipi.Box([1], [10]),
        ipi.Box([0], [np.inf]),
        rate,
    )
    return Known(problem, lambda x: (x[0] ** 0.7 / 0.7 + 1 / rate) / share**0.3, 300.0)


def _converse_drift(x, args):
    slope, g = _converse_slope(x, args), _converse_coupling(x, args)[:, 0]
    spin = (args["spin"][0] + args["spin"][1] * x[0]) * jnp.array([slope[1], -slope[0]])
    return spin - args["pull"] * slope + g * (g @ slope) / 4


def _converse_cost(x, args):
    return x @ args["P"] @ x + args["quartic"] @ x**4


def _converse_slope(x, args):
    return 2 * args["P"] @ x + 4 * args["quartic"] * x**3


def _converse_coupling(x, args):
    return (args["g"] + args["bend"] * jnp.sin(x))[:, None]


def _converse_reward(x, args):
    slope = _converse_slope(x, args)
    return -args["pull"] * slope @ slope


def converse(seed):
    """A random two-state problem built backwards from its optimal cost V."""
    generator = np.random.default_rng(seed)
    root = generator.normal(size=(2, 2))
    args = {
        "P": root @ root.T / 2 + 0.3 * np.eye(2),
        "quartic": generator.uniform(0, 0.5, 2),
        "g": generator.normal(size=2),
        "bend": generator.uniform(-0.5, 0.5, 2),
        "spin": generator.normal(size=2) / 2,
        "pull": generator.uniform(0.1, 0.6),
    }
    problem = ipi.Problem(
        ipi.ControlAffine(_converse_drift, _converse_coupling),
        ipi.Separable(_converse_reward, ipi.QuadraticPenalty(1.0)),
        ipi.Box([-1, -1], [1, 1]),
        args=args,
    )
    return Known(problem, lambda x: -_converse_cost(x, args))


def linear(seed, n=3, m=2):
    """A random regulator, often unstable, half of them discounted."""
    generator = np.random.default_rng(seed)
    A, B, C, D = (generator.normal(size=shape) for shape in [(n, n), (n, m), (n, n), (m, m)])
    matrices = (
        A,
        B,
        C @ C.T + 0.1 * np.eye(n),
        D @ D.T + 0.1 * np.eye(m),
        seed % 2 * generator.uniform(0, 2),
    )
    P = riccati(*matrices)[0]
    return Known(ipi.lqr_problem(*matrices), lambda x: -x @ P @ x)
