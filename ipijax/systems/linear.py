"""The linear-quadratic regulator."""

from typing import Any

import numpy as np
from jax import Array

from ipijax.problem.box import Box
from ipijax.problem.penalties import QuadraticPenalty
from ipijax.problem.problem import Problem
from ipijax.problem.structure import ControlAffine, Separable
from ipijax.tracing.checks import as_floats


def lqr_problem(A: Any, B: Any, Q: Any, R: Any, discount_rate: Any = 0.0) -> Problem:
    """Minimise ∫ exp(−discount_rate·t) (x'Qx + u'Ru) dt subject to ẋ = Ax + Bu.

    The reward is the negative of that cost, so the value is −x'Px and the policy −Kx, with the P
    and K of python-control's ``lqr``. The states box is [−1, 1] on every axis. ``A``, ``B`` and
    ``Q`` are the entries of ``args``; ``R`` is the weight of the penalty.
    """
    A, B, Q, R = (as_floats(value, name) for value, name in zip((A, B, Q, R), "ABQR", strict=True))
    n = len(A) if A.ndim else 1
    m = B.shape[1] if B.ndim == 2 else max(B.size // n, 1)
    shaped = []
    for name, matrix, shape in zip(
        "ABQR", (A, B, Q, R), [(n, n), (n, m), (n, n), (m, m)], strict=True
    ):
        if matrix.shape != shape and (
            matrix.ndim > 1 or matrix.size != max(shape) or min(shape) > 1
        ):
            raise ValueError(f"{name} must have shape {shape}, not {matrix.shape}.")
        shaped.append(matrix.reshape(shape))
    return Problem(
        dynamics=ControlAffine(_drift, _coupling),
        reward=Separable(_state_reward, QuadraticPenalty(shaped[3])),
        states=Box(-np.ones(n), np.ones(n)),
        discount_rate=discount_rate,
        args=dict(zip("ABQ", shaped, strict=False)),
    )


def _drift(x: Array, args: Any) -> Array:
    return args["A"] @ x


def _coupling(x: Array, args: Any) -> Array:
    return args["B"]


def _state_reward(x: Array, args: Any) -> Array:
    return -x @ args["Q"] @ x
