"""The pendulum experiment of Lee and Sutton's appendix D in plain NumPy and SciPy.

This is the yardstick of the wall-clock benchmark: a dense design matrix, BLAS ``syrk`` and a
Cholesky solve, with everything that does not depend on the policy computed once. States are
(N, 2) arrays of angle and angular velocity; policies and values map them to (N,).

It differs from the printed appendix in four places. IQPI's integrals carry the factor
κ = ln(β/γ) that (42) and (49) call for, (52) takes c along the path, the Gram matrix has a
small ridge, and Adam trains the actor.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import blas, cho_factor, cho_solve
from scipy.special import xlogy

Array = NDArray[np.float64]
Field = Callable[[Array], Array]
Round = Callable[[Field], tuple[Field, Callable[[], Field]]]
"""Evaluates a policy: gives its value, and a function that computes the next policy."""

TORQUE_LIMIT = 5.0
WINDOW = 0.01
RK4_STEPS = 10
GAMMA, BETA = 0.1, 1.0
DECAY = GAMMA**WINDOW
RELATIVE_RIDGE = 1e-12
ADAM_STEPS, ADAM_PEAK_RATE = 100, 0.3
BUMPS = 13


class Axis:
    """Evenly spaced Gaussians exp(-sharpness (z - centre)²) on [-reach, reach]."""

    def __init__(self, reach: float, sharpness: float) -> None:
        self.reach, self.sharpness = reach, sharpness
        self.centres = self.points(BUMPS)

    def points(self, count: int) -> Array:
        return np.linspace(-self.reach, self.reach, count)

    def __call__(self, z: Array) -> Array:
        out = np.subtract.outer(z, self.centres)
        out *= out
        out *= -self.sharpness
        return np.exp(out, out=out)

    def log_slope(self, z: Array) -> Array:
        """Each Gaussian's derivative divided by its height."""
        return np.subtract.outer(z, self.centres) * (-2 * self.sharpness)


ANGLE, SPEED, TORQUE = Axis(np.pi, 1.0), Axis(6.0, 0.5), Axis(TORQUE_LIMIT, 1.0)


def _lattice(*counts: int) -> Array:
    """Every combination of evenly spaced angles, speeds and, given a third count, torques."""
    ticks = [axis.points(n) for axis, n in zip((ANGLE, SPEED, TORQUE), counts, strict=False)]
    return np.column_stack([mesh.ravel() for mesh in np.meshgrid(*ticks, indexing="ij")])


def _factors(x: Array, steered: bool) -> tuple[Array, Array]:
    """The angle and speed factors of the features, or of their derivative along the coupling."""
    angle, speed = x[:, 0], x[:, 1]
    second = SPEED(speed)
    if steered:
        second *= SPEED.log_slope(speed)
        second *= -np.cos(angle)[:, None]
    return ANGLE(angle - 2 * np.pi * np.rint(angle / (2 * np.pi))), second


def _features(x: Array, steered: bool = False) -> Array:
    return np.einsum("ni,nj->nij", *_factors(x, steered)).reshape(len(x), BUMPS**2)


def _surface(weights: Array, x: Array, steered: bool = False) -> Array:
    first, second = _factors(x, steered)
    return np.vecdot(first @ weights.reshape(BUMPS, BUMPS), second)


def _saturated(weights: Array, steered: bool = False) -> Field:
    """The policy (30) on top of a surface."""
    scaled = weights / TORQUE_LIMIT
    return lambda x: TORQUE_LIMIT * np.tanh(_surface(scaled, x, steered))


def _reward(x: Array, u: Array) -> Array:
    share = u / TORQUE_LIMIT
    effort = xlogy(1 + share, 1 + share) + xlogy(1 - share, 1 - share)
    return 100 * np.cos(x[:, 0]) - 0.5 * TORQUE_LIMIT**2 * effort


def _advance(x: Array, torque: Field) -> Array:
    """The state one window later, by the classical Runge-Kutta scheme."""

    def rate(y: Array) -> Array:
        out = np.empty_like(y)
        out[:, 0] = y[:, 1]
        out[:, 1] = 9.8 * np.sin(y[:, 0]) - 0.01 * y[:, 1] - torque(y) * np.cos(y[:, 0])
        return out

    step = WINDOW / RK4_STEPS
    x = np.asfortranarray(x)
    for _ in range(RK4_STEPS):
        first = rate(x)
        second = rate(x + 0.5 * step * first)
        third = rate(x + 0.5 * step * second)
        last = rate(x + step * third)
        x = x + step / 6 * (first + last + 2 * (second + third))
    return x


@dataclass(frozen=True)
class Windows:
    """N windows. Arrays of shape (N, 2, ...) hold the start and the end of each."""

    ends: Array
    held: Array

    @classmethod
    def holding(cls, starts: Array, torque: Array) -> "Windows":
        return cls(np.stack([starts, _advance(starts, lambda _: torque)], axis=1), torque[:, None])

    @classmethod
    def on_lattice(cls, *counts: int) -> "Windows":
        points = _lattice(*counts)
        return cls.holding(points[:, :2], points[:, 2])

    def at_ends(self, function: Field) -> Array:
        out = function(self.ends.reshape(-1, 2))
        return out.reshape(len(self.ends), 2, *out.shape[1:])

    def discounted_features(self, decay: float = DECAY, steered: bool = False) -> Array:
        features = self.at_ends(partial(_features, steered=steered))
        features[:, 1] *= decay
        return features

    def reward_integral(self, u: Array, decay: float = DECAY) -> Array:
        """The discounted reward over each window, by the trapezoidal rule."""
        torque = np.broadcast_to(u, (len(self.ends), 2)).ravel()
        return self.at_ends(lambda x: _reward(x, torque)) @ [WINDOW / 2, decay * WINDOW / 2]


def _fit(design: Array, target: Array) -> Array:
    """Least squares through the normal equations (D.4)."""
    gram = blas.dsyrk(1.0, design.T, lower=True)
    gram.flat[:: len(gram) + 1] += RELATIVE_RIDGE * gram.diagonal().mean()
    cholesky = cho_factor(gram, lower=True, overwrite_a=True, check_finite=False)
    return cho_solve(cholesky, target @ design, check_finite=False)


def _train_actor(critic: Array, features: Array) -> Field:
    """Climb the sum of a state-action critic over the states that have these features."""
    heights = features @ critic.reshape(BUMPS**2, BUMPS)
    weights, momentum, energy = (np.zeros(BUMPS**2) for _ in range(3))
    for k in range(1, ADAM_STEPS + 1):
        share = np.tanh(features @ weights / TORQUE_LIMIT)
        u = TORQUE_LIMIT * share
        parts = TORQUE(u)
        parts *= heights
        slope = 2 * TORQUE.sharpness * (parts @ TORQUE.centres - u * (parts @ np.ones(BUMPS)))
        ascent = (slope * (1 - share**2)) @ features
        momentum += 0.1 * (ascent - momentum)
        energy += 0.001 * (ascent**2 - energy)
        direction = momentum / (1 - 0.9**k) / (np.sqrt(energy / (1 - 0.999**k)) + 1e-8)
        weights += ADAM_PEAK_RATE * np.cos(0.5 * np.pi * k / ADAM_STEPS) ** 2 * direction
    return _saturated(weights)


def _ipi() -> Round:
    starts = _lattice(17, 17)
    before = _features(starts)

    def one_round(policy: Field) -> tuple[Field, Callable[[], Field]]:
        stops = _advance(starts, policy)
        earned = _reward(starts, policy(starts)) + DECAY * _reward(stops, policy(stops))
        weights = _fit(before - DECAY * _features(stops), WINDOW / 2 * earned)
        return partial(_surface, weights), partial(_saturated, weights, steered=True)

    return one_round


def _iepi() -> Round:
    starts = _lattice(17, 17)
    windows = Windows.holding(starts, np.zeros(len(starts)))
    features = windows.discounted_features()
    drop = features[:, 0] - features[:, 1]
    steering = WINDOW / 2 * windows.discounted_features(steered=True)

    def one_round(policy: Field) -> tuple[Field, Callable[[], Field]]:
        u = windows.at_ends(policy)
        design = drop + ((windows.held - u)[:, None] @ steering)[:, 0]
        weights = _fit(design, windows.reward_integral(u))
        return partial(_surface, weights), partial(_saturated, weights, steered=True)

    return one_round


def _icpi() -> Round:
    windows = Windows.on_lattice(17, 17, 2)
    features = windows.discounted_features()
    design = np.tile(features[:, 0] - features[:, 1], 2)

    def one_round(policy: Field) -> tuple[Field, Callable[[], Field]]:
        u = windows.at_ends(policy)
        np.matmul(WINDOW / 2 * (windows.held - u)[:, None], features, design[:, None, BUMPS**2 :])
        value, coupling = _fit(design, windows.reward_integral(u)).reshape(2, -1)
        return partial(_surface, value), partial(_saturated, coupling)

    return one_round


def _iapi() -> Round:
    windows, anchors = Windows.on_lattice(17, 17, 17), _lattice(50, 50)
    features, anchor_features = windows.discounted_features(), _features(anchors)
    count, taken = len(features), TORQUE(windows.held)

    # Rows: the windows, then a(x, π(x)) = 0 at the anchors (D.3). Columns: v, then a.
    design = np.zeros((count + len(anchors), BUMPS**2 + BUMPS**3))
    design[:count, : BUMPS**2] = features[:, 0] - features[:, 1]
    block = design[:, BUMPS**2 :].reshape(-1, BUMPS**2, BUMPS)
    target = np.pad(windows.reward_integral(windows.held), (0, len(anchors)))
    features = np.ascontiguousarray(features.mT)

    def one_round(policy: Field) -> tuple[Field, Callable[[], Field]]:
        np.matmul(features, WINDOW / 2 * (taken - TORQUE(windows.at_ends(policy))), block[:count])
        np.einsum("ni,nk->nik", anchor_features, TORQUE(policy(anchors)), out=block[count:])
        weights = _fit(design, target)
        value, advantage = weights[: BUMPS**2], weights[BUMPS**2 :]
        return partial(_surface, value), partial(_train_actor, advantage, anchor_features)

    return one_round


def _iqpi() -> Round:
    kappa, decay = np.log(BETA / GAMMA), BETA**WINDOW
    windows, actor_features = Windows.on_lattice(25, 31, 25), _features(_lattice(50, 50))
    features = windows.discounted_features(decay).mT
    taken = kappa * WINDOW / 2 * TORQUE(windows.held)
    target = kappa * windows.reward_integral(windows.held, decay)
    design = np.empty((len(target), BUMPS**2, BUMPS))

    def one_round(policy: Field) -> tuple[Field, Callable[[], Field]]:
        chosen = TORQUE(windows.at_ends(policy))
        chosen[:, 1] *= -1
        np.matmul(features, taken + chosen, design)
        q = _fit(design.reshape(-1, BUMPS**3), target).reshape(BUMPS**2, BUMPS)

        def value(x: Array) -> Array:
            return np.vecdot(_features(x) @ q, TORQUE(policy(x))) / kappa

        return value, partial(_train_actor, q, actor_features)

    return one_round


METHODS = {"ipi": _ipi, "iapi": _iapi, "iqpi": _iqpi, "iepi": _iepi, "icpi": _icpi}


def _prepare(name: str) -> Round:
    if name not in METHODS:
        raise ValueError(f"Unknown method {name!r}. Choose one of {', '.join(METHODS)}.")
    return METHODS[name]()


def evaluate(name: str, policy: Field) -> Field:
    """The value of `policy`, as one policy evaluation of the named method finds it."""
    return _prepare(name)(policy)[0]


def run(name: str, iterations: int = 10) -> tuple[Field, Field]:
    """Iterate from π = 0. Returns the last value and the policy improved from it."""
    if iterations < 1:
        raise ValueError(f"iterations must be at least 1, got {iterations}.")
    one_round = _prepare(name)

    policy: Field = lambda x: np.zeros(len(x))  # noqa: E731
    for _ in range(iterations):
        value, improve = one_round(policy)
        policy = improve()
    return value, policy
