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
        origin, h, motion, reward, paid = equations.guidance
        eye = jnp.eye(len(origin) + 1)

        def window(h: Scalar, motion: Matrix, reward: Matrix) -> tuple[Matrix, Matrix]:
            middle = inverse(eye - h / 2 * motion)
            return h * middle.T @ reward @ middle, 2 * middle - eye

        def earlier(later: Matrix, window: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
            return (window[0] + window[1].T @ later @ window[1],) * 2

        def doubled(_: int, window: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
            return earlier(window[0], window)[0], window[1] @ window[1]

        if paid is None:
            matrix = jax.lax.fori_loop(0, _DOUBLINGS, doubled, window(h, motion, reward))[0]
        else:
            matrix = jax.lax.scan(earlier, paid, jax.vmap(window)(h, motion, reward))[1]
            matrix = jnp.concatenate([paid[None], matrix])
        n, box = len(origin), basis.domain
        shift = eye.at[1:, 0].set((box.centre[:n] - origin) / box.radius[:n])
        matrix = jnp.einsum("ia,...ij,jb->...ab", shift, matrix + matrix.mT, shift) / 2
        # An unstable loop has no value. Its policy stays, for the verdict to name the cause.
        return jnp.where(jnp.isfinite(matrix).all(), matrix, previous)
