"""What a fitter is, and what it is given."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
from jax.sharding import Mesh
from jaxtyping import PyTree

from ipijax.critics import Critic
from ipijax.critics.rows import Rows
from ipijax.tracing.types import (
    Array,
    Count,
    Flag,
    Matrix,
    Parameters,
    Scalar,
    State,
    States,
)

# Rounds without a smaller move, after which the value only jitters.
_PATIENCE = 8
# A value that moves by less than this share of its range is at a fixed point.
_SETTLED = 1e-6


class Guidance(NamedTuple):
    """What R rows on S optimised windows tell besides their values.

    Attributes:
        costates: (R, n) the value's slope.
        leverage: (R, n, m) such that a slope that is off by δ loses |δ'L|² over a window.
        gains: (S,) what optimising gained over the policy.
        visited: (S, K, n) the policy's own paths.
    """

    costates: Array
    leverage: Array
    gains: Array
    visited: Array


class Expanded(NamedTuple):
    """A linear loop, ż = motion·z with the reward z'·reward·z, and a time in which it changes.

    z is 1 followed by the state's offset from the origin, in half-widths of the critic's domain.
    With a horizon there is one of each for every interval, from the last, and z'·paid·z at the end.
    """

    origin: State
    time: Array
    motion: Array
    reward: Array
    paid: Matrix | None


class Equations(NamedTuple):
    """All that one policy evaluation asks of the critic.

    Attributes:
        bellman: One row for each window.
        constraints: Further groups of rows, such as (40).
        boundary: The boundary condition (15) of an undiscounted problem: the value's level, then
            its slopes. Rows that do not apply are zero.
        action_degrees: For each output, the degree in the action of what it multiplies.
        mesh: Devices to divide the rows among.
        guidance: What the source tells besides its rows: a `Guidance` or an `Expanded`.
        margins: The constraints as a function of the state, if there are any.
    """

    bellman: Rows
    constraints: tuple[Rows, ...]
    boundary: Rows
    action_degrees: tuple[int, ...]
    mesh: Mesh | None = None
    guidance: PyTree = None
    margins: Callable[[State], Array] | None = None


class Convergence(NamedTuple):
    """How the iteration stands.

    Attributes:
        rounds: Rounds made.
        continuation: The next round's extra discount rate; see `ipijax.core.rounds`.
        change: How far the last round moved the value, as a share of its range.
        least: The least such move so far, in the value's units.
        stale: Rounds since that one.
    """

    rounds: Count
    continuation: Scalar
    change: Scalar
    least: Scalar
    stale: Count

    @property
    def settled(self) -> Flag:
        """Whether the weights are a fixed point of the iteration."""
        return (self.change < _SETTLED) & (self.continuation == 0)


class Fitter(eqx.Module):
    """Turns equations into weights, by `init`, `step` and `terminate`.

    A fitter that solves a round's equations outright writes `fit` alone.
    """

    #: The viscosity that keeps the iteration stable with this fitter. The reported value is
    #: evaluated without it.
    viscosity: ClassVar[float] = 0.0
    #: How many times longer the windows are when a value is evaluated to be reported.
    reported_window: ClassVar[int] = 1
    #: Whether a round only advances the fit, so that evaluating a policy takes many.
    incremental: ClassVar[bool] = False
    #: Whether the weights have derivatives in the equations.
    differentiable: ClassVar[bool] = True
    #: Whether its policies may switch. A path then has no useful derivative, only a return does.
    switching: ClassVar[bool] = False
    #: Whether the answer to a like problem is a good start.
    resumes: ClassVar[bool] = True
    #: Whether its critic meets the boundary condition, or may be off by a constant.
    anchors: ClassVar[bool] = True

    @abc.abstractmethod
    def memory(self, basis: Any, unknowns: int) -> float:
        """The bytes that a fit needs besides the rows."""

    def fit(
        self, basis: Any, equations: Equations, previous: Parameters, viscosity: Scalar
    ) -> Parameters:
        """The weights that solve the equations. ``previous`` is only a starting point."""
        raise NotImplementedError

    def init(self, basis: Any, critic: Parameters, states: States) -> tuple[Parameters, PyTree]:
        """The weights to start from, and whatever the fitter carries from round to round."""
        return critic, None

    def step(
        self,
        basis: Any,
        equations: Equations,
        previous: Parameters,
        viscosity: Scalar,
        progress: PyTree,
    ) -> tuple[Parameters, PyTree]:
        """One round's weights, and what to carry on."""
        return self.fit(basis, equations, previous, viscosity), progress

    def terminate(self, basis: Critic, progress: PyTree, so_far: Convergence, most: Count) -> Flag:
        """Whether more rounds would not help. On concrete numbers it uses no JAX operation."""
        accurate = so_far.change < basis.accuracy / 10
        converged = accurate | (so_far.settled & (so_far.stale > 0)) | (so_far.stale >= _PATIENCE)
        plain = (so_far.continuation == 0) & (so_far.least < float("inf"))
        return (plain & converged) | (so_far.rounds >= most) | (so_far.change != so_far.change)

    def firmness(self) -> Scalar | float:
        """How many times the usual cost of nearing a constraint it is to be given."""
        return 1.0

    def long_window(self, basis: Any) -> float | None:
        """The length of a window in time scales, if short ones will not do."""
        return None

    def starts(self, progress: PyTree) -> States | None:
        """Where this round's windows start, if not at the plan's states."""
        return None

    def hurried(self) -> Self:
        """The fitter for rounds that need only lead to the fixed point, and have no derivatives."""
        return self

    def refining(self, caution: float) -> Self:
        """The fitter to use when starting from this problem's answer with a coarser critic.

        ``caution`` is the share of its usual distance from the constraints to keep.
        """
        return self

    def continued(self, rounds: int) -> Self:
        """The fitter for a further stage of so many rounds."""
        return self

    def resumed(self, basis: Any) -> Self:
        """The fitter to use when starting from the answer to a like problem."""
        return self


class Scheduled(Fitter):
    """A fitter that takes all of its ``rounds``, each from where the last left off."""

    rounds: eqx.AbstractVar[Count]

    incremental: ClassVar[bool] = True
    differentiable: ClassVar[bool] = False

    def terminate(self, basis: Critic, progress: PyTree, so_far: Convergence, most: Count) -> Flag:
        return so_far.rounds >= self.rounds
