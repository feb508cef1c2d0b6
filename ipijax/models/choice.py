"""From logs to the model that best predicts the parts of them that it was not fitted to."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from ipijax.logs.scales import Scales, spread, thinned
from ipijax.logs.steps import Steps
from ipijax.logs.timing import Actions, Timing, find_timing
from ipijax.models.equations import TIMING, Equations
from ipijax.models.fit import EXPECTED, Fit
from ipijax.models.motion import Motion, guessed_numbers, trained
from ipijax.models.record import Record
from ipijax.models.segments import cut
from ipijax.models.selection import Guesses, guesses
from ipijax.models.terms import is_affine
from ipijax.problem.plant import Plant
from ipijax.search.progress import Progress
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import Array

#: A miss beyond the noise that no controller would notice, as a share of the states' deviation.
NEGLIGIBLE = 0.003

# A segment lasts a few times as long as the slowest state takes to move, unless an unstable plant
# would magnify an error in its start by more than e to the second number.
_TIME_SCALES, _MOST_GROWTH = 3.0, 3.0
# Samples to simulate: more would sharpen the weights beyond what a controller can feel.
_MOST_SAMPLES, _ROWS_FOR_A_TERM = 40_000, 200
_MOST_PARTS = 8
_UNSEEN = slice(1, None, 2)


class Choice(NamedTuple):
    """The chosen fit and its kind, and the held-out misfit of each kind that was tried."""

    fit: Fit
    kind: str
    misfits: dict[str, float]


def misses(fit: Fit) -> np.ndarray:
    """Each state's typical rms miss in held-out simulation, as a share of its deviation."""
    return np.sqrt(fit.record.typical(fit.held_out))


def misfit(fit: Fit) -> float:
    """The greatest such miss, less what sensor noise explains."""
    return float(np.sqrt(fit.record.beyond_noise(fit.held_out).max()))


def choose(
    plant: Plant, steps: Steps, scales: Scales, excited: bool, given_only: bool, progress: Progress
) -> Choice | None:
    """Try richer models until one explains the logs. There is none if they are too short.

    Unless the actions are excited, no delay or lag can be told from the drift, so none is fitted.
    """
    timing = find_timing(steps, plant.states, scales) if excited else Timing()
    coupled = plant if plant.dynamics is None and plant.coupling is not None else None
    first = guesses(steps, plant.states, scales, timing, coupled)
    record = _record(steps, plant, scales, timing, first.equations.with_weights(first.sparse))
    if record is None:
        return None
    fits: dict[str, Fit] = {}
    best = ""
    motion = Motion.of(steps, plant.states, timing, scales.times.min() / 2)
    tried = _learned(record, first, motion, TIMING if excited else {})
    if plant.dynamics is not None:
        tried = itertools.chain([("given", _given(plant, record, first, motion))], tried)
    for kind, fit in tried:
        fits[kind] = fit
        progress.stage(f"the {kind} model misses held-out logs by {misfit(fit):.2g} beyond noise")
        if kind == "network":
            best = _best({name: fits[name] for name in (best, kind)}, _UNSEEN)
        else:
            best = _best(fits)
        # A sparse model may explain as much as an affine one, with fewer weights.
        if given_only or (misfit(fits[best]) < NEGLIGIBLE and kind != "affine") or progress.round():
            break
    if best == "sparse" and not fits[best].complexity[0]:  # It only has fewer affine terms.
        best, fits["affine"] = "affine", fits.pop("sparse")
    return Choice(fits[best], best, {name: misfit(fit) for name, fit in fits.items()})


def _learned(
    record: Record, first: Guesses, motion: Motion, timing: dict[str, int]
) -> Iterator[tuple[str, Fit]]:
    blank = first.equations
    like, affine = blank.weights, blank.affine
    fit = Fit.begun(record, blank.with_weights(first.affine), like.filled(terms=affine, **timing))
    yield "affine", _simplified(fit, np.array([not term for term in blank.terms]))

    sparse = like.like(first.sparse)
    rubbing = [
        f.axis
        for k in np.flatnonzero(sparse.terms.any(0))
        for f in blank.terms[k]
        if f.kind == "sign"
    ]
    free = like.filled(
        terms=(sparse.terms != 0) | affine,
        divisors=sparse.divisors != 0,
        widths=np.isin(np.arange(len(like.widths)), rubbing),
        **timing,
    )
    fit = Fit.begun(record, blank.with_weights(first.sparse), free)
    yield "sparse", _simplified(fit, ~affine, True)

    if len((seen := motion.avoiding(record.segments.steps[_UNSEEN])).steps):
        outer = (np.arange(like.outer.shape[1])[:, None] == 0) | (blank.known is None)
        terms = (sparse.terms != 0) | affine
        # A step cannot take a block out of the first layer, so that never sees the odd blocks.
        expected = like.filled(terms=terms, outer=outer, inner=1) * like.filled(**EXPECTED)
        network = trained(blank.with_weights(first.affine), seen, expected)
        free = like.filled(terms=terms, outer=outer, **timing)
        yield "network", Fit.begun(record, network, free).converged().pruned(terms=~affine)


def _given(plant: Plant, record: Record, first: Guesses, motion: Motion) -> Fit:
    """The user's dynamics, with their numbers fitted."""
    blank = first.equations
    affine, late = tuple(filter(is_affine, blank.terms)), blank.weights.like(first.affine)
    equations = Equations.blank(blank.coordinates, affine, plant, blank.speeds, blank.time_scale)
    like = equations.weights
    equations = equations.with_weights(like.filled(delay=late.delay, lag=late.lag))
    free = like.filled(numbers=1, **TIMING)
    return _simplified(Fit.begun(record, guessed_numbers(equations, motion), free), False)


def _simplified(begun: Fit, *needless: np.ndarray | bool) -> Fit:
    """The fit without what it does not need, for each of these sets of terms that may be dropped.

    Standard errors mislead where one block alone shows a term, or where a lag nearly equals a pole,
    so held-out simulation has the last word.
    """
    fit = begun.converged()
    options = [fit.pruned(terms=terms, divisors=True) for terms in needless]
    options += [fit.pruned(terms=needless[0], divisors=True, lag=False)]
    named = {str(k): option for k, option in enumerate(options)}
    return named[_best(named)]


def _best(fits: dict[str, Fit], blocks: slice = slice(None)) -> str:
    """The user's, or else the simplest, of those not clearly beaten."""
    losses = {kind: fit.record.losses(fit.held_out)[blocks] for kind, fit in fits.items()}
    least = min(losses.values(), key=np.sum)

    def beaten(kind: str) -> bool:
        gaps = losses[kind] - least
        return bool(gaps.mean() > 2 * gaps.std(ddof=1) / np.sqrt(len(gaps)))

    return min(fits, key=lambda kind: (beaten(kind), kind != "given", fits[kind].complexity))


def _record(
    steps: Steps, plant: Plant, scales: Scales, timing: Timing, guess: Equations
) -> Record | None:
    some = np.resize(thinned(len(steps.dt), 256), 256)
    slopes = np.asarray(_slopes(guess, steps.x[some, 0], steps.u[some, 0]))
    poles = np.linalg.eigvals(np.nan_to_num(slopes))
    growth = max(np.quantile(poles.real.max(1), 0.9), 1e-300)
    duration = min(_TIME_SCALES * scales.times.max(), _MOST_GROWTH / growth)
    n, m = plant.states.size, plant.actions.size
    most = max(_MOST_SAMPLES // n, _ROWS_FOR_A_TERM * (n + m))
    skipped = max(timing.delay, 0) * timing.clear
    segments = cut(steps, max(duration, scales.times.min()), skipped, most)
    if segments is None:
        return None
    sizes = spread(steps, plant.states) + 1e-150
    parts = np.clip(np.abs(poles).max() * segments.dt.max(), 1, _MOST_PARTS)
    return Record(
        segments, Actions(steps), sizes, scales.noise / sizes, 2 ** int(np.log2(parts).round())
    )


@compiled_with(light=True)
def _slopes(equations: Equations, x: Array, u: Array) -> Array:
    return jax.vmap(jax.jacrev(lambda x, u: equations(x, u)))(x, u)
