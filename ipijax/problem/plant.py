"""A problem as the compiled core sees it: traced, checked, and free of the user's functions."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
from jax.flatten_util import ravel_pytree

from ipijax.problem.box import Box
from ipijax.problem.ending import Ending
from ipijax.problem.penalties import Penalty
from ipijax.problem.problem import with_numbers
from ipijax.problem.sampling import Sampling
from ipijax.tracing.arrays import clip
from ipijax.tracing.expression import Expression, Formula
from ipijax.tracing.ranges import Ranges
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
        ranges: The parameters that change at run time. They are states too, after the user's own.
        sampling: How long each action is held, if it is.
        linear_if_fixed: Whether it is linear-quadratic for each value of those parameters.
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
    ranges: Ranges | None = None
    sampling: Sampling | None = None
    linear_if_fixed: bool = eqx.field(static=True, default=False)

    @property
    def parameters(self) -> tuple[str, ...]:
        return () if self.ranges is None else self.ranges.names

    @property
    def own(self) -> int:
        """How many of the states are the user's."""
        return self.states.size - len(self.parameters) - self.timed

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

    @property
    def extensions(self) -> tuple[str, ...]:
        """All that it has beyond the paper's problem, in words."""
        names = {"parameters": self.ranges, "a sample time": self.sampling}
        return (*self.conditions, *(name for name, given in names.items() if given))

    def held(self, durations: Array) -> Array:
        """The nearest times, no shorter, for which the controller can hold an action."""
        return durations if self.sampling is None else self.sampling.whole(durations)

    def time_left(self, x: State, otherwise: Scalar) -> Scalar:
        """A hair over the time to go, so that steps which sum to it do end the run."""
        return x[-1] * (1 + 1e-9) if self.timed else otherwise

    def seen_by(self, model_free: bool) -> "Plant":
        """What a method may read: never the drift, and the coupling unless it is model-free.

        Only the whole dynamics tell where a held action leads.
        """
        coupling, dynamics = None if model_free else self.coupling, self.sampling and self.dynamics
        return dataclasses.replace(
            self, dynamics=dynamics, coupling=coupling, constraints=None, ending=None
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
    def has_only_lqr(self) -> bool:
        """Whether LQR is the optimum, and no greedy policy of a quadratic is as exact."""
        return self.linear_if_fixed or (self.linear_quadratic and self.sampling is not None)

    @property
    def has_quadratic_value(self) -> bool:
        """Whether they show that the optimal value is quadratic in the state, at each time."""
        paid = self.ending and self.ending.reward
        if self.constraints or self.targeted or (paid and paid.formula.degree(0) > 2):
            return False
        if self.ranges or (self.sampling and self.ending):
            return False
        if self.bounded or self.dynamics is None or any(self.states.periodic):
            return False
        return self.dynamics.formula.degree(0, 1) <= 1 and self.reward.formula.degree(0, 1) <= 2

    @property
    def numbers(self) -> Array:
        """The real numbers in the problem's ``args``, as one vector."""
        return ravel_pytree(eqx.filter(self.reward.parameters, eqx.is_inexact_array))[0]

    def with_numbers(self, change: Array) -> "Plant":
        """The plant with this added to them."""
        parameters = with_numbers(self.reward.parameters, change)

        def is_term(part: object) -> bool:
            return isinstance(part, Expression)

        def changed(part: object) -> object:
            return eqx.tree_at(lambda e: e.parameters, part, parameters) if is_term(part) else part

        return jax.tree.map(changed, self, is_leaf=is_term) if len(change) else self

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
