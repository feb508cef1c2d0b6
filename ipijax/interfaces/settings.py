"""The settings that all methods share."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import diffrax
import equinox as eqx
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PyTree

from ipijax.critics import Critic
from ipijax.flow.solvers import NAMED, Integrator
from ipijax.flow.window import Stepping
from ipijax.interfaces.plan import Plan
from ipijax.tracing.checks import as_count, as_counts, optional_floats, require_positive
from ipijax.tracing.devices import automatic
from ipijax.tracing.types import (
    Scalar,
)


def optional(convert: Callable[..., PyTree], *details: Any) -> Callable[[Any], Any]:
    """A converter for a setting that may be left out."""
    return lambda value: None if value is None else convert(value, *details)


class Settings(eqx.Module):
    """What a user may set on any method. Whatever is left out, the solver chooses.

    Args:
        basis: The critic: a `Basis` over the state, a `Network` or any other `Critic`.
        window: Δt, the length of a window.
        samples: The number of states at which windows start, or a count for each axis of a grid.
            For off-policy methods the grid may go on over the axes of the action.
        ridge: The least-squares ridge, as a share of the Gram matrix's mean diagonal.
        steps: Integration steps in a window.
        integrator: ``"rk4"``, ``"rodas3"`` for stiff plants, or any diffrax solver.
        quadrature: ``"simpson"`` over all steps, or ``"trapezoid"`` over the window's two ends.
        time_scale: The time in which the plant's state changes markedly.
        recipe: Follow the settings as they are: widen no domain, search for no admissible start,
            and hold the error to no tolerance unless one is given.
        mesh: Devices to divide the windows among; `ipijax.solve` sets it from its own argument.
        plan: The solver's remaining choices, filled in on ``solution.method``.
    """

    basis: Any = None
    window: Scalar = eqx.field(default=None, converter=optional_floats)
    samples: int | tuple[int, ...] | None = eqx.field(
        static=True, default=None, converter=optional(as_counts, "samples")
    )
    ridge: float | None = eqx.field(static=True, default=None, converter=optional(float))
    steps: int = eqx.field(static=True, default=None, converter=optional(as_count, "steps"))
    integrator: Integrator = eqx.field(static=True, default=None)
    quadrature: str = eqx.field(static=True, default="simpson")
    time_scale: Scalar = eqx.field(default=None, converter=optional_floats)
    recipe: bool = eqx.field(static=True, default=False)
    mesh: Mesh | None = eqx.field(static=True, default=None, converter=automatic, repr=False)
    plan: Plan = eqx.field(default=None)

    def __check_init__(self) -> None:
        if not isinstance(self.basis, Critic | None):
            raise TypeError(f"basis must be a basis such as Polynomials(4), not {self.basis!r}.")
        require_positive(self.window, "window")
        require_positive(self.time_scale, "time_scale")
        if self.ridge is not None and not 0 <= self.ridge < np.inf:
            raise ValueError(f"ridge must be finite and not negative, but is {self.ridge}.")
        named = self.integrator in (None, *NAMED)
        if not (named or isinstance(self.integrator, diffrax.AbstractSolver)):
            raise ValueError(
                'integrator must be "rk4", "rodas3" or a solver such as diffrax.Tsit5(), not '
                f"{self.integrator!r}."
            )
        if self.quadrature not in ("simpson", "trapezoid"):
            raise ValueError(
                f'quadrature must be "simpson" or "trapezoid", not {self.quadrature!r}.'
            )
        if self.quadrature == "simpson" and self.steps is not None and self.steps % 2:
            raise ValueError(f"Simpson's rule needs an even number of steps, not {self.steps}.")

    def replace(self, **settings: Any) -> Self:
        """A copy with other settings. The solver's choices, the basis apart, are made afresh."""
        afresh: dict[str, Any] = dict.fromkeys(("plan", *(self.plan.chosen if self.plan else ())))
        return dataclasses.replace(self, **afresh | settings)

    @property
    def unset(self) -> tuple[str, ...]:
        """The settings, the basis apart, that are left to the solver."""
        names = [
            f.name for f in dataclasses.fields(self) if f.name not in ("basis", "mesh", "plan")
        ]
        return tuple(name for name in names if getattr(self, name) is None)

    def with_plan(self, **choices: Any) -> Self:
        """A copy with some of its plan changed."""
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, **choices))

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def stepping(self) -> Stepping:
        return Stepping(self.steps, self.quadrature == "trapezoid", self.integrator)
