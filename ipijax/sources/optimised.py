"""Windows whose actions are optimised against the critic, each giving values and costates.

Policy iteration improves one instant's action. Improving a whole window's at once steps over the
small hills in the critic that trap a swing-up. See Mordatch and Todorov, "Combining the benefits
of function approximation and trajectory optimization" (2014),
https://doi.org/10.15607/RSS.2014.X.052.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.critics.rows import Rows
from ipijax.flow.optimiser import Planner, Progress
from ipijax.interfaces.fitter import Guidance
from ipijax.interfaces.method import Method
from ipijax.interfaces.source import Request, Source, Supply
from ipijax.problem.goal import Units
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import chunked_map
from ipijax.tracing.types import (
    Action,
    Array,
    Scalar,
    State,
)

# One sweep leaves costates that mislead the critic, and a third does not repay its time.
_SWEEPS = 2
# This share of the starts is also tried with full actions of random sign at first, for up to the
# second share of the window. The policy's own path never leads to another number of swings.
_KICKED, _LONGEST_KICK = 1 / 3, 0.45
# A window's last steps only repeat what the critic says at its end.
_KEPT = 0.75
# An action that is free of cost is weighed as if its whole range cost this share of the reward.
_LEAST_ACTION_COST = 0.05


def rows_in_window(steps: int) -> int:
    return max(int(_KEPT * steps), 1)


class Optimised(Source[Method]):
    """Improves the policy's path from each start by the trajectory optimiser."""

    evaluates: ClassVar[bool] = False

    def supply(self, plant: Plant, method: Method, prepared: None, request: Request) -> Supply:
        plant, method, request = jax.lax.stop_gradient((plant, method, request))
        plan, network, starts = method.plan, method.basis, method.plan.starts.states
        modes, value = network.modes, method.value(request.critic, request.policy)
        planner = Planner(
            modes.reduce(plant.quick()),
            plan.units,
            jnp.full(method.steps, plant.held(method.window / method.steps)),
            method.stepping.stiff,
            lambda z: value(modes.lift(z)),
            lambda z: network.bend(request.critic, modes.lift(z)),
        )
        count, kept = len(starts), rows_in_window(method.steps)
        kicked = int(_KICKED * count)
        key = jax.random.fold_in(jax.random.key(network.seed), request.rounds)
        draws = jax.random.uniform(key, (count + kicked, 1 + plan.action_range.size))
        until = _LONGEST_KICK * method.window * draws[:, 0] * (np.arange(len(draws)) >= count)
        kicks = jax.vmap(plan.action_range.at)(jnp.round(draws[:, 1:]))

        def window(x: State, kick: Array, until: Array) -> tuple[Array, ...]:
            def act(t: Scalar, z: State) -> Action:
                return jnp.where(t < until, kick, request.policy(modes.lift(z)))

            guess = planner.guess(act, modes.project(x))
            found, costates = _improved(
                planner, planner.begin(guess)._replace(total=planner.total(guess))
            )
            usable = jnp.isfinite(found.total) & (found.path.weights > 0)
            values = jnp.where(usable, planner.returns(found.path), jnp.nan)
            states, visited = (jax.vmap(modes.lift)(path.states) for path in (found.path, guess))
            steps = states, found.path.actions, values, jax.vmap(modes.lift_slope)(costates)
            return found.total, planner.total(guess), visited, *(a[:kept] for a in steps)

        totals, earned, visited, *steps = chunked_map(
            window, jnp.vstack([starts, starts[:kicked]]), kicks, until, mesh=method.mesh
        )
        best = np.arange(count) + count * jnp.pad(
            totals[count:] > totals[:kicked], (0, count - kicked)
        )
        x, u, values, costates = (a[best].reshape(count * kept, *a.shape[2:]) for a in steps)
        leverage = jax.vmap(lambda x, u: _leverage(plant.quick(), plan.units, x, u))(
            x, u
        ) * jnp.sqrt(method.window)
        rows = Rows(x[:, None], jnp.ones((len(x), 1, 1)), values)
        guidance = Guidance(costates, leverage, totals[best] - earned[:count], visited[:count])
        return Supply(rows, method.window, guidance=guidance)


def _improved(planner: Planner, first: Progress) -> tuple[Progress, Array]:
    """The path after its sweeps, and its costates. One loop compiles each pass once."""

    def advance(k: Array, state: tuple[Progress, Array]) -> tuple[Progress, Array]:
        last, law = state[0], planner.backward(state[0])
        return jax.lax.cond(
            k < _SWEEPS, lambda: planner.sweep(last, law), lambda: last
        ), law.costates

    return jax.lax.fori_loop(0, _SWEEPS + 1, advance, (first, first.path.states))


def _leverage(plant: Plant, units: Units, x: State, u: Action) -> Array:
    """L, such that a costate that is off by δ makes the greedy action lose |δ'L|² in unit time."""
    bend = -jnp.diagonal(jax.hessian(lambda u: plant.reward(x, u))(u))
    bend = jnp.fmax(bend, 2 * _LEAST_ACTION_COST * units.reward / units.action**2)
    return jax.jacfwd(lambda u: plant.dynamics(x, u))(u) / jnp.sqrt(2 * bend)[None, :]
