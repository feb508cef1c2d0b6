"""Matrix-free collocation: the spline that meets one Bellman equation at each of its knots."""

import dataclasses
import functools
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import optimistix as optx

from ipijax.critics import Splines
from ipijax.critics.rows import Rows
from ipijax.interfaces.fitter import Equations, Fitter, Scheduled
from ipijax.tracing.compiler import total
from ipijax.tracing.linalg import ridged_solve
from ipijax.tracing.types import (
    Array,
    Count,
    Parameters,
    Scalar,
)

_LONGEST = 0.4


class Collocation(Fitter):
    """Solves for the values at the knots by BiCGSTAB, in time and memory linear in their number.

    It needs one two-point row for each knot, starting there. Exact interpolation rings at the
    kinks of an optimal value and improvement then chases the ripples, so during the iteration the
    spline is blended with a local average, which acts as a viscosity.

    Attributes:
        tolerance: The share of the starting residual that a solve may leave.
    """

    tolerance: Scalar = eqx.field(default_factory=lambda: np.array(1e-8))

    viscosity: ClassVar[float] = 0.5
    # Each interpolation blurs the value and, far more, its derivatives; long windows take fewer.
    reported_window: ClassVar[int] = 3

    def memory(self, basis: Splines, unknowns: int) -> float:
        return 8.0 * (unknowns * (4 ** (basis.domain.size + 1) + 32) + 6 * max(basis.shape) ** 2)

    def long_window(self, basis: Splines) -> float:
        # Windows must cross a few cells. Viscosity is a cell's size squared over the window, so
        # shortening them as the cells shrink keeps it in step with the size.
        return _LONGEST if basis.domain.size == 1 else min(_LONGEST, 36 / max(basis.shape))

    def hurried(self) -> Self:
        return dataclasses.replace(self, tolerance=np.array(1e-3))

    def fit(
        self, basis: Splines, equations: Equations, previous: Parameters, viscosity: Scalar
    ) -> Array:
        rows, boundary = equations.bellman, equations.boundary
        known = jax.vmap(basis.apply, (None, 0))(previous, rows.points[:, 0])
        start = jax.lax.stop_gradient(known[:, 0])
        blank = rows.weights[:, 0, 0] == 0  # Such a knot keeps its value.
        here, there = jnp.where(blank, 1, rows.weights[:, 0, 0]), rows.weights[:, 1, 0]
        target = jnp.where(blank, start, rows.target)
        # Extrapolating to ends beyond the domain would make the system unstable.
        index, values = jax.vmap(lambda x: basis.stencil(basis.domain.nearest(x)), out_axes=1)(
            rows.points[:, 1]
        )
        goal_index, goal_values = basis.stencil(boundary.points[0, 0])
        undiscounted = boundary.weights[0, 0, 0] != 0

        def level(weights: Array) -> Array:
            return jnp.where(undiscounted, goal_values @ weights[goal_index], 0)

        def left_side(at_knots: Array) -> Array:
            # Without a discount constants are in the null space; adding the goal's value to
            # every row removes it, and absorbs the running cost that viscosity leaves there.
            weights = basis.interpolate(at_knots, viscosity)
            return here * at_knots + there * total(values * weights[index]) + level(weights)

        solve = functools.partial(_solve, jax.lax.stop_gradient(self.tolerance))
        step = jax.lax.custom_linear_solve(left_side, target - left_side(start), solve, solve)
        weights = basis.interpolate(start + step, viscosity)
        weights -= level(weights)
        slopes = boundary.design(basis)[0].T[1:]
        return (weights - ridged_solve(slopes @ slopes.T, slopes @ weights) @ slopes)[:, None]


class MonotoneCollocation(Scheduled, Collocation):
    """Collocation for policies that switch, on which the plain iteration can wander.

    The spline only averages, and each knot keeps its earlier window unless the new one backs up a
    higher value. That is Howard's iteration on a finite decision process, so the value can only
    rise. The price is the bias of full viscosity.
    """

    rounds: Count = eqx.field(default_factory=lambda: np.array(40))

    viscosity: ClassVar[float] = 1.0
    switching: ClassVar[bool] = True

    def long_window(self, basis: Splines) -> float:
        # A switch is placed to within one step, so the windows shrink with the cells.
        return min(_LONGEST, 8 * basis.domain.size / max(basis.shape))

    def init(self, basis: Splines, critic: Parameters, states: Array) -> tuple[Any, Rows]:
        points = jnp.stack([states, states], axis=1)
        return critic, Rows(points, jnp.zeros((len(states), 2, 1)), jnp.full(len(states), -jnp.inf))

    def step(
        self,
        basis: Splines,
        equations: Equations,
        previous: Parameters,
        viscosity: Scalar,
        progress: Rows,
    ) -> tuple[Array, Rows]:
        def backed_up(row: Rows) -> Array:
            return (
                row.target
                - row.weights[1, 0] * basis.apply(previous, basis.domain.nearest(row.points[1]))[0]
            )

        def better(new: Rows, old: Rows) -> Rows:
            take = (old.weights[0, 0] == 0) | (
                (backed_up(new) > backed_up(old)) & (new.weights[0, 0] != 0)
            )
            return jax.tree.map(lambda a, b: jnp.where(take, a, b), new, old)

        rows = jax.vmap(better)(jax.lax.stop_gradient(equations.bellman.batch), progress)
        critic = self.fit(basis, equations._replace(bellman=rows), previous, viscosity)
        return jax.lax.stop_gradient(critic), rows


def _solve(tolerance: Scalar, operator: Any, right: Array) -> Array:
    """NaN where the system could not be solved."""
    size = jnp.linalg.norm(right) + 1e-300
    system = lx.FunctionLinearOperator(operator, jax.ShapeDtypeStruct(right.shape, right.dtype))
    method = lx.BiCGStab(0.0, tolerance, optx.two_norm, max_steps=1500)
    solution = lx.linear_solve(system, right / size, method, throw=False).value
    miss = jnp.linalg.norm(operator(solution) - right / size)
    return jnp.where(miss < 1e-3 + 2 * tolerance, size * solution, jnp.nan)
