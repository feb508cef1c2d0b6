"""A zero-order hold within one diffrax solve. The action is a part of the solved vector."""

from collections.abc import Callable

import diffrax
import jax.numpy as jnp
from jaxtyping import PyTree

from ipijax.flow.stepping import Wrapped
from ipijax.problem.sampling import next_sample
from ipijax.tracing.types import Array, Scalar


class Holding(Wrapped):
    """Before a step that begins at a sample, ``sample`` puts a new action into the vector."""

    period: Scalar
    sample: Callable[[Array], Array]

    def step(  # type: ignore[override]
        self,
        terms: PyTree,
        t0: Scalar,
        t1: Scalar,
        y0: Array,
        args: PyTree,
        memory: PyTree,
        _: PyTree,
    ) -> PyTree:
        y0 = jnp.where(next_sample(t0, self.period)[0], self.sample(y0), y0)
        return self.solver.step(terms, t0, t1, y0, args, memory, True)


class UpToSamples(diffrax.AbstractStepSizeController):
    """A controller's steps, cut short at each sample."""

    control: diffrax.AbstractStepSizeController
    period: Scalar

    def wrap(self, direction: PyTree) -> "UpToSamples":
        return UpToSamples(self.control.wrap(direction), self.period)

    def init(self, *inputs: PyTree) -> PyTree:  # type: ignore[override]
        end, state = self.control.init(*inputs)
        return jnp.minimum(end, self.period), state

    def adapt_step_size(self, *inputs: PyTree) -> PyTree:  # type: ignore[override]
        accepted, begin, end, *rest = self.control.adapt_step_size(*inputs)
        return (
            accepted,
            begin,
            jnp.minimum(end, next_sample(jnp.asarray(begin), self.period)[1]),
            *rest,
        )
