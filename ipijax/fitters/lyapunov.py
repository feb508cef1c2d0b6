"""Evaluating a linear loop by its Lyapunov equation, which makes the iteration Kleinman's.

Over a window of the implicit midpoint rule, equation (21) for v = z'Mz reads M = W + Φ'MΦ, and has
no error of discretisation. Windows are doubled until they span the whole return: Smith (1968),
https://doi.org/10.1137/0116017.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp

from ipijax.critics import Quadratic
from ipijax.interfaces.fitter import Equations, Fitter
from ipijax.tracing.linalg import inverse
from ipijax.tracing.types import (
    Matrix,
    Scalar,
)

# They span 1e9 time scales. More would magnify rounding along a mode that never decays.
_DOUBLINGS = 30


class Lyapunov(Fitter):
    """Solves A'M + MA + Q = 0 for the source's expansion."""

    # LQR is the answer for each plant, and another plant's gain may not even be stable.
    resumes: ClassVar[bool] = False

    def memory(self, basis: Quadratic, unknowns: int) -> float:
        return 8.0 * 200 * unknowns

    def fit(
        self, basis: Quadratic, equations: Equations, previous: Matrix, viscosity: Scalar
    ) -> Matrix:
        origin, h, motion, reward = equations.guidance
        eye = jnp.eye(len(motion))
        middle = inverse(eye - h / 2 * motion)

        def doubled(_: int, window: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
            earned, transition = window
            return earned + transition.T @ earned @ transition, transition @ transition

        first = h * middle.T @ reward @ middle, 2 * middle - eye
        matrix = jax.lax.fori_loop(0, _DOUBLINGS, doubled, first)[0]
        shift = eye.at[1:, 0].set(-basis.domain.normalise(origin))
        return shift.T @ (matrix + matrix.T) / 2 @ shift
