"""From a user's problem and policy to their traced forms, with errors that name the cause."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from types import ModuleType

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.problem.box import Box
from ipijax.problem.ending import Ending
from ipijax.problem.penalties import Penalty, SaturatingPenalty
from ipijax.problem.plant import GivenPolicy, Plant
from ipijax.problem.problem import Problem, numbers_as_arrays
from ipijax.problem.sampling import Sampling
from ipijax.problem.structure import ControlAffine, Decomposed, Separable
from ipijax.tracing.checks import as_floats, constant, is_traced, require_x64, underivable
from ipijax.tracing.expression import Expression
from ipijax.tracing.function import StateFunction
from ipijax.tracing.types import (
    Action,
    Array,
    Scalar,
    State,
    UserFunction,
)

_MOST_INFERRED_ACTIONS = 32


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
    plant = _trace_with(problem, penalty, *declared) if declared else _inferred(problem, penalty)
    plant = _with_conditions(plant, problem)
    ranges, linear = problem.ranges, plant.linear_quadratic
    if plant.dynamics is not None and (ranges or problem.horizon is not None):
        wider = _with_extra_states(problem)
        plant = _with_conditions(_trace_with(wider, penalty, plant.actions.size), wider)
    sampling = None if problem.sample_time is None else Sampling(underivable(problem.sample_time))
    linear &= ranges is not None
    return dataclasses.replace(plant, ranges=ranges, sampling=sampling, linear_if_fixed=linear)


def with_real_args(problem: Problem, plant: Plant) -> tuple[Problem, Plant]:
    """A mass written as 1 is as much a number to vary as one written as 1.0, if it works as one."""

    def is_integer(leaf: PyTree) -> bool:
        return eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer)

    args = numbers_as_arrays(problem.args)
    if any(map(is_integer, jax.tree.leaves(args))):
        reals = jax.tree.map(lambda leaf: leaf.astype(float) if is_integer(leaf) else leaf, args)
        with contextlib.suppress(TypeError, ValueError):
            real = dataclasses.replace(problem, args=reals)
            return real, dataclasses.replace(trace_problem(real), sampling=plant.sampling)
    return problem, plant


def _with_conditions(plant: Plant, problem: Problem) -> Plant:
    n, args = plant.states.size, numbers_as_arrays(problem.args)

    def traced(function: Callable[..., Array] | None, name: str, one: bool) -> Expression | None:
        def shaped(x: State, args: PyTree) -> Array:
            value = jnp.asarray(function(x, args))  # type: ignore[misc]
            if value.dtype == bool and name != "terminal_reward":
                raise ValueError(
                    "it must return a signed distance, such as 1 - x[0], and not a comparison"
                )
            if value.ndim > 1 or not value.size or (one and value.size > 1):
                wanted = "one number" if one else "a number or a vector"
                raise ValueError(f"it must return {wanted}, not shape {value.shape}")
            return value.reshape(() if one else (-1,))

        return None if function is None else trace(shaped, f"{name}(x, args)", [n], args, None)

    target = traced(problem.target, "target", True)
    ending = Ending(
        target, problem.horizon, traced(problem.terminal_reward, "terminal_reward", True)
    )
    return dataclasses.replace(
        plant,
        constraints=traced(problem.constraints, "constraints", False),
        ending=None if target is None and problem.horizon is None else ending,
    )


def _with_extra_states(problem: Problem) -> Problem:
    """The problem with its parameters as states that stay, and then the time to go."""
    box, n, names = problem.states, problem.states.size, tuple(problem.parameters or ())
    ends: list[PyTree] = [*(problem.parameters or {}).values()]
    ends += [] if problem.horizon is None else [(0.0, constant(problem.horizon))]
    speeds, (low, high) = -1.0 * (np.arange(len(ends)) >= len(names)), as_floats(ends).T

    def widened(function: Callable[..., Array] | None) -> PyTree:
        def call(x: State, *rest: PyTree) -> Array:
            args = {**rest[-1], **dict(zip(names, x[n:], strict=False))} if names else rest[-1]
            return function(x[:n], *rest[:-1], args)  # type: ignore[misc]

        return None if function is None else call

    motion = widened(problem.dynamics)
    xp: ModuleType = jnp if is_traced((box, low, high)) else np
    return dataclasses.replace(
        problem,
        dynamics=lambda x, u, args: jnp.append(jnp.asarray(motion(x, u, args)), speeds),
        reward=widened(problem.reward),
        states=Box(
            xp.append(box.low, low), xp.append(box.high, high), box.periodic + (False,) * len(ends)
        ),
        constraints=widened(problem.constraints),
        target=widened(problem.target),
        terminal_reward=widened(problem.terminal_reward),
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


def trace_policy(policy: UserFunction | None, plant: Plant) -> GivenPolicy:
    """Trace a user's policy; ``None`` is the feasible action nearest zero."""
    n, m = plant.states.size, plant.actions.size
    if policy is None:
        return constant_policy(np.zeros(m), plant)
    if not callable(policy):
        raise TypeError(f"A policy must be a function of the state, not {policy!r}.")

    own, wanted = plant.own, _keywords(policy, plant) if plant.own < n else ()

    def action(x: State, horizon: Scalar | None) -> Array:
        given = {name: x[own + k] for k, name in enumerate(plant.parameters) if name in wanted}
        time = [horizon - x[-1]] if horizon is not None and "t" in wanted else []
        u = jnp.asarray(policy(x[:own], *time, **given))
        return u.reshape(1) if m == 1 and u.ndim == 0 else u

    horizon = plant.ending and plant.ending.horizon
    return GivenPolicy(trace(action, "policy(x)", [n], horizon, (m,)), plant.actions)


def _keywords(policy: UserFunction, plant: Plant) -> tuple[str, ...]:
    """Which of the parameters it takes, and "t" if its second argument is the time.

    That is so if the argument is named t, or has no default and is no parameter.
    """
    if isinstance(policy, StateFunction):
        return policy.parameters + ("t",) * (policy.horizon is not None)
    later = list(inspect.signature(policy).parameters.values())[1:]
    every = any(p.kind == p.VAR_KEYWORD for p in later)
    names = [name for name in plant.parameters if every or name in [p.name for p in later]]
    for p in later[:1]:
        needed = p.default is p.empty and p.kind < p.VAR_POSITIONAL and p.name not in names
        names += ["t"] * (p.name == "t" or needed)
    return tuple(names)


def constant_policy(action: Action, plant: Plant) -> GivenPolicy:
    """The policy that takes one action everywhere."""
    return GivenPolicy(Expression(lambda x, u: u, [plant.states.size], action), plant.actions)


def trace(
    function: Callable[..., PyTree],
    name: str,
    lengths: Sequence[int],
    parameters: PyTree,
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

    def reward(x: State, u: Action, args: PyTree) -> Array:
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
        xp: ModuleType = jnp if is_traced((box, penalty)) else np
        return Box(xp.maximum(box.low, -penalty.limit), xp.minimum(box.high, penalty.limit)), True
    return box, is_traced(box) or bool(np.isfinite([box.low, box.high]).any())
