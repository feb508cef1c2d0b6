"""Maximising a function of the action over the action box."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import at_limits, clip, corners, scatter
from ipijax.tracing.linalg import eliminate
from ipijax.tracing.types import (
    Action,
    Array,
    Flag,
)

Objective = Callable[[Array], Array]

_STEP_LENGTHS = np.array([0.0, 1.0, 0.4, 0.1, 0.01])
_REACHES = 4.0 ** np.arange(1, 11)
# Where an objective with no summit is taken to peak, in half-widths of the action range. A
# discounted optimum may let the state, and so the action, grow by many orders of magnitude.
_FARTHEST = 1e50


class Maximiser(eqx.Module):
    """Finds the best action, globally as far as a spread of candidates can tell.

    Attributes:
        limits: The hard limits, which may be infinite.
        action_range: A finite box within them, where good actions are expected.
        bounded: False only if no limit is finite.
    """

    limits: Box
    action_range: Box
    bounded: bool = eqx.field(static=True)

    @staticmethod
    def of(plant: Plant, action_range: Box) -> "Maximiser":
        """The maximiser over a plant's actions, whose limits may have moved past the range."""
        ends = plant.limit(action_range.low), plant.limit(action_range.high)
        action_range = eqx.tree_at(lambda box: (box.low, box.high), action_range, ends)
        return Maximiser(plant.actions, action_range, plant.bounded)

    def __call__(self, objective: Objective, degree: float, apart: Flag | bool = False) -> Array:
        """The maximiser of an objective that is a polynomial of at most this degree, if finite.

        ``apart`` says that a quadratic one is concave, and couples no two actions.
        """
        centre, m = self.action_range.centre, self.limits.size
        if degree > 2:
            return self._climb(objective, self._candidates(), 6 + 2 * m)
        slope, curvature = expansion(objective, centre)
        summit = centre + _newton(slope, curvature, _FARTHEST * self.action_range.radius)
        if not self.bounded:
            return summit

        def quadratic(u: Action) -> Array:
            return (slope + curvature @ (u - centre) / 2) @ (u - centre)

        starts = jnp.vstack([self._feasible(summit), self._corners()])
        if m == 1:
            return _best(quadratic, starts)
        return jax.lax.cond(
            apart, lambda: starts[0], lambda: self._climb(quadratic, starts, 2 + 2 * m)
        )

    def separable(self, slope: Array, penalty: Any) -> Array:
        """The maximiser of slope·u − penalty(u): equation (30), kept within the limits."""
        if penalty.decoupled:
            return self._feasible(penalty.best(slope))
        return self(lambda u: slope @ u - penalty(u), 2)

    def _candidates(self) -> Array:
        """Actions across the action range, at the corners, at zero and far out along each axis."""
        m = self.limits.size
        spread = np.linspace(0, 1, 25)[:, None] if m == 1 else scatter(32 * m, m)
        outward = np.kron(_REACHES[:, None], np.vstack([np.eye(m), -np.eye(m)]))
        shares = np.vstack([np.full(m, 0.5), spread, (1 + outward) / 2])
        points = jnp.vstack([jnp.zeros(m), jax.vmap(self.action_range.at)(shares), self._corners()])
        return jax.vmap(self._feasible)(points)

    def _corners(self) -> Array:
        low = jnp.where(jnp.isfinite(self.limits.low), self.limits.low, self.action_range.low)
        high = jnp.where(jnp.isfinite(self.limits.high), self.limits.high, self.action_range.high)
        return jax.vmap(lambda side: jnp.where(side, low, high))(corners(len(low), 32) > 0)

    def _feasible(self, u: Action) -> Array:
        return clip(u, self.limits.low, self.limits.high) if self.bounded else u

    def _direction(self, objective: Objective, u: Action) -> Array:
        """Newton's step in the actions that no limit holds."""
        slope, curvature = expansion(objective, u)
        held = ((u <= self.limits.low) & (slope < 0)) | ((u >= self.limits.high) & (slope > 0))
        free = ~held & jnp.isfinite(slope) & jnp.isfinite(jnp.diagonal(curvature))
        curvature = jnp.where(free[:, None] & free[None, :], curvature, 0)
        reach = 4 * (self.action_range.radius + jnp.abs(u - self.action_range.centre))
        return _newton(jnp.where(free, slope, 0), curvature, reach)

    def _climb(self, objective: Objective, starts: Array, rounds: int) -> Array:
        """Projected Newton ascent from the best start."""
        low, high = self.limits.low, self.limits.high

        def ascend(_: int, u: Action) -> Array:
            step = self._direction(objective, u)
            gap = jnp.where(step > 0, high - u, u - low)
            # Stopping at the first limit in the way always gains, even where projection loses.
            blocked = jnp.min(jnp.where((gap > 0) & (step != 0), gap / jnp.abs(step), 1.0))
            lengths = jnp.append(_STEP_LENGTHS, jnp.minimum(blocked * (1 + 1e-12), 1.0))
            trials = jax.vmap(lambda length: self._feasible(u + length * step))(lengths)
            return jax.lax.stop_gradient(_best(objective, trials))

        def polish(_: int, u: Action) -> Array:
            # Comparing values finds the summit to half the digits. Two plain Newton steps give
            # the rest, and by the implicit function theorem its first three derivatives.
            step = self._direction(objective, u)
            return self._feasible(
                u + jnp.where(jnp.abs(step) < 1e-5 * self.action_range.radius, step, 0)
            )

        u = jax.lax.fori_loop(0, rounds, ascend, jax.lax.stop_gradient(_best(objective, starts)))
        return jax.lax.fori_loop(0, 2, polish, at_limits(u, low, high))


def _best(objective: Objective, actions: Array) -> Array:
    values = jax.vmap(objective)(actions)
    return actions[jnp.argmax(jnp.where(jnp.isnan(values), -jnp.inf, values))]


def expansion(objective: Objective, u: Action) -> tuple[Array, Array]:
    """The gradient and the Hessian."""
    curvature, slope = jax.jacfwd(lambda u: (jax.grad(objective)(u),) * 2, has_aux=True)(u)
    return slope, curvature


def _newton(slope: Array, curvature: Array, reach: Array) -> Array:
    """−curvature⁻¹ slope by elimination, with pivots forced positive so that the step ascends.

    Written out because a batch of tiny LAPACK calls is slow, and cannot be exported.
    """

    def positive(table: Array, k: int) -> tuple[Array, Array]:
        pivot = jnp.maximum(jnp.abs(table[k, k]), jnp.abs(table[k, -1]) / reach[k])
        return table, jnp.where(pivot > 0, pivot, 1.0)

    return eliminate(jnp.column_stack([-curvature, slope]), positive)[:, 0]
