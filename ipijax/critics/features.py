"""A basis that the user writes."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from ipijax.critics.basis import Basis
from ipijax.problem.box import Box
from ipijax.problem.tracing import trace
from ipijax.tracing.arrays import rms, scatter
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Array,
    State,
    UserFunction,
)


class Features(Basis):
    """The entries of ``function(x)``, a vector. They may be of any size, and dependent.

    IAPI, IQPI and ICPI also learn how the return depends on the action, which takes terms of
    lower order than the value does; for them a constant and the state's entries are added.
    """

    function: UserFunction = eqx.field(static=True)
    traced: Any = eqx.field(default=None, kw_only=True, repr=False)
    sizes: Array = eqx.field(default=None, kw_only=True, repr=False)

    ridge: ClassVar[float] = 1e-20
    accuracy: ClassVar[float] = 1e-8
    extrapolates: ClassVar[bool] = True

    def place(self, domain: Box, for_actions: bool = False) -> Self:
        def features(x: State, box: Box) -> Array:
            given = jnp.atleast_1d(jnp.asarray(self.function(x), float))
            if given.ndim != 1 or not given.size:
                raise ValueError(f"it must return a vector, not shape {given.shape}")
            return jnp.concatenate([given, jnp.ones(1), box.normalise(x)]) if for_actions else given

        traced = trace(features, "The function of Features", [domain.size], domain, None)
        size = _sizes(traced, domain.at(scatter(256, domain.size)))
        return dataclasses.replace(self, domain=domain, traced=traced, sizes=size)

    @property
    def count(self) -> int:
        return self.traced.shape[0]

    def features(self, x: State) -> Array:
        return self.traced(x) / self.sizes


@compiled_with(light=True)
def _sizes(function: Callable[[Array], Array], points: Array) -> Array:
    size = rms(jax.lax.stop_gradient(jax.vmap(function)(points)), axis=0)
    return jnp.where(size > 0, size, 1.0)
