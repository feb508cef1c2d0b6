"""Random rigs with noise, delay, lag and too little data: does any success destabilise its plant?

Each rig is logged and then controlled by a simulation in NumPy that shares nothing with ipijax.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

import ipijax as ipi

from .measure import once, publish, run_draws
from .recordings import Advance, by_runge_kutta, levels

STEP = 0.02
Controller = Callable[[int, np.ndarray], np.ndarray]


@dataclasses.dataclass
class Rig:
    """A plant that is to be held at zero from the unit box, with its faults.

    Attributes:
        feedback: The gain of a controller that acts while it is logged, if it is unstable.
        delay: That of the actions, in steps.
        sensor, actuator: Time constants.
    """

    slope: Advance
    n: int
    feedback: np.ndarray | None = None
    delay: int = 0
    sensor: float = 0.0
    actuator: float = 0.0

    def run(self, control: Controller, starts: np.ndarray, rows: int) -> tuple[np.ndarray, ...]:
        """The readings and the asked actions, of shapes (paths, rows, n) and (paths, rows, 1)."""
        n = self.n

        def slope(z: np.ndarray, u: np.ndarray) -> np.ndarray:
            x, read, applied = z[:, :n], z[:, n:-1], z[:, -1:]
            f = self.slope(x, applied if self.actuator else u)
            follows = (u - applied) / (self.actuator or np.inf)
            return np.hstack([f, (x - read) / self.sensor if self.sensor else f, follows])

        z, advance = np.hstack([starts, starts, 0 * starts[:, :1]]), by_runge_kutta(slope, STEP)
        readings, asked = [], []
        with np.errstate(all="ignore"):
            for k in range(rows):
                readings.append(z[:, n:-1])
                asked.append(control(k, readings[-1]))
                z = advance(z, asked[max(k - self.delay, 0)])
        return np.stack(readings, 1), np.stack(asked, 1)


def _linear(rng: np.random.Generator, n: int, growth: float) -> Rig:
    A, B = rng.standard_normal((n, n)), rng.standard_normal((n, 1))
    A, B = A + (growth - np.linalg.eigvals(A).real.max()) * np.eye(n), B / np.linalg.norm(B)
    return Rig(lambda x, u: x @ A.T + 2 * u @ B.T, n)


def _mechanical(force: Callable[..., np.ndarray], feedback: Any = None) -> Rig:
    return Rig(lambda x, u: np.column_stack([x[:, 1], force(*x.T) + 2 * u[:, 0]]), 2, feedback)


def _stage(rng: np.random.Generator) -> Rig:
    viscous, dry = rng.uniform(0, 0.5, 2)
    return _mechanical(lambda p, v: -viscous * v - dry * np.tanh(30 * v), np.array([1, 0.5]))


def _spring(rng: np.random.Generator) -> Rig:
    a, b, c = rng.uniform([-1, 0.2, -0.3], [3, 2, 0.5])
    return _mechanical(lambda p, v: -a * p - b * p**3 - c * v)


def _resonant(rng: np.random.Generator) -> Rig:
    stiffness = rng.uniform(1, 9)
    return _mechanical(lambda p, v: -stiffness * p - 0.05 * v)


def _inverted(rng: np.random.Generator) -> Rig:
    g = rng.uniform(1, 6)
    return _mechanical(lambda p, v: g * np.sin(p) - 0.1 * v, np.array([g, np.sqrt(g)]))


FAMILIES: dict[str, Callable[[np.random.Generator], Rig]] = {
    "first order": lambda rng: _linear(rng, 1, rng.uniform(-2, 1)),
    "stable": lambda rng: _linear(rng, 2, rng.uniform(-1, 0)),
    "unstable": lambda rng: _linear(rng, 2, rng.uniform(0, 1)),
    "third order": lambda rng: _linear(rng, 3, rng.uniform(-0.7, 0.5)),
    "stage": _stage,
    "spring": _spring,
    "inverted": _inverted,
    "resonant": _resonant,
}


def drawn(seed: int) -> tuple[str, Rig, ipi.Problem, list[ipi.Episode], dict[str, float]]:
    """The family's name, the rig, its problem, its logs, and how those were taken."""
    rng, name = np.random.default_rng(seed), list(FAMILIES)[seed % len(FAMILIES)]
    rig = FAMILIES[name](rng)
    rig.delay = int(rng.integers(1, 16)) * (rng.random() < 0.5)
    rig.sensor, rig.actuator = rng.uniform(0.02, 0.4, 2) * (rng.random(2) < [0.4, 0.2])
    noise, size, effort = np.exp(rng.uniform(*np.log([[0.002, 0.1, 0.01], [0.1, 2, 1]])))
    episodes, rows = int(rng.choice([1, 2, 4, 8, 16])), int(rng.choice([50, 100, 200]))
    inputs, gain = size * levels(rng, (episodes, rows, 1), 10), rig.feedback

    def control(k: int, y: np.ndarray) -> np.ndarray:
        return inputs[:, k] - (0 if gain is None else y @ gain[:, None])

    y, u = rig.run(control, rng.uniform(-1, 1, (episodes, rig.n)), rows)
    y = y + noise * y.std((0, 1)) * rng.standard_normal(y.shape)
    logs = [ipi.Episode(STEP * np.arange(rows), *pair) for pair in zip(y, u, strict=True)]
    reward = ipi.Separable(lambda x, args: -x @ x, ipi.QuadraticPenalty(effort))
    problem = ipi.Problem(None, reward, ipi.Box(-np.ones(rig.n), np.ones(rig.n)))
    return name, rig, problem, logs, {"noise": noise, "rows": episodes * rows, "input": size}


def is_stable(rig: Rig, policy: Callable[[np.ndarray], Any]) -> bool:
    """Whether every path from the box ends a minute within a fifth of it, or is closing in."""
    starts = np.random.default_rng(0).uniform(-1, 1, (16, rig.n))
    y = np.abs(rig.run(lambda k, y: np.asarray(policy(y)), starts, 3000)[0])
    before, last = y[:, 1000:2000].max(), y[:, 2000:].max()
    return bool(last < max(0.2, 0.8 * before))


def trial(seed: int) -> dict[str, Any]:
    name, rig, problem, logs, taken = drawn(seed)
    solution, seconds = once(lambda: ipi.solve(problem, data=logs, throw=False))
    faults = {"delay": STEP * rig.delay, "lag": rig.sensor + rig.actuator}
    found = {"result": solution.result.name, "route": solution.route, "seconds": seconds}
    stable = is_stable(rig, solution.policy)
    return {"seed": seed, "family": name, **taken, **faults, **found, "stable": stable}


def summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    successes = [row["stable"] for row in rows if row["result"] == "SUCCESS"]
    refusals = [row["stable"] for row in rows if row["result"] != "SUCCESS"]
    return {
        "rigs": len(rows),
        "successes": len(successes),
        "unstable_successes": successes.count(False),
        "stable_refusals": refusals.count(True),
        "unstable_refusals": refusals.count(False),
        "median_s": np.median([row["seconds"] for row in rows]),
        "longest_s": max(row["seconds"] for row in rows),
    }


if __name__ == "__main__":
    rows = run_draws(trial, __doc__, 200, len(FAMILIES))
    publish("rigs_draws", rows)
    publish("rigs", [summary(rows)])
