"""Clipped LQR for a problem, and the regret of any controller."""

import dataclasses

import jax
import numpy as np

from ipijax.api.solve import solve
from ipijax.critics.improvement.regulated import unregulated
from ipijax.problem.plant import Plant
from ipijax.problem.problem import Problem
from ipijax.problem.regulator import Regulator
from ipijax.problem.tracing import trace_policy, trace_problem
from ipijax.search.survey import Survey, survey, with_parts
from ipijax.search.training import with_modes
from ipijax.tracing.arrays import numbers
from ipijax.tracing.checks import is_transformed
from ipijax.tracing.function import StateFunction
from ipijax.tracing.types import (
    Array,
    UserFunction,
)
from ipijax.verdict.bench import Bench
from ipijax.verdict.faults import refuse_faults
from ipijax.verdict.rivals import contest


class LQR(StateFunction):
    """The policy u = action − gain·(x − state), clipped to the action limits.

    Angles are measured from ``state`` the short way round.
    """

    single: Regulator

    @property
    def gain(self) -> Array:
        """K, of shape (m, n), with python-control's sign."""
        return self.single.gain[:, : self.states]

    @property
    def state(self) -> Array:
        """The goal."""
        return self.single.state[: self.states]

    @property
    def action(self) -> Array:
        """The action that holds the plant there."""
        return self.single.action

    __hash__ = StateFunction.__hash__
    __eq__ = StateFunction.__eq__

    def __repr__(self) -> str:
        gain = ", ".join(map(numbers, self.gain))
        return f"LQR(state={numbers(self.state)}, action={numbers(self.action)}, gain=[{gain}])"


def lqr(problem: Problem) -> LQR:
    """Clipped LQR at the problem's goal, which is its best steady state.

    The dynamics are linearised there, and the weights are the second derivatives of the reward, or
    of the Hamiltonian where the goal is a compromise between the state and the action.

    With ``parameters`` the goal and the gain move with them, and with a ``sample_time`` the gain
    is that of the discrete Riccati equation. It knows nothing of constraints, a target or a
    horizon.

    Raises:
        ValueError: The problem has no steady state, or no Riccati gain there.
    """
    if isinstance(problem, Problem):
        problem = dataclasses.replace(
            problem, constraints=None, target=None, horizon=None, terminal_reward=None
        )
    plant, scales = _surveyed(problem, "lqr")
    regulator = scales.regulator
    assert regulator is not None
    if not regulator.steady:
        raise ValueError(
            "No smooth best steady state was found, so there is nothing to linearise about. Either "
            "the reward has a kink there, or no action within the limits holds the plant still. "
            "solve needs no such state."
        )
    if not regulator.exists:
        raise ValueError(
            f"There is no Riccati gain at the goal x = {numbers(regulator.state)}. It needs a "
            "smooth reward that falls with the square of each action, and a linearisation that "
            "can be stabilised. solve needs neither."
        )
    return LQR(regulator, plant.own, ranges=plant.ranges)


def regret(problem: Problem, policy: UserFunction) -> float:
    """What rivals gain over ``policy(x)``, as a share of the mean cost above the best.

    This is the measurement behind ``solution.regret``, with the trajectory optimiser run from all
    256 starts, and the answer of `solve` as one more rival. A regret of 0.1 means that the policy
    costs at least a tenth more than it need. It is infinite if the policy's cost is, from any
    start. Actions are clipped to the limits.
    """
    if policy is None:
        raise TypeError("regret needs a policy: a function from a state to an action.")
    plant, scales = _surveyed(problem, "regret")
    assert scales.regulator is not None
    bench, ours = (
        Bench.of(plant, scales),
        unregulated(trace_policy(policy, plant), scales.regulator),
    )
    paths = bench.follow(ours)
    if not paths.admissible:
        return np.inf
    # An optimiser that starts from a poor policy's paths may never find the swing that pays.
    best = solve(problem, throw=False).policy.single
    lqr_returns, known = (bench.follow(rival).returns for rival in (ours.alone(), best))
    return float(contest(bench, ours, paths, lqr_returns, known, everywhere=True).regret)


def _surveyed(problem: Problem, name: str) -> tuple[Plant, Survey]:
    plant = trace_problem(problem)
    if plant.dynamics is None:
        raise ValueError(f"{name} needs a model, and the problem's dynamics are unknown.")
    if is_transformed(plant):
        raise ValueError(f"{name} needs concrete numbers. Call it outside jit, grad and vmap.")
    plant = with_parts(plant)
    scales = jax.device_get(survey(plant, regulate=True))
    refuse_faults(plant, scales.action_range, False)
    return plant, with_modes(plant, scales)
