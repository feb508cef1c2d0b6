"""An identified model."""

import dataclasses

import equinox as eqx
import numpy as np
from jaxtyping import PyTree

from ipijax.logs.timing import described
from ipijax.models.equations import Equations
from ipijax.models.text import written
from ipijax.problem.problem import Problem, labels_of, real_arrays
from ipijax.tracing.arrays import numbers
from ipijax.tracing.types import Array, Scalar

# A model that misses held-out logs by this share of a state's deviation can judge nothing.
_MOST_MISFIT = 0.15


class Model(eqx.Module):
    """What `identify` returns. Printing it shows its equations and its errors.

    Attributes:
        dynamics: ``dynamics(x, u, args)`` for a `Problem`, without the delay and the lags. It holds
            its own numbers, and ignores ``args``.
        kind: "given" for the problem's own dynamics; otherwise "affine", "sparse" or "network".
        args: If the kind is "given", the problem's with the fitted numbers.
        errors: For each state, the rms miss in held-out simulation, in the state's own unit.
        noise: That of its sensor's white noise, which is a part of the miss.
        error: The greatest of those misses, as a share of the state's standard deviation.
        misfits: The same without the noise, for each kind that was tried.
        duration: The length of one held-out simulation.
        excitation: The least share of an action's variance that is no feedback of the state.
        coupling_error: How far the ensemble differs on the actions' effect, as a share of it.
        rate_error: Likewise on ẋ, over the box.
        full: The equations with the parts that only the ensemble uses.
        members: The ensemble's weights for those, one a row.
        doubts: The standard error of each of their weights.
    """

    dynamics: Equations
    kind: str = eqx.field(static=True)
    args: PyTree
    errors: Array
    noise: Array
    error: Scalar
    misfits: dict[str, Scalar]
    duration: Scalar
    excitation: Scalar
    coupling_error: Scalar
    rate_error: Scalar
    full: Equations
    members: Array
    doubts: Array

    @property
    def delay(self) -> float:
        """How much later than logged the actions act; zero unless the logs show a delay."""
        return float(self.dynamics.delay)

    @property
    def lag(self) -> np.ndarray:
        """The time constant of each state's sensor; zero unless the logs show a lag."""
        return np.asarray(self.dynamics.lags)

    @property
    def is_late(self) -> bool:
        """Whether a controller would meet a delay or a lag. A negative delay is the logger's."""
        return self.delay > 0 or bool(self.lag.any())

    @property
    def misfit(self) -> float:
        return float(self.misfits[self.kind])

    @property
    def explains(self) -> bool:
        return self.misfit <= _MOST_MISFIT

    def stated_in(self, problem: Problem) -> Problem:
        """The problem with this model in place of its dynamics, and with the fitted ``args``."""
        if self.kind == "given":
            return dataclasses.replace(problem, args=self.args)
        return dataclasses.replace(problem, dynamics=self.dynamics)

    def lines(self) -> list[tuple[str, str]]:
        """The errors and the timing, in words."""
        tried = ", ".join(f"{kind} {float(miss):.1%}" for kind, miss in self.misfits.items())
        return [
            (
                "held out",
                f"simulations of length {float(self.duration):.3g} miss by {numbers(self.errors)} "
                f"rms, of which sensor noise is {numbers(self.noise)}",
            ),
            ("misfit", f"beyond noise, of a state's deviation: {tried}"),
            ("timing", described(self.delay, self.lag)),
            ("excitation", f"{float(self.excitation):.1%} of the action is free of the state"),
        ]

    def __repr__(self) -> str:
        equations = written(self.dynamics)
        if self.kind == "given":
            doubts = self.full.with_weights(self.doubts).changes
            names = labels_of((name, a.shape) for name, a in real_arrays(self.args).items())
            values = self.full.known.numbers + self.full.changes  # type: ignore[union-attr]
            fitted = zip(names, values, doubts, strict=True)
            seen = np.asarray(self.full.weights.numbers) != 0
            equations = [
                f"{name} = {value:.5g}" + (f" ± {doubt:.2g}" if moved else ", as given")
                for (name, value, doubt), moved in zip(fitted, seen, strict=True)
            ]
        lines = [*equations, *(f"{name:<12}{text}" for name, text in self.lines())]
        return "\n  ".join([f"Model: {self.kind}", *lines])
