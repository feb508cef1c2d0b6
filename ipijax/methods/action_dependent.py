"""What IAPI and IQPI share: a critic over states and actions, and its maximisation."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np
import optax

from ipijax.critics import Basis, Critic, Polynomials
from ipijax.critics.improvement.actor import Actor, train
from ipijax.critics.improvement.policies import BestOfTable
from ipijax.critics.penalised import Penalised
from ipijax.interfaces.method import OffPolicy
from ipijax.interfaces.plan import Weights
from ipijax.interfaces.settings import optional
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import scatter
from ipijax.tracing.checks import as_count, as_counts
from ipijax.tracing.compiler import total
from ipijax.tracing.types import (
    Action,
    Array,
    Parameters,
    Policy,
    State,
)

_ADAM = optax.adam(3e-3)


class ActionDependent(OffPolicy):
    """A method whose critic ends in one output for each feature ψ(u) of the action.

    Args:
        action_basis: ψ. By default quadratics, or 1, u and a `Separable` reward's penalty, where
            either is exact, and otherwise polynomials of a higher degree.
        optimizer: An optax optimiser. With one, the next policy is an actor over the state basis,
            trained by gradient ascent from zero in each round (appendix D.3). Without, it is the
            exact maximiser of the critic at each state. A `Network` always has an actor, which
            goes on from round to round.
        actor_steps: The optimiser's steps in each round.
        anchors: The states at which the actor is trained and (40) is imposed: a number, or a count
            for each axis of a grid. By default those at which windows start.
    """

    action_basis: Any = None
    optimizer: Any = eqx.field(static=True, default=None)
    actor_steps: Any = eqx.field(
        static=True, default=None, converter=optional(as_count, "actor_steps")
    )
    anchors: Any = eqx.field(static=True, default=None, converter=optional(as_counts, "anchors"))

    model_free: ClassVar[bool] = True
    fits_actions: ClassVar[bool] = True

    def __check_init__(self) -> None:
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise TypeError(
                f"optimizer must be one such as optax.adam(0.1), not {self.optimizer!r}."
            )

    @property
    @abc.abstractmethod
    def gain(self) -> Array:
        """The advantage, up to a term in x alone, over the critic's action-dependent part."""

    def bind(self, plant: Plant) -> Self:
        basis = self.action_basis and self.action_basis.with_penalty(plant.penalty)
        return dataclasses.replace(super().bind(plant), action_basis=basis)

    def complete(self, plant: Plant, action_range: Box) -> Self:
        basis = self.action_basis or _action_basis(plant)
        # A half-trained network's maximiser may lie anywhere; an actor moves there only slowly.
        optimizer, steps = (None, 100) if self.basis is None or self.basis.linear else (_ADAM, 4)
        return dataclasses.replace(
            self,
            action_basis=basis.place(action_range),
            optimizer=self.optimizer or optimizer,
            actor_steps=self.actor_steps or steps,
        )

    def for_logs(self, action_degree: int) -> Self:
        basis = self.action_basis or Polynomials(action_degree)
        return dataclasses.replace(self, action_basis=basis)

    def trial_actions(self, action_range: Box, states: int) -> Array:
        each, m = min(self.action_basis.count + 1, 8), action_range.size
        shares = scatter(each, m)[None] + np.random.default_rng(0).random((states, 1, m))
        return action_range.at(shares % 1)

    def action_degrees(self, actions: int) -> tuple[int, ...]:
        # Terms of high order in the action alone must survive a low degree in the state.
        return tuple(min(degree, 2) for degree in self.action_basis.degrees)

    def blank(self, plant: Plant) -> Weights:
        actor = None if self.optimizer is None else self._actor_basis.init(plant.actions.size)
        return super().blank(plant)._replace(actor=actor)

    def improve(self, critic: Parameters, plant: Plant, actor: Parameters = None) -> Weights:
        if self.optimizer is None:
            return Weights(critic, None)
        anchors = self.plan.anchors or self.plan.starts
        table = self.gain * self.basis.at(critic, anchors)[:, -self.action_basis.count :]
        start = self.blank(plant).actor if actor is None else actor
        begun = Actor(self._actor_basis, start, plant.actions)
        return Weights(
            critic,
            train(begun, self.action_basis, table, anchors, self.optimizer, self.actor_steps),
        )

    def policy(self, weights: Weights, plant: Plant) -> Policy:
        if weights.actor is not None:
            return Actor(self._actor_basis, weights.actor, plant.actions)
        maximiser = self.maximiser(plant)
        return BestOfTable(self.basis, self.action_basis, weights.critic, self.gain, maximiser)

    @property
    def _actor_basis(self) -> Critic:
        return self.basis.as_actor(self.plan.action_range.radius)

    def action_features(self, actions: Array) -> Array:
        return jax.vmap(self.action_basis.features)(actions)


def _action_basis(plant: Plant) -> Basis:
    """The fewest features that hold the Hamiltonian, or else polynomials that come near it."""
    if plant.action_degree <= 2:
        return Polynomials(2)
    affine = plant.coupling is not None and plant.coupling.formula.degree(1) <= 1
    if affine and plant.penalty is not None and plant.penalty.decoupled:
        return Penalised(plant.penalty)
    return Polynomials(6 if plant.actions.size == 1 else 4)


class OverActions(eqx.Module):
    """The critic's action-dependent part, times a scale."""

    basis: Critic
    action_basis: Basis
    critic: Parameters
    scale: Array

    def __call__(self, x: State, u: Action) -> Array:
        outputs = self.basis.apply(self.critic, x)[-self.action_basis.count :]
        return self.scale * total(outputs * self.action_basis.features(u))
