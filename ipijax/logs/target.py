"""Where the reward peaks, which without a model is all that is known of the goal."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.logs.actions import logged_range
from ipijax.logs.scales import time_scales
from ipijax.logs.sliding import slide
from ipijax.logs.steps import Steps, wrapped
from ipijax.problem.box import Box
from ipijax.problem.goal import Goal, Units, find_goal
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import scatter
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Action,
    Array,
)


class Target(NamedTuple):
    """The reward's peak.

    Attributes:
        goal: A state and an action at the peak; ``found`` if the reward is stationary there.
        units: Typical sizes of the actions and of the reward.
        isolated: Whether no other point nearby is as good.
        concave: Whether the reward curves down, or not at all, in every direction there.
        peak: The reward there, or infinity if the boxes hold a greater one.
        ridge: As columns, the directions of state and action in which it is level there.
    """

    goal: Goal
    units: Units
    isolated: bool
    concave: bool
    peak: float
    ridge: np.ndarray


def find_target(plant: Plant, steps: Steps) -> Target:
    """Climb the reward from the best of a spread of states."""
    box, n, action_range = plant.states, plant.states.size, logged_range(steps)
    states = np.vstack([box.centre, box.at(scatter(255, n, seed=3))])
    action = np.clip(action_range.centre, plant.actions.low, plant.actions.high)
    goal, units, curvature, peak, best = jax.device_get(
        _climb(plant, states, action, action_range.radius)
    )
    bends, directions = np.linalg.eigh(np.nan_to_num(curvature))
    flat = np.abs(bends) <= 1e-9 * np.abs(bends).max()
    concave = bool(goal.found and np.all((bends < 0) | flat) and peak >= best - 1e-9 * units.reward)
    ridge = np.concatenate([box.radius, action_range.radius])[:, None] * directions[:, flat]
    if goal.found and flat.any() and plant.discount_rate == 0:
        peak_point = np.concatenate([goal.state, goal.action])
        point = _rest_point(steps, box, peak_point, ridge)
        goal = Goal(point[:n], point[n:], goal.found)
    return Target(goal, units, not flat.any(), concave, float(peak) if concave else np.inf, ridge)


@compiled_with(light=True)
def _climb(plant: Plant, states: Array, action: Action, reach: Array) -> Any:
    n, rewards = states.shape[1], jax.vmap(plant.reward, (0, None))(states, action)
    size = jnp.std(rewards)
    units = Units(jnp.ones(()), reach, jnp.where(size > 0, size, 1.0))
    goal = find_goal(plant, Goal(states[jnp.argmax(rewards)], action, jnp.array(False)), units)
    scale = jnp.concatenate([plant.states.radius, reach])

    def reward(z: Array) -> Array:
        return plant.reward(goal.state + (scale * z)[:n], goal.action + (scale * z)[n:])

    origin = jnp.zeros(len(scale))
    return goal, units, jax.hessian(reward)(origin), reward(origin), rewards.max()


def _rest_point(steps: Steps, box: Box, point: np.ndarray, ridge: np.ndarray) -> Any:
    """Along the reward's ridge, the point at which the logged motion is slowest."""
    n = box.size
    tapers = slide(steps, time_scales(steps, box, np.zeros(n)).min() / 2).matrix()
    offsets = np.hstack([wrapped(steps.x[:, 0] - point[:n], box), steps.u[:, 0] - point[n:]])
    offsets[:, :n] += wrapped(steps.x[:, 1] - steps.x[:, 0], box) / 2
    scale = np.abs(offsets).max(0) + 1e-300
    design = tapers @ (
        np.column_stack([offsets / scale, np.ones(len(offsets))]) * steps.dt[:, None]
    )
    moves = tapers @ (wrapped(steps.x[:, 1] - steps.x[:, 0], box) / box.radius)
    fit = np.linalg.lstsq(design, moves)[0]
    along = (fit[:-1] / scale[:, None]).T @ ridge
    return point - ridge @ np.linalg.lstsq(along, fit[-1], rcond=1e-3)[0]
