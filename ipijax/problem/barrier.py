"""How the solver keeps clear of constraints: a steep cost that begins a little before each.

Only the search for a policy sees this cost. The verdict, the value and `feasible` use the true
reward and the true constraints.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ipijax.problem.ending import Ending
from ipijax.problem.goal import Units
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import directions, scatter
from ipijax.tracing.compiler import compiled_with, total
from ipijax.tracing.expression import Expression, Formula
from ipijax.tracing.types import Action, Array, Flag, Scalar, State

# By the number of states, the back-off in half-widths of the box. A fit misplaces an edge by about
# this much, and each hundredth costs about a hundredth of the return where the constraint binds.
_BACK_OFFS, _BACK_OFF_OF_A_NETWORK = {1: 2e-3, 2: 4e-3, 3: 1e-2}, 2.5e-2
# A path that touches a wall is turned within the depth d by a cost k·d² if 4k·d^1.5 is above the
# wall's price, in the problem's units. This allows for prices of twenty.
_FIRMNESS = 5.0
# Beyond this many back-offs the cost grows only linearly, so that lost starts do not swamp a fit.
_LINEAR = 3.0

Margins = Float[Array, " constraints"]


class Barrier(eqx.Module):
    """The scales of that cost. Without constraints they are all ``None``.

    Attributes:
        sizes: How much each constraint changes over a half-width of the box, near its edge.
        depth: The usual back-off, in half-widths.
        back_offs: The margin below which each begins to cost.
        reward, time: Their typical sizes.
        share: How far the back-offs have been narrowed.
    """

    sizes: Margins = eqx.field(default=None)
    depth: Scalar = eqx.field(default=None)
    back_offs: Margins = eqx.field(default=None)
    reward: Scalar = eqx.field(default=None)
    time: Scalar = eqx.field(default=None)
    share: Scalar = eqx.field(default=None)

    def cost(self, margins: Margins) -> Scalar:
        excess = jnp.maximum(self.back_offs - margins, 0) / (self.sizes * self.depth * _LINEAR)
        weight = 2 * _FIRMNESS * _LINEAR**2 * jnp.sqrt(self.depth) * self.reward
        return weight * total(jnp.sqrt(1 + excess**2) - 1)

    def narrowed(self, share: Scalar | float) -> "Barrier":
        """The same cost, begun only this share as far from each edge."""
        if self.back_offs is None:
            return self
        return dataclasses.replace(self, back_offs=share * self.back_offs, share=share * self.share)

    def given_up(self, plant: Plant, rest: State, action: Action) -> Scalar:
        """What resting a back-off away from an edge may forgo, if this rest is at one."""
        if plant.constraints is None:
            return jnp.zeros(())
        near = rest[None, :] + self.depth * directions(len(rest)) * plant.states.radius[None, :]
        change = jnp.max(jax.vmap(plant.reward, (0, None))(near, action)) - plant.reward(
            rest, action
        )
        at_edge = jnp.any(plant.constraints(rest) < 2 * self.back_offs) & (plant.discount_rate > 0)
        return jnp.where(at_edge, change / plant.discount_rate, 0)

    def soften(self, plant: Plant, firmness: Scalar | float = 1.0) -> Plant:
        """The plant with that cost, times the firmness, taken from its reward."""
        if plant.constraints is None:
            return plant
        firmer = dataclasses.replace(self, reward=firmness * self.reward)
        reward = _Softened(plant.reward, plant.constraints, firmer)
        ending = plant.ending
        if ending is not None:  # A run could otherwise dash across an edge in its last moment.
            last = _SoftenedEnd(ending, plant.constraints, firmer)
            ending = dataclasses.replace(ending, reward=last)  # type: ignore[arg-type]
        return dataclasses.replace(plant, reward=reward, ending=ending)  # type: ignore[arg-type]


class _Softened(eqx.Module):
    reward: Expression
    constraints: Expression
    barrier: Barrier

    @property
    def formula(self) -> Formula:
        return self.reward.formula

    def __call__(self, x: State, u: Action) -> Scalar:
        return self.reward(x, u) - self.barrier.cost(self.constraints(x))

    def quickly(self, x: State, u: Action) -> Scalar:
        return self.reward.quickly(x, u) - self.barrier.cost(self.constraints.quickly(x))


class _SoftenedEnd(eqx.Module):
    ending: Ending
    constraints: Expression
    barrier: Barrier

    def __call__(self, x: State) -> Scalar:
        touch = self.barrier.time * jnp.sqrt(self.barrier.depth)
        return self.ending.paid(x) - touch * self.barrier.cost(self.constraints(x))


@compiled_with(light=True)
def find_barrier(plant: Plant, units: Units, goals: Array, rests: Flag | np.bool_) -> Barrier:
    """The barrier for a plant. If paths rest at a goal that is feasible, it costs nothing there."""
    box, constraints = plant.states, plant.constraints
    assert constraints is not None
    states = jax.vmap(box.at)(scatter(512, box.size, seed=8))
    margins, slopes = (
        jax.vmap(constraints)(states),
        jax.vmap(jax.jacfwd(lambda x: constraints(x)))(states),
    )
    slopes = jnp.nan_to_num(jnp.linalg.norm(slopes * box.radius[None, None, :], axis=2))
    nearest = jnp.argsort(jnp.abs(margins) / (slopes + 1e-300), axis=0)[:16]
    sizes = jnp.median(jnp.take_along_axis(slopes, nearest, axis=0), axis=0)
    sizes = jnp.where(sizes > 0, sizes, jnp.abs(margins).max(0) + 1e-100)
    depth, spare = (
        _BACK_OFFS.get(box.size, _BACK_OFF_OF_A_NETWORK),
        jax.vmap(constraints)(goals).min(0),
    )
    back_offs = jnp.minimum(depth * sizes, jnp.where(rests & (spare >= 0), spare / 2, jnp.inf))
    return Barrier(sizes, np.array(depth), back_offs, units.reward, units.time, np.ones(()))
