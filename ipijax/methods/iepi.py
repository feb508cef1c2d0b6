"""Integral explorized policy iteration: algorithms 4a and 4b."""

import jax

from ipijax.critics.rows import Rows
from ipijax.flow.window import Window
from ipijax.interfaces.method import OffPolicy
from ipijax.problem.plant import Plant
from ipijax.tracing.compiler import total
from ipijax.tracing.types import (
    Policy,
)


class IEPI(OffPolicy):
    """Equation (50), with Z = R(x, π) − ∇v·(f_c(x, U) − f_c(x, π)).

    The correction makes up for following the behaviour and not the policy. It needs the coupling
    but not the drift; for affine dynamics it is algorithm 4b's. See `Settings` and `OffPolicy` for
    the settings.
    """

    def row(self, window: Window, policy: Policy, plant: Plant) -> Rows:
        rate, coupling = plant.discount_rate, jax.vmap(plant.coupling)
        integral, target = window.integral(rate), jax.vmap(policy)(window.x)
        return Rows(
            points=window.x,
            weights=window.difference(rate)[:, None],
            directions=integral[:, None]
            * (coupling(window.x, window.u) - coupling(window.x, target)),
            target=total(integral * jax.vmap(plant.reward)(window.x, target)),
        )
