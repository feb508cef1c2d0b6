"""The value of a linear loop with a quadratic reward, as a matrix."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ipijax.critics.critic import Critic, Fitting, Use
from ipijax.tracing.types import Array, Matrix, State


class Quadratic(Critic):
    """z'Mz, where z is 1 followed by the state in half-widths from the domain's centre.

    It holds what ``Polynomials(2)`` does, but is fitted in n³ operations and not n⁶.
    """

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

    def init(self, outputs: int) -> Matrix:
        return np.zeros((self.domain.size + 1,) * 2)

    def apply(self, weights: Matrix, x: State) -> Float[Array, " 1"]:
        z = jnp.append(1.0, self.domain.normalise(x))
        return (z @ weights @ z)[None]

    def slope(self, weights: Matrix, x: State) -> State:
        z = jnp.append(1.0, self.domain.normalise(x))
        return 2 * (weights @ z)[1:] / self.domain.radius
