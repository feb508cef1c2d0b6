"""The few costly, slow modes of a plant with many states, such as a discretised PDE.

They are the leading eigenvectors of the Riccati cost. Projecting on those (Galerkin's method) keeps
that cost as the solution of the smaller Riccati equation, so the smaller plant has the same LQR.
"""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.expression import Formula, Term
from ipijax.tracing.types import (
    Action,
    Array,
    Matrix,
    Scalar,
    State,
)

# A mode is left out only if, with no feedback, it dies this many times faster than LQR's loop.
_SEPARATION = 15
# With fewer states, or with more than half of them kept, the whole plant costs little more.
_LEAST_STATES = 13

Reduced = Float[Array, " r"]


class Modes(eqx.Module):
    """Coordinates in which a state that fills the box is of order one.

    Attributes:
        basis: Orthonormal columns in half-widths, the costliest first; ``None`` keeps every state.
        sizes: The root of each one's cost, as a share of the first's.
    """

    origin: State = eqx.field(default=None)
    radius: State = eqx.field(default=None)
    basis: Float[Array, "n r"] | None = None
    sizes: Reduced = eqx.field(default=None)

    def along(self, half_widths: State) -> Reduced:
        """The coordinates of a change of state."""
        if self.basis is None:
            return half_widths
        return half_widths @ self.basis / np.sqrt(len(self.basis))

    def slope(self, per_half_width: State) -> Reduced:
        """A gradient in those coordinates."""
        return self.along(per_half_width) * (1 if self.basis is None else len(self.basis))

    def project(self, x: State) -> Reduced:
        return x if self.basis is None else self.along((x - self.origin) / self.radius)

    def lift(self, z: Reduced) -> State:
        if self.basis is None:
            return z
        return self.origin + self.radius * (self.basis @ z) * np.sqrt(len(self.basis))

    def lift_slope(self, slope: Reduced) -> State:
        if self.basis is None:
            return slope
        return self.basis @ slope / self.radius / np.sqrt(len(self.basis))

    def spread(self, shares: State) -> State:
        """Even shares of the box made into those of a costly state, which they would never be."""
        if self.basis is None:
            return shares
        shape = self.basis @ (self.sizes * (2 * shares[: self.basis.shape[1]] - 1))
        shape *= 1.3 * jnp.sqrt(jnp.abs(shares[-1])) / jnp.abs(shape).max()
        return (1 + jnp.clip(shape, -1.05, 1.05)) / 2

    def reduce(self, plant: Plant) -> Plant:
        """The plant in these coordinates."""
        if self.basis is None:
            return plant
        ones = np.ones(self.basis.shape[1])
        return dataclasses.replace(
            plant,
            dynamics=_Projected(plant.dynamics, self, True),
            reward=_Projected(plant.reward, self, False),  # type: ignore[arg-type]
            states=Box(-ones, ones),
        )


class _Projected(eqx.Module):
    term: Term
    modes: Modes
    is_motion: bool = eqx.field(static=True)

    @property
    def formula(self) -> Formula:
        return self.term.formula

    def __call__(self, z: Reduced, u: Action) -> Array:
        result = self.term(self.modes.lift(z), u)
        return self.modes.along(result / self.modes.radius) if self.is_motion else result


def may_reduce(plant: Plant) -> bool:
    box = plant.states
    return box.size >= _LEAST_STATES and not (
        any(box.periodic) or plant.linear_quadratic or plant.conditions or plant.ranges
    )


def slow_modes(box: Box, goal: State, drift: Matrix, cost: Matrix, settling: Scalar) -> Modes:
    """The fewest modes whose complement dies fast under the drift; all, if that saves little."""
    radius = box.radius
    sizes, vectors = np.linalg.eigh(-cost * np.outer(radius, radius))
    drift = vectors.T @ (drift * radius[None, :] / radius[:, None]) @ vectors
    for kept in range(2, box.size // 2 + 1):
        others = drift[kept:, kept:]
        if np.linalg.eigvalsh(others + others.T)[-1] / 2 * settling < -_SEPARATION:
            return Modes(goal, radius, vectors[:, :kept], np.sqrt(np.abs(sizes[:kept] / sizes[0])))
    return Modes()
