"""The test bench: common starts, from which every controller for a problem is simulated alike."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import corners, scatter
from ..flow.paths import MOST_STEPS, SEGMENT_ENDS, Paths, follow
from ..problem.box import Box
from ..problem.goal import Units
from ..problem.plant import Plant

#: The accuracy of simulation that suffices unless the value is nearly exact.
ROUGH = 1e-5

_STARTS, _RECIPE_STARTS, _MOST_CORNERS = 256, 64, 16
# The implicit solver is of third order, and more digits than this would take it too many steps.
_FINEST_IF_STIFF = 1e-7
# Paths count as going somewhere while the discount leaves this much weight on them.
_RELEVANT = 0.02


class Bench(eqx.Module):
    """A plant with its scales. See `ipijax.methods.plan.Plan` for those.

    Attributes:
        count: How many starts are spread over the box. Its corners follow them.
    """

    plant: Plant
    usual: Box
    units: Units
    slow_time: Any
    stiff: bool = eqx.field(static=True)
    two_speed: bool = eqx.field(static=True)
    count: int = eqx.field(static=True)

    @classmethod
    def of(cls, plant: Plant, scales: Any, recipe: bool = False) -> Self:
        """The bench for the scales of a plan or of a survey."""
        count = _RECIPE_STARTS if recipe else _STARTS
        times = scales.slow_time, scales.stiff, scales.two_speed
        return cls(plant, scales.usual, scales.units, *times, count)

    def starts(self, seed: int = 1) -> Array:
        box = self.plant.states
        shares = np.vstack([scatter(self.count, box.size, seed), corners(box.size, _MOST_CORNERS)])
        return box.at(shares)

    def follow(
        self,
        policy: Callable[[Array], Array],
        starts: Array | None = None,
        accuracy: float = ROUGH,
        least_scale: Any = None,
        most_steps: int = MOST_STEPS,
    ) -> Paths:
        """Closed-loop paths, by default from the common starts."""
        accuracy = max(accuracy, _FINEST_IF_STIFF * self.stiff)
        starts = self.starts() if starts is None else starts
        least = np.zeros(()) if least_scale is None else least_scale
        time = self.units.time
        return follow(
            self.plant,
            policy,
            starts,
            time,
            np.array(accuracy),
            least,
            np.array(most_steps),
            self.stiff,
        )

    def relevant(self, paths: Paths) -> Any:
        """Which of the paths' states matter to the value in the box."""
        decay = self.plant.discount_rate * self.units.time * np.append(0.0, SEGMENT_ENDS)
        return (paths.weights > 0) & (decay < -np.log(_RELEVANT))[:, None]

    def mean(self, values: Array) -> Array:
        """The mean over the box of something that is known at the common starts."""
        return (np if isinstance(values, np.ndarray) else jnp).mean(values[: self.count])
