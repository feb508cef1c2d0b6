"""Plants that several benchmarks share."""

import jax.numpy as jnp
import numpy as np

import ipijax as ipi


def stable_linear(states: int, actions: int, seed: int = 0) -> tuple[np.ndarray, ...]:
    """A, B, Q and R of a random plant whose slowest pole is −0.3."""
    generator = np.random.default_rng(seed)
    A = generator.normal(size=(states, states)) / np.sqrt(states)
    A -= (np.linalg.eigvals(A).real.max() + 0.3) * np.eye(states)
    return A, generator.normal(size=(states, actions)), np.eye(states), np.eye(actions)


def masses(count: int) -> ipi.Problem:
    """Masses on hardening springs between fixed ends, each pushed by its own action."""

    def dynamics(x, u, args):
        q, velocity = x[:count], x[count:]
        coupling = jnp.diff(jnp.pad(q, 1), 2)
        return jnp.concatenate([velocity, -q - q**3 - 0.1 * velocity + coupling + u])

    reward = ipi.Separable(lambda x, args: -x @ x, ipi.QuadraticPenalty(np.ones(count)))
    return ipi.Problem(dynamics, reward, ipi.Box(np.full(2 * count, -1.5), 1.5))


def allen_cahn(cells: int) -> ipi.Problem:
    """∂x/∂t = 0.2 ∂²x/∂s² + x − x³ on [−1, 1] with insulated ends, heated from −4/7 to 1/7."""
    width = 2 / cells
    heated = np.abs(width * (np.arange(cells) + 0.5) - 1 + 3 / 14) < 5 / 14

    def dynamics(x, u, args):
        bend = jnp.diff(jnp.concatenate([x[:1], x, x[-1:]]), 2) / width**2
        return 0.2 * bend + x - x**3 + heated * u[0]

    return ipi.Problem(
        dynamics,
        lambda x, u, args: -width * x @ x - 0.1 * u[0] ** 2,
        ipi.Box(np.full(cells, -1.0), 3.0),
        ipi.Box([-np.inf], [np.inf]),
    )


def weak_pendulum(**more) -> ipi.Problem:
    """A motor that can hold the arm at no more than 24° from hanging."""
    return ipi.Problem(
        lambda x, u, args: jnp.array([x[1], 19.62 * jnp.sin(x[0]) + 4 * u[0] - 0.08 * x[1]]),
        lambda x, u, args: 2 * jnp.cos(x[0]) - 2 - 0.1 * x[1] ** 2 - 0.1 * u[0] ** 2,
        ipi.Box([-np.pi, -10], [np.pi, 10], periodic=[True, False]),
        ipi.Box([-2], [2]),
        0.1,
        **more,
    )


def planar_quadrotor(mass: float = 0.5) -> ipi.Problem:
    """Position, tilt and their rates, with two thrusts of up to 5 N."""

    def dynamics(x, u, args):
        lift = u.sum() / args["mass"] * jnp.array([-jnp.sin(x[2]), jnp.cos(x[2])])
        return jnp.concatenate([x[3:], lift - np.array([0, 9.81]), 20 * (u[:1] - u[1:])])

    def reward(x, u, args):
        effort = jnp.sum((u - 9.81 * args["mass"] / 2) ** 2) / 2
        return 4 * jnp.cos(x[2]) - 4 - np.array([2, 2, 0, 0.5, 0.5, 0.05]) @ x**2 - effort

    corner = np.array([2, 2, np.pi, 3, 3, 6])
    states = ipi.Box(-corner, corner, periodic=np.arange(6) == 2)
    return ipi.Problem(dynamics, reward, states, ipi.Box([0, 0], [5, 5]), args={"mass": mass})
