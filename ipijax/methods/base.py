"""What the five methods share: their settings, and the questions that the loop asks of them."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..bases import Basis
from ..checks import as_count, as_counts, optional_floats, require_positive
from ..devices import automatic
from ..fitters.rows import Rows
from ..improvement.maximiser import Maximiser
from ..improvement.policies import Greedy, Tabled
from ..problem.box import Box
from ..problem.plant import Plant
from ..windows.behaviour import Held, Probing
from ..windows.window import Stepping, Window
from .plan import Weights

Policy = Callable[[Array], Array]


def optional(convert: Callable[..., Any], *details: Any) -> Callable[[Any], Any]:
    """A converter for a setting that may be left out."""
    return lambda value: None if value is None else convert(value, *details)


class Method(eqx.Module):
    """A policy iteration and its settings. Whatever is left out, the solver chooses.

    Args:
        basis: The critic's basis over the state.
        window: Δt, the length of a window.
        samples: The number of states at which windows start, or a count for each axis of a grid.
            For off-policy methods the grid may go on over the axes of the action.
        ridge: The least-squares ridge, as a share of the Gram matrix's mean diagonal.
        steps: Integration steps in a window.
        integrator: ``"rk4"``, or ``"rodas3"`` for stiff plants.
        quadrature: ``"simpson"`` over all steps, or ``"trapezoid"`` over the window's two ends.
        time_scale: The time in which the plant's state changes markedly.
        recipe: Follow the settings as they are: make no room, search for no admissible start, and
            hold the error to no tolerance unless one is given.
        mesh: Devices to divide the windows among; `ipijax.solve` sets it from its own argument.
        plan: The solver's remaining choices, filled in on ``solution.method``.
    """

    basis: Any = None
    window: Any = eqx.field(default=None, converter=optional_floats)
    samples: Any = eqx.field(static=True, default=None, converter=optional(as_counts, "samples"))
    ridge: Any = eqx.field(static=True, default=None, converter=optional(float))
    steps: Any = eqx.field(static=True, default=None, converter=optional(as_count, "steps"))
    integrator: str | None = eqx.field(static=True, default=None)
    quadrature: str = eqx.field(static=True, default="simpson")
    time_scale: Any = eqx.field(default=None, converter=optional_floats)
    recipe: bool = eqx.field(static=True, default=False)
    mesh: Any = eqx.field(static=True, default=None, converter=automatic, repr=False)
    plan: Any = None

    #: Whether the method works without the coupling; none reads the drift.
    model_free: ClassVar[bool] = False
    #: Whether the dynamics must be affine in the action.
    needs_affine: ClassVar[bool] = False
    #: Whether the critic's first output is the value.
    leads_with_value: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if not isinstance(self.basis, Basis | None):
            raise TypeError(f"basis must be a basis such as Polynomials(4), not {self.basis!r}.")
        require_positive(self.window, "window")
        require_positive(self.time_scale, "time_scale")
        if self.ridge is not None and not 0 <= self.ridge < np.inf:
            raise ValueError(f"ridge must be finite and not negative, but is {self.ridge}.")
        if self.integrator not in (None, "rk4", "rodas3"):
            raise ValueError(f'integrator must be "rk4" or "rodas3", not {self.integrator!r}.')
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
        return Stepping(self.steps, self.quadrature == "trapezoid", self.integrator == "rodas3")

    def bind(self, plant: Plant) -> Self:
        """Refuse a plant that the method cannot solve, and trace any function in the settings."""
        return self

    def complete(self, plant: Plant, usual: Box) -> Self:
        """Fill in the settings that are particular to the method."""
        return self

    def action_degrees(self, actions: int) -> tuple[int, ...]:
        """For each of the critic's outputs, the degree in the action of what it multiplies."""
        return (0,)

    @abc.abstractmethod
    def row(self, window: Window, policy: Policy, plant: Plant) -> Rows:
        """One window's Bellman equation for the policy."""

    def constraints(self, policy: Policy) -> tuple[Rows, ...]:
        """Further conditions on the critic."""
        return ()

    def readout(self, u: Array, reference: Array) -> Array:
        """Weights on the critic's outputs: v(x) at u = reference = π(x), plus what u changes."""
        return jnp.ones(1)

    def improve(self, critic: Any, plant: Plant, actor: Any = None) -> Weights:
        """The weights of the next policy. ``actor`` is the best that is known so far, if any."""
        return Weights(critic, actor)

    def blank(self, plant: Plant) -> Weights:
        """Weights of the right shapes, before any round."""
        m = plant.actions.size
        critic = self.basis.initial(len(self.action_degrees(m)))
        return Weights(critic, self.plan.source.blank_actions(self.basis, m))

    def policy(self, weights: Weights, plant: Plant) -> Policy:
        """The next policy."""
        if weights.actor is not None:
            return Tabled(self.basis, weights.actor, plant.actions)
        return Greedy(self.basis, weights.critic, plant, self.maximiser(plant))

    def value(self, critic: Any, policy: Policy) -> Callable[[Array], Array]:
        """The value function of the policy that the critic was fitted for."""
        return Outputs(self.basis, critic, jnp.ones(()), 0)

    def extras(self, critic: Any) -> dict[str, Callable[..., Array]]:
        """The method's own functions, by the name under which an evaluation offers them."""
        return {}

    def maximiser(self, plant: Plant) -> Maximiser:
        return Maximiser.of(plant, self.plan.usual)


class OffPolicy(Method):
    """A method whose windows follow a behaviour policy, and so serve every round.

    Args:
        behaviour: `Held` or `Probing`.
    """

    behaviour: Held | Probing = eqx.field(default_factory=Held)

    def __check_init__(self) -> None:
        if not isinstance(self.behaviour, Held | Probing):
            raise TypeError(f"behaviour must be Held() or Probing(...), not {self.behaviour!r}.")

    def bind(self, plant: Plant) -> Self:
        return dataclasses.replace(self, behaviour=self.behaviour.bind(plant))

    @abc.abstractmethod
    def trial_actions(self, usual: Box, states: int) -> Array:
        """The actions with which windows start, of shape (states or 1, U, m)."""


class Outputs(eqx.Module):
    """One output of a critic, or with ``index=None`` all but the first, times a scale."""

    basis: Basis
    critic: Any
    scale: Array
    index: int | None = eqx.field(static=True)

    def __call__(self, x: Array) -> Array:
        outputs = self.basis.combine(self.critic, x)
        return self.scale * (outputs[1:] if self.index is None else outputs[self.index])
