"""A problem as the compiled core sees it: traced, checked, and free of the user's functions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ipijax.problem.box import Box
from ipijax.problem.penalties import Penalty, SaturatingPenalty
from ipijax.problem.problem import Problem, numbers_as_arrays
from ipijax.problem.structure import ControlAffine, Decomposed, Separable
from ipijax.tracing.arrays import clip
from ipijax.tracing.checks import as_floats, is_traced, require_x64
from ipijax.tracing.expression import Expression, Formula

_MOST_INFERRED_ACTIONS = 32


class _Quick(eqx.Module):
    term: Expression

    @property
    def formula(self) -> Formula:
        return self.term.formula

    def __call__(self, x: Array, u: Array) -> Array:
        return self.term.quickly(x, u)


class Plant(eqx.Module):
    """The terms of a problem.

    Attributes:
        dynamics: f(x, u), or ``None`` if it is unknown.
        coupling: f(x, u) up to a term in x alone, or ``None`` if that is unknown too.
        reward: R(x, u).
        penalty: S(u), if the reward is declared separable.
        bounded: False only if the actions are known to have no limit at all.
    """

    dynamics: Any
    coupling: Any
    reward: Expression
    penalty: Penalty | None
    states: Box
    actions: Box
    discount_rate: Any
    bounded: bool = eqx.field(static=True)

    def seen_by(self, model_free: bool) -> "Plant":
        """What a method may read: never the drift, and the coupling unless it is model-free."""
        coupling = None if model_free else self.coupling
        return dataclasses.replace(self, dynamics=None, coupling=coupling)

    @property
    def action_degree(self) -> float:
        """An upper bound on the Hamiltonian's polynomial degree in the action."""
        terms = [term for term in (self.reward, self.coupling) if term is not None]
        return max(term.formula.degree(1) for term in terms)

    @property
    def linear_quadratic(self) -> bool:
        """Whether the formulas show that the Riccati equation gives the optimum everywhere."""
        if self.bounded or self.dynamics is None or any(self.states.periodic):
            return False
        return self.dynamics.formula.degree(0, 1) <= 1 and self.reward.formula.degree(0, 1) <= 2

    def quick(self) -> "Plant":
        """The plant for work that evaluates it millions of times and needs only eleven digits."""
        terms: dict[str, Any] = {"dynamics": _Quick(self.dynamics), "reward": _Quick(self.reward)}
        return dataclasses.replace(self, **terms)

    def limit(self, u: Array) -> Array:
        """The nearest feasible action."""
        return clip(u, self.actions.low, self.actions.high) if self.bounded else u


class GivenPolicy(eqx.Module):
    """A user's policy, held within the action limits."""

    function: Expression
    actions: Box

    def __call__(self, x: Array) -> Array:
        return clip(self.function(x), self.actions.low, self.actions.high)


def trace_problem(problem: Problem) -> Plant:
    """Check a problem and trace its functions."""
    require_x64()
    if not isinstance(problem, Problem):
        raise TypeError(f"Expected an ipijax.Problem, not {type(problem).__name__}.")
    problem.check()
    penalty = problem.reward.penalty if isinstance(problem.reward, Separable) else None
    declared = {len(leaf) for leaf in jax.tree.leaves((penalty, problem.actions)) if np.ndim(leaf)}
    if len(declared) > 1:
        raise ValueError(
            f"The shapes of the actions Box and the penalty disagree: {sorted(declared)} actions."
        )
    return (
        _trace_with(problem, penalty, declared.pop()) if declared else _inferred(problem, penalty)
    )


def _inferred(problem: Problem, penalty: Penalty | None) -> Plant:
    """The plant with the fewest actions that its functions accept, if that is unambiguous."""
    errors = []
    for m in range(1, _MOST_INFERRED_ACTIONS + 1):
        try:
            plant = _trace_with(problem, penalty, m)
            break
        except (TypeError, ValueError) as error:
            errors.append(error)
    else:
        raise errors[0]

    def takes(count: int) -> bool:
        try:
            return _trace_with(problem, penalty, count).coupling.formula.reads_whole(1)
        except (TypeError, ValueError):
            return False

    # One action may be broadcast over several states, as in x + u, where more were meant.
    plain = plant.coupling is not None and not isinstance(problem.dynamics, ControlAffine)
    if m == 1 and plain and plant.coupling.formula.reads_whole(1):
        for more in filter(takes, range(2, plant.states.size + 1)):
            raise ValueError(
                f"The dynamics accept both 1 and {more} actions. Say how many there are with "
                "actions=Box(low, high), whose limits may be infinite."
            )
    return plant


def trace_policy(policy: Callable[[Array], Any] | None, plant: Plant) -> GivenPolicy:
    """Trace a user's policy; ``None`` is the feasible action nearest zero."""
    n, m = plant.states.size, plant.actions.size
    if policy is None:
        return constant_policy(np.zeros(m), plant)
    if not callable(policy):
        raise TypeError(f"A policy must be a function of the state, not {policy!r}.")

    def action(x: Array, _: None) -> Array:
        u = jnp.asarray(policy(x))
        return u.reshape(1) if m == 1 and u.ndim == 0 else u

    return GivenPolicy(trace(action, "policy(x)", [n], None, (m,)), plant.actions)


def constant_policy(action: Any, plant: Plant) -> GivenPolicy:
    """The policy that takes one action everywhere."""
    return GivenPolicy(Expression(lambda x, u: u, [plant.states.size], action), plant.actions)


def trace(
    function: Callable[..., Any],
    name: str,
    lengths: Sequence[int],
    parameters: Any,
    shape: tuple[int, ...] | None,
) -> Expression:
    """Trace a user's function, and turn what can go wrong into an error that names it."""
    shapes = " and ".join(f"{v} of shape ({k},)" for v, k in zip("xu", lengths, strict=False))
    try:
        expression = Expression(function, lengths, parameters)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(
            f"JAX cannot trace {name}. Write it with jax.numpy in place of numpy and math, and "
            "with jnp.where in place of `if`."
        ) from error
    except (TypeError, ValueError, IndexError) as error:
        kind = TypeError if "argument" in str(error) else ValueError
        hint = (
            " The problem has no args; pass args=."
            if "NoneType" in str(error) and parameters is None
            else ""
        )
        raise kind(f"{name} failed on {shapes}: {error}.{hint}") from error
    if shape is not None and expression.shape != shape:
        raise ValueError(
            f"{name} must return shape {shape} for {shapes}, but returned shape {expression.shape}."
        )
    return expression


def _trace_with(problem: Problem, penalty: Penalty | None, m: int) -> Plant:
    n, args, model = problem.states.size, numbers_as_arrays(problem.args), problem.dynamics
    dynamics = coupling = None
    if isinstance(model, Decomposed):
        coupling = trace(model.driven, "coupling", [n, m], args, (n,))
    if model is not None and not (isinstance(model, Decomposed) and model.drift is None):
        dynamics = trace(model, "dynamics(x, u, args)", [n, m], args, (n,))

    def reward(x: Array, u: Array, args: Any) -> Array:
        value = jnp.asarray(problem.reward(x, u, args))
        return value.reshape(()) if value.size == 1 else value

    actions, bounded = _action_box(problem.actions, penalty, m)
    return Plant(
        dynamics=dynamics,
        coupling=coupling or dynamics,
        reward=trace(reward, "reward(x, u, args)", [n, m], args, ()),
        penalty=jax.tree.map(as_floats, penalty),
        states=jax.tree.map(as_floats, problem.states),
        actions=jax.tree.map(as_floats, actions),
        discount_rate=as_floats(problem.discount_rate),
        bounded=bounded,
    )


def _action_box(given: Box | None, penalty: Penalty | None, m: int) -> tuple[Box, bool]:
    box = given or Box(np.full(m, -np.inf), np.inf)
    if isinstance(penalty, SaturatingPenalty):
        xp: Any = jnp if is_traced((box, penalty)) else np
        return Box(xp.maximum(box.low, -penalty.limit), xp.minimum(box.high, penalty.limit)), True
    return box, is_traced(box) or bool(np.isfinite([box.low, box.high]).any())
