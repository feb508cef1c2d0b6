"""Models that the logs cannot tell from the fitted one."""

import numpy as np

from ipijax.models.equations import TIMING
from ipijax.models.fit import EXPECTED, Fit
from ipijax.models.quadratic import Quadratic

_MEMBERS = 16
# How far each kind of weight may be from its fit where the logs are silent. The network stands for
# whatever they have not ruled out. Given numbers stay near, since other weights vary for them.
_DOUBTED = EXPECTED | {"numbers": 0.05, "terms": 3, "widths": 0.3, "outer": 0.1}
_DOUBTED |= {"delay": 0.3, "lag": 0.3}
# A delay or a lag trades against the plant's poles along a curve, which one step cannot follow for
# more than this share of the time scale.
_STRAIGHT = 0.05


def ensemble(fit: Fit) -> np.ndarray:
    """The members' weights, one a row.

    A sparse model is too sure of itself, so each member also has the affine terms, a delay and the
    network's output layer. It is refitted by a Gauss–Newton step to a random mix of the blocks, and
    to the logs with fresh noise. The two together err on the wide side.
    """
    equations, like, generator = fit.equations, fit.equations.weights, np.random.default_rng(0)
    # What a known coupling says of the actions is not in doubt.
    unknown = any(factor.kind == "u" for term in equations.terms for factor in term)
    outer = (np.arange(like.outer.shape[1])[:, None] == 0) | unknown
    own = np.isin(np.arange(len(fit.weights)), fit.free) & (like.filled(inner=1) == 0)
    varied = own | (like.filled(terms=equations.affine, outer=outer, delay=unknown, reach=1) > 0)
    alike = fit.record.correlated_rows(fit.held_out)
    timing = like.filled(**TIMING) > 0
    members = _drawn(fit, varied, alike, _MEMBERS // 2, generator)
    for member in members:
        if np.abs(member - fit.weights)[timing].max() > _STRAIGHT:
            retimed = equations.with_weights(np.where(timing, member, fit.weights))
            refit = Fit.begun(fit.record, retimed, own & ~timing).converged()
            member[:] = _drawn(refit, varied & ~timing, alike, 1, generator)[0]
    return members


def _drawn(
    fit: Fit, varied: np.ndarray, alike: float, pairs: int, generator: np.random.Generator
) -> np.ndarray:
    """Pairs of members, on opposite sides of the fit. So many rows count as one."""
    record, free = fit.record, np.flatnonzero(varied)
    typical = record.typical(fit.normal.squares)
    near = record.linearised(fit.equations, free, fit.normal.start, typical)
    precision = fit.equations.weights.filled(**_DOUBTED)[free] ** -2
    loss = Quadratic(near.curvature / alike, near.slope / alike, precision, np.zeros(len(free)))
    replicas, (variances, directions) = loss.replicas(), np.linalg.eigh(loss.inverse())
    spread = np.vstack([replicas - replicas.mean(0), (directions * variances.clip(0) ** 0.5).T])
    moves = generator.normal(size=(pairs, len(spread))) @ spread
    members = np.tile(fit.weights, (2 * pairs, 1))
    members[:, free] += loss.step() + np.vstack([moves, -moves])
    return members
