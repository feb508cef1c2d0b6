"""The logs as a fit sees them, and how its misses on them are scored."""

import dataclasses

import jax
import numpy as np

from ipijax.logs.timing import Actions
from ipijax.models.equations import Equations
from ipijax.models.segments import Segments
from ipijax.models.shooting import Normal, Stretch, normal_equations

# In deviations of the state: a miss that is only rounding.
_ROUNDING = 1e-6
# A model's miss changes sign about so many times along a segment whose start is fitted.
_SWINGS = 3
# The free weights are padded to the first count, or to a multiple of the second.
_FEW_WEIGHTS, _MANY = 48, 128


@dataclasses.dataclass
class Record:
    """Segments of the logs, with their actions and their scales.

    Attributes:
        sizes: The deviation of each state.
        noise: That of its sensor's noise, as a share of it.
        parts: The steps of simulation for each logged one.
    """

    segments: Segments
    actions: Actions
    sizes: np.ndarray
    noise: np.ndarray
    parts: int

    def typical(self, squares: np.ndarray) -> np.ndarray:
        """Each state's mean square miss in a segment that is neither at rest nor an outlier."""
        return np.quantile(squares[self.segments.rows > 0], 0.6, axis=0) + _ROUNDING**2

    def beyond_noise(self, squares: np.ndarray) -> np.ndarray:
        """The part of the typical mean square that white sensor noise does not explain."""
        # The noise is itself an estimate, and so is the miss.
        chance = 1.2 + 10 / np.sqrt(self.segments.rows.sum())
        return np.maximum(self.typical(squares) - chance * self.noise**2, 0)

    def correlated_rows(self, squares: np.ndarray) -> float:
        """How many rows count as one. Unlike noise, a model's own miss persists along a segment."""
        rows = np.median(self.segments.rows[self.segments.rows > 0]) / _SWINGS
        return float(np.mean(1 + rows * self.beyond_noise(squares) / self.typical(squares)))

    def losses(self, squares: np.ndarray, typical: np.ndarray | None = None) -> np.ndarray:
        """For each block, less twice the log-likelihood of its misses."""
        typical = self.typical(squares) if typical is None else typical
        return 2 * np.einsum("bs,bsn->b", self.segments.rows, np.log(squares + typical))

    def linearised(
        self,
        equations: Equations,
        free: np.ndarray,
        start: np.ndarray,
        typical: np.ndarray,
        blocks: np.ndarray | None = None,
    ) -> Normal:
        """At the equations' weights, or at each block's own, which are near them."""
        index, dt, x = self.segments
        delay, half = float(equations.delay), np.mean(dt[dt > 0]) / 2
        u, early, late = (self.actions.acting(index, delay + h) for h in (0, -half, half))
        stretches = Stretch(dt, x, u, (late - early) * equations.time_scale / 2 / half, start)
        blocks = np.tile(equations.weights.flat(), (len(dt), 1)) if blocks is None else blocks
        # Few shapes make few programs.
        count = len(free)
        padded = _FEW_WEIGHTS if count <= _FEW_WEIGHTS else -(-count // _MANY) * _MANY
        inputs = blocks, np.resize(np.append(free, 0), padded), stretches, self.sizes, typical
        found = jax.device_get(normal_equations(equations, *inputs, parts=self.parts))
        return found._replace(
            curvature=found.curvature[:, :count, :count],
            slope=found.slope[:, :count],
            follows=found.follows[..., :count],
        )
