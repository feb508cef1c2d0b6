"""For each way of fitting: its fitter, its source of windows, and where those start."""

import abc
import dataclasses
from typing import ClassVar

import numpy as np

from ipijax.critics import Basis, Critic, Grid, Splines
from ipijax.critics.critic import Fitting, Use
from ipijax.fitters.collocation import Collocation, MonotoneCollocation
from ipijax.fitters.descent import ROUNDS, Descent
from ipijax.fitters.least_squares import LeastSquares
from ipijax.fitters.lyapunov import Lyapunov
from ipijax.fitters.regression import FARTHEST, Regression
from ipijax.fitters.sweeps import Sweeps
from ipijax.interfaces.fitter import Fitter
from ipijax.interfaces.method import Method
from ipijax.interfaces.source import Source
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.search.survey import Survey
from ipijax.search.training import for_optimised_windows, sized
from ipijax.sources.expansion import Expansion
from ipijax.sources.followed import OnPolicy
from ipijax.sources.look_ahead import LookAhead
from ipijax.sources.optimised import Optimised, rows_in_window
from ipijax.tracing.arrays import Points, lattice, points_in, scatter

#: The rounds in which a network first learns from optimised windows.
FIRST_ROUNDS = 280

_DESCENT_RATE, _REGRESSION_RATE = 6e-3, 1e-2
_DESCENT_SAMPLES, _OPTIMISED_WINDOWS = 2048, 384
# The least rounds on a first grid, and sweeps in each. A better choice spreads by one window in a
# round and a value by one in a sweep, so both counts grow with the nodes on an axis. With
# few axes sweeps cost next to nothing, and nodes are closest.
_GRID_ROUNDS, _SWEEPS = 60, 40

Counts = int | tuple[int, ...]


class Scheme(abc.ABC):
    """What the planner and the search need to know of a way of fitting."""

    source: ClassVar[Source] = OnPolicy()
    #: The most rounds, unless the fitter has a schedule.
    rounds: ClassVar[int] = 60
    #: If set, windows are cut short to move at most this many half-widths.
    stride: ClassVar[float | None] = None
    #: Whether the critic itself says where windows start.
    at_knots: ClassVar[bool] = False
    #: Whether a coarse attempt must first show where paths go.
    scouts: ClassVar[bool] = False
    #: Whether its samples go where paths go, so that its domain is known only afterwards.
    roams: ClassVar[bool] = False
    #: Whether rounds are so cheap that a slow continuation is worth trying.
    patient: ClassVar[bool] = False
    #: The way to try next if the iteration wanders.
    steadier: ClassVar[Fitting | None] = None

    @abc.abstractmethod
    def fitter(self, method: Method, scales: Survey) -> Fitter: ...

    def adapt(self, plant: Plant, method: Method, scales: Survey, optimise: bool) -> Method:
        """The method with whatever its critic and its windows need beforehand."""
        return method

    def samples(self, critic: Critic, unknowns: int) -> int:
        """How many starts suffice, given the unknowns for each window from one."""
        return critic.count

    def starts(self, critic: Critic, counts: Counts) -> Points:
        return points_in(critic.domain.low, critic.domain.high, counts)

    def domain(self, critic: Critic) -> Box:
        """Where the fit may be used."""
        return critic.domain


class _LeastSquares(Scheme):
    rounds, stride, patient = 150, 0.1, True

    def fitter(self, method: Method, scales: Survey) -> Fitter:
        critic: Basis = method.basis
        return LeastSquares(critic.ridge if method.ridge is None else method.ridge)

    def samples(self, critic: Critic, unknowns: int) -> int:
        return max(256, 4 * critic.count, 6 * unknowns)


class _Lyapunov(Scheme):
    source = Expansion()

    def adapt(self, plant: Plant, method: Method, scales: Survey, optimise: bool) -> Method:
        if plant.targeted:
            raise ValueError("A Quadratic cannot serve a target. Leave the basis to the solver.")
        critic = dataclasses.replace(method.basis, timed=plant.timed)
        return dataclasses.replace(method, basis=critic)

    def fitter(self, method: Method, scales: Survey) -> Fitter:
        return Lyapunov()

    def samples(self, critic: Critic, unknowns: int) -> int:
        return 64  # They only show whether the value still moves.


class _Collocation(Scheme):
    at_knots = True
    steadier: ClassVar[Fitting | None] = Fitting.MONOTONE_COLLOCATION

    def fitter(self, method: Method, scales: Survey) -> Fitter:
        return Collocation()

    def starts(self, critic: Splines | Grid, counts: Counts) -> Points:  # type: ignore[override]
        return Points(lattice(critic.knots))


class _MonotoneCollocation(_Collocation):
    source, steadier = OnPolicy(held=True), None

    def fitter(self, method: Method, scales: Survey) -> Fitter:
        return MonotoneCollocation()


class _Sweeps(_Collocation):
    source, steadier, scouts = LookAhead(), None, True

    def fitter(self, method: Method, scales: Survey) -> Fitter:
        nodes, axes = max(method.basis.shape), len(method.basis.shape)
        rounds, sweeps = max(_GRID_ROUNDS, 3 * nodes // 4), max(2 * nodes // 4**axes, _SWEEPS)
        return Sweeps(np.array(rounds), np.array(sweeps), scales.level)


class _Descent(Scheme):
    source: ClassVar[Source] = OnPolicy(held=True)
    roams = True

    def adapt(self, plant: Plant, method: Method, scales: Survey, optimise: bool) -> Method:
        critic = sized(method.basis, plant, scales, optimise, method.leads_with_value)
        return dataclasses.replace(method, basis=critic)

    def fitter(self, method: Method, scales: Survey) -> Fitter:
        return Descent(np.array(_DESCENT_RATE), np.array(method.basis.training[0] or ROUNDS))

    def samples(self, critic: Critic, unknowns: int) -> int:
        return _DESCENT_SAMPLES


class _Regression(_Descent):
    source = Optimised()

    def adapt(self, plant: Plant, method: Method, scales: Survey, optimise: bool) -> Method:
        return for_optimised_windows(plant, super().adapt(plant, method, scales, optimise), scales)

    def fitter(self, method: Method, scales: Survey) -> Fitter:
        rows = int(np.prod(method.samples or _OPTIMISED_WINDOWS)) * rows_in_window(method.steps)
        rounds = np.array(method.basis.training[0] or FIRST_ROUNDS)
        return Regression(np.array(_REGRESSION_RATE), rounds, (rows, scales.action_range.size))

    def samples(self, critic: Critic, unknowns: int) -> int:
        return _OPTIMISED_WINDOWS

    def starts(self, critic: Critic, counts: Counts) -> Points:
        """The policy is first lost at corners, which even draws all but never come near."""
        box = critic.domain
        return Points(box.at(np.round(scatter(int(np.prod(counts)), box.size))))

    def domain(self, critic: Critic) -> Box:
        box = critic.domain
        reach = box.radius * np.where(box.periodic, 0, FARTHEST - 1)
        return Box(box.low - reach, box.high + reach, box.periodic)


SCHEMES: dict[Fitting, Scheme] = {
    Fitting.LEAST_SQUARES: _LeastSquares(),
    Fitting.LYAPUNOV: _Lyapunov(),
    Fitting.COLLOCATION: _Collocation(),
    Fitting.MONOTONE_COLLOCATION: _MonotoneCollocation(),
    Fitting.SWEEPS: _Sweeps(),
    Fitting.DESCENT: _Descent(),
    Fitting.REGRESSION: _Regression(),
}


def use_of(method: Method, solving: bool) -> Use:
    """What a method's critic may rely on, in a search for the best policy or otherwise."""
    free = method.on_policy and method.samples is None and method.ridge is None
    return Use(own_samples=free, optimising=method.on_policy and solving)


def scheme_of(critic: Critic, method: Method, scales: Survey) -> Scheme:
    """The way that the critic asks for. There is a regulator only in a solve."""
    return SCHEMES[critic.default_fitter(use_of(method, scales.regulator is not None))]
