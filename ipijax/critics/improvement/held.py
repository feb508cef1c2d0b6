"""The greedy policy of a controller that holds each action for a sample time."""

import equinox as eqx
import jax
import jax.numpy as jnp

from ipijax.critics import Critic
from ipijax.critics.improvement.maximiser import Maximiser, expansion
from ipijax.flow.field import held_step
from ipijax.problem.plant import Plant
from ipijax.tracing.linalg import convex_part
from ipijax.tracing.types import Action, Parameters, Scalar, State


class HeldGreedy(eqx.Module):
    """argmax of what one held window earns, plus the discounted value at its end.

    All but the reward at the window's start is expanded to second order in the action, which is
    exact for a linear-quadratic problem. A second pass expands it about the first one's answer,
    unless the critic is a network, which is dear and less exact than one pass.
    """

    basis: Critic
    critic: Parameters
    plant: Plant
    maximiser: Maximiser

    def __call__(self, x: State) -> Action:
        plant, sampling = self.plant, self.plant.sampling
        assert sampling is not None

        def later(u: Action) -> Scalar:
            end, earned, keep = held_step(plant, x, u, sampling.time, False)
            worth = earned + keep * self.basis.apply(self.critic, end)[0]
            return worth / sampling.time - plant.reward(x, u)

        def improved(_: int, about: Action) -> Action:
            slope, bend = expansion(later, about)
            bend = -convex_part(-bend)
            return self.maximiser(
                lambda u: plant.reward(x, u) + (slope + bend @ (u - about) / 2) @ (u - about),
                max(plant.reward.formula.degree(1), 2),
            )

        first = jnp.asarray(self.maximiser.action_range.centre)
        return jax.lax.fori_loop(0, 2, improved, first) if self.basis.linear else improved(0, first)
