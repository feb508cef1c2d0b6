"""A problem as the compiled core sees it: traced, checked, and free of the user's functions."""

import dataclasses
from typing import Any

import equinox as eqx

from ipijax.problem.box import Box
from ipijax.problem.ending import Ending
from ipijax.problem.penalties import Penalty
from ipijax.tracing.arrays import clip
from ipijax.tracing.expression import Expression, Formula
from ipijax.tracing.types import (
    Action,
    Array,
    Scalar,
    State,
)


class _Quick(eqx.Module):
    term: Expression

    @property
    def formula(self) -> Formula:
        return self.term.formula

    def __call__(self, x: State, u: Action) -> Array:
        return self.term.quickly(x, u)


class Plant(eqx.Module):
    """The terms of a problem.

    Attributes:
        dynamics: f(x, u), or ``None`` if it is unknown.
        coupling: f(x, u) up to a term in x alone, or ``None`` if that is unknown too.
        reward: R(x, u).
        penalty: S(u), if the reward is declared separable.
        bounded: False only if the actions are known to have no limit at all.
        constraints: The margins that must not be negative, if there are any.
        ending: How the run ends, if it does. With a horizon the last state is the time to go.
    """

    dynamics: Any
    coupling: Any
    reward: Expression
    penalty: Penalty | None
    states: Box
    actions: Box
    discount_rate: Scalar
    bounded: bool = eqx.field(static=True)
    constraints: Expression | None = None
    ending: Ending | None = None

    @property
    def timed(self) -> bool:
        return self.ending is not None and self.ending.horizon is not None

    @property
    def targeted(self) -> bool:
        return self.ending is not None and self.ending.target is not None

    @property
    def conditions(self) -> tuple[str, ...]:
        """Which of the constraints, the target and the horizon it has, in words."""
        names = {
            "constraints": self.constraints,
            "a target": self.targeted,
            "a horizon": self.timed,
        }
        return tuple(name for name, given in names.items() if given)

    def time_left(self, x: State, otherwise: Scalar) -> Scalar:
        """A hair over the time to go, so that steps which sum to it do end the run."""
        return x[-1] * (1 + 1e-9) if self.timed else otherwise

    def seen_by(self, model_free: bool) -> "Plant":
        """What a method may read: never the drift, and the coupling unless it is model-free."""
        coupling = None if model_free else self.coupling
        return dataclasses.replace(
            self, dynamics=None, coupling=coupling, constraints=None, ending=None
        )

    @property
    def action_degree(self) -> float:
        """An upper bound on the Hamiltonian's polynomial degree in the action."""
        terms = [term for term in (self.reward, self.coupling) if term is not None]
        return max(term.formula.degree(1) for term in terms)

    @property
    def linear_quadratic(self) -> bool:
        """Whether the formulas show that LQR is the optimum everywhere."""
        return self.ending is None and self.has_quadratic_value

    @property
    def has_quadratic_value(self) -> bool:
        """Whether they show that the optimal value is quadratic in the state, at each time."""
        paid = self.ending and self.ending.reward
        if self.constraints or self.targeted or (paid and paid.formula.degree(0) > 2):
            return False
        if self.bounded or self.dynamics is None or any(self.states.periodic):
            return False
        return self.dynamics.formula.degree(0, 1) <= 1 and self.reward.formula.degree(0, 1) <= 2

    def quick(self) -> "Plant":
        """The plant for work that evaluates it millions of times and needs only eleven digits."""
        terms: dict[str, Any] = {"dynamics": _Quick(self.dynamics), "reward": _Quick(self.reward)}
        return dataclasses.replace(self, **terms)

    def limit(self, u: Action) -> Array:
        """The nearest feasible action."""
        return clip(u, self.actions.low, self.actions.high) if self.bounded else u


class GivenPolicy(eqx.Module):
    """A user's policy, held within the action limits."""

    function: Expression
    actions: Box

    def __call__(self, x: State) -> Array:
        return clip(self.function(x), self.actions.low, self.actions.high)
