"""The verdict on an answer from logs. It uses no model, and simulates nothing."""

import dataclasses

import equinox as eqx
import numpy as np

from ipijax.logs.actions import is_confined
from ipijax.logs.evidence import Probes, Residuals, deviation
from ipijax.logs.excitation import coverage, reach
from ipijax.logs.levels import is_quadratic
from ipijax.logs.planning import Setup, plan_of
from ipijax.logs.target import Target
from ipijax.logs.timing import Timing, described
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import numbers
from ipijax.tracing.types import (
    Flag,
    Scalar,
)
from ipijax.verdict.result import Code, Verdict

# Below this share of the reward, a residual is quadrature error and no richer basis helps.
_NEGLIGIBLE = 1e-3
# With more of the reward unexplained, the fit says more about its errors than about the plant.
_MOST_MISFIT = 0.4
# A gain with this standard error is within LQR's gain margin of a half by over two deviations.
_MOST_UNCERTAINTY = 0.2
# Under pure feedback, noise and the plant's curvature leave about this share of the action free.
_LEAST_FREE = 0.05
# A local basis must see several actions at each place.
_VISITS = 3
# Shares of the residual's variance that terms in the action, or in the state, do not explain by
# chance.
_BENT, _CURVED = 0.4, 0.3
# The shares of the box that a local basis and a polynomial need visited. Any fit needs the logs to
# span the first share of each axis if it is exact, and the second if not.
_LOCAL_COVER, _SMOOTH_COVER, _EXACT_REACH, _REACH = 0.9, 0.5, 0.05, 0.3
# As a share of the time scale. The gain is off by up to about as much.
_MOST_DELAY = 0.05


class LogVerdict(Verdict):
    """The evidence on an answer from logs.

    Attributes:
        misfit: The part of the residual that white sensor noise does not explain.
        exact: Whether that part is too small to tell from zero.
        bent: Whether it follows the action in a way that an affine plant's cannot.
        distant: Whether it comes from fitting steps far from the box with too poor a basis.
        curve: The share of the residual's variance that low powers of the state explain.
        excitation: The least share of an action's variance that the state does not explain.
        coverage: The share of the box that the logs pass near.
        uncertainty: The policy's standard error over the box, as a share of its spread.
        delay: How much later than logged the actions act, if that is clear, and otherwise zero.
        lag: Likewise the time constant of a sensor or an actuator.
    """

    misfit: Scalar
    exact: Flag
    bent: Flag
    distant: Flag
    curve: Scalar
    excitation: Scalar
    coverage: Scalar
    uncertainty: Scalar
    delay: Scalar = eqx.field(default_factory=lambda: np.zeros(()))
    lag: Scalar = eqx.field(default_factory=lambda: np.zeros(()))

    def lines(self, domain: Box) -> list[tuple[str, str]]:
        beyond = "none of it" if self.exact else f"{float(self.misfit):.2g}"
        region = f"{numbers(domain.low)} to {numbers(domain.high)}"
        late = bool(self.delay or self.lag)
        return [
            (
                "residual",
                f"{float(self.residual):.2g} of the reward's spread on held-out windows, "
                f"{beyond} beyond sensor noise",
            ),
            ("excitation", f"{float(self.excitation):.1%} of the action is free of the state"),
            (
                "coverage",
                f"the logs visit {float(self.coverage):.0%} of the box; fitted on {region}",
            ),
            ("policy", f"uncertain by {float(self.uncertainty):.2g} of its spread (jackknife)"),
            *[("timing", f"{described(self.delay, self.lag)}, which biases the gain")] * late,
        ]


def judge(
    plant: Plant,
    setup: Setup,
    target: Target,
    evidence: tuple[Residuals, Probes],
    settled: bool,
    tolerance: float,
) -> LogVerdict:
    """Weigh the evidence. Where several faults hold, the one nearest the cause is reported."""
    (residuals, probes), method, moved = evidence, setup.method, setup.excitation
    basis, values = method.basis, probes.values
    misfit = np.sqrt(np.maximum(residuals.total**2 - residuals.noise**2, 0))
    chance = 1.15 + 6 / np.sqrt(residuals.windows + 1e-300)
    exact = residuals.fitted <= max(_NEGLIGIBLE, chance * residuals.noise) and misfit < 0.1
    reweighted = setup.trust.min() < 1
    exact &= not reweighted
    # The jackknife holds the weights fixed, though they too would change with the data.
    doubt = 1.5 if reweighted else 1.0
    bent = method.model_free and not exact and residuals.bend > _BENT and misfit < 0.7

    # A share of the reward that goes unexplained moves the value by up to twice that share of
    # its spread, and so does the trapezoid rule's error.
    quadrature = np.mean(setup.steps.dt**2) / float(method.time_scale) ** 2 / 12
    bias = 2 * (misfit + quadrature) * np.std(values[0])
    span = max(np.ptp(values[0]), 1e-7 * np.abs(values[0]).max(), 1e-300)
    error = np.sqrt(np.mean((doubt * deviation(values)) ** 2) + bias**2) / span
    uncertainty = doubt * _uncertainty(probes.actions, method.plan.action_range)
    covered = coverage(setup.steps, plant.states, 1)
    if basis.local:
        uncovered = coverage(setup.steps, plant.states, _VISITS) < _LOCAL_COVER
    else:
        uncovered = reach(setup.steps, plant.states) < (_EXACT_REACH if exact else _REACH)
        uncovered |= covered < _SMOOTH_COVER and not exact and not is_quadratic(basis)
    copied = method.model_free and moved.free < _LEAST_FREE and (basis.local or not exact)
    # Steps far from the box say nothing about it unless the basis fits them too.
    distant = (
        plan_of(method).everywhere and not exact and misfit > 0.02 and residuals.curve > _CURVED
    )

    faults = [
        (not moved.states, Code.TOO_LITTLE_DATA),
        (not moved.actions, Code.UNEXCITED),
        (uncovered, Code.UNCOVERED),
        (not moved.determined, Code.TOO_LITTLE_DATA),
        (copied or _held_back(plant, setup, probes), Code.UNEXCITED),
        (not np.isfinite([error, uncertainty]).all(), Code.NUMERICAL),
        (bent and method.needs_affine and misfit > 0.05, Code.NOT_AFFINE),
        (not settled, Code.UNSETTLED),
        (uncertainty > _MOST_UNCERTAINTY * (1 + basis.local), Code.UNCERTAIN),
        (_inadmissible(plant, setup, target, probes, bias), Code.INFINITE_COST),
        (misfit > _MOST_MISFIT and tolerance < np.inf, Code.UNEXPLAINED),
        (distant, Code.UNEXPLAINED),
        (error > tolerance, Code.UNEXPLAINED if bias > 0.7 * error * span else Code.UNCERTAIN),
    ]
    code = next((code for held, code in faults if held), Code.SUCCESS)
    fields = (
        error,
        residuals.total,
        np.nan,
        np.nan,
        misfit,
        exact,
        bent,
        distant,
        residuals.curve,
        moved.free,
        covered,
        uncertainty,
    )
    return LogVerdict(np.array(int(code)), *map(np.array, fields))


def with_timing(verdict: LogVerdict, timing: Timing, time_scale: float) -> LogVerdict:
    """The verdict with a clear delay and lag, and failed by them unless the data is poor."""
    delay, lag = timing.delay * timing.clear, timing.lag * timing.clear
    poor = int(verdict.code) in (Code.TOO_LITTLE_DATA, Code.UNEXCITED, Code.UNCOVERED)
    late = abs(delay + lag) > _MOST_DELAY * time_scale and not poor
    code = np.array(int(Code.DELAYED if late else verdict.code))
    return dataclasses.replace(verdict, code=code, delay=np.array(delay), lag=np.array(lag))


def _uncertainty(actions: np.ndarray, action_range: Box) -> float:
    """In units of the logged actions. A policy that hardly acts is not judged against itself."""
    scaled = actions / action_range.radius
    size = np.mean(np.linalg.norm(scaled[0] - scaled[0].mean(0), axis=1))
    return float(np.mean(np.linalg.norm(deviation(scaled), axis=1)) / max(size, 0.02))


def _held_back(plant: Plant, setup: Setup, probes: Probes) -> bool:
    """Whether the policy would take actions beyond those that its critic knows of."""
    if not is_confined(setup.method):
        return False
    action_range, limits, u = setup.method.plan.action_range, plant.actions, probes.actions[0]
    below = (u == action_range.low) & (action_range.low > limits.low)
    above = (u == action_range.high) & (action_range.high < limits.high)
    return bool(np.mean((below | above).any(axis=1)) > 0.05)


def _inadmissible(plant: Plant, setup: Setup, target: Target, probes: Probes, bias: float) -> bool:
    """Whether the value breaks a bound that every true return obeys.

    The Bellman equation of an unstable loop has solutions too, but they are not its return: along
    the unstable direction they promise more than the reward's peak can pay.
    """
    rate, values = float(plant.discount_rate), probes.values
    if not np.isfinite(probes.curvatures).all():
        return False
    if (
        rate == 0
        and abs(probes.resting) > (1e-6 if target.isolated else 1e-2) * target.units.reward
    ):
        return bool(target.goal.found)
    ceiling = target.peak / rate if rate else 0.0 if target.concave else np.inf
    slack = 3 * (deviation(values) + bias) + 1e-6 * np.ptp(values[0])
    if np.mean(values[0] > ceiling + slack) > 0.02:
        return True
    if not target.concave or (rate and not is_quadratic(setup.method.basis)):
        return False
    if setup.method.basis.local or any(plant.states.periodic):
        return False
    bends, directions = np.linalg.eigh(probes.curvatures[0])
    along = directions[:, -1] @ probes.curvatures @ directions[:, -1]
    return bool(bends[-1] > deviation(along) + 1e-6 * np.abs(bends).max())
