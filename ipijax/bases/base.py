"""What every basis offers. Only `count` and `features` are required; the rest are fast paths."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from jax import Array

from ..arrays import Points, chunked_map
from ..linalg import ridged_solve
from ..problem.box import Box

if TYPE_CHECKING:
    from ..fitters.rows import Rows


class Basis(eqx.Module):
    """N features φ(x). A critic with K outputs is φ(x) @ weights, for weights of shape (N, K).

    Attributes:
        domain: The box that the solver has placed the basis on.
    """

    domain: Any = eqx.field(default=None, kw_only=True, repr=False)

    #: The default ridge, as a share of the Gram matrix's mean diagonal.
    ridge: ClassVar[float] = 1e-12
    #: The relative tolerance to which closed loops are simulated when judging an answer.
    accuracy: ClassVar[float] = 1e-5
    #: Whether the critic is linear in its weights.
    linear: ClassVar[bool] = True
    #: Whether it holds a quadratic exactly, and so beyond its domain too.
    extrapolates: ClassVar[bool] = False

    def __str__(self) -> str:
        settings = [getattr(self, f.name) for f in dataclasses.fields(self) if f.repr] or [""]
        return f"{type(self).__name__}({getattr(settings[0], '__name__', settings[0])})"

    def place(self, domain: Box, for_actions: bool = False) -> Self:
        """The basis on a box. ``for_actions`` says that it will multiply action features."""
        return dataclasses.replace(self, domain=domain)

    def as_actor(self, reach: Array) -> Self:
        """The basis for outputs that are actions of about this size, and not values."""
        return self

    @property
    @abc.abstractmethod
    def count(self) -> int:
        """N. It must not allocate anything of that size."""

    @abc.abstractmethod
    def features(self, x: Array) -> Array:
        """φ(x), of order one on the domain."""

    def table(self, points: Array) -> Array:
        """The features of a batch of points, along the first axis, where XLA vectorises best."""
        flat = jax.vmap(self.features, out_axes=1)(points.reshape(-1, points.shape[-1]))
        return flat.reshape(-1, *points.shape[:-1])

    def initial(self, outputs: int) -> Any:
        """The weights of a critic that is zero everywhere."""
        return np.zeros((self.count, outputs))

    def combine(self, weights: Any, x: Array) -> Array:
        """φ(x) @ weights."""
        return self.features(x) @ weights

    def slope(self, weights: Any, x: Array) -> Array:
        """The gradient of the critic's first output."""
        return jax.grad(lambda y: self.combine(weights, y)[0])(x)

    def active(self, action_degrees: tuple[int, ...]) -> np.ndarray | None:
        """Which weights to fit, as a (K, N) mask, if outputs multiply actions of these degrees."""
        return None

    def at(self, weights: Any, points: Points) -> Array:
        """`combine` at each of the points."""
        return chunked_map(lambda x: self.combine(weights, x), points.states)

    def gram(self, groups: Sequence["Rows"]) -> tuple[Array, Array] | None:
        """Ψ'Ψ, of shape (K, N, K, N), and Ψ'b, if structure gives them without the design Ψ."""
        return None

    def project(self, function: Callable[[Array], Array], points: Array) -> Any:
        """Weights that come close to a function of a batch of states, at least at the points."""
        design = jax.vmap(self.features)(points)
        return ridged_solve(design.T @ design, design.T @ function(points))
