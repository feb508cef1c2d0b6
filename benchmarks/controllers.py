"""Two peers that give feedback on nonlinear plants: receding-horizon control, and PPO."""

import time
from collections.abc import Iterator
from typing import Any

import casadi
import jax
import jax.numpy as jnp
import numpy as np

import ipijax as ipi

from .yardsticks import Model, Policy

PERIOD = 0.05


def held(problem: ipi.Problem, x: Any, u: Any) -> tuple[Any, Any]:
    """The state and the return after one period, by five steps of the midpoint rule."""
    h, earned = PERIOD / 5, 0.0
    for k in range(5):
        middle = x + h / 2 * problem.dynamics(x, u, problem.args)
        x = x + h * problem.dynamics(middle, u, problem.args)
        weight = h * jnp.exp(-problem.discount_rate * h * (k + 0.5))
        earned += weight * problem.reward(middle, u, problem.args)
    return x, earned


def receding(model: Model, problem: ipi.Problem, starts: Any, duration: float) -> tuple[Any, ...]:
    """Returns, states and actions under IPOPT over three seconds, and its mean time for an action.

    Each solve starts from the last one's plan, and its first action is held for a period.
    """
    n, m, count = problem.states.size, problem.actions.size, round(3 / PERIOD)
    x, u, z = casadi.SX.sym("x", n), casadi.SX.sym("u", m), casadi.MX.sym("z", n + m, count + 1)
    slope, reward = model(x + PERIOD / 2 * model(x, u)[0], u)
    step = casadi.Function("step", [x, u], [x + PERIOD * slope, PERIOD * reward]).map(count)
    ends, rewards = step(z[:n, :-1], z[n:, :-1])
    weights = np.exp(-float(problem.discount_rate) * PERIOD * np.arange(count))
    program = {"x": casadi.vec(z), "f": -rewards @ weights, "g": casadi.vec(ends - z[:n, 1:])}
    warm = {"warm_start_init_point": "yes", "mu_init": 1e-3, "tol": 1e-4, "max_iter": 100}
    options = {
        "expand": True,
        "print_time": False,
        "ipopt": {"print_level": 0, "sb": "yes", **warm},
    }
    solver = casadi.nlpsol("solver", "ipopt", program, options)
    low, high = (
        np.tile(np.append(np.full(n, far), limit), (count + 1, 1))
        for far, limit in ((-np.inf, problem.actions.low), (np.inf, problem.actions.high))
    )
    advance, paths, seconds = jax.jit(lambda x, u: held(problem, x, u)), [], []
    for state in starts:
        plan, total, rows = np.tile(np.append(state, np.zeros(m)), (count + 1, 1)), 0.0, []
        for t in np.arange(0, duration, PERIOD):
            low[0, :n] = high[0, :n] = state
            began = time.perf_counter()
            found = solver(x0=plan.ravel(), lbx=low.ravel(), ubx=high.ravel(), lbg=0, ubg=0)
            seconds.append(time.perf_counter() - began)
            plan = np.reshape(found["x"].full(), plan.shape)
            rows.append(plan[0])
            state, earned = map(np.asarray, advance(state, plan[0, n:]))
            total += np.exp(-problem.discount_rate * t) * earned
            plan = np.vstack([plan[1:], plan[-1]])
        paths.append((total, *np.split(np.array(rows), [n], axis=1)))
    return *map(np.array, zip(*paths, strict=True)), np.mean(seconds), np.sum(seconds)


def proximal(problem: ipi.Problem, budgets: tuple[float, ...]) -> Iterator[tuple[Policy, float]]:
    """The mean action of Stable-Baselines3's PPO after each of so many seconds."""
    import torch
    from gymnasium.spaces import Box
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import VecEnv, VecNormalize

    torch.set_num_threads(1)
    box, limits, count, generator = problem.states, problem.actions, 128, np.random.default_rng(0)

    def seen(x: Any) -> Any:
        z = box.normalise(x)
        return jnp.append(
            jnp.where(np.array(box.periodic), jnp.sin(np.pi * z), z),
            jnp.cos(np.pi * z)[np.array(box.periodic)],
        )

    see = jax.jit(jax.vmap(seen))
    advance = jax.jit(jax.vmap(lambda x, a: held(problem, x, limits.centre + limits.radius * a)))

    class Plants(VecEnv):
        def reset(self) -> Any:
            self.x = box.at(generator.random((count, box.size)))
            return np.array(see(self.x), np.float32)

        def step_async(self, actions: Any) -> None:
            self.actions = actions.astype(float)

        def step_wait(self) -> Any:
            x, rewards = map(np.array, advance(self.x, self.actions))
            last = np.nan_to_num(np.array(see(x), np.float32)).clip(-4, 4)
            # Runs are cut off at random, and far from the box, where the critic then takes over.
            done = (np.abs(last).max(axis=1) >= 4) | (generator.random(count) < 0.01)
            self.x = np.where(done[:, None], box.at(generator.random(x.shape)), x)
            cut = [{"TimeLimit.truncated": True, "terminal_observation": row} for row in last]
            infos = [info if over else {} for info, over in zip(cut, done, strict=True)]
            return np.array(see(self.x), np.float32), rewards, done, infos

        def get_attr(self, *_: Any, **__: Any) -> list[None]:
            return [None] * count

        close = set_attr = env_method = env_is_wrapped = get_attr

    spaces = Box(-4, 4, seen(box.centre).shape), Box(-1, 1, (limits.size,))
    gamma = min(float(np.exp(-problem.discount_rate * PERIOD)), 0.99)
    plants = VecNormalize(Plants(count, *spaces), norm_obs=False, gamma=gamma)
    agent = PPO("MlpPolicy", plants, 1e-3, 32, 1024, gamma=gamma, seed=0, device="cpu")
    began = time.perf_counter()
    for budget in budgets:
        while time.perf_counter() - began < budget:
            agent.learn(8 * 32 * count, reset_num_timesteps=False)
        layers = [*agent.policy.mlp_extractor.policy_net[::2], agent.policy.action_net]
        arrays = [
            [p.detach().numpy().astype(float) for p in layer.parameters()] for layer in layers
        ]

        def policy(x: Any, arrays: Any = arrays) -> Any:
            h = seen(x)
            for weight, bias in arrays[:-1]:
                h = jnp.tanh(weight @ h + bias)
            return limits.centre + limits.radius * jnp.clip(
                arrays[-1][0] @ h + arrays[-1][1], -1, 1
            )

        yield policy, time.perf_counter() - began
