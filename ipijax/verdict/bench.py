"""The test bench: common starts, from which every controller for a problem is simulated alike."""

from types import ModuleType
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.flow.paths import MOST_STEPS, SEGMENT_ENDS, Paths, follow
from ipijax.flow.segment import Precision
from ipijax.problem.barrier import Barrier
from ipijax.problem.box import Box
from ipijax.problem.goal import Units
from ipijax.problem.modes import Modes
from ipijax.problem.plant import Plant
from ipijax.problem.track import Track
from ipijax.tracing.arrays import corners, scatter
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Array,
    Policy,
    Scalar,
    States,
)

#: The accuracy of simulation that suffices unless the value is nearly exact.
ROUGH = 1e-5

# A mean over 256 starts is true to a few percent of the returns' spread. A recipe has no tolerance,
# and a large linear loop has no corner in which a fault could hide, so 64 serve those.
_STARTS, _FEW_STARTS, _MOST_CORNERS, _LARGE = 256, 64, 16, 32
# The implicit solver is of third order, and more digits than this would take it too many steps.
_FINEST_IF_STIFF = 1e-7
# A step over a ripple in a table of actions can err by a hundred times its own estimate. So steps
# are held to this share of a back-off, or paths would seem to break constraints that they keep.
_OF_A_BACK_OFF = 4e-4
# Paths count as going somewhere while the discount leaves this much weight on them.
_RELEVANT = 0.02
# In time scales. A shorter hold is as good as none, and is lengthened to this to bound the work.
_SHORTEST_HOLD = 1 / 1024
# The usual budget of steps allows for this many to the slowest time, and grows at most as much.
_USUAL_STEPS = 32


def emphasis(returns: Array, uneven: bool) -> Array:
    """How much each start counts in a comparison of controllers.

    Where a run ends, some starts are doomed to a crash or a missed deadline, and their costs would
    hide any loss from the rest. So with ``uneven`` none weighs more than the median.
    """
    xp: ModuleType = np if isinstance(returns, np.ndarray) else jnp
    if not uneven:
        return xp.ones(len(returns))
    finite = xp.isfinite(returns)
    known = xp.where(finite, returns, xp.min(returns, where=finite, initial=0))
    costs = xp.max(known) - known
    typical = xp.sort(xp.where(finite, costs, np.inf))[finite.sum() // 2]
    typical = xp.minimum(typical, costs.max()) + 0.01 * costs.mean() + 1e-300
    return xp.where(finite, typical / xp.maximum(costs, typical), 1)


@compiled_with(light=True)
def _half_smooth(modes: Modes, shares: States) -> States:
    return jnp.asarray(shares).at[::2].set(jax.vmap(modes.spread)(shares[::2]).clip(0, 1))


class Bench(eqx.Module):
    """A plant with its scales. See `ipijax.interfaces.plan.Plan` for those.

    Attributes:
        count: How many starts are spread over the box. Its corners follow them.
        track: How the goal moves with the parameters, if there are any.
    """

    plant: Plant
    action_range: Box
    units: Units
    slow_time: Scalar
    stiff: bool = eqx.field(static=True)
    two_speed: bool = eqx.field(static=True)
    modes: Modes
    barrier: Barrier
    count: int = eqx.field(static=True)
    track: Track | None

    @classmethod
    def of(cls, plant: Plant, scales: Any, recipe: bool = False) -> Self:
        """The bench for the scales of a plan or of a survey."""
        few = recipe or (plant.linear_quadratic and plant.states.size > _LARGE)
        count = _FEW_STARTS if few else _STARTS
        times = scales.slow_time, scales.stiff, scales.two_speed
        parts: list[Any] = [*times, scales.modes, scales.barrier, count, scales.goal.track]
        return cls(plant, scales.action_range, scales.units, *parts)

    def starts(self, seed: int = 1) -> Array:
        box = self.plant.states
        shares = np.vstack([scatter(self.count, box.size, seed), corners(box.size, _MOST_CORNERS)])
        if self.plant.timed:  # Most runs begin at the beginning.
            shares[: self.count : 2, -1] = 1
        if self.modes.basis is not None:  # Even draws are never the smooth states that cost most.
            return box.at(_half_smooth(self.modes, shares))
        return box.at(shares)

    def follow(
        self,
        policy: Policy,
        starts: Array | None = None,
        accuracy: float = ROUGH,
        least_scale: Scalar | None = None,
        most_steps: int = MOST_STEPS,
    ) -> Paths:
        """Closed-loop paths, by default from the common starts."""
        accuracy = max(accuracy, _FINEST_IF_STIFF * self.stiff)
        starts = self.starts() if starts is None else starts
        least = np.zeros(()) if least_scale is None else least_scale
        precision = Precision(self.units.time, np.array(accuracy), least)
        if self.plant.constraints is not None:
            needed = _OF_A_BACK_OFF * self.barrier.depth * self.barrier.share
            needed = jnp.clip(needed, min(_FINEST_IF_STIFF, accuracy), accuracy)
            precision = precision._replace(accuracy=needed)
        if self.plant.sampling is not None:
            hold = self.plant.held(_SHORTEST_HOLD * self.units.time)
            patience = jnp.clip(self.slow_time / hold / _USUAL_STEPS, 1, _USUAL_STEPS).astype(int)
            precision = precision._replace(hold=hold, patience=patience)
        return follow(self.plant, policy, starts, precision, np.array(most_steps), self.stiff)

    def centred(self, states: States) -> States:
        """The states as they lie from their own goals, about the nominal one."""
        return states if self.track is None else jax.vmap(self.track.centred)(states)

    def above_rest(self, returns: Array, starts: States) -> Array:
        """The returns, less whatever part of them the parameters alone decide."""
        return returns if self.track is None else returns - jax.vmap(self.track.at)(starts).level

    def relevant(self, paths: Paths) -> Array:
        """Which of the paths' states matter to the value in the box."""
        decay = self.plant.discount_rate * self.units.time * np.append(0.0, SEGMENT_ENDS)
        return (paths.weights > 0) & (decay < -np.log(_RELEVANT))[:, None]

    def mean(self, values: Array, among: Array | None = None) -> Array:
        """The mean over the box of something that is known at the common starts."""
        return jnp.mean(values[: self.count], where=None if among is None else among[: self.count])
