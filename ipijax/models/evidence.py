"""The logs of a plant, and the model that they give."""

import dataclasses
from typing import Self

import jax
import numpy as np
import scipy
from jaxtyping import PyTree

from ipijax.logs.freedom import LEAST_FREE, Measured
from ipijax.logs.scales import Scales, spread, thinned
from ipijax.logs.steps import Steps, near
from ipijax.logs.target import find_target
from ipijax.models.choice import choose, misses
from ipijax.models.ensemble import ensemble
from ipijax.models.equations import Equations
from ipijax.models.model import Model
from ipijax.models.segments import FEWEST_STEPS, cleaned
from ipijax.models.selection import known_rates
from ipijax.problem.plant import Plant
from ipijax.problem.problem import with_numbers
from ipijax.search.progress import Progress
from ipijax.tracing.arrays import scatter
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import Array, Scalar
from ipijax.verdict.result import Code

#: The most weights of an affine model, or numbers in ``args``. Time goes as their square.
MOST_WEIGHTS = 600

# A plant rests at an undiscounted goal unless its speed there is over so many deviations of the
# ensemble, and over this share of its typical speed.
_DEVIATIONS, _SLOW, _ROUNDING = 4, 0.02, 1e-14
_PROBES = 64
# So many steps near the box are enough for a model of it.
_AMPLE = 1000


@dataclasses.dataclass
class Evidence(Measured):
    """The logs of a plant, ready to be modelled."""

    plant: Plant

    @classmethod
    def of(cls, plant: Plant, steps: Steps) -> Self:
        plant, close = jax.device_get(plant), near(steps, plant.states)
        # Where most of the logs lie elsewhere, a fit would take those in the box for outliers.
        steps = close if _AMPLE <= len(close.dt) < len(steps.dt) / 2 else steps
        return cls(
            cleaned(steps, plant.states, Scales.of(steps, plant.states)), plant.states, plant
        )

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
        excited = self.freedom.share >= LEAST_FREE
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
            excitation=np.array(self.freedom.share),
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
            along = scipy.optimize.least_squares(
                lambda z: np.append(speeds(z)[0], 1e-3 * z), along
            ).x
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
