"""An identified model, and the logs from which it comes."""

import dataclasses
import functools
from typing import Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree
from scipy import optimize

from ipijax.logs.excitation import LEAST_FREE, free_share
from ipijax.logs.scales import Scales, spread, thinned
from ipijax.logs.steps import Steps, near
from ipijax.logs.target import find_target
from ipijax.logs.timing import described
from ipijax.models.choice import choose, misses
from ipijax.models.ensemble import ensemble
from ipijax.models.equations import Equations
from ipijax.models.segments import FEWEST_STEPS, cleaned
from ipijax.models.selection import known_rates
from ipijax.models.text import written
from ipijax.problem.plant import Plant
from ipijax.problem.problem import Problem, labels_of, real_arrays, with_numbers
from ipijax.search.progress import Progress
from ipijax.tracing.arrays import numbers, scatter
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import Array, Scalar
from ipijax.verdict.result import Code

#: The most weights of an affine model, or numbers in ``args``. Time goes as their square.
MOST_WEIGHTS = 600

# A model that misses held-out logs by this share of a state's deviation can judge nothing.
_MOST_MISFIT = 0.15
# A plant rests at an undiscounted goal unless its speed there is over so many deviations of the
# ensemble, and over this share of its typical speed.
_DEVIATIONS, _SLOW, _ROUNDING = 4, 0.02, 1e-14
_PROBES = 64
# So many steps near the box are enough for a model of it.
_AMPLE = 1000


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


@dataclasses.dataclass
class Evidence:
    """The logs of a plant, ready to be modelled."""

    plant: Plant
    steps: Steps

    @classmethod
    def of(cls, plant: Plant, steps: Steps) -> Self:
        plant, close = jax.device_get(plant), near(steps, plant.states)
        # Where most of the logs lie elsewhere, a fit would take those in the box for outliers.
        steps = close if _AMPLE <= len(close.dt) < len(steps.dt) / 2 else steps
        return cls(plant, cleaned(steps, plant.states, Scales.of(steps, plant.states)))

    @functools.cached_property
    def scales(self) -> Scales:
        return Scales.of(self.steps, self.plant.states)

    @functools.cached_property
    def excitation(self) -> float:
        return free_share(self.steps, self.plant.states, self.scales.times.min())

    @property
    def is_defined(self) -> bool:
        """Whether the plant's own dynamics are finite at most of the logged points."""
        some = np.resize(thinned(len(self.steps.dt), _PROBES), _PROBES)
        rates = known_rates(self.plant, self.steps.x[some, 0], self.steps.u[some, 0])
        return bool(np.isfinite(rates).all(axis=1).mean() > 0.5)

    @property
    def weights(self) -> int:
        """Those of the smallest model."""
        n, m, given = self.plant.states.size, self.plant.actions.size, self.plant.dynamics
        return max(n * (n + m + 1), 0 if given is None else len(self.plant.numbers))

    def model(self, args: PyTree, given_only: bool, progress: Progress) -> Model | Code:
        """The best model, or why the logs give none."""
        plant, steps, scales = self.plant, self.steps, self.scales
        if len(steps.dt) < FEWEST_STEPS:
            return Code.TOO_LITTLE_DATA
        excited = self.excitation >= LEAST_FREE
        if not excited and (plant.coupling is None or plant.dynamics is not None):
            return Code.UNEXCITED
        if np.any(spread(steps, plant.states) <= 2 * scales.noise):
            return Code.TOO_LITTLE_DATA
        found = choose(plant, steps, scales, excited, given_only, progress)
        if found is None:
            return Code.TOO_LITTLE_DATA
        fit, record = found.fit, found.fit.record
        full, members, given = fit.equations, ensemble(fit), found.kind == "given"
        if plant.discount_rate == 0 and not given:
            full, members = self._resting(full, members)
        return Model(
            dynamics=full.trimmed(),
            kind=found.kind,
            args=with_numbers(args, np.asarray(full.changes)) if given else None,
            errors=misses(fit) * record.sizes,
            noise=scales.noise,
            error=np.array(misses(fit).max()),
            misfits={kind: np.array(miss) for kind, miss in found.misfits.items()},
            duration=np.array(np.median(record.segments.dt.sum(2)[record.segments.rows > 0])),
            excitation=np.array(self.excitation),
            full=full,
            members=members,
            doubts=fit.errors(),
            **self._errors(full, members),  # type: ignore[arg-type]
        )

    def _errors(self, equations: Equations, members: Array) -> dict[str, Scalar]:
        """The model's ``coupling_error`` along the logs, and its ``rate_error`` over the box."""
        rows = np.random.default_rng(0).integers(len(self.steps.dt), size=(2, _PROBES))
        box, weights = self.plant.states, np.vstack([equations.weights.flat(), members])
        logged, (first, second) = self.steps.x[rows[0], 0], self.steps.u[rows, 0]

        def rates(x: Array, u: Array) -> np.ndarray:
            return np.asarray(_rates(equations, weights, np.hstack([x, u]))) / equations.speeds

        def error(found: np.ndarray) -> Scalar:
            with np.errstate(all="ignore"):
                return np.array(
                    np.sqrt(np.mean((found[1:] - found[0]) ** 2) / np.mean(found[0] ** 2))
                )

        return {
            "coupling_error": error(rates(logged, first) - rates(logged, second)),
            "rate_error": error(rates(box.at(scatter(_PROBES, box.size)), first)),
        }

    def _resting(self, equations: Equations, members: np.ndarray) -> tuple[Equations, np.ndarray]:
        """Without a discount the plant must rest where the reward peaks, which no fit quite does.

        If the logs allow it, each model's constants are moved so that it does.
        """
        target = find_target(dataclasses.replace(self.plant, dynamics=None), self.steps)
        like, peak = equations.weights, np.concatenate(target.goal[:2])
        weights = np.vstack([like.flat(), members])

        def speeds(along: np.ndarray, weights: np.ndarray = weights) -> np.ndarray:
            points = np.tile(peak + target.ridge @ along, (_PROBES, 1))
            return np.asarray(_rates(equations, weights, points))[:, 0] / equations.speeds

        along = np.zeros(target.ridge.shape[1])
        if not target.goal.found or not np.isfinite(speeds(along)).all():
            return equations, members
        if len(along):
            along = optimize.least_squares(lambda z: np.append(speeds(z)[0], 1e-3 * z), along).x
        found = speeds(along)
        if np.any(np.abs(found[0]) > np.maximum(_DEVIATIONS * found[1:].std(0), _SLOW)):
            return equations, members
        constants = like.filled(terms=np.array([not term for term in equations.terms]))
        slopes = speeds(along, weights + constants) - found
        weights[:, constants > 0] -= np.where(np.abs(found) > _ROUNDING, found / slopes, 0)
        return equations.with_weights(weights[0]), weights[1:]


@compiled_with(light=True)
def _rates(equations: Equations, weights: Array, points: Array) -> Array:
    """For each row of weights, at each state and action."""
    x, u = points[:, : len(equations.speeds)], points[:, len(equations.speeds) :]
    return jax.vmap(lambda own: jax.vmap(equations.with_weights(own))(x, u))(weights)
