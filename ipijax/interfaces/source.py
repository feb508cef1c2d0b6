"""What a source of windows is."""

import abc
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import equinox as eqx
from jaxtyping import PyTree

from ipijax.critics import Critic
from ipijax.critics.rows import Rows
from ipijax.problem.plant import Plant
from ipijax.tracing.types import (
    Action,
    Array,
    Count,
    Parameters,
    Policy,
    States,
)


class Request(NamedTuple):
    """What a round tells its source.

    Attributes:
        policy: The policy to evaluate.
        critic: The last round's weights.
        rounds: Rounds made so far.
        frozen: Whether the policy must be evaluated as it is.
    """

    policy: Policy
    critic: Parameters
    rounds: Count
    frozen: Array


class Supply(NamedTuple):
    """One row for each window, the windows' lengths, and their actions if the source chose them."""

    rows: Rows
    lengths: Array
    actions: Array | None = None
    guidance: PyTree = None


_M = TypeVar("_M")


class Source(eqx.Module, Generic[_M]):
    """Supplies the Bellman equations of a planned method."""

    #: Whether it can follow a policy as it is.
    evaluates: ClassVar[bool] = True

    @property
    def each(self) -> int:
        """The windows from one start."""
        return 1

    def restarted(self, policy: Policy, starts: States, centre: Action) -> Self:
        """The source for windows from new starts, given the middle of the action range."""
        return self

    def prepare(self, plant: Plant, method: _M) -> PyTree:
        """Whatever serves every round."""
        return None

    @abc.abstractmethod
    def supply(self, plant: Plant, method: _M, prepared: PyTree, request: Request) -> Supply:
        """One round's equations."""

    def blank_actions(self, basis: Critic, actions: int) -> PyTree:
        """Zeros in the shape of `Supply.actions`."""
        return None
