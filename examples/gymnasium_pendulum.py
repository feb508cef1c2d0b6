"""Design for Gymnasium's Pendulum-v1 at its own rate, and score there. It needs the gym extra."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import ipijax as ipi

jax.config.update("jax_enable_x64", True)


def reward(x, u, args):
    angle = (x[0] + jnp.pi) % (2 * jnp.pi) - jnp.pi
    return -(angle**2 + 0.1 * x[1] ** 2 + 0.001 * u[0] ** 2)


problem = ipi.Problem(
    dynamics=lambda x, u, args: jnp.array([x[1], 15 * jnp.sin(x[0]) + 3 * u[0]]),
    reward=reward,
    states=ipi.Box([-jnp.pi, -8], [jnp.pi, 8], periodic=[True, False]),
    actions=ipi.Box([-2], [2]),
    sample_time=0.05,
)


def mean_return(policy, seeds=range(100)):
    environment, total = gymnasium.make("Pendulum-v1"), 0.0
    for seed in seeds:
        (cos, sin, speed), over = environment.reset(seed=seed)[0], False
        while not over:
            action = np.asarray(policy([np.arctan2(sin, cos), speed]))
            (cos, sin, speed), earned, _, over, _ = environment.step(action)
            total += earned
    return total / len(seeds)


if __name__ == "__main__":
    print(f"Mean return over 100 episodes: {mean_return(ipi.solve(problem).policy):.1f}")
