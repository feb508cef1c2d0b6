"""From where a policy keeps the constraints, by simulating it from the very state that is asked."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.flow.field import held_step
from ipijax.interfaces.plan import Horizon
from ipijax.problem.barrier import Barrier, Margins
from ipijax.problem.plant import Plant
from ipijax.tracing.types import Action, Flag, Policy, Scalar, State

# The last step is e to this power times the first. Paths come nearest to an edge early on.
_GROWTH = 3.0
# The share of the back-off that a path must keep in hand, for the error of the steps.
_SPARE = 0.25
# In half-widths. A path that rests on an edge oversteps it by rounding.
_ROUNDING = 1e-7
# A step that would go over half way to an edge is cut short, by at most this factor, or chatter
# along an edge would cross it. The others are longer by the second factor to make up.
_SHORTENED, _SLACK = 64, 1.25


class _Progress(NamedTuple):
    x: State
    speed: State
    nominal: Scalar
    to_edge: Scalar
    margins: Margins
    least: Margins
    action: Action
    held: Scalar


class Feasible(eqx.Module):
    """Whether the closed loop keeps every constraint.

    Each step holds its action, once as at the step's start and once as at its end. Over one switch
    the true loop lies between the two runs. Over several it need not, since their errors may
    cancel, so the lesser margin must also be above the gap between the two. Where steps are
    no longer than a sample time, both runs are the true loop.
    """

    plant: Plant
    policy: Policy
    barrier: Barrier
    horizon: Horizon
    stiff: bool = eqx.field(static=True)

    def __call__(self, x: State) -> Flag:
        fixed, x = jax.lax.stop_gradient((self, x))
        least = jax.vmap(fixed._least_margins, (0, None))(np.array([0.0, 1.0]), x)
        needed = jnp.maximum(_SPARE * fixed.barrier.back_offs, jnp.ptp(least, 0))
        return jnp.all(least.min(0) >= needed - _ROUNDING * fixed.barrier.sizes)

    def _least_margins(self, lead: Scalar, x: State) -> Margins:
        plant, steps = self.plant, self.horizon.steps
        constraints, growth = plant.constraints, np.exp(_GROWTH / steps)
        assert constraints is not None
        duration = _SLACK * plant.time_left(x, self.horizon.duration)

        def advance(now: _Progress, _: None) -> tuple[_Progress, None]:
            wanted = jnp.clip(now.to_edge / 2, now.nominal / _SHORTENED, now.nominal)
            u, h, held = self._acting(now, lead, wanted)
            end = held_step(plant, now.x, u, h, self.stiff).end
            margins, ended = constraints(end), plant.ending is not None and plant.ending.over(end)
            to_edge = jnp.min(h * jnp.abs(margins / (margins - now.margins + 1e-300)))
            speed, nominal = (end - now.x) / (h + 1e-300), jnp.where(ended, 0, growth * now.nominal)
            least = jnp.minimum(now.least, margins)
            return _Progress(end, speed, nominal, to_edge, margins, least, u, held), None

        first = duration * (growth - 1) / np.expm1(_GROWTH)
        margins, u, none = constraints(x), jnp.zeros(plant.actions.size), 0 * first
        start = _Progress(x, 0 * x, first, none, margins, margins, u, none)
        return jax.lax.scan(advance, start, length=steps)[0].least

    def _acting(self, now: _Progress, lead: Scalar, h: Scalar) -> tuple[Action, Scalar, Scalar]:
        """The action, a step near h that ends within its hold, and what is then left of that."""
        if (sampling := self.plant.sampling) is None:
            return self.policy(now.x + lead * h * now.speed), h, now.held
        due = now.held <= 0
        hold = jnp.where(due, sampling.nearest(h), now.held)
        u = self.policy(now.x + lead * (hold - sampling.time) * now.speed)
        h = jnp.where(h > 0, hold / jnp.maximum(jnp.round(hold / h), 1), 0)
        return jnp.where(due, u, now.action), h, hold - h


class Everywhere(eqx.Module):
    """Where a problem without constraints is feasible."""

    def __call__(self, x: State) -> Flag:
        return jnp.array(True)
