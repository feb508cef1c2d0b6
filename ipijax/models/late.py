"""A designed policy and its value, adapted to a plant whose actions are delayed or sensors lag."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import Action, Array, Count, Matrix, Policy, Scalar, State, States, Value

_PASSES = 3


class Anticipating(eqx.Module):
    """A policy that acts for where the state will be once a delay and the sensors' lags are over.

    It solves u = policy(x + lead·f(x, u)), which is Smith's predictor to first order in the lead.

    Attributes:
        relaxation: The inverse of that equation's slope at the goal, where one pass then solves it.
    """

    policy: Policy
    plant: Plant
    lead: Array
    relaxation: Matrix

    def __call__(self, x: State) -> Action:
        def improved(k: Count, so_far: tuple[Action, Action]) -> tuple[Action, Action]:
            u = so_far[0]
            asked = self.policy(x + (k > 0) * self.lead * self.plant.dynamics(x, u))
            relaxed = self.plant.limit(u + self.relaxation @ (asked - u))
            return jnp.where(k > 0, relaxed, asked), asked

        first = jnp.asarray(self.plant.limit(np.zeros(self.plant.actions.size)))
        return jax.lax.fori_loop(0, _PASSES + 2, improved, (first, first))[1]


class Corrected(eqx.Module):
    """A multiple of the designed value plus a quadratic, which is exact for a linear loop."""

    value: Value
    box: Box
    weights: Array

    @classmethod
    def fitted(cls, value: Value, box: Box, starts: States, returns: Array) -> Self:
        """By least squares, on the returns that are finite."""
        features = np.asarray(_features(cls(value, box, np.zeros(0)), starts))
        known = np.isfinite(returns) & np.isfinite(features).all(axis=1)
        sizes = np.linalg.norm(features[known], axis=0) + 1e-300
        weights = np.linalg.lstsq(features[known] / sizes, returns[known], rcond=1e-5)[0]
        return cls(value, box, weights / sizes)

    def features(self, x: State) -> Array:
        z, angles = self.box.normalise(x), np.array(self.box.periodic)
        harmonics = jnp.where(angles, jnp.sin(np.pi * z), z), jnp.cos(np.pi * z[angles])
        z = jnp.concatenate([np.ones(1), *harmonics])
        first, second = np.triu_indices(len(z))
        return jnp.append(self.value(x), z[first] * z[second])

    def __call__(self, x: State) -> Scalar:
        return self.weights @ self.features(x)


@compiled_with(light=True)
def _features(value: Corrected, states: States) -> Array:
    return jax.vmap(value.features)(states)
