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
from ipijax.tracing.types import Array, Flag, Policy, Scalar, State

# The last step is e to this power times the first. Paths come nearest to an edge early on.
_GROWTH = 3.0
# The share of the back-off that a path must keep in hand, for the error of the steps.
_SPARE = 0.25
# In half-widths. A path that rests on an edge oversteps it by rounding.
_ROUNDING = 1e-7
# A step that would go over half way to an edge is cut short, by at most this factor, or chatter
# along an edge would cross it. The others are longer by the second factor to make up.
_SHORTENED, _SLACK = 64, 1.25
# When each run takes the action that it holds, as a share of the step.
_LEADS = np.array([0.0, 1.0])


class _Run(NamedTuple):
    x: State
    speed: State
    to_edge: Scalar
    margins: Margins
    going: Flag

    def doubted(self) -> Margins:
        """The lesser margins of a pair of runs, less the gap between them."""
        return self.margins.min(0) - jnp.ptp(self.margins, 0)


class _Progress(NamedTuple):
    runs: _Run
    nearing: Array
    least: Margins


class Feasible(eqx.Module):
    """Whether the closed loop keeps every constraint.

    Two runs hold their action over the same steps, one as at a step's start and one as at its end.
    Over one switch the true loop lies between them. Over several it need not, since their errors
    may cancel, so the gap between their margins is taken as the error of the lesser. It is read at
    each closest approach, where a mere lag of one run behind the other adds little to it.
    """

    plant: Plant
    policy: Policy
    barrier: Barrier
    horizon: Horizon
    stiff: bool = eqx.field(static=True)

    def __call__(self, x: State) -> Flag:
        fixed, x = jax.lax.stop_gradient((self, x))
        needed = _SPARE * fixed.barrier.back_offs - _ROUNDING * fixed.barrier.sizes
        return jnp.all(fixed._least_margins(x) >= needed)

    def _least_margins(self, x: State) -> Margins:
        plant, steps = self.plant, self.horizon.steps
        constraints, growth = plant.constraints, np.exp(_GROWTH / steps)
        assert constraints is not None
        duration = _SLACK * plant.time_left(x, self.horizon.duration)

        def step(now: _Run, lead: Scalar, h: Scalar) -> _Run:
            h = jnp.where(now.going, h, 0)
            u = self.policy(now.x + lead * h * now.speed)
            end = held_step(plant, now.x, u, h, self.stiff).end
            margins, ended = constraints(end), plant.ending is not None and plant.ending.over(end)
            to_edge = jnp.min(h * jnp.abs(margins / (margins - now.margins + 1e-300)))
            going = now.going & jnp.logical_not(ended)
            speed = (end - now.x) / (h + 1e-300)
            return _Run(end, speed, jnp.where(going, to_edge, jnp.inf), margins, going)

        def advance(now: _Progress, nominal: Scalar) -> tuple[_Progress, None]:
            h = jnp.clip(now.runs.to_edge.min() / 2, nominal / _SHORTENED, nominal)
            runs = jax.vmap(step, (0, 0, None))(now.runs, _LEADS, h)
            nearing = runs.margins.min(0) < now.runs.margins.min(0)
            turned = jnp.where(now.nearing & ~nearing, now.runs.doubted(), now.least)
            return _Progress(runs, nearing, jnp.minimum(now.least, turned)), None

        nominals = duration * (growth - 1) / np.expm1(_GROWTH) * growth ** np.arange(steps)
        start = _Run(x, 0 * x, 0 * duration, constraints(x), jnp.array(True))
        first = _Progress(jax.vmap(lambda _: start)(_LEADS), start.margins < -np.inf, start.margins)
        last = jax.lax.scan(advance, first, nominals)[0]
        return jnp.minimum(last.least, last.runs.doubted())


class Everywhere(eqx.Module):
    """Where a problem without constraints is feasible."""

    def __call__(self, x: State) -> Flag:
        return jnp.array(True)
