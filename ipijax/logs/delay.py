"""Whether the logged actions act when their rows say that they do.

A delay biases the learned effect of an action while leaving only small Bellman residuals, so it is
looked for directly: the state's motion is regressed on the actions, shifted by a range of lags.
"""

from typing import NamedTuple

import numpy as np

from ipijax.logs.actions import action_terms, logged_range
from ipijax.logs.scales import Scales, embedded, powers, thinned
from ipijax.logs.sliding import slide
from ipijax.logs.steps import Steps, wrapped
from ipijax.problem.box import Box

_MOST_WINDOWS = 1500
# A lag is believed if it leaves at most this share of some state's unexplained variance.
_CLEAR = 0.5


class Delay(NamedTuple):
    """How much later than logged the actions act; zero unless a shift is clearly better.

    Attributes:
        time: In the logs' unit of time.
        share: Its size over the time scale of the quickest state.
    """

    time: float = 0.0
    share: float = 0.0


def find_delay(steps: Steps, box: Box, scales: Scales) -> Delay:
    """Try lags of up to twice the time scale, in either direction."""
    scale = scales.times.min()
    interval, bounds = float(np.mean(steps.dt)), steps.bounds
    tapers = slide(steps, scale).matrix()
    tapers = tapers[thinned(tapers.shape[0], _MOST_WINDOWS)]
    touched = np.unique(tapers.indices)
    tapers, x, dt = tapers[:, touched], steps.x[touched], steps.dt[touched, None]
    change = wrapped(x[:, 1] - x[:, 0], box)
    middle, moves, action_range = x[:, 0] + change / 2, tapers @ change, logged_range(steps)
    z = embedded(middle, box)
    drift = tapers @ (dt * np.hstack([z, powers(z)]))
    run = np.searchsorted(bounds, touched, "right")

    def unexplained(lag: int) -> np.ndarray:
        u = steps.u[np.clip(touched - lag, bounds[run - 1], bounds[run] - 1)].mean(1)
        terms = np.hstack([drift, tapers @ (dt * action_terms(middle, u, box, action_range)[0])])
        if len(terms) < 1.5 * terms.shape[1]:
            return np.ones(box.size)
        left = moves - terms @ np.linalg.lstsq(terms, moves, rcond=1e-10)[0]
        # A state that is explained to within quadrature error says nothing more.
        return np.sum(left**2 + 1e-6 * moves**2, axis=0) + 1e-300

    sizes = np.unique(np.geomspace(1, max(2 * scale / interval, 1), 12).round().astype(int))
    tried = {lag: unexplained(lag) for lag in [0, *sizes, *-sizes]}

    def best() -> int:
        return min(tried, key=lambda lag: np.log(tried[lag]).sum())

    nearby = np.unique(np.round(best() * np.linspace(0.7, 1.4, 15)).astype(int))
    tried |= {lag: unexplained(lag) for lag in nearby if lag not in tried}
    if np.min(tried[best()] / tried[0]) > _CLEAR:
        return Delay()
    return Delay(best() * interval, float(abs(best()) * interval / scale))
