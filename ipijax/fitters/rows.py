"""Bellman equations as linear conditions on a critic, and what a fitter is."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from ..bases import Basis
from ..compiler import total


class Rows(eqx.Module):
    """One condition on a critic C with K outputs, or a batch of them along a leading axis:

        Σⱼ C(points[j])·weights[j] + Σⱼ ∇C₀(points[j])·directions[j] = target.

    Attributes:
        points: (J, n).
        weights: (J, K).
        target: A number.
        directions: (J, n), or ``None`` if no gradient enters.
        grid: For a batch whose first points run over a grid, each repeated equally often: the
            axes of that grid.
    """

    points: Array
    weights: Array
    target: Array
    directions: Array | None = None
    grid: tuple[Array, ...] | None = None

    @property
    def batch(self) -> "Rows":
        """The rows alone, every leaf with the batch as its leading axis."""
        return Rows(self.points, self.weights, self.target, self.directions)

    def residual(self, basis: Basis, critic: Any) -> Array:
        """The left side less the target, for one row."""
        left = jnp.sum(jax.vmap(basis.combine, (None, 0))(critic, self.points) * self.weights)
        if self.directions is not None:
            left += jnp.sum(jax.vmap(basis.slope, (None, 0))(critic, self.points) * self.directions)
        return left - self.target

    def factors(self, basis: Basis) -> tuple[Array, Array]:
        """F of shape (J, N) and A of shape (J, K), such that one row's design is A'F."""
        if self.directions is None:
            return jax.vmap(basis.features)(self.points), self.weights
        features, along = jax.jvp(jax.vmap(basis.features), (self.points,), (self.directions,))
        first = jnp.eye(1, self.weights.shape[1])
        return jnp.vstack([features, along.sum(0)]), jnp.vstack([self.weights, first])

    def design(self, basis: Basis) -> Array:
        """The coefficients of the weights in a batch of R rows, of shape (K, N, R)."""

        def table(points: Array) -> Array:
            return basis.table(points.swapaxes(0, 1)).swapaxes(0, 1)

        design = total(self.weights.transpose(1, 2, 0)[:, :, None] * table(self.points)[:, None])
        if self.directions is None:
            return design
        along = total(jax.jvp(table, (self.points,), (self.directions,))[1])
        return design + np.eye(len(design), 1)[:, :, None] * along[None]


class Guidance(NamedTuple):
    """What R rows on S optimised windows tell besides their values.

    Attributes:
        costates: (R, n) the value's slope.
        leverage: (R, n, m) such that a slope that is off by δ loses |δ'L|² over a window.
        gains: (S,) what optimising gained over the policy.
        visited: (S, K, n) the policy's own paths.
    """

    costates: Array
    leverage: Array
    gains: Array
    visited: Array


class Equations(NamedTuple):
    """All that one policy evaluation asks of the critic.

    Attributes:
        bellman: One row for each window.
        constraints: Further groups of rows, such as (40).
        boundary: The boundary condition (15) of an undiscounted problem: the value's level, then
            its slopes. Rows that do not apply are zero.
        action_degrees: For each output, the degree in the action of what it multiplies.
        mesh: Devices to divide the rows among.
        guidance: The `Guidance` of a source that optimises its windows.
    """

    bellman: Rows
    constraints: tuple[Rows, ...]
    boundary: Rows
    action_degrees: tuple[int, ...]
    mesh: Mesh | None = None
    guidance: Any = None


class Fitter(eqx.Module):
    """Turns equations into weights."""

    #: The viscosity that keeps the iteration stable with this fitter. The reported value is
    #: evaluated without it.
    viscosity: ClassVar[float] = 0.0
    #: How many times longer the windows are when a value is evaluated to be reported.
    stretch: ClassVar[int] = 1
    #: Whether a fit takes all of a fixed schedule of rounds. Such a fitter has no derivatives, so
    #: its windows may hold the action over each step.
    scheduled: ClassVar[bool] = False
    #: Whether its policies may switch. A path then has no useful derivative, only a return does.
    switching: ClassVar[bool] = False

    @abc.abstractmethod
    def fit(self, basis: Any, equations: Equations, previous: Any, viscosity: Array) -> Any:
        """The weights, differentiable in the equations. ``previous`` is only a starting point."""

    @abc.abstractmethod
    def memory(self, basis: Any, unknowns: int) -> float:
        """The bytes that a fit needs besides the rows."""

    def long_window(self, basis: Any) -> float | None:
        """The length of a window in time scales, if short ones will not do."""
        return None

    def begin(self, basis: Any, critic: Any, states: Array) -> tuple[Any, Any]:
        """The critic to start from, and whatever the fitter carries from round to round."""
        return critic, None

    def starts(self, progress: Any) -> Array | None:
        """Where this round's windows start, if not at the plan's states."""
        return None

    def advance(
        self, basis: Any, equations: Equations, previous: Any, viscosity: Array, progress: Any
    ) -> tuple[Any, Any]:
        """One round's critic, and what to carry on."""
        return self.fit(basis, equations, previous, viscosity), progress

    def finished(self, progress: Any, rounds: Array) -> Array:
        """Whether a fixed schedule is over."""
        return rounds >= self.rounds  # type: ignore[attr-defined]

    def hurried(self) -> "Fitter":
        """The fitter for rounds that need only lead to the fixed point, and have no derivatives."""
        return self

    def resumed(self, basis: Any) -> "Fitter":
        """The fitter to use when starting from an earlier answer."""
        return self
