"""What a critic is: a function of the state, with weights."""

import abc
import dataclasses
import enum
import math
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from ipijax.critics.boundary import Boundary
from ipijax.problem.box import Box
from ipijax.tracing.arrays import Points, chunked_map
from ipijax.tracing.types import Action, Array, Parameters, Scalar, State


class Fitting(enum.Enum):
    """The ways of fitting. `ipijax.search.schemes` gives each its fitter and its source."""

    LEAST_SQUARES = enum.auto()
    COLLOCATION = enum.auto()
    MONOTONE_COLLOCATION = enum.auto()
    SWEEPS = enum.auto()
    DESCENT = enum.auto()
    REGRESSION = enum.auto()
    LYAPUNOV = enum.auto()


class Use(NamedTuple):
    """What a critic may rely on when it chooses how to be fitted.

    Attributes:
        own_samples: The windows follow the policy, and may start wherever the critic likes.
        optimising: The windows' actions may be optimised.
    """

    own_samples: bool
    optimising: bool


class Critic(eqx.Module):
    """A function from a state to K outputs. A subclass writes `init` and `apply`.

    By default it is fitted by gradient descent. If it is linear in its weights, subclass `Basis`.

    Attributes:
        domain: The box that the solver has placed it on.
        scale: The typical size of the outputs.
        level: The value of resting at the goal, which suits the first output as an offset.
    """

    domain: Box = eqx.field(default=None, kw_only=True, repr=False)
    scale: Array = eqx.field(default=None, kw_only=True, repr=False)
    level: Scalar = eqx.field(default=None, kw_only=True, repr=False)

    #: The relative tolerance to which closed loops are simulated when judging an answer.
    accuracy: ClassVar[float] = 1e-4
    #: Whether it is linear in its weights.
    linear: ClassVar[bool] = False
    #: Whether it holds a quadratic exactly, and so beyond its domain too.
    extrapolates: ClassVar[bool] = False
    #: Whether each weight acts only near one place, and whether strictly within a few cells.
    local: ClassVar[bool] = False
    compact: ClassVar[bool] = False

    @abc.abstractmethod
    def init(self, outputs: int) -> Parameters:
        """The first weights: any pytree of arrays, with which the outputs are near zero."""

    @abc.abstractmethod
    def apply(self, weights: Parameters, x: State) -> Float[Array, " K"]:
        """The outputs at a state, in the units of the value."""

    def default_fitter(self, use: Use) -> Fitting:
        return Fitting.DESCENT

    def finer(self, states: int) -> Self | None:
        """The next critic of its family to try on so many states, if there is one."""
        return None

    def place(self, domain: Box, for_actions: bool = False) -> Self:
        """The critic on a box. ``for_actions`` says that it will multiply action features."""
        return dataclasses.replace(self, domain=domain)

    def sized(self, scale: Scalar, boundary: Boundary) -> Self:
        """The critic for values of this size, and with what is known of them."""
        return dataclasses.replace(self, scale=scale, level=boundary.level)

    def as_actor(self, reach: Action) -> Self:
        """The same function for outputs that are actions of about this size, and not values."""
        return dataclasses.replace(self, scale=reach, level=np.zeros(()))

    @property
    def count(self) -> int:
        """The number of weights for one output. It must not allocate anything of that size."""
        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(lambda: self.init(1))))

    @property
    def polynomial_degree(self) -> float:
        """Its degree as a polynomial in the state; infinite if it is none."""
        return math.inf

    @property
    def peak(self) -> State | None:
        """A state at which the first output is greatest whatever the weights, if there is one."""
        return None

    @property
    def training(self) -> tuple[int | None, int]:
        """The rounds of gradient descent, if they are not left to the solver, and their seed."""
        return None, 0

    def slope(self, weights: Parameters, x: State) -> State:
        """The gradient of the first output."""
        return jax.grad(lambda y: self.apply(weights, y)[0])(x)

    def at(self, weights: Parameters, points: Points) -> Float[Array, "points K"]:
        """`apply` at each of the points."""
        return chunked_map(lambda x: self.apply(weights, x), points.states)

    def active(self, action_degrees: tuple[int, ...]) -> np.ndarray | None:
        """Which weights to fit, as a (K, N) mask, if outputs multiply actions of these degrees."""
        return None

    def __str__(self) -> str:
        settings = [getattr(self, f.name) for f in dataclasses.fields(self) if f.repr] or [""]
        return f"{type(self).__name__}({getattr(settings[0], '__name__', settings[0])})"


def next_size(size: int | tuple[int, ...], sizes: tuple[int, ...]) -> int | None:
    """The first of the sizes that is above this one."""
    return next((other for other in sizes if other > np.max(size)), None)
