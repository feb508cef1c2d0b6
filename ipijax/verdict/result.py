"""Result codes, and what each tells the user."""

import abc
import enum
from typing import Any

import equinox as eqx
import numpy as np

from ipijax.problem.box import Box
from ipijax.tracing.checks import is_traced
from ipijax.tracing.types import (
    Count,
    Scalar,
)


class Code(enum.IntEnum):
    """Why a solve ended as it did."""

    SUCCESS = 0
    MALFORMED = enum.auto()
    DYNAMICS_NOT_FINITE = enum.auto()
    REWARD_NOT_FINITE = enum.auto()
    NOT_AFFINE = enum.auto()
    UNBOUNDED = enum.auto()
    ESCAPES = enum.auto()
    INFINITE_COST = enum.auto()
    NUMERICAL = enum.auto()
    UNDEFINED = enum.auto()
    UNDECIDED = enum.auto()
    INACCURATE = enum.auto()
    TOO_LITTLE_DATA = enum.auto()
    UNEXCITED = enum.auto()
    UNCOVERED = enum.auto()
    UNSETTLED = enum.auto()
    UNCERTAIN = enum.auto()
    UNEXPLAINED = enum.auto()
    DELAYED = enum.auto()
    RUNAWAY = enum.auto()
    WRONG_REST = enum.auto()
    SUBOPTIMAL = enum.auto()
    CONDITION_NOT_FINITE = enum.auto()
    INFEASIBLE = enum.auto()
    UNSAFE = enum.auto()
    UNREACHED = enum.auto()


MESSAGES = {
    Code.SUCCESS: "The policy is admissible, no rival does much better, and the value is true.",
    Code.MALFORMED: (
        "The problem is malformed: a box is empty, the discount rate is negative, or a penalty's "
        "weight is not positive."
    ),
    Code.DYNAMICS_NOT_FINITE: (
        "The dynamics return NaN or infinity inside the boxes. Mend the function, or shrink the "
        "states or actions Box to where it is defined."
    ),
    Code.REWARD_NOT_FINITE: (
        "The reward returns NaN or infinity inside the boxes. Mend the function, or shrink the "
        "states or actions Box to where it is defined."
    ),
    Code.NOT_AFFINE: (
        "ICPI needs dynamics that are affine in the action, equation (27), and these are not. "
        "Use IPI, IEPI, IAPI or IQPI."
    ),
    Code.UNBOUNDED: (
        "The return is unbounded: it has no upper bound, so there is no optimum. Check the "
        "reward's sign (it is maximised, so negate a cost), limit the actions, or raise the "
        "discount rate."
    ),
    Code.ESCAPES: (
        "The policy is not admissible: from some start in the box the state escapes to infinity "
        "in finite time. If it is the solver's, no rival held that start either, so the actions "
        "may be too weak: widen their limits, or leave that start out of the states Box."
    ),
    Code.INFINITE_COST: (
        "The policy is not admissible: from some start in the box its cost is infinite, since the "
        "discounted reward does not die away. If it is the solver's, no rival held that start "
        "either. Without a discount the reward must be zero at a state where the plant can rest: "
        "shift the reward or give a discount rate. If the state runs away, widen the action "
        "limits or leave that start out of the states Box."
    ),
    Code.NUMERICAL: (
        "The fit is not finite: a window met NaN or overflowed, or the equations are singular. "
        "Check the functions and the policy near the box, shorten the window or raise the ridge."
    ),
    Code.UNDEFINED: (
        "The policy is not admissible: its paths reach states where the dynamics, the reward or "
        "the policy return NaN. If it is the solver's, no rival kept clear of them either. Define "
        "the functions there, widen the action limits, or leave that start out of the states Box."
    ),
    Code.UNDECIDED: (
        "The closed loop's return did not converge within the simulation's budget, so the policy "
        "is not known to be admissible. Raise the discount rate, or for a stiff plant set "
        'integrator="rodas3".'
    ),
    Code.INACCURATE: (
        "The error is above the tolerance: the basis is too poor for this value function, though "
        "the policy may serve. Give a richer basis or leave the choice to the solver, raise the "
        "budget, or accept more error with tolerance=."
    ),
    Code.TOO_LITTLE_DATA: (
        "The data is too little to determine the answer: the logs are too short for the basis, or "
        "do not excite every direction of the state beyond its noise. Record more episodes, from "
        "varied starts and with a larger random input."
    ),
    Code.UNEXCITED: (
        "The data does not excite the plant enough: the logged actions are constant, too narrow or "
        "a function of the state, as under pure feedback, so the effect of other actions is "
        "unknown. Record again with an independent random signal (dither) added to every action, "
        "large enough to move the state well beyond its noise."
    ),
    Code.UNCOVERED: (
        "The data does not cover the states Box, so part of the policy would be a guess. Record "
        "more episodes that start all over the box, or shrink the box to where the logs are."
    ),
    Code.UNSETTLED: (
        "The iteration did not converge on this data, so no policy is known to be admissible. "
        "Record more or with a larger random input, check the reward's sign (it is maximised), "
        "give a stabilising initial_policy or raise the discount rate."
    ),
    Code.UNCERTAIN: (
        "The data leaves the answer uncertain: it changes too much when a part of the logs is left "
        "out. Record more episodes, with a larger random input to excite the plant or with less "
        "sensor noise, or shrink the states Box to where the logs are."
    ),
    Code.UNEXPLAINED: (
        "Held-out data breaks the fit by far more than sensor noise explains. A state or "
        "an input may be missing from the logs, delayed or sampled too slowly: record it. If not, "
        "the basis is too poor: record more, raise the budget or shrink the states Box. Without a "
        "discount, the plant must also be able to rest where the reward is zero."
    ),
    Code.DELAYED: (
        "The actions reach the logged state later or earlier than their rows say; see "
        "verdict.delay and verdict.lag. If the columns are out of step, move the actions down by "
        "the delay over the sampling interval, in rows. If the plant itself is late, name no "
        "method, so that a model allows for it. If that fails too, raise the cost of the actions "
        "to slow the loop, or log the lagging part as a further state."
    ),
    Code.RUNAWAY: (
        "The solver failed, and its policy is not admissible or not safe: the state runs away, "
        "never settles or meets NaN, from starts that a rival holds. The problem is not at fault. "
        "Leave the basis to the solver, raise the budget or the time limit, or give a stabilising "
        "initial_policy."
    ),
    Code.WRONG_REST: (
        "The policy comes to rest in the wrong place: from there a rival goes on and earns "
        "clearly more. Leave the basis to the solver, raise the budget, or widen the states Box "
        "to hold the better place."
    ),
    Code.SUBOPTIMAL: (
        "The policy is admissible but not the best: rivals gain more than the allowed regret over "
        "it, across the box or near where it rests. It may still serve; the report says by how "
        "much it loses. Leave the basis to the solver, or raise the budget or the time limit."
    ),
    Code.CONDITION_NOT_FINITE: (
        "The constraints, the target or the terminal reward return NaN or infinity inside the "
        "states Box. Mend the function, or shrink the Box to where it is defined."
    ),
    Code.INFEASIBLE: (
        "No start is feasible: from every one that was tried, the policy breaks a constraint. "
        "Check their signs (each must stay at or above zero), widen the action limits, or move the "
        "states Box to where they can be kept."
    ),
    Code.UNSAFE: (
        "The solver failed: a path breaks a constraint from a start that feasible accepts. Leave "
        "the basis to the solver, or raise the budget."
    ),
    Code.UNREACHED: (
        "The target is not reached: no state near the box lies in it, no path arrives, or without "
        "a discount some path never does. Check its sign (it must be positive outside, and zero or "
        "less inside), enlarge it, widen the action limits, or leave that start out of the Box."
    ),
}


class Result(eqx.Module):
    """A code with a message. It compares equal to its `Code`."""

    code: Count

    @property
    def name(self) -> str:
        return Code(int(self.code)).name

    @property
    def message(self) -> str:
        return MESSAGES[Code(int(self.code))]

    def __eq__(self, other: object) -> Any:
        return self.code == (other.code if isinstance(other, Result) else other)

    def __hash__(self) -> int:
        return hash(int(self.code))

    def __int__(self) -> int:
        return int(self.code)

    def __repr__(self) -> str:
        if is_traced(self):
            return f"Result({self.code})"
        if np.ndim(self.code):
            return f"Result({np.array([code.name for code in Code])[np.asarray(self.code)]})"
        return f"{self.name}: {self.message}"


class Verdict(eqx.Module):
    """The evidence on an answer, whether from simulation or from held-out logs.

    Attributes:
        code: The outcome.
        error: The estimated rms error of the value, as a share of its range over the box.
        residual: The rms Bellman residual where nothing was fitted, as a share of the reward.
        mean_return: The mean closed-loop return from the box, or NaN if nothing was simulated.
        regret: What rivals gain over the policy, as a share of the mean cost above the best, or NaN
            if none was run.
    """

    code: Count
    error: Scalar
    residual: Scalar
    mean_return: Scalar
    regret: Scalar

    @abc.abstractmethod
    def lines(self, domain: Box) -> list[tuple[str, str]]:
        """The evidence in words."""


class SolveError(RuntimeError):
    """A solve or an evaluation failed. ``solution`` is what ``throw=False`` would have returned."""

    def __init__(self, message: str, solution: Any = None):
        super().__init__(message)
        self.solution = solution
