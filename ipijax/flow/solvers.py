"""ODE solvers for diffrax that are plain enough to differentiate in either mode."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..linalg import inverse, times

Field = Callable[[Any, Array], Array]


class _Stateless(diffrax.AbstractSolver):
    term_structure: ClassVar = diffrax.ODETerm
    interpolation_cls: ClassVar[Callable[..., Any]] = diffrax.LocalLinearInterpolation
    degree: ClassVar[int]

    @abc.abstractmethod
    def advance(self, field: Field, t: Any, y: Array, h: Any) -> tuple[Array, Any, Array]:
        """The state one step on, an estimate of its error if there is one, and the first slope."""

    def order(self, terms: Any) -> int:
        return self.degree

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> None:
        return None

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        y1, error, _ = self.advance(lambda t, y: terms.vf(t, y, args), t0, y0, t1 - t0)
        return y1, error, {"y0": y0, "y1": y1}, None, diffrax.RESULTS.successful


class RK4(_Stateless):
    """The classical Runge–Kutta method. It has no error estimate."""

    degree: ClassVar[int] = 4

    def advance(self, field: Field, t: Any, y: Array, h: Any) -> tuple[Array, None, Array]:
        # A loop over the stages compiles the vector field once.
        def stage(sums: tuple[Array, Array], shares: Array) -> tuple[tuple[Array, Array], Array]:
            slope = field(t + shares[0] * h, y + shares[0] * h * sums[0])
            return (slope, sums[1] + shares[1] * slope), slope

        tableau = jnp.array([[0, 1 / 6], [0.5, 1 / 3], [0.5, 1 / 3], [1, 1 / 6]])
        (_, mean), slopes = jax.lax.scan(stage, (jnp.zeros_like(y),) * 2, tableau)
        return y + h * mean, None, slopes[0]


class Tsitouras(_Stateless):
    """diffrax's ``Tsit5``, with its error estimate, in a form that compiles faster."""

    degree: ClassVar[int] = 5

    def advance(self, field: Field, t: Any, y: Array, h: Any) -> tuple[Array, Array, Array]:
        tableau = diffrax.Tsit5.tableau
        stages = len(tableau.b_sol)
        # Column k says what stage k adds to the point of each later stage, and to the error.
        shares = [np.pad(row, (0, stages - len(row))) for row in tableau.a_lower]
        columns = np.vstack([np.zeros(stages), *shares, tableau.b_error]).T

        def stage(moves: Array, row: Any) -> tuple[Array, Array]:
            k, share, column = row
            slope = field(t + share * h, y + moves[k])
            return moves + h * column[:, None] * slope[None, :], slope

        rows = np.arange(stages), np.append(0.0, tableau.c), columns
        moves, slopes = jax.lax.scan(stage, jnp.zeros((stages + 1, len(y))), rows)
        return y + moves[-2], moves[-1], slopes[0]


class Rodas3(_Stateless):
    """A linearly implicit, L-stable method for stiff plants, with an error estimate.

    From Sandu et al., "Benchmarking stiff ODE solvers for atmospheric chemistry problems II".
    """

    degree: ClassVar[int] = 3

    def advance(self, field: Field, t: Any, y: Array, h: Any) -> tuple[Array, Array, Array]:
        slopes = jax.jacfwd(lambda t, y: (field(t, y),) * 2, (0, 1), has_aux=True)
        (in_time, jacobian), slope = slopes(t, y)
        jacobian = jnp.nan_to_num(jacobian, posinf=0, neginf=0)
        solve = functools.partial(times, inverse(2 / h * jnp.eye(len(y)) - jacobian))
        k1 = solve(slope + h / 2 * in_time)
        k2 = solve(slope + 4 / h * k1 + 1.5 * h * in_time)
        k3 = solve(field(t + h, y + 2 * k1) + (k1 - k2) / h)
        k4 = solve(field(t + h, y + 2 * k1 + k3) + (k1 - k2 - 8 / 3 * k3) / h)
        return y + 2 * k1 + k3 + k4, k4, slope


def march(field: Field, start: Array, duration: Any, steps: int, stiff: bool) -> Array:
    """The states after 0, 1, …, ``steps`` equal steps of ẏ = field(t, y) from t = 0.

    The solver is stepped in a scan, because ``diffeqsolve`` offers forward and reverse mode
    together only with its slowest adjoint.
    """
    term, solver = diffrax.ODETerm(lambda t, y, _: field(t, y)), Rodas3() if stiff else RK4()
    h = duration / steps

    def advance(y: Array, k: Array) -> tuple[Array, Array]:
        return (solver.step(term, k * h, (k + 1) * h, y, None, None, False)[0],) * 2

    return jnp.vstack([start, jax.lax.scan(advance, start, jnp.arange(float(steps)))[1]])
