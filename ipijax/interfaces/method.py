"""What a method is: the questions that the loop asks of it."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, Self

import equinox as eqx
import jax.numpy as jnp

from ipijax.critics import Critic
from ipijax.critics.improvement.held import HeldGreedy
from ipijax.critics.improvement.maximiser import Maximiser
from ipijax.critics.improvement.policies import Greedy, Tabled
from ipijax.critics.rows import Rows
from ipijax.flow.behaviour import Held, Probing
from ipijax.flow.window import Window
from ipijax.interfaces.plan import Weights
from ipijax.interfaces.settings import Settings
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.types import (
    Action,
    Array,
    Parameters,
    Policy,
    State,
)


class Method(Settings):
    """A policy iteration: one window's equation, and how the next policy is read off.

    A subclass writes `row`. See `Settings` for the arguments.
    """

    #: Whether its windows follow the policy that is evaluated.
    on_policy: ClassVar[bool] = True
    #: Whether it learns how the return depends on the action, by features of the action.
    fits_actions: ClassVar[bool] = False
    #: Whether the method works without the coupling; none reads the drift.
    model_free: ClassVar[bool] = False
    #: Whether the dynamics must be affine in the action.
    needs_affine: ClassVar[bool] = False
    #: Whether the critic's first output is the value.
    leads_with_value: ClassVar[bool] = True

    def bind(self, plant: Plant) -> Self:
        """Refuse a plant that the method cannot solve, and trace any function in the settings."""
        return self

    def complete(self, plant: Plant, action_range: Box) -> Self:
        """Fill in the settings that are particular to the method."""
        return self

    def for_logs(self, action_degree: int) -> Self:
        """Fill in the settings that logs call for, given a degree that holds the Hamiltonian."""
        return self

    def trial_actions(self, action_range: Box, states: int) -> Array:
        """The actions with which off-policy windows start, of shape (states or 1, U, m)."""
        return action_range.centre[None, None, :]

    def action_degrees(self, actions: int) -> tuple[int, ...]:
        """For each of the critic's outputs, the degree in the action of what it multiplies."""
        return (0,)

    @abc.abstractmethod
    def row(self, window: Window, policy: Policy, plant: Plant) -> Rows:
        """One window's Bellman equation for the policy."""

    def constraints(self, policy: Policy) -> tuple[Rows, ...]:
        """Further conditions on the critic."""
        return ()

    def readout(self, u: Action, reference: Array) -> Array:
        """Weights on the critic's outputs: v(x) at u = reference = π(x), plus what u changes."""
        return jnp.ones(1)

    def improve(self, critic: Parameters, plant: Plant, actor: Parameters = None) -> Weights:
        """The weights of the next policy. ``actor`` is the best that is known so far, if any."""
        return Weights(critic, actor)

    def blank(self, plant: Plant) -> Weights:
        """Weights of the right shapes, before any round."""
        m = plant.actions.size
        critic = self.basis.init(len(self.action_degrees(m)))
        return Weights(critic, self.plan.source.blank_actions(self.basis, m))

    def policy(self, weights: Weights, plant: Plant) -> Policy:
        """The next policy."""
        if weights.actor is not None:
            return Tabled(self.basis, weights.actor, plant.actions)
        greedy = Greedy if plant.sampling is None else HeldGreedy
        return greedy(self.basis, weights.critic, plant, self.maximiser(plant))

    def value(self, critic: Parameters, policy: Policy) -> Callable[[Array], Array]:
        """The value function of the policy that the critic was fitted for."""
        return Outputs(self.basis, critic, jnp.ones(()), 0)

    def extras(self, critic: Parameters) -> dict[str, Callable[..., Array]]:
        """The method's own functions, by the name under which an evaluation offers them."""
        return {}

    def maximiser(self, plant: Plant) -> Maximiser:
        return Maximiser.of(plant, self.plan.action_range)


class OffPolicy(Method):
    """A method whose windows follow a behaviour policy, and so serve every round.

    Args:
        behaviour: `Held` or `Probing`.
    """

    behaviour: Held | Probing = eqx.field(default_factory=Held)

    on_policy: ClassVar[bool] = False

    def __check_init__(self) -> None:
        if not isinstance(self.behaviour, Held | Probing):
            raise TypeError(f"behaviour must be Held() or Probing(...), not {self.behaviour!r}.")

    def bind(self, plant: Plant) -> Self:
        return dataclasses.replace(self, behaviour=self.behaviour.bind(plant))


class Outputs(eqx.Module):
    """One output of a critic, or with ``index=None`` all but the first, times a scale."""

    basis: Critic
    critic: Parameters
    scale: Array
    index: int | None = eqx.field(static=True)

    def __call__(self, x: State) -> Array:
        outputs = self.basis.apply(self.critic, x)
        return self.scale * (outputs[1:] if self.index is None else outputs[self.index])
