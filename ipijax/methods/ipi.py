"""On-policy integral policy iteration: algorithms 1a and 1b."""

import jax
import numpy as np

from ipijax.critics.rows import Rows
from ipijax.flow.window import Window
from ipijax.interfaces.method import Method
from ipijax.problem.plant import Plant
from ipijax.tracing.compiler import total
from ipijax.tracing.types import (
    Policy,
)


class IPI(Method):
    """v(X₀) = ∫ γᵗ R dt + γ^Δt v(X_Δt) along the policy's own paths, equation (21).

    It improves by (26), which needs the coupling but not the drift. With ``Polynomials(2)`` on a
    linear-quadratic problem this is algorithm 1b. See `Settings` for the settings.
    """

    def row(self, window: Window, policy: Policy, plant: Plant) -> Rows:
        rate, ends = plant.discount_rate, np.array([0, len(window.t) - 1])
        rewards = jax.vmap(plant.reward)(window.x, window.u)
        weights = window.difference(rate)[ends, None]
        return Rows(window.x[ends], weights, total(window.integral(rate) * rewards))
