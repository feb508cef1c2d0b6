"""How the value changes with each of a problem's parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jax.flatten_util import ravel_pytree

from . import plot
from .arrays import scatter
from .checks import as_floats
from .core.attempt import bench_of
from .flow.paths import SEGMENT_ENDS
from .methods import Method
from .problem.plant import trace_policy, trace_problem
from .problem.problem import Problem, numbers_as_arrays
from .rollout import rollout
from .solve import evaluate, solve


@dataclasses.dataclass(frozen=True)
class Sensitivity:
    """The result of `sensitivity`.

    Attributes:
        value: The value whose derivatives these are.
        table: A row for each number in ``args``: the ``parameter`` itself, the ``derivative``, the
            ``elasticity`` (the value's relative change per relative change of the parameter), and
            the estimated ``error`` and ``elasticity_error`` of those two.
    """

    value: float
    table: pd.DataFrame

    def plot(self) -> Any:
        """Bars of the derivatives and elasticities, with their errors."""
        return plot.sensitivities(self.table)

    def __repr__(self) -> str:
        return f"Sensitivity of the value {self.value:.6g}\n{self.table}"


def sensitivity(
    problem: Problem,
    x: Any = None,
    *,
    policy: Callable[[Array], Any] | None = None,
    method: Method | None = None,
    initial_policy: Callable[[Array], Any] | None = None,
) -> Sensitivity:
    """Differentiate the optimal value, or that of a fixed policy, in every number of ``args``.

    Each derivative's error is its distance from the derivative of the simulated return, which
    shares nothing with the fit but the policy.

    Args:
        x: A state, or states over which the value is averaged; by default points across the box.
        policy: The policy to hold fixed. Without it the controller is redesigned for each change.
        method: As for `solve`.
        initial_policy: As for `solve`.
    """
    plant = trace_problem(problem)
    args = jax.tree.map(_as_real, numbers_as_arrays(problem.args))
    numbers, rest = eqx.partition(args, eqx.is_inexact_array)
    flat, unravel = ravel_pytree(numbers)
    if not flat.size:
        raise ValueError("The problem's args hold no numbers. Put the parameters to study there.")
    states = plant.states.at(scatter(64, plant.states.size)) if x is None else as_floats(x, "x")

    def changed(flat: Array) -> Problem:
        return dataclasses.replace(problem, args=eqx.combine(unravel(flat), rest))

    def answer(problem: Problem, method: Method | None) -> Any:
        if policy is None:
            return solve(problem, method, initial_policy=initial_policy)
        return evaluate(problem, policy, method)

    nominal = answer(problem, method)
    acting = nominal.policy if policy is None else policy
    live = bench_of(plant, nominal.method).follow(trace_policy(acting, plant)).weights.any(axis=1)
    duration = float(nominal.method.time_scale) * SEGMENT_ENDS[int(live.sum()) - 1]

    def simulated(flat: Array) -> Array:
        path = rollout(
            changed(flat), acting, states, duration, points=2, stiff=nominal.method.plan.stiff
        )
        return jnp.mean(path.discounted_return)

    slopes = np.asarray(
        jax.grad(lambda f: jnp.mean(answer(changed(f), nominal.method).value(states)))(flat)
    )
    errors = np.abs(slopes - np.asarray(jax.jacfwd(simulated)(flat)))
    value = float(jnp.mean(nominal.value(states)))
    relative = np.asarray(flat) / (value or np.nan)
    columns = {
        "parameter": flat,
        "derivative": slopes,
        "error": errors,
        "elasticity": slopes * relative,
        "elasticity_error": np.abs(errors * relative),
    }
    return Sensitivity(value, pd.DataFrame(columns, index=_labels(numbers)))


def _as_real(leaf: Any) -> Any:
    """A mass written as 1 is as much a parameter as one written as 1.0."""
    return (
        leaf.astype(float)
        if eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer)
        else leaf
    )


def _labels(numbers: Any) -> list[str]:
    return [
        (jax.tree_util.keystr(path, simple=True, separator=".") or "args")
        + (str(list(index)) if index else "")
        for path, leaf in jax.tree.leaves_with_path(numbers)
        for index in np.ndindex(leaf.shape)
    ]
