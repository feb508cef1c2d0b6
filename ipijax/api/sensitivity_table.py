"""How a value changes with each number in a problem's ``args``."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.api.display import Table, subplots, tabulated
from ipijax.core.slopes import Loop
from ipijax.core.values import is_beyond
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.problem.problem import Problem, labels_of, numbers_as_arrays, real_arrays
from ipijax.problem.tracing import with_real_args
from ipijax.tracing.arrays import scatter
from ipijax.tracing.checks import as_floats, constant
from ipijax.tracing.compiler import compiled
from ipijax.tracing.types import (
    Array,
    Numbers,
    Scalar,
    State,
)

# Differences step over this share of a parameter, which is wide enough to average out chatter.
_STEP = 0.02
# What the simulation's own steps may add to an error, as a share of the derivative.
_DISCRETISATION = 5e-4


@dataclasses.dataclass(frozen=True)
class Sensitivity:
    """The derivatives of a value.

    Attributes:
        value: The value whose derivatives these are.
        table: A row for each number in ``args``: the ``parameter`` itself, the ``derivative``, the
            ``elasticity`` (the value's relative change per relative change of the parameter), and
            the estimated ``error`` and ``elasticity_error`` of those two.
    """

    value: float
    table: Table

    def plot(self) -> Any:
        """Bars of the derivatives and elasticities, with their errors."""
        table = self.table
        axs = subplots(1, 2, sharey=True, figsize=(8, 1.5 + 0.3 * len(table)))
        labels = [label.replace("$", r"\$") for label in table.index]
        errors = {"derivative": table.error, "elasticity": table.elasticity_error}
        for ax, (name, error) in zip(axs, errors.items(), strict=True):
            ax.barh(labels, table[name], xerr=error, capsize=3)
            ax.axvline(0, color="black", linewidth=0.8)
            ax.set_xlabel(name)
        axs[0].invert_yaxis()
        return axs

    def __repr__(self) -> str:
        return f"Sensitivity of the value {self.value:.6g}\n{self.table}"


class Study(eqx.Module):
    """A closed loop whose plant can be given other ``args``.

    Attributes:
        region: Where its value is known, if not everywhere.
        error: The value's greatest error, as a share of its range.
        shapes: The name and the shape of each array in ``args``.
    """

    loop: Loop
    region: Box | None
    error: Array
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)

    @staticmethod
    def of(problem: Problem, loop: Loop, region: Box | None, error: Array) -> "Study":
        problem, plant = with_real_args(problem, loop.plant)
        arrays = real_arrays(numbers_as_arrays(problem.args))
        shapes = tuple((name, array.shape) for name, array in arrays.items())
        return constant(Study(dataclasses.replace(loop, plant=plant), region, error, shapes))

    @property
    def labels(self) -> list[str]:
        """A name for each number in ``args``."""
        return labels_of(self.shapes)

    @property
    def feeds(self) -> np.ndarray:
        """A one where a state stands for a number, as it does for one that changes at run time."""
        plant = self.loop.plant
        names = [""] * plant.own + [*plant.parameters] + [""] * plant.timed
        return 1.0 * np.array([[name == label for label in self.labels] for name in names])

    def at(self, x: Numbers | None) -> Sensitivity:
        """The table for a state, or for the mean over states."""
        box = self.loop.plant.states
        if not self.labels:
            raise ValueError(
                "The problem's args hold no numbers. Put the parameters to study there."
            )
        plant, n = self.loop.plant, self.loop.plant.own
        states = (
            box.at(scatter(64, box.size))[:, :n] if x is None else np.atleast_1d(as_floats(x, "x"))
        )
        if states.shape[-1] != n:
            raise ValueError(f"x has shape {states.shape}, but its last axis must be {n} long.")
        points = states.reshape(-1, n)
        extras = np.append(
            plant.ranges.nominal if plant.ranges else [], [box.high[-1]] * plant.timed
        )
        points = np.hstack([points, np.tile(extras, (len(points), 1))])
        if self.region and jax.vmap(is_beyond, (None, 0))(self.region, points).any():
            raise ValueError(f"x must lie where the value is known, which is in {self.region}.")
        numbers, value, slopes, errors = map(np.asarray, _slopes(self.loop, points, self.feeds))
        # A smooth policy's error enters the derivative directly, and the value only squared.
        share = _DISCRETISATION + (0 if self.loop.smooth is None else np.sqrt(float(self.error)))
        errors = errors + share * np.abs(slopes)
        relative = numbers / (value or np.nan)
        doubt = float(self.error * self.loop.spread) / (abs(value) or np.nan)
        columns = {
            "parameter": numbers,
            "derivative": slopes,
            "error": errors,
            "elasticity": slopes * relative,
            "elasticity_error": np.abs(errors * relative) + np.abs(slopes * relative) * doubt,
        }
        return Sensitivity(float(value), tabulated(columns, index=self.labels))


@compiled
def _slopes(loop: Loop, states: Array, feeds: Array) -> tuple[Array, Array, Array, Array]:
    """The parameters, the mean value, its derivatives, and their errors."""
    numbers = given = loop.plant.numbers

    def moved(x: State, varied: Array) -> State:
        return x + feeds @ (varied - given) if loop.plant.ranges else x

    def changed(varied: Array) -> Plant:
        return loop.plant.with_numbers(varied - given)

    def mean(function: Callable[[Loop, State], Scalar], numbers: Array) -> Array:
        varied = dataclasses.replace(loop, plant=changed(numbers))
        return jnp.mean(jax.vmap(lambda x: function(varied, moved(x, numbers)))(states))

    def on_optimum(factor: Array, x: State) -> tuple[Array, Array]:
        path = dataclasses.replace(loop, duration=factor * loop.duration).extremal(x)
        return jax.grad(lambda p: loop.envelope(path, changed(p), moved(x, p)))(numbers), path.doubt

    if loop.optimal:  # The second estimate takes other steps, and so converges differently.
        each = jax.vmap(jax.vmap(on_optimum, (None, 0)), (0, None))
        (slopes, seconds), (doubts, _) = each(jnp.array([1.0, 0.7]), states)
        errors = 3 * jnp.abs(slopes - seconds) + doubts[:, None] * jnp.abs(slopes)
        return numbers, mean(Loop.__call__, numbers), slopes.mean(0), errors.mean(0)
    if loop.switching and loop.plant.ending is None:
        value, slopes = jax.value_and_grad(mean, 1)(Loop.__call__, numbers)
        steps = _STEP * jnp.where(numbers == 0, 1, jnp.abs(numbers))
        moves = jnp.vstack([jnp.diag(steps), -jnp.diag(steps)])
        ends = jax.lax.map(lambda move: mean(Loop.by_path, numbers + move), moves)
        second = (ends[: len(steps)] - ends[len(steps) :]) / (2 * steps)
        return numbers, value, slopes, 2 * jnp.abs(slopes - second)

    def on_path(factor: Array) -> tuple[Array, Array]:
        """The second estimate takes longer steps, for a longer time."""
        units = loop.units._replace(time=factor * loop.units.time)
        longer: dict[str, Any] = {"units": units, "duration": factor * loop.duration}
        return jax.value_and_grad(mean, 1)(
            lambda old, x: dataclasses.replace(old, **longer)(x), numbers
        )

    values, (slopes, second) = jax.lax.map(on_path, jnp.array([1.0, 1.5]))
    return numbers, values[0], slopes, 2 * jnp.abs(slopes - second)
