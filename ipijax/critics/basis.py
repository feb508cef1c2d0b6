"""What every basis offers. Only `count` and `features` are required; the rest are fast paths."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from ipijax.critics.critic import Critic, Fitting, Use
from ipijax.critics.rows import Rows
from ipijax.tracing.linalg import ridged_solve
from ipijax.tracing.types import (
    Action,
    Array,
    Matrix,
    State,
)


class Basis(Critic):
    """N features φ(x). A critic with K outputs is φ(x) @ weights, for weights of shape (N, K)."""

    #: The default ridge, as a share of the Gram matrix's mean diagonal.
    ridge: ClassVar[float] = 1e-12
    accuracy: ClassVar[float] = 1e-5
    linear: ClassVar[bool] = True

    def default_fitter(self, use: Use) -> Fitting:
        return Fitting.LEAST_SQUARES

    def as_actor(self, reach: Action) -> Self:
        return self

    @property
    def degrees(self) -> tuple[int, ...]:
        """The total degree of each feature, as far as it counts against that of another basis."""
        return (0,) * self.count

    @property
    @abc.abstractmethod
    def count(self) -> int:
        """N. It must not allocate anything of that size."""

    @abc.abstractmethod
    def features(self, x: State) -> Array:
        """φ(x), of order one on the domain."""

    def table(self, points: Array) -> Array:
        """The features of a batch of points, along the first axis, where XLA vectorises best."""
        flat = jax.vmap(self.features, out_axes=1)(points.reshape(-1, points.shape[-1]))
        return flat.reshape(-1, *points.shape[:-1])

    def init(self, outputs: int) -> Matrix:
        return np.zeros((self.count, outputs))

    def apply(self, weights: Matrix, x: State) -> Array:
        return self.combine(weights, x)

    def combine(self, weights: Matrix, x: State) -> Array:
        """φ(x) @ weights."""
        return self.features(x) @ weights

    def gram(self, groups: Sequence[Rows]) -> tuple[Array, Array] | None:
        """Ψ'Ψ, of shape (K, N, K, N), and Ψ'b, if structure gives them without the design Ψ."""
        return None

    def summit(self, weights: Array) -> State | None:
        """Where φ(x) @ weights is greatest, if a closed form says so and may be clipped."""
        return None

    def with_penalty(self, penalty: Any) -> Self:
        """As a basis over the action, the one for a plant with this penalty."""
        return self

    def project(self, function: Callable[[Array], Array], points: Array) -> Any:
        """Weights that come close to a function of a batch of states, at least at the points."""
        design = jax.vmap(self.features)(points)
        return ridged_solve(design.T @ design, design.T @ function(points))
