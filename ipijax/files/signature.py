"""What a written function takes. Its program reads the state, the parameters and the time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ipijax.tracing.ranges import Ranges


class Signature(NamedTuple):
    """The arguments after the state."""

    horizon: float | None = None
    ranges: Ranges | None = None

    @staticmethod
    def of(solution: Any) -> "Signature":
        horizon, ranges = (getattr(solution.policy, name, None) for name in ("horizon", "ranges"))
        return Signature(None if horizon is None else float(horizon), jax.device_get(ranges))

    @property
    def timed(self) -> bool:
        return self.horizon is not None

    @property
    def names(self) -> tuple[str, ...]:
        return () if self.ranges is None else self.ranges.names

    @property
    def extras(self) -> int:
        return len(self.names) + self.timed

    def ends(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The corners of all that the program reads, given those of the state."""
        if self.ranges is not None:
            low, high = np.append(low, self.ranges.low), np.append(high, self.ranges.high)
        if self.horizon is not None:
            low, high = np.append(low, 0), np.append(high, self.horizon)
        return low, high

    def joined(self, function: Callable[..., jax.Array]) -> Callable[[jax.Array], jax.Array]:
        """A user's form of a function, as one of all that the program reads."""
        keywords = self.names + ("t",) * self.timed

        def call(z: jax.Array) -> jax.Array:
            n = len(z) - self.extras
            return function(z[:n], **{name: z[n + k] for k, name in enumerate(keywords)})

        return call
