"""Actions that take effect late, in a simulation by equal steps."""

import jax
import jax.numpy as jnp

from ipijax.tracing.types import Action, Array, Count, Scalar


def delayed(asked: jax.Array, k: Count, u: Action, late: Scalar) -> tuple[jax.Array, Action]:
    """The ring of past actions with step k's in it, and the one asked so many steps ago.

    Before the first step, the first action is taken to have been asked all along.
    """
    asked, late = asked.at[k % len(asked)].set(u), jnp.maximum(late, 0)

    def past(back: Array) -> Action:
        return asked[jnp.maximum(k - back, 0).astype(int) % len(asked)]

    newer, older = past(jnp.floor(late)), past(jnp.floor(late) + 1)
    return asked, newer + late % 1 * (older - newer)
