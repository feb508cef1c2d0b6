"""The verdict on a controller from logs, by its closed loops with an ensemble of models."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from ipijax.logs.excitation import coverage
from ipijax.logs.steps import Steps
from ipijax.models.model import Model
from ipijax.models.trials import Runs, Trials, regulator_of
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import numbers
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.function import StateFunction
from ipijax.tracing.types import Action, Array, Policy, Scalar, States
from ipijax.verdict.judge import Simulated
from ipijax.verdict.result import Code, Verdict

# A member loses a start if at the end its state strays so many half-widths more than any designed
# path's, or its reward falls short of theirs by this share of a start's, or if it goes so many
# times as far.
_RESTLESS, _STUCK, _RUNS_AWAY = 0.05, 0.25, 5.0
# The members' mean costs may differ by this share, as a standard deviation.
_MOST_DISAGREEMENT = 0.2
# Shares of the delay and the lags to look ahead by. The last two mainly lower the gain.
_LEADS = (0.0, 0.5, 1.0, 2.0, 4.0)
# Logs that span less of some axis of the box are the likely cause of a disagreement.
_SPANNED = 0.5
# Only if the members agree on ẋ to this share is a model with no solution blamed on the problem.
_WELL_KNOWN = 0.1


class Outcome(NamedTuple):
    """How a policy fares in closed loop.

    Attributes:
        holds: Whether it holds every start on the model, with its delay and lags.
        losing: The share of the members that lose it some start.
        returns: From each start, for each member.
    """

    holds: bool
    losing: float
    returns: Array

    @property
    def mean_return(self) -> float:
        return float(np.nan_to_num(self.returns.mean(), nan=-np.inf))

    @property
    def cost(self) -> float:
        """The mean cost above the best start."""
        return float(self.returns.mean(0).max() - self.returns.mean() + 1e-300)

    @property
    def disagreement(self) -> float:
        """The deviation of the members' mean returns, as a share of that."""
        return float(self.returns.mean(1).std() / self.cost)

    @property
    def agreed(self) -> bool:
        return self.holds and self.losing == 0 and self.disagreement <= _MOST_DISAGREEMENT


class Tried(NamedTuple):
    """The controller for the real loop, its outcome, and the rms error of its value."""

    policy: Policy
    value: StateFunction
    lead: Array
    outcome: Outcome
    error: float


class EnsembleVerdict(Verdict):
    """The evidence on an answer from a model of the logs.

    Attributes:
        designed: The verdict on the model alone, with no delay or lag.
        losing: The share of the ensemble's members that lose some start.
        disagreement: The deviation of their mean returns, as a share of the mean cost.
        excitation, delay, lag: The model's.
        coverage: The share of the box that the logs pass near.
        logged: The range of the logged states.
        lead: For each state, the time by which the policy looks ahead.
    """

    designed: Simulated
    losing: Scalar
    disagreement: Scalar
    excitation: Scalar
    delay: Scalar
    lag: Array
    coverage: Scalar
    logged: Box
    lead: Array

    @property
    def rest(self) -> Array:
        return self.designed.rest

    def lines(self, domain: Box) -> list[tuple[str, str]]:
        logged = f"{numbers(self.logged.low)} to {numbers(self.logged.high)}"
        lines = [("coverage", f"the logs span {logged}, and visit {self.coverage:.0%} of the box")]
        if not np.isnan(self.losing):
            agreed = f"all hold every start; mean costs differ by {self.disagreement:.1%}"
            lost = f"{self.losing:.0%} of the models that fit the logs lose some start"
            lines += [("ensemble", lost if self.losing else f"of the models that fit, {agreed}")]
        lead = f"by {numbers(self.lead)}, which does best against the delay and the lags"
        shown = ("regret", "beaten", "closed loop", "rest")
        designed = [(a, f"on the model, {b}") for a, b in self.designed.lines(domain) if a in shown]
        return lines + [("anticipates", lead)] * bool(self.lead.any()) + designed


@dataclasses.dataclass
class Ensemble:
    """Judges policies against the loop that was designed on the model."""

    trials: Trials

    def __post_init__(self) -> None:
        trials = self.trials
        self._late = trials.model.is_late
        # With no lead it is the designed policy, in the form whose program the others share.
        self._plain = trials.anticipating(0.0) if self._late else trials.loop.policy
        self._runs = trials.run(self._plain)
        self._designed = Runs._make(part[0] for part in self._runs)
        first = _rewards(trials.loop.plant, trials.starts, regulator_of(trials.loop).action)
        self._shortfall = np.mean(np.abs(np.nan_to_num(np.asarray(first) - self._designed.last)))

    def outcome(self, policy: Policy) -> Outcome:
        runs = self._runs if policy is self._plain else self.trials.run(policy)
        designed = self._designed
        held = runs.moving <= designed.moving.max() + _RESTLESS
        held &= runs.last >= designed.last.min() - _STUCK * self._shortfall
        held &= runs.farthest <= _RUNS_AWAY * designed.farthest.max()
        return Outcome(bool(held[1].all()), 1 - held[2:].all(1).mean(), runs.returns[2:])

    def best(self, value: StateFunction, error: float) -> Tried:
        """The designed policy with the lead that does best, given its value and its error."""
        policy, lead = self.trials.loop.policy, 0 * self.trials.model.lag
        best, tried, claimed = self.outcome(self._plain), self._plain, self._designed.returns
        for share in _LEADS[1:] * self._late:
            other = self.trials.anticipating(share)
            outcome = self.outcome(other)
            # A lead makes the policy dearer to run, so it must gain something.
            gains = outcome.mean_return > best.mean_return + 1e-3 * best.cost
            if (outcome.holds, -outcome.losing, gains) > (best.holds, -best.losing, False):
                policy, tried, lead, best = other, other, np.asarray(other.lead), outcome
            elif best.agreed:
                break
        if self._late and best.holds:
            value = dataclasses.replace(value, single=self.trials.corrected(tried, value.single))
            claimed, error = np.asarray(value(self.trials.starts)), 0.0
        misses = (best.returns - claimed) / (np.ptp(best.returns.mean(0)) + 1e-300)
        error = np.nan_to_num(np.sqrt(error**2 + np.mean(misses**2)), nan=np.inf, posinf=np.inf)
        return Tried(policy, value, lead, best, float(error))


def weigh(
    model: Model,
    designed: Simulated,
    tried: Tried | None,
    steps: Steps,
    box: Box,
    tolerance: Scalar,
) -> EnsembleVerdict:
    """Nothing was tried if the model alone has no usable policy."""
    n, logged = box.size, model.full.coordinates.logged
    low, high = logged.low[:n], logged.high[:n]
    turns = np.array(box.periodic) & (high - low >= 2 * box.radius)
    logged = Box(np.where(turns, box.low, low), np.where(turns, box.high, high))
    code, outcome = Code(int(designed.code)), tried and tried.outcome
    spanned = np.minimum(logged.high, box.high) - np.maximum(logged.low, box.low)
    spanned = np.where(box.periodic, high - low, spanned)
    doubt = Code.UNCOVERED if np.any(spanned < 2 * _SPANNED * box.radius) else Code.UNCERTAIN
    if not tried and not model.rate_error < _WELL_KNOWN:
        code = doubt
    if tried and outcome:
        code = Code.SUCCESS if code == Code.INACCURATE else code
        code = code if outcome.agreed and tried.error <= tolerance else doubt
        code = Code.DELAYED if model.is_late and not outcome.holds else code
    return EnsembleVerdict(
        code=np.array(int(code)),
        error=np.array(tried.error if tried else designed.error),
        residual=designed.residual,
        mean_return=np.array(outcome.mean_return if outcome else np.nan),
        regret=designed.regret,
        designed=designed,
        losing=np.array(outcome.losing if outcome else np.nan),
        disagreement=np.array(outcome.disagreement if outcome else np.nan),
        excitation=model.excitation,
        delay=np.array(model.delay),
        lag=model.lag,
        coverage=np.array(coverage(steps, box, 1)),
        logged=logged,
        lead=tried.lead if tried else np.zeros(n),
    )


@compiled_with(light=True)
def _rewards(plant: Plant, states: States, action: Action) -> Array:
    return jax.vmap(plant.reward, (0, None))(states, action)
