"""The value of a linear loop with a quadratic reward, as a matrix."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ipijax.critics.critic import Critic, Fitting, Use
from ipijax.critics.grid import entry
from ipijax.tracing.types import Array, Matrix, State

# Linear interpolation over these is true to 1e-4 for horizons of a hundred time constants.
_INTERVALS = 1024


class Quadratic(Critic):
    """z'Mz, where z is 1 followed by the state in half-widths from the domain's centre.

    It holds what ``Polynomials(2)`` does, but is fitted in n³ operations and not n⁶.

    Attributes:
        timed: Whether the last state is the time to go, on which M then depends.
    """

    timed: bool = eqx.field(static=True, default=False, kw_only=True, repr=False)

    accuracy: ClassVar[float] = 1e-8
    extrapolates: ClassVar[bool] = True

    @property
    def polynomial_degree(self) -> float:
        return 2

    def default_fitter(self, use: Use) -> Fitting:
        if not use.own_samples:
            raise ValueError(
                "A Quadratic is fitted by IPI, with no samples or ridge. Use Polynomials(2), which "
                "holds the same functions."
            )
        return Fitting.LYAPUNOV

    @property
    def times(self) -> Array:
        """The times to go at which M is held. It changes fastest just before the end."""
        return self.domain.high[-1] * np.linspace(0, 1, _INTERVALS + 1) ** 3

    def init(self, outputs: int) -> Array:
        n = self.domain.size
        return np.zeros((_INTERVALS + 1, n, n) if self.timed else (n + 1, n + 1))

    def apply(self, weights: Array, x: State) -> Float[Array, " 1"]:
        z, matrix = self._at(weights, x)
        return (z @ matrix @ z)[None]

    def slope(self, weights: Array, x: State) -> State:
        if self.timed:
            return super().slope(weights, x)
        z, matrix = self._at(weights, x)
        return 2 * (matrix @ z)[1:] / self.domain.radius

    def _at(self, weights: Array, x: State) -> tuple[Array, Matrix]:
        z = jnp.append(1.0, self.domain.normalise(x))
        if not self.timed:
            return z, weights
        share = x[-1] / self.domain.high[-1]
        k = jnp.clip(
            jnp.floor(_INTERVALS * jnp.cbrt(jax.lax.stop_gradient(share))), 0, _INTERVALS - 1
        )
        part = (share * _INTERVALS**3 - k**3) / (3 * k * (k + 1) + 1)
        before, after = (entry(weights, k.astype(jnp.int32) + side) for side in (0, 1))
        return z[:-1], before + part * (after - before)
