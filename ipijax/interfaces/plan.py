"""The choices that the solver makes for a method on a problem."""

from typing import NamedTuple

import equinox as eqx
import numpy as np

from ipijax.interfaces.fitter import Fitter
from ipijax.interfaces.source import Source
from ipijax.problem.barrier import Barrier
from ipijax.problem.box import Box
from ipijax.problem.goal import Goal, Units
from ipijax.problem.modes import Modes
from ipijax.problem.sampling import Sampling
from ipijax.tracing.arrays import Points
from ipijax.tracing.types import (
    Array,
    Count,
    Parameters,
    Scalar,
)


class Weights(NamedTuple):
    """The critic's weights, and the actor's if there is one."""

    critic: Parameters
    actor: Parameters


class Horizon(eqx.Module):
    """A length of time, and the steps in which to simulate it."""

    duration: Scalar
    steps: int = eqx.field(static=True)


class Plan(eqx.Module):
    """With a plan, a method needs no concrete numbers and runs under any transform.

    Attributes:
        domain: Where the critic is fitted: the problem's box, widened for paths that leave it.
        action_range: The finite range of actions that is explored.
        starts: The S states at which windows start.
        anchors: The states at which (40) is imposed and the actor is trained, if not the starts.
        units: Typical sizes of a time, the actions and the reward.
        goal: Where an undiscounted problem comes to rest.
        source: Where the windows come from.
        fitter: What turns the Bellman equations into weights.
        start: Weights to resume from when iterating to convergence.
        continuation: The extra discount rate of the first round; see `ipijax.core.rounds`.
        decay: The share of the continuation that one round keeps, at least, while the value moves.
        rounds: The most rounds to make.
        stiff: Whether closed loops are simulated by an implicit solver.
        slow_time: The time of the slowest motion.
        two_speed: Whether that is so much longer than the fastest that rivals step implicitly.
        horizon: If set, the value looks ahead along the closed loop as far as this says.
        watch: With constraints, how far `feasible` follows it.
        barrier: The cost that keeps policies clear of the constraints.
        extensions: Those of the problem that it was planned for.
        sampling: Its sample time, with the steps that one needs.
        stand_in: The name of the controller that earned more than the fit, and took its place.
        identified: Whether it was planned for a model that was identified from logs.
        cut_short: Whether the time limit ended the search.
        trust: How far from the box to the domain's edge the value holds, as a share of the way.
        handover: If set, the distance from the goal within which LQR acts, in half-widths.
        chosen: The names of the method's settings that the solver filled in.
        stride: If set, on-policy windows are cut short to move at most this many half-widths.
        modes: The coordinates in which paths are optimised.
    """

    domain: Box
    action_range: Box
    starts: Points = eqx.field(repr=False)
    anchors: Points | None = eqx.field(repr=False)
    units: Units
    goal: Goal
    source: Source
    fitter: Fitter
    rounds: Count
    stiff: bool = eqx.field(static=True, default=False)
    start: Weights | None = eqx.field(default=None, repr=False)
    continuation: Scalar = eqx.field(default_factory=lambda: np.zeros(()))
    decay: Scalar = eqx.field(default_factory=lambda: np.array(0.5))
    slow_time: Scalar = eqx.field(default=None)
    two_speed: bool = eqx.field(static=True, default=False)
    horizon: Horizon | None = None
    watch: Horizon | None = None
    barrier: Barrier = eqx.field(default_factory=Barrier, repr=False)
    extensions: tuple[str, ...] = eqx.field(static=True, default=())
    sampling: Sampling | None = None
    stand_in: str | None = eqx.field(static=True, default=None)
    identified: bool = eqx.field(static=True, default=False)
    cut_short: bool = eqx.field(static=True, default=False)
    handover: Scalar | None = None
    trust: Scalar = eqx.field(default_factory=lambda: np.ones(()))
    chosen: tuple[str, ...] = eqx.field(static=True, default=())
    stride: Scalar | None = None
    modes: Modes = eqx.field(default_factory=Modes, repr=False)

    def describe(self, window: Array) -> str:
        """The windows and their fitter, in words."""
        count = len(self.starts.states) * self.source.each
        return f"{count:,} of length {float(window):.3g}, fitted by {type(self.fitter).__name__}"
