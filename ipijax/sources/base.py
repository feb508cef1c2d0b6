"""What a source of windows is."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
from jax import Array

from ..bases import Basis
from ..fitters.rows import Guidance, Rows
from ..problem.plant import Plant


class Request(NamedTuple):
    """What a round tells its source.

    Attributes:
        policy: The policy to evaluate.
        critic: The last round's weights.
        rounds: Rounds made so far.
        frozen: Whether the policy must be evaluated as it is.
    """

    policy: Callable[[Array], Array]
    critic: Any
    rounds: Array
    frozen: Array


class Supply(NamedTuple):
    """One row for each window, the windows' lengths, and their actions if the source chose them."""

    rows: Rows
    lengths: Array
    actions: Array | None = None
    guidance: Guidance | None = None


class Source(eqx.Module):
    """Supplies the Bellman equations of a planned method."""

    #: Whether it can follow a policy as it is.
    evaluates: ClassVar[bool] = True

    def prepare(self, plant: Plant, method: Any) -> Any:
        """Whatever serves every round."""
        return None

    @abc.abstractmethod
    def supply(self, plant: Plant, method: Any, prepared: Any, request: Request) -> Supply:
        """One round's equations."""

    def blank_actions(self, basis: Basis, actions: int) -> Any:
        """Zeros in the shape of `Supply.actions`."""
        return None
