"""Seeded logs at 100 Hz, and the yardsticks for what is learned from them.

``noise`` is the standard deviation of white sensor noise, as a share of each state's rms. The
actions are exact, and a seed gives the same motion at any noise.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import linalg, signal

import ipijax as ipi

STEP = 0.01
#: Three integrators in a row, lightly damped.
CHAIN = np.array([[0.0, 1, 0], [0, 0, 1], [-0.1, -0.5, -0.7]]), np.array([[0.0], [0], [1]])

Linear = tuple[np.ndarray, np.ndarray]
Advance = Callable[[np.ndarray, np.ndarray], np.ndarray]


def record(
    advance: Advance,
    starts: np.ndarray,
    inputs: np.ndarray,
    rng: np.random.Generator,
    noise: float = 0.0,
    feedback: np.ndarray | None = None,
) -> list[ipi.Episode]:
    """One episode for each of the (E, n) starts under the (E, T, m) inputs, less feedback·x."""
    x, u = np.empty((*inputs.shape[:2], starts.shape[1])), inputs.copy()
    state = starts
    for k in range(inputs.shape[1]):
        if feedback is not None:
            u[:, k] -= state @ feedback.T
        x[:, k], state = state, advance(state, u[:, k])
    x += noise * np.sqrt(np.mean(x**2, axis=(0, 1))) * rng.standard_normal(x.shape)
    return [ipi.Episode(STEP * np.arange(x.shape[1]), *pair) for pair in zip(x, u, strict=True)]


def levels(rng: np.random.Generator, shape: tuple[int, int, int], hold: int) -> np.ndarray:
    """Inputs of shape (E, T, m) that take a new level from [−1, 1] every ``hold`` rows."""
    episodes, rows, actions = shape
    drawn = rng.uniform(-1, 1, (episodes, -(-rows // hold), actions))
    return drawn[:, np.arange(rows) // hold]


def exactly(plant: Linear) -> Advance:
    """One step of a linear plant."""
    n, m = plant[1].shape
    transition = linalg.expm(STEP * np.pad(np.hstack(plant), ((0, m), (0, 0))))[:n]
    return lambda x, u: np.hstack([x, u]) @ transition.T


def by_runge_kutta(slope: Advance, step: float = STEP) -> Advance:
    """One step of any plant, whose slope takes batches."""

    def advance(x: np.ndarray, u: np.ndarray) -> np.ndarray:
        slopes = [slope(x, u)]
        for share in (0.5, 0.5, 1.0):
            slopes.append(slope(x + share * step * slopes[-1], u))
        return x + step * np.average(slopes, axis=0, weights=[1, 2, 2, 1])

    return advance


def chain(seed: int, noise: float = 0.0, episodes: int = 1) -> list[ipi.Episode]:
    """20 s of the chain from rest, with a new input every half second."""
    rng = np.random.default_rng(seed)
    inputs = levels(rng, (episodes, 2001, 1), 50)
    return record(exactly(CHAIN), np.zeros((episodes, 3)), inputs, rng, noise)


def random_plant(seed: int, n: int, m: int) -> Linear:
    """Gaussian A/√n, shifted so that its slowest pole is −0.3, and Gaussian B."""
    rng = np.random.default_rng(seed)
    A = rng.standard_normal((n, n)) / np.sqrt(n)
    return A - (np.linalg.eigvals(A).real.max() + 0.3) * np.eye(n), rng.standard_normal((n, m))


def bursts(plant: Linear, seed: int, episodes: int, noise: float = 0.0) -> list[ipi.Episode]:
    """Episodes of 1 s from starts in the unit box, with a new input every 0.1 s."""
    rng, (n, m) = np.random.default_rng(seed), plant[1].shape
    starts = rng.uniform(-1, 1, (episodes, n))
    return record(exactly(plant), starts, levels(rng, (episodes, 101, m), 10), rng, noise)


def pendulum(seed: int, noise: float = 0.0, episodes: int = 200) -> list[ipi.Episode]:
    """Episodes of 1 s of `ipijax.systems.pendulum` from its box, with a new torque every 0.1 s."""
    rng = np.random.default_rng(seed)
    starts = rng.uniform([-np.pi, -6], [np.pi, 6], (episodes, 2))
    inputs = 5 * levels(rng, (episodes, 101, 1), 10)
    return record(by_runge_kutta(_swing), starts, inputs, rng, noise)


def unknown(known: ipi.Problem, seed: int) -> tuple[ipi.Problem, list[ipi.Episode]]:
    """The problem without its dynamics, and 40 logs of 1.5 s from its box at 0.5% noise."""
    rng, box = np.random.default_rng(seed), known.states
    inputs = known.actions.at((1 + levels(rng, (40, 151, known.actions.size), 10)) / 2)
    slope = jax.jit(jax.vmap(lambda x, u: known.dynamics(x, u, known.args)))
    starts = box.at(rng.random((40, box.size)))
    logs = record(by_runge_kutta(lambda x, u: np.asarray(slope(x, u))), starts, inputs, rng, 0.005)
    return dataclasses.replace(known, dynamics=None), logs


def model_error(known: ipi.Problem, model: ipi.Model) -> float:
    """The greatest rms error of an entry of ẋ over the boxes, as a share of its deviation."""
    rng = np.random.default_rng(0)
    x, u = (box.at(rng.random((500, box.size))) for box in (known.states, known.actions))
    true, found = (
        jax.vmap(f, (0, 0, None))(x, u, known.args) for f in (known.dynamics, model.dynamics)
    )
    return float(np.max(np.sqrt(np.mean((found - true) ** 2, axis=0)) / true.std(0)))


def swing_up(policy: Callable[[np.ndarray], Any]) -> tuple[float, float]:
    """The pendulum's mean return from a grid of starts, and the share that end near upright."""
    angles, speeds = np.meshgrid(np.linspace(-3, 3, 16), np.linspace(-5.6, 5.6, 16))

    def slope(z: np.ndarray, _: np.ndarray) -> np.ndarray:
        u = np.asarray(policy(z[:, :2]))
        share = np.clip(u[:, 0] / 5, -1 + 1e-12, 1 - 1e-12)
        penalty = 12.5 * ((1 + share) * np.log1p(share) + (1 - share) * np.log1p(-share))
        reward = 0.1 ** z[:, 2] * (100 * np.cos(z[:, 0]) - penalty)
        return np.column_stack([_swing(z, u), np.ones(len(z)), reward])

    z = np.column_stack([angles.ravel(), speeds.ravel(), np.zeros((angles.size, 2))])
    advance = by_runge_kutta(slope, 0.02)
    for _ in range(300):
        z = advance(z, z)
    return float(z[:, 3].mean()), float(np.mean(np.cos(z[:, 0]) > np.cos(0.25)))


def _swing(x: np.ndarray, u: np.ndarray) -> np.ndarray:
    torque = 9.8 * np.sin(x[:, 0]) - 0.01 * x[:, 1] - u[:, 0] * np.cos(x[:, 0])
    return np.column_stack([x[:, 1], torque])


def regulator(n: int, m: int, discount_rate: float = 0.0) -> ipi.Problem:
    """The cost ‖x‖² + ‖u‖² on the unit box, with no model."""
    reward = ipi.Separable(lambda x, args: -x @ x, ipi.QuadraticPenalty(np.ones(m)))
    return ipi.Problem(None, reward, ipi.Box(-np.ones(n), np.ones(n)), None, discount_rate)


def gain_of(solution: Any) -> np.ndarray:
    """K, for a policy u = u₀ − Kx."""
    n = solution.policy.states
    actions = np.asarray(solution.policy(np.eye(n + 1, n)))
    return (actions[-1] - actions[:-1]).T


def best_gain(plant: Linear, discount_rate: float = 0.0) -> np.ndarray:
    """The optimal K for the cost ‖x‖² + ‖u‖²."""
    (A, B), (n, m) = plant, plant[1].shape
    shifted = A - discount_rate / 2 * np.eye(n)
    return B.T @ linalg.solve_continuous_are(shifted, B, np.eye(n), np.eye(m))


def cost_matrix(plant: Linear, gain: np.ndarray) -> np.ndarray:
    """P, such that u = −Kx costs x'Px."""
    loop = plant[0] - plant[1] @ gain
    return linalg.solve_continuous_lyapunov(loop.T, -np.eye(len(loop)) - gain.T @ gain)


def excess_cost(plant: Linear, gain: np.ndarray) -> float:
    """The share by which a gain's mean cost exceeds the optimal one's; infinite if unstable."""
    if np.linalg.eigvals(plant[0] - plant[1] @ gain).real.max() >= 0:
        return np.inf
    return float(
        cost_matrix(plant, gain).trace() / cost_matrix(plant, best_gain(plant)).trace() - 1
    )


def identified_gain(episode: ipi.Episode, rows: int = 200) -> np.ndarray:
    """The optimal gain for A and B fitted to the episode, smoothed over so many rows."""
    middle = np.hstack([(episode.x[1:] + episode.x[:-1]) / 2, episode.u[:-1]])
    speeds = np.diff(episode.x, axis=0) / np.diff(episode.t)[:, None]
    bell = signal.windows.hann(rows)[:, None]
    fit = np.linalg.lstsq(*(signal.convolve(side, bell, "valid") for side in (middle, speeds)))[0].T
    return best_gain((fit[:, : len(fit)], fit[:, len(fit) :]))
