"""Where the value is known before any fit: the boundary condition (15).

A linear critic meets it as `Boundary.rows`, a network by its form, and a grid starts from its
level.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.critics.rows import Rows
from ipijax.problem.goal import Goal
from ipijax.problem.plant import Plant
from ipijax.tracing.types import Action, Array, Flag, Matrix, Scalar, State

# In half-widths. A central difference over this is true to about eight digits.
_DIFFERENCE = 1e-4


class Boundary(NamedTuple):
    """The value at the goal.

    Attributes:
        level: The value of resting there.
        fixes_level: Whether the Bellman equation leaves a constant open, which the level supplies.
        fixes_slope: Whether the value must also be stationary there, in state and action.
        peaks: Whether no state has a greater value.
        curvature: If it is known, P, such that near the goal the value is level − δx'Pδx.
    """

    goal: Goal
    level: Scalar
    fixes_level: Flag
    fixes_slope: Flag
    peaks: Flag
    curvature: Matrix | None = None

    @staticmethod
    def at(goal: Goal, plant: Plant) -> "Boundary":
        """What an undiscounted run demands, unless it ends, which its windows then see."""
        undiscounted = (plant.discount_rate == 0) & (plant.ending is None)
        return Boundary(
            goal, np.zeros(()), undiscounted, undiscounted & goal.found, np.array(False)
        )

    def rows(
        self, readout: Callable[[Action, Action], Array], states: State, actions: Action
    ) -> Rows:
        """The level and then the slopes, over these half-widths. Those not imposed are zero."""
        (state, action, *_), n, m = self.goal, len(states), len(actions)
        level = readout(action, action)
        in_action = jax.jacfwd(readout)(action, action).T * actions[:, None]
        # The slope in the state is a difference, since a row differentiates output 0 alone.
        offsets = _DIFFERENCE * jnp.vstack([jnp.zeros(n), jnp.diag(states), jnp.zeros((m, n))])
        ahead = jnp.vstack([level, jnp.tile(level / (2 * _DIFFERENCE), (n, 1)), in_action])
        behind = -ahead * np.repeat([0.0, 1.0, 0.0], [1, n, m])[:, None]
        applies = jnp.append(self.fixes_level, jnp.full(n + m, self.fixes_slope))
        return Rows(
            points=state[None, None, :] + jnp.stack([offsets, -offsets], axis=1),
            weights=applies[:, None, None] * jnp.stack([ahead, behind], axis=1),
            target=jnp.zeros(1 + n + m),
        )
