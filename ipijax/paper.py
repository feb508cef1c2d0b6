"""The settings of the paper's pendulum study, appendix D."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import PyTree

from ipijax.critics import Gaussians
from ipijax.methods import IAPI, ICPI, IEPI, IPI, IQPI, Method
from ipijax.tracing.types import (
    Array,
)

NAMES = ("ipi", "iapi", "iqpi", "iepi", "icpi")

_ACTOR_STEPS = 100
# eps_root keeps the derivative of Adam's square root finite where a gradient is zero.
_ADAM = optax.adam(
    lambda step: 0.15 * (1 + jnp.cos(jnp.pi * (step + 1.0) / _ACTOR_STEPS)), eps_root=1e-30
)


def method(name: str) -> Method:
    """Appendix D's settings for ``"ipi"``, ``"iapi"``, ``"iqpi"``, ``"iepi"`` or ``"icpi"``.

    The paper gives no ridge; 1e-12 is used. The actor is trained by 100 steps of Adam; for the
    paper's own optimiser use ``method(name).replace(optimizer=rud())``.
    """
    key = str(name).lower()
    if key not in NAMES:
        raise ValueError(f"There is no method {name!r}. Choose one of {', '.join(NAMES)}.")
    settings: dict[str, Any] = {
        "basis": Gaussians(13, precision=np.array([1.0, 0.5]), seamless=False),
        "window": 0.01,
        "steps": 10,
        "quadrature": "trapezoid",
        "ridge": 1e-12,
        "time_scale": 1.0,
        "recipe": True,
    }
    actor: dict[str, Any] = {
        "action_basis": Gaussians(13, precision=np.ones(())),
        "anchors": (50, 50),
        "optimizer": _ADAM,
        "actor_steps": _ACTOR_STEPS,
    }
    return {
        "ipi": IPI(samples=(17, 17), **settings),
        "iepi": IEPI(samples=(17, 17), **settings),
        "icpi": ICPI(samples=(17, 17, 2), **settings),
        "iapi": IAPI(samples=(17, 17, 17), **settings, **actor),
        "iqpi": IQPI(samples=(25, 31, 25), beta=np.ones(()), **settings, **actor),
    }[key]


class _RudState(NamedTuple):
    step: Array
    velocity: PyTree
    stopped: Array


def rud(
    rate: float = 1e-3, warm_steps: int = 30, tolerance: float = 0.01
) -> optax.GradientTransformation:
    """Regularised update descent, algorithm D.1, as an optax optimiser.

    Step j moves by v ← λⱼv − ηⱼ·gradient, where ηⱼ = rate / max(j − warm_steps, 1) and
    λⱼ = 0.999 (1 − ηⱼ/rate). It stops moving once ‖v‖ is below the tolerance.
    """

    def init(parameters: PyTree) -> _RudState:
        return _RudState(jnp.array(0), jax.tree.map(jnp.zeros_like, parameters), jnp.array(False))

    def update(gradient: PyTree, state: Any, parameters: PyTree = None) -> tuple[Any, _RudState]:
        share = 1 / jnp.maximum(state.step + 1.0 - warm_steps, 1)
        velocity = jax.tree.map(
            lambda v, g: jnp.where(state.stopped, 0, 0.999 * (1 - share) * v - rate * share * g),
            state.velocity,
            gradient,
        )
        stopped = optax.tree.norm(velocity, squared=True) < tolerance**2
        return velocity, _RudState(state.step + 1, velocity, stopped)

    return optax.GradientTransformation(init, update)  # type: ignore[arg-type]
