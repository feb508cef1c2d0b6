"""What `solve` and `evaluate` return."""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np

from ipijax.api.display import Table
from ipijax.api.margins import margins
from ipijax.api.neighbours import to_control
from ipijax.api.report import report
from ipijax.api.sensitivity_table import Sensitivity, Study
from ipijax.core.rounds import Round
from ipijax.critics.improvement.policies import Either
from ipijax.interfaces.method import Method
from ipijax.interfaces.plan import Weights
from ipijax.logs.verdict import LogVerdict
from ipijax.models.model import Model
from ipijax.models.verdict import EnsembleVerdict
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.search.attempt import bench_of
from ipijax.tracing.checks import is_traced
from ipijax.tracing.function import StateFunction
from ipijax.tracing.types import (
    Array,
    Numbers,
    Policy,
    Scalar,
    State,
)
from ipijax.verdict.result import Code, Result, SolveError, Verdict


def of_state(plant: Plant, single: Callable[[State], Array]) -> StateFunction:
    """The function as users call it: of their own states, and of any time and parameters."""
    horizon = plant.ending.horizon if plant.ending else None
    return StateFunction(single, plant.own, horizon=horizon, ranges=plant.ranges)


class Iterate(NamedTuple):
    """Round i: the value vᵢ of the policy πᵢ, and the improved policy πᵢ₊₁."""

    value: StateFunction
    policy: StateFunction


class History(eqx.Module):
    """The rounds of the iteration that gave the answer, as a sequence of `Iterate`.

    Attributes:
        changes: How far each round moved the value, as a share of its range.
    """

    changes: Array
    trail: Weights
    first: Round
    initial: Policy
    method: Method
    plant: Plant
    horizon: Scalar | None

    def __len__(self) -> int:
        return self.changes.shape[-1]

    def __iter__(self) -> Iterator[Iterate]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        i, n = (
            range(len(self))[operator.index(index)],
            self.plant.own - (self.horizon is not None),
        )
        marker = np.zeros(self.changes.shape[:-1])

        def weights(i: int) -> Weights:
            return self.first.weights if i < 0 else jax.tree.map(lambda leaf: leaf[i], self.trail)

        evaluated = self.method.policy(weights(i - 1), self.plant)
        if i == 0:
            evaluated = Either(self.first.fresh, self.initial, evaluated)
        value = self.method.value(weights(i).critic, evaluated)
        policy = self.method.policy(weights(i), self.plant)
        return Iterate(
            *(
                StateFunction(
                    f, n, horizon=self.horizon, ranges=self.plant.ranges, batch_marker=marker
                )
                for f in (value, policy)
            )
        )

    def __repr__(self) -> str:
        return f"History({len(self)} rounds)"


class Answer(eqx.Module):
    """A value function with its verdict.

    Attributes:
        value: ``value(x)``, for a state or any batch of them; with a horizon ``value(x, t=0.0)``.
        method: The method, with every automatic choice filled in. Pass it back under a transform.
        verdict: The evidence in full.
        tolerance: The error that counts as a success.
        states: The problem's box.
        feasible: ``feasible(x)``, whether the policy keeps the constraints from there.
        study: What `sensitivity` needs, if there is a model.
    """

    value: StateFunction
    method: Method
    verdict: Verdict
    tolerance: Scalar
    states: Box
    feasible: StateFunction
    study: Study | None

    @property
    def success(self) -> Array:
        """Whether the policy is admissible and near the best, and the value true."""
        return self.verdict.code == Code.SUCCESS

    @property
    def error(self) -> Array:
        """The estimated rms error of the value over the box, as a share of the value's range."""
        return self.verdict.error

    @property
    def result(self) -> Result:
        """A code with a message."""
        return Result(self.verdict.code)

    def sensitivity(self, x: Numbers | None = None) -> Sensitivity:
        """The value's derivative in every number of the problem's ``args``, without solving again.

        Args:
            x: A state, or states to average the value over; by default points across the box.
        """
        study = self._studied("sensitivity")
        if not self.success:
            raise SolveError(f"A failed answer has no true derivatives.\n{self}", self)
        return study.at(x)

    def margins(self, names: Sequence[str] | None = None, within: float = 0.05) -> Table:
        """How far the real loop may differ from the design before it stops reaching the goal.

        The rows are a factor on the feedback, a delay of the action, and each number in ``args``.
        The columns are the ``nominal`` value, and the ``least`` and the ``most`` that the loop
        stands from 32 starts in the box, with all else as designed.

        Args:
            names: Which numbers in ``args`` to try, as `sensitivity` labels them; by default all.
            within: The goal is reached by a path that stays within so many half-widths of it.
        """
        study = self._studied("margins")
        return margins(study, bench_of(study.loop.plant, self.method), names, within)

    def _studied(self, name: str) -> Study:
        if self.study is None:
            raise ValueError(
                f"{name} needs a model with no delay or lag, and this answer from logs has none. "
                "Solve identify(problem, data).stated_in(problem) to study the model's own loop."
            )
        if is_traced(self) or np.ndim(self.success):
            raise ValueError(
                f"{name} needs one concrete answer. Take one out of a sweep by its index, and for "
                "derivatives under a transform use jax.grad."
            )
        return self.study

    def __getitem__(self, index: int) -> Self:
        """One answer of a batch."""
        if not np.ndim(self.verdict.code):
            raise TypeError("This is one answer, not a batch such as sweep gives.")
        place = range(len(self.verdict.code))[operator.index(index)]
        return jax.tree.map(lambda leaf: leaf[place], self)

    def __repr__(self) -> str:
        if is_traced(self.verdict) or np.ndim(self.verdict.code):
            return f"{type(self).__name__}(result={self.result}, error={self.error})"
        rounds = getattr(self, "iterations", None)
        name = type(self).__name__
        return report(
            name, self.method, self.verdict, self.states, self.tolerance, rounds, self._notes()
        )

    def _notes(self) -> list[tuple[str, str]]:
        return []


class _Gain(eqx.Module):
    policy: Policy
    states: int = eqx.field(static=True)

    def __call__(self, x: State) -> Array:
        return -jax.jacfwd(lambda y: self.policy(y))(x)[:, : self.states]


class Solution(Answer):
    """An optimal controller and its value function. See `Answer` for the rest.

    Attributes:
        policy: ``policy(x)``, for a state or any batch of them.
        iterations: The rounds of the iteration that gave the answer.
        history: Those rounds.
        settled: Whether the policy's derivatives in the problem's parameters can be had.
        model: The `Model` of the logs, if one was fitted on the way.
    """

    policy: StateFunction
    iterations: Array
    history: History
    settled: Array
    model: Model | None = None

    @property
    def route(self) -> str | None:
        """For an answer from logs, "model-based" or "model-free"."""
        if isinstance(self.verdict, EnsembleVerdict):
            return "model-based"
        return "model-free" if isinstance(self.verdict, LogVerdict) else None

    def _notes(self) -> list[tuple[str, str]]:
        if self.model is None:
            return [("route", "model-free")] * (self.route is not None)
        how = "from" if self.route == "model-based" else "beside"
        lines = [line for line in self.model.lines() if line[0] != "excitation" or how == "from"]
        return [("route", f"{self.route}, {how} the {self.model.kind} model of the logs"), *lines]

    def gain(self, x: Numbers, t: Numbers | None = None, **parameters: Numbers) -> Array:
        """The local feedback gain −∂u/∂x, of shape (m, n) after any batch axes of the state."""
        gain = _Gain(self.policy.single, self.policy.states)
        return dataclasses.replace(self.policy, single=gain)(x, t=t, **parameters)

    def to_control(self, **naming: Any) -> Any:
        """The policy as a static ``control.NonlinearIOSystem``, to interconnect with a plant.

        Its inputs are ``x[0]``, ``x[1]``, … and then any parameters by name, and its outputs are
        ``u[0]``, …. It is in discrete time if there is a sample time. Keywords such as ``inputs``
        and ``name`` are passed on to python-control.
        """
        return to_control(self.policy, self.sample_time, **naming)

    @property
    def sample_time(self) -> float | None:
        """The time for which the policy was designed to hold each action, if any."""
        sampling = self.method.plan.sampling
        return None if sampling is None else float(sampling.time)

    @property
    def regret(self) -> Array:
        """What rivals gain over the policy, as a share of the mean cost above the best.

        From logs it is measured on their model. It is NaN for a recipe and for a model-free
        answer, where no rival is run.
        """
        return self.verdict.regret

    __repr__ = Answer.__repr__


class Evaluation(Answer):
    """The value of one policy, with the method's own function of it. See `Answer` for the rest."""

    functions: dict[str, StateFunction]

    __repr__ = Answer.__repr__

    @property
    def advantage(self) -> StateFunction:
        """IAPI's ``advantage(x, u)``, equation (37)."""
        return self._own("advantage", "IAPI")

    @property
    def q(self) -> StateFunction:
        """IQPI's ``q(x, u)``, equation (44)."""
        return self._own("q", "IQPI")

    @property
    def c(self) -> StateFunction:
        """ICPI's ``c(x)``, equation (51)."""
        return self._own("c", "ICPI")

    def _own(self, name: str, owner: str) -> StateFunction:
        if name not in self.functions:
            raise AttributeError(
                f"{self.method.name} does not learn {name}. Evaluate with {owner}()."
            )
        return self.functions[name]
