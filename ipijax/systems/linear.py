"""The linear-quadratic regulator."""

from typing import Any

import numpy as np
from jaxtyping import PyTree

from ipijax.problem.box import Box
from ipijax.problem.penalties import QuadraticPenalty
from ipijax.problem.problem import Problem
from ipijax.problem.structure import ControlAffine, Separable
from ipijax.tracing.checks import as_floats
from ipijax.tracing.types import (
    Array,
    Numbers,
    State,
)


def lqr_problem(
    A: Any,
    B: Numbers | None = None,
    Q: Numbers | None = None,
    R: Numbers | None = None,
    discount_rate: Numbers = 0.0,
    *,
    sample_time: Numbers | None = None,
) -> Problem:
    """Minimise ∫ exp(−discount_rate·t) (x'Qx + u'Ru) dt subject to ẋ = Ax + Bu.

    The reward is the negative of that cost, so the value is −x'Px and the policy −Kx, with the P
    and K of python-control's ``lqr``. The states box is [−1, 1] on every axis. ``A``, ``B`` and
    ``Q`` are the entries of ``args``; ``R`` is the weight of the penalty.

    A continuous-time ``StateSpace`` may stand for the first two: ``lqr_problem(system, Q, R)``.
    """
    if not isinstance(A, np.matrix) and hasattr(A, "A") and hasattr(A, "B"):
        if A.dt:
            raise ValueError(
                "The system is in discrete time. Pass the continuous-time one, with sample_time=."
            )
        weights = [given for given in (B, Q, R) if given is not None]
        if len(weights) == 3:  # The discount rate was given by its position.
            discount_rate = weights.pop()
        A, B, (Q, R) = A.A, A.B, (*weights, None, None)[:2]
    given = [as_floats(value, name) for value, name in zip((A, B, Q, R), "ABQR", strict=True)]
    n = len(given[0]) if given[0].ndim else 1
    m = given[1].shape[1] if given[1].ndim == 2 else max(given[1].size // n, 1)
    shaped = []
    for name, matrix, shape in zip("ABQR", given, [(n, n), (n, m), (n, n), (m, m)], strict=True):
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
        sample_time=sample_time,
    )


def _drift(x: State, args: PyTree) -> Array:
    return args["A"] @ x


def _coupling(x: State, args: PyTree) -> Array:
    return args["B"]


def _state_reward(x: State, args: PyTree) -> Array:
    return -x @ args["Q"] @ x
