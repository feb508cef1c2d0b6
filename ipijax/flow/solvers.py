"""The two ODE solvers that diffrax lacks, and solves in equal steps."""

import abc
import functools
from collections.abc import Callable
from typing import ClassVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import PyTree

from ipijax.tracing.linalg import inverse, times
from ipijax.tracing.types import (
    Array,
    Scalar,
)

Field = Callable[[Scalar, Array], Array]
Integrator = str | diffrax.AbstractSolver


class _Stateless(diffrax.AbstractSolver):
    term_structure: ClassVar = diffrax.ODETerm
    interpolation_cls: ClassVar = diffrax.ThirdOrderHermitePolynomialInterpolation.from_k
    degree: ClassVar[int]

    @abc.abstractmethod
    def advance(self, field: Field, t: Scalar, y: Array, h: Scalar) -> tuple[Array, PyTree, Array]:
        """The state one step on, an estimate of its error if there is one, and the first slope."""

    def order(self, terms: PyTree) -> int:
        return self.degree

    def init(self, *_: PyTree) -> None:  # type: ignore[override]
        return None

    def func(self, terms: PyTree, t0: PyTree, y0: PyTree, args: PyTree) -> PyTree:
        return terms.vf(t0, y0, args)

    def step(
        self, terms: PyTree, t0: PyTree, t1: PyTree, y0: Array, args: PyTree, *_: PyTree
    ) -> PyTree:  # type: ignore[override]
        y1, error, slope = self.advance(lambda t, y: terms.vf(t, y, args), t0, y0, t1 - t0)
        # The chord stands in for the last slope, so interpolation is only of first order.
        dense = {"y0": y0, "y1": y1, "k": jnp.stack([(t1 - t0) * slope, y1 - y0])}
        return y1, error, dense, None, diffrax.RESULTS.successful


class RK4(_Stateless):
    """The classical Runge–Kutta method, which the paper uses. It has no error estimate."""

    degree: ClassVar[int] = 4

    def advance(self, field: Field, t: Scalar, y: Array, h: Scalar) -> tuple[Array, None, Array]:
        # A loop over the stages compiles the vector field once.
        def stage(sums: PyTree, shares: Array) -> tuple[PyTree, Array]:
            slope = field(t + shares[0] * h, y + shares[0] * h * sums[0])
            return (slope, sums[1] + shares[1] * slope), slope

        tableau = jnp.array([[0, 1 / 6], [0.5, 1 / 3], [0.5, 1 / 3], [1, 1 / 6]])
        (_, mean), slopes = jax.lax.scan(stage, (jnp.zeros_like(y),) * 2, tableau)
        return y + h * mean, None, slopes[0]


class Rodas3(_Stateless):
    """A linearly implicit, L-stable method for stiff plants, with an error estimate.

    Unlike diffrax's implicit solvers it has no Newton iteration, which could fail at a switch and
    cannot be exported. From Sandu et al. (1997), https://doi.org/10.1016/S1352-2310(97)83212-8.
    """

    degree: ClassVar[int] = 3

    def advance(self, field: Field, t: Scalar, y: Array, h: Scalar) -> tuple[Array, Array, Array]:
        slopes = jax.jacfwd(lambda t, y: (field(t, y),) * 2, (0, 1), has_aux=True)
        (in_time, jacobian), slope = slopes(t, y)
        jacobian = jnp.nan_to_num(jacobian, posinf=0, neginf=0)
        solve = functools.partial(times, inverse(2 / h * jnp.eye(len(y)) - jacobian))
        k1 = solve(slope + h / 2 * in_time)
        k2 = solve(slope + 4 / h * k1 + 1.5 * h * in_time)
        k3 = solve(field(t + h, y + 2 * k1) + (k1 - k2) / h)
        k4 = solve(field(t + h, y + 2 * k1 + k3) + (k1 - k2 - 8 / 3 * k3) / h)
        return y + 2 * k1 + k3 + k4, k4, slope


NAMED: dict[str, diffrax.AbstractSolver] = {"rk4": RK4(), "rodas3": Rodas3()}


def is_implicit(integrator: Integrator | None) -> bool:
    if isinstance(integrator, str):
        return integrator == "rodas3"
    return isinstance(integrator, diffrax.AbstractImplicitSolver)


def march(
    field: Field, start: Array, duration: Scalar, steps: int, integrator: Integrator
) -> Array:
    """The states after 0, 1, …, ``steps`` equal steps of ẏ = field(t, y) from t = 0."""
    h = duration / steps
    # Time is counted in steps: whole numbers cannot round to one step more, and diffrax checks
    # constants without a callback. It traces the field several times, which ``jit`` makes once.
    scaled = jax.jit(lambda k, y: h * field(k * h, y))
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda k, y, _: scaled(k, y)),
        _for_equal_steps(integrator),
        t0=0.0,
        t1=float(steps),
        dt0=1.0,
        y0=start,
        saveat=diffrax.SaveAt(t0=True, steps=True),
        adjoint=diffrax.DirectAdjoint(),
        max_steps=steps,
        throw=False,
    ).ys


def _for_equal_steps(integrator: Integrator) -> diffrax.AbstractSolver:
    """An implicit solver takes its tolerances from a step controller, and here there is none."""
    solver = NAMED[integrator] if isinstance(integrator, str) else integrator
    implicit = isinstance(solver, diffrax.AbstractImplicitSolver)
    if implicit and not isinstance(solver.root_finder.rtol, float):  # type: ignore[attr-defined]
        return eqx.tree_at(lambda s: s.root_finder, solver, optx.Chord(1e-9, 1e-12))
    return solver
