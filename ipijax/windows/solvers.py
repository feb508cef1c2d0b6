"""ODE solvers for diffrax that are plain enough to differentiate in either mode."""

from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class _Stateless(diffrax.AbstractSolver):
    term_structure: ClassVar = diffrax.ODETerm
    interpolation_cls: ClassVar[Callable[..., Any]] = diffrax.LocalLinearInterpolation

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> None:
        return None

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)


class RK4(_Stateless):
    """The classical Runge–Kutta method. It has no error estimate."""

    def order(self, terms: Any) -> int:
        return 4

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        h = t1 - t0

        # A loop over the stages compiles the vector field once.
        def stage(sums: tuple[Array, Array], shares: Array) -> tuple[tuple[Array, Array], None]:
            slope = terms.vf(t0 + shares[0] * h, y0 + shares[0] * h * sums[0], args)
            return (slope, sums[1] + shares[1] * slope), None

        tableau = jnp.array([[0, 1 / 6], [0.5, 1 / 3], [0.5, 1 / 3], [1, 1 / 6]])
        y1 = y0 + h * jax.lax.scan(stage, (jnp.zeros_like(y0),) * 2, tableau)[0][1]
        return y1, None, {"y0": y0, "y1": y1}, None, diffrax.RESULTS.successful


class Tsitouras(_Stateless):
    """diffrax's ``Tsit5``, of order 5 with an error estimate, in a form that compiles faster."""

    def order(self, terms: Any) -> int:
        return 5

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        h, tableau = t1 - t0, diffrax.Tsit5.tableau
        stages = len(tableau.b_sol)
        # Column k says what stage k adds to the point of each later stage, and to the error.
        shares = [np.pad(row, (0, stages - len(row))) for row in ((), *tableau.a_lower)]
        columns = np.vstack([*shares, tableau.b_error]).T

        def stage(moves: Array, row: tuple[Array, ...]) -> tuple[Array, None]:
            k, share, column = row
            slope = terms.vf(t0 + share * h, y0 + moves[k], args)
            return moves + h * column[:, None] * slope[None, :], None

        rows = np.arange(stages), np.append(0.0, tableau.c), columns
        *_, move, error = jax.lax.scan(stage, jnp.zeros((stages + 1, len(y0))), rows)[0]
        return y0 + move, error, {"y0": y0, "y1": y0 + move}, None, diffrax.RESULTS.successful


class Rodas3(_Stateless):
    """A linearly implicit, L-stable method of order 3 for stiff plants, with an error estimate.

    From Sandu et al., "Benchmarking stiff ODE solvers for atmospheric chemistry problems II".
    """

    def order(self, terms: Any) -> int:
        return 3

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        h = t1 - t0

        def field(t: Array, y: Array) -> tuple[Array, Array]:
            return (terms.vf(t, y, args),) * 2

        (in_time, jacobian), slope = jax.jacfwd(field, (0, 1), has_aux=True)(t0, y0)
        jacobian = jnp.nan_to_num(jacobian, posinf=0, neginf=0)
        factor = jax.scipy.linalg.lu_factor(2 / h * jnp.eye(len(y0)) - jacobian)

        def solve(right: Array) -> Array:
            return jax.scipy.linalg.lu_solve(factor, right)

        k1 = solve(slope + h / 2 * in_time)
        k2 = solve(slope + 4 / h * k1 + 1.5 * h * in_time)
        k3 = solve(terms.vf(t1, y0 + 2 * k1, args) + (k1 - k2) / h)
        k4 = solve(terms.vf(t1, y0 + 2 * k1 + k3, args) + (k1 - k2 - 8 / 3 * k3) / h)
        y1 = y0 + 2 * k1 + k3 + k4
        return y1, k4, {"y0": y0, "y1": y1}, None, diffrax.RESULTS.successful


def march(
    field: Callable[[Any, Array], Array], start: Array, duration: Any, steps: int, stiff: bool
) -> Array:
    """The states after 0, 1, …, ``steps`` equal steps of ẏ = field(t, y) from t = 0.

    The solver is stepped in a scan, because ``diffeqsolve`` offers forward and reverse mode
    together only with its slowest adjoint.
    """
    term, solver = diffrax.ODETerm(lambda t, y, _: field(t, y)), Rodas3() if stiff else RK4()
    h = duration / steps

    def advance(y: Array, k: Array) -> tuple[Array, Array]:
        return (solver.step(term, k * h, (k + 1) * h, y, None, None, False)[0],) * 2

    return jnp.vstack([start, jax.lax.scan(advance, start, jnp.arange(float(steps)))[1]])
