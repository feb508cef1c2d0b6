"""diffrax's solvers and its step controller, wrapped for closed loops.

A plain pair would stall for ever on a switching policy, and could leap a small target or an
obstacle.
"""

from typing import ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.problem.plant import Plant
from ipijax.tracing.types import (
    Action,
    Array,
    Count,
    Flag,
    Scalar,
    State,
)

#: A switching policy would shrink the step for ever, yet steps of this share of the time scale
#: follow it well. They chatter about the switch, by less than `CHATTER` half-widths.
SHORTEST_STEP, CHATTER = 1 / 256, 5e-3
#: Half-widths of the box beyond which the square of a state soon overflows.
FAR = 1e40

# Near the box no step moves more half-widths than this, or it could leap a small rewarded set.
_STRIDE = 0.1
# A step below this share of its segment is lost in rounding, so the path is stuck.
STUCK = 1e-12
# The shortest step towards a constraint, in time scales. It moves far less than any back-off.
_AT_A_WALL = SHORTEST_STEP / 16


class Pace(NamedTuple):
    """What the step controller carries.

    Attributes:
        step: The length to try next.
        forced: Whether any step has been near the shortest.
        stuck: Whether no step is short enough.
        steps: Steps tried.
        margin: The least of the constraints so far.
    """

    step: Scalar
    forced: Flag
    stuck: Flag
    steps: Count
    margin: Scalar


class Edges(eqx.Module):
    """What stops a path: the run's end, or a constraint broken by more than ``rounding``."""

    plant: Plant
    rounding: Array

    def ends(self, x: State) -> Array:
        return jnp.ones(1) if self.plant.ending is None else self.plant.ending.gaps(x)

    def margins(self, x: State) -> Array:
        return jnp.ones(1) if self.plant.constraints is None else self.plant.constraints(x)

    def violated(self, x: State) -> Flag:
        return jnp.any(self.margins(x) < -self.rounding)

    def first_step(self, x: State, u: Action, time_scale: Scalar) -> Scalar:
        """One that goes half way to the nearest edge, at the speed that u gives now."""
        gaps, rates = jax.jvp(
            lambda x: jnp.append(self.ends(x), self.margins(x)), (x,), (self.plant.dynamics(x, u),)
        )
        return jnp.fmax(jnp.nanmin(jnp.abs(gaps / rates)) / 2, _AT_A_WALL * time_scale)

    def stop(self, x: State) -> Flag:
        return jnp.any(self.ends(x) <= 0) | self.violated(x)


class Wrapped(diffrax.AbstractWrappedSolver):
    """A solver whose subclass changes only its step."""

    solver: diffrax.AbstractSolver  # type: ignore[misc]

    scan_kind: ClassVar[str] = "lax"  # diffrax asks a wrapper whatever it asks the wrapped.

    @property
    def term_structure(self) -> PyTree:
        return self.solver.term_structure

    @property
    def interpolation_cls(self) -> PyTree:  # type: ignore[override]
        return self.solver.interpolation_cls

    def order(self, terms: PyTree) -> int | None:
        return self.solver.order(terms)

    def func(self, *inputs: PyTree) -> PyTree:  # type: ignore[override]
        return self.solver.func(*inputs)

    def init(self, *inputs: PyTree) -> PyTree:  # type: ignore[override]
        return self.solver.init(*inputs)


class Sliding(Wrapped):
    """Takes Euler's step where the solver's own is too inaccurate, and can be no shorter.

    Across a switch Euler's rule slides as Filippov's solution does, where the stages of a
    high-order rule stray far to either side.
    """

    sizes: Array
    accuracy: Scalar
    shortest: Scalar

    def step(  # type: ignore[override]
        self, terms: PyTree, t0: Scalar, t1: Scalar, y0: Array, args: None, memory: PyTree, _: Flag
    ) -> PyTree:
        # After a slide the solver's remembered slope is stale, so it is always told of a jump.
        y1, error, dense, memory, result = _step(self.solver, terms, t0, t1, y0, memory)
        euler, sizes = y0 + dense["k"][0], self.sizes + jnp.maximum(jnp.abs(y0), jnp.abs(y1))
        inaccurate = jnp.max(jnp.abs(error) / sizes) >= self.accuracy
        inaccurate &= t1 - t0 < 1.001 * self.shortest
        slides = inaccurate & (jnp.max((jnp.abs(euler - y1) / sizes)[:-2]) < 4 * CHATTER)
        error = jnp.where(jnp.isfinite(y1).all(), error, jnp.inf)
        return jnp.where(slides, euler, y1), error, dense, memory, result


@eqx.filter_jit  # diffrax traces a step several times.
def _step(
    solver: diffrax.AbstractSolver, terms: PyTree, t0: Scalar, t1: Scalar, y0: Array, memory: PyTree
) -> PyTree:
    return solver.step(terms, t0, t1, y0, None, memory, True)


class Limited(diffrax.AbstractStepSizeController):
    """A controller's steps, no shorter than a switch needs and no longer than a stride."""

    control: diffrax.PIDController
    edges: Edges
    origin: State
    time_scale: Scalar
    first: Pace
    budget: Count

    def wrap(self, direction: PyTree) -> "Limited":
        return self

    def init(self, terms: PyTree, t0: Scalar, *_: PyTree) -> tuple[Scalar, Pace]:  # type: ignore[override]
        return t0 + self.first.step, self.first

    def adapt_step_size(  # type: ignore[override]
        self,
        t0: Scalar,
        t1: Scalar,
        y0: Array,
        y1: Array,
        args: None,
        error: Array,
        order: int,
        pace: Pace,
    ) -> PyTree:
        radius = self.edges.plant.states.radius
        h, n, one = t1 - t0, len(radius), np.ones(())
        accurate, begin, end, *_ = self.control.adapt_step_size(
            0.0, h, y0, y1, args, error, order, (one, one, False)
        )
        distances = jnp.abs(y0[:n]) / radius
        in_state = jnp.max(jnp.abs(error[:n]) / radius / jnp.maximum(distances, 1))
        chatters = (in_state < CHATTER / 2) & jnp.isfinite(error).all()
        shortest = jnp.where(chatters, SHORTEST_STEP * self.time_scale, 0)
        accepted = accurate | (pace.step <= shortest)
        step: Scalar = jnp.maximum(jnp.nan_to_num(end - begin, nan=h / 5), shortest)
        # A step that was cut short at the segment's end says little of the next.
        step = jnp.where(accepted & (h < 0.99 * pace.step), jnp.maximum(pace.step, step), step)
        moved = jnp.max(jnp.abs(y1 - y0)[:n] / radius) + 1e-300
        stride = jnp.maximum(_STRIDE * h / moved, shortest)
        step = jnp.where(accepted & (distances.max() < 2), jnp.minimum(step, stride), step)

        stuck = step < STUCK * (self.time_scale + 1)
        pace = Pace(step, pace.forced | (step <= 8 * shortest), stuck, pace.steps + 1, pace.margin)
        halts = stuck | (pace.steps >= self.budget) | (distances.max() > FAR)
        if self.edges.plant.conditions:
            before, after = self.origin + y0[:n], self.origin + y1[:n]
            accepted, step = self._near_edges(before, after, h, accepted, step)
            margin = jnp.fmin(pace.margin, self.edges.margins(after).min())
            pace = pace._replace(step=step, margin=jnp.where(accepted, margin, pace.margin))
            halts |= accepted & self.edges.stop(after)
        result = diffrax.RESULTS.where(
            halts, diffrax.RESULTS.event_occurred, diffrax.RESULTS.successful
        )
        t = jnp.where(accepted, t1, t0)
        return accepted, t, t + step, False, pace, result

    def _near_edges(
        self, before: State, after: State, h: Scalar, accepted: Flag, step: Scalar
    ) -> tuple[Flag, Scalar]:
        """No step is longer than it would take to reach an edge, or ends far beyond the run."""

        first, last = self.edges.ends(before), self.edges.ends(after)
        to_end = jnp.min(jnp.where(last < first, h * last / (first - last), jnp.inf))
        # A path that chatters along a constraint may turn back as fast as it has just left.
        first, last = self.edges.margins(before), self.edges.margins(after)
        to_wall = jnp.min(h * last / (jnp.abs(first - last) + 1e-300)) / 2
        to_wall = jnp.maximum(to_wall, _AT_A_WALL * self.time_scale)
        slack = 10 * self.control.rtol * self.time_scale
        leaps = self.edges.violated(after) & (h > 2 * _AT_A_WALL * self.time_scale)
        step = jnp.where(leaps, jnp.minimum(step, h / 2), step)
        accepted &= (to_end > -slack) & ~leaps
        onward = jnp.minimum(jnp.maximum(to_end, 0) + slack / 2, to_wall)
        return accepted, jnp.minimum(step, jnp.where(accepted, onward, h + to_end + slack / 2))
