"""The optimal control problem."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import PyTree

from ipijax.problem.box import Box
from ipijax.problem.structure import Separable, as_pytree
from ipijax.tracing.checks import as_floats, is_traced, require_positive
from ipijax.tracing.ranges import Ranges, check_names
from ipijax.tracing.types import (
    Array,
    Numbers,
    Scalar,
)


class Problem(eqx.Module):
    """Maximise ∫ exp(−discount_rate·t) reward(x, u, args) dt subject to ẋ = dynamics(x, u, args).

    The functions take one state of shape (n,) and one action of shape (m,), and are written with
    ``jax.numpy``. To minimise a cost, return its negative.

    Args:
        dynamics: A function, a `ControlAffine` or a `Decomposed`; ``None`` to learn from logs.
        reward: A function or a `Separable`.
        states: The finite box in which the answer must be right.
        actions: Hard limits on the action. Left out, they are those of a `SaturatingPenalty`, or
            else infinite.
        discount_rate: Per unit of time: −ln γ in the paper's terms. Zero is undiscounted.
        args: Any pytree, passed to the functions. Its numbers can be differentiated and swept.
        constraints: ``constraints(x, args)``, a number or a vector that must stay at or above zero.
        target: ``target(x, args)``. The run ends when this number reaches zero from above.
        horizon: The time at which the run ends.
        terminal_reward: ``terminal_reward(x, args)``, paid when the run ends, and discounted.
        parameters: For entries of a dict ``args`` that change at run time, ``{name: (low, high)}``.
            One solve covers the ranges, and the policy takes each name as a keyword.
        sample_time: The time for which each action is held. By default it changes continuously.
    """

    dynamics: Callable[..., Array] | None
    reward: Callable[..., Array]
    states: Box
    actions: Box | None
    discount_rate: Scalar
    args: PyTree
    constraints: Callable[..., Array] | None
    target: Callable[..., Array] | None
    horizon: Scalar | None
    terminal_reward: Callable[..., Array] | None
    parameters: Mapping[str, Array] | None
    sample_time: Scalar | None

    def __init__(
        self,
        dynamics: Callable[..., Array] | None,
        reward: Callable[..., Array],
        states: Box,
        actions: Box | None = None,
        discount_rate: Numbers = 0.0,
        args: PyTree = None,
        *,
        constraints: Callable[..., Array] | None = None,
        target: Callable[..., Array] | None = None,
        horizon: Numbers | None = None,
        terminal_reward: Callable[..., Array] | None = None,
        parameters: Mapping[str, Numbers] | None = None,
        sample_time: Numbers | None = None,
    ):
        self.dynamics = None if dynamics is None else as_pytree(dynamics, "dynamics")
        self.reward = as_pytree(reward, "reward")
        self.states = states
        self.actions = actions
        self.discount_rate = as_floats(discount_rate, "discount_rate")
        self.args = numbers_as_arrays(args)
        self.constraints = None if constraints is None else as_pytree(constraints, "constraints")
        self.target = None if target is None else as_pytree(target, "target")
        self.horizon = None if horizon is None else as_floats(horizon, "horizon")
        self.terminal_reward = (
            None if terminal_reward is None else as_pytree(terminal_reward, "terminal_reward")
        )
        if not isinstance(parameters, Mapping | None):
            raise TypeError(f"parameters must be {{name: (low, high)}}, not {parameters!r}.")
        # JAX sorts a plain dict, and the order is that of the exported arguments.
        ends = [
            (name, as_floats(ends, f"The range of {name}"))
            for name, ends in (parameters or {}).items()
        ]
        self.parameters = OrderedDict(ends) or None
        self.sample_time = None if sample_time is None else as_floats(sample_time, "sample_time")
        self.check()

    @property
    def ranges(self) -> Ranges | None:
        """The parameters that change at run time, if any do."""
        if self.parameters is None:
            return None
        rows = [[*ends, self.args[name]] for name, ends in self.parameters.items()]
        return Ranges(tuple(self.parameters), *as_floats(rows).T)

    def check(self) -> None:
        """Raise if the problem is known to be malformed."""
        for name, box in (("states", self.states), ("actions", self.actions or self.states)):
            if not isinstance(box, Box):
                raise TypeError(f"{name} must be a Box(low, high), not {box!r}.")
            if np.shape(box.low) != (box.size,):
                raise ValueError("This is a batch of problems. Solve it with sweep or jax.vmap.")
            box.check()
        if not is_traced(self.states) and not np.isfinite(self.states.radius).all():
            raise ValueError(
                "The states Box must be finite. It is where the answer must be right, not a "
                "constraint: paths may leave it."
            )
        if self.actions is not None and any(self.actions.periodic):
            raise ValueError("The actions Box cannot be periodic. Give one period as its limits.")
        if np.ndim(self.discount_rate):
            raise ValueError(
                f"discount_rate must be one number, not shape {np.shape(self.discount_rate)}."
            )
        if not is_traced(self.discount_rate) and not 0 <= float(self.discount_rate) < np.inf:
            raise ValueError(
                f"discount_rate must be finite and not negative, but is {self.discount_rate}. "
                "For a discount factor γ per unit of time, pass −ln γ."
            )
        require_positive(self.horizon, "horizon")
        if self.terminal_reward is not None and self.target is None and self.horizon is None:
            raise ValueError(
                "terminal_reward is paid when the run ends, and this run never does. Give a target "
                "or a horizon."
            )
        if isinstance(self.reward, Separable):
            self.reward.penalty.check()
        require_positive(self.sample_time, "sample_time")
        check_names(tuple(self.parameters or ()))
        for name, ends in (self.parameters or {}).items():
            _check_range(name, ends, self.args)


def _check_range(name: str, ends: Array, args: PyTree) -> None:
    if not isinstance(args, Mapping) or name not in args:
        raise ValueError(
            f"The parameter {name} must be a key of args, as in args={{{name!r}: 1.0}}."
        )
    if not eqx.is_array(value := args[name]) or np.ndim(value):
        raise ValueError(f"args[{name!r}] must be one number. Give each entry a name of its own.")
    if np.shape(ends) != (2,) or not (is_traced(ends) or -np.inf < ends[0] < ends[1] < np.inf):
        raise ValueError(f"The range of {name} must be (low, high), finite and rising, not {ends}.")
    if not (is_traced((ends, value)) or float(ends[0]) <= np.asarray(value) <= float(ends[1])):
        raise ValueError(
            f"args[{name!r}] is {value}, outside its range {ends}. It is the value that {name} has "
            "when left out, so move it into the range."
        )


def real_arrays(args: PyTree) -> dict[str, Array]:
    """The arrays of real numbers in ``args``, by name."""
    reals = jax.tree.leaves_with_path(eqx.filter(args, eqx.is_inexact_array))
    return {jax.tree_util.keystr(at, simple=True, separator=".") or "args": a for at, a in reals}


def labels_of(shapes: Iterable[tuple[str, tuple[int, ...]]]) -> list[str]:
    """A name for each number in arrays of these names and shapes."""
    return [
        name + (str(list(index)) if index else "")
        for name, shape in shapes
        for index in np.ndindex(shape)
    ]


def with_numbers(tree: PyTree, change: Array) -> PyTree:
    """The tree with this added to its real numbers."""
    reals, others = eqx.partition(tree, eqx.is_inexact_array)
    numbers, unravel = ravel_pytree(reals)
    return eqx.combine(unravel((numbers + change).astype(numbers.dtype)), others)


def numbers_as_arrays(tree: PyTree) -> Any:
    """Turn Python numbers, traced ones too, into arrays, so that new values never recompile."""

    def converted(leaf: PyTree) -> Any:
        if getattr(leaf, "weak_type", False):
            return jnp.asarray(leaf, leaf.dtype)
        return np.array(leaf) if isinstance(leaf, int | float | np.number) else leaf

    return jax.tree.map(converted, tree)
