"""One closed-loop path across one span of time, by an adaptive diffrax solve.

The solved vector holds the state's offset from the box's centre, then the return and the return of
|R| since the solve began. diffrax's solver and controller are each wrapped, since a plain pair would
stall for ever on a switching policy and could leap a small set.
"""

import enum
from typing import ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jaxtyping import PyTree

from ipijax.flow.field import closed_loop_rates, with_cheap_slope
from ipijax.flow.solvers import Rodas3
from ipijax.problem.plant import Plant
from ipijax.tracing.types import Array, Count, Flag, Policy, Scalar, State

#: A switching policy would shrink the step for ever, yet steps of this share of the time scale
#: follow it well. They chatter about the switch, by less than `CHATTER` half-widths.
SHORTEST_STEP, CHATTER = 1 / 256, 5e-3
#: Half-widths of the box beyond which the square of a state soon overflows.
FAR = 1e40

_STEPS_IN_PLACE = 1024  # A path that chatters in place this long does so to its segment's end.
# Near the box no step moves more half-widths than this, or it could leap a small rewarded set.
_STRIDE = 0.1
# A step below this share of its segment is lost in rounding, so the path is stuck.
_STUCK = 1e-12
# A path that is stuck this many half-widths out has blown up; nearer in, it has met NaN.
_BLOWN_UP = 10


class Outcome(enum.IntEnum):
    """What became of a path's return."""

    FINITE = 0
    UNBOUNDED = enum.auto()
    ESCAPES = enum.auto()
    INFINITE_COST = enum.auto()
    UNDEFINED = enum.auto()
    UNDECIDED = enum.auto()


class Pace(NamedTuple):
    """What the step controller carries.

    Attributes:
        step: The length to try next.
        forced: Whether any step has been near the shortest.
        stuck: Whether no step is short enough.
        steps: Steps tried.
    """

    step: Scalar
    forced: Flag
    stuck: Flag
    steps: Count


class Reached(NamedTuple):
    """How far a path got: the time, the state, the returns of R and of |R|, and the pace."""

    t: Scalar
    x: State
    earned: Scalar
    absolute: Scalar
    pace: Pace


class Precision(NamedTuple):
    """A step may err by ``accuracy`` of the box, and by that share of ``scale`` in the return."""

    time_scale: Scalar
    accuracy: Scalar
    scale: Scalar


def cross(
    plant: Plant,
    policy: Policy,
    start: Reached,
    end: Scalar,
    precision: Precision,
    budget: Count,
    stiff: bool,
) -> tuple[Reached, Count]:
    """Carry a path on to the time ``end``, in at most ``budget`` steps. Also gives its outcome."""
    box, time_scale = plant.states, precision.time_scale
    policy = with_cheap_slope(policy, plant) if stiff else policy

    def advance(last: Reached) -> Reached:
        now = _solve(plant, policy, last, end, precision, budget, stiff)
        stays = (now.pace.steps - last.pace.steps == _STEPS_IN_PLACE) & (now.t < end)
        stays &= jnp.max(jnp.abs(now.x - last.x) / box.radius) < CHATTER
        stays &= now.pace.step <= 8 * SHORTEST_STEP * time_scale
        stays &= now.t - last.t > 2 * time_scale
        rate = jnp.maximum(plant.discount_rate, 1e-100 / time_scale)
        again = -jnp.expm1(-rate * (end - now.t)) / jnp.expm1(rate * (now.t - last.t))
        again = jnp.where(stays, again, 0)
        return now._replace(
            t=jnp.where(stays | (box.distance(now.x) > FAR), end, now.t),
            earned=now.earned + again * (now.earned - last.earned),
            absolute=now.absolute + again * (now.absolute - last.absolute),
        )

    def unfinished(now: Reached) -> Flag:
        return (now.t < end) & ~now.pace.stuck & (now.pace.steps < budget)

    last = jax.lax.while_loop(unfinished, advance, start)
    stuck = jnp.where(box.distance(last.x) > _BLOWN_UP, Outcome.ESCAPES, Outcome.UNDEFINED)
    return last, jnp.where(last.pace.stuck, stuck, Outcome.FINITE)


def _solve(
    plant: Plant,
    policy: Policy,
    last: Reached,
    end: Scalar,
    precision: Precision,
    budget: Count,
    stiff: bool,
) -> Reached:
    box, n = plant.states, plant.states.size
    offset = box.offset(last.x, box.centre)
    origin, length = last.x - offset, jnp.maximum(end - last.t, _STUCK * precision.time_scale)

    @jax.jit
    def field(share: Scalar, y: Array) -> Array:
        velocity, reward = closed_loop_rates(plant, policy, last.t + length * share, origin + y[:n])
        return length * jnp.concatenate([velocity, jnp.stack([reward, jnp.abs(reward)])])

    in_return = precision.scale + 1e-6 * last.absolute + 1e-300
    sizes = jnp.concatenate([box.radius, jnp.stack([in_return, jnp.inf])])
    accuracy = precision.accuracy
    control = diffrax.PIDController(accuracy, accuracy * sizes, optx.max_norm, factormax=5.0)
    # Time runs from 0 to 1, since diffrax compiles much more for ends that are not constants.
    time_scale, first = (
        precision.time_scale / length,
        last.pace._replace(step=last.pace.step / length),
    )
    solver = Rodas3() if stiff else diffrax.Tsit5(scan_kind="lax")
    solved = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, _: field(t, y)),
        _Sliding(solver, sizes, accuracy, SHORTEST_STEP * time_scale),
        t0=0.0,
        t1=1.0,
        dt0=None,
        y0=jnp.pad(offset, (0, 2)),
        saveat=diffrax.SaveAt(t1=True, controller_state=True),
        stepsize_controller=_Limited(control, box.radius, time_scale, first, budget),
        adjoint=diffrax.ForwardMode(),
        max_steps=_STEPS_IN_PLACE,
        throw=False,
    )
    share, y, pace = solved.ts[0], solved.ys[0], solved.controller_state  # type: ignore[index]
    t, pace = (
        jnp.where(share < 1, last.t + length * share, end),
        pace._replace(step=length * pace.step),
    )
    return Reached(t, origin + y[:n], last.earned + y[n], last.absolute + y[n + 1], pace)


class _Sliding(diffrax.AbstractWrappedSolver):
    """Takes Euler's step where the solver's own is too inaccurate, and can be no shorter.

    Across a switch Euler's rule slides as Filippov's solution does, where the stages of a
    high-order rule stray far to either side.
    """

    solver: diffrax.AbstractSolver
    sizes: Array
    accuracy: Scalar
    shortest: Scalar

    scan_kind: ClassVar[str] = "lax"  # diffrax asks a wrapper whatever it asks the wrapped.

    @property
    def term_structure(self) -> PyTree:
        return self.solver.term_structure

    @property
    def interpolation_cls(self) -> PyTree:
        return self.solver.interpolation_cls

    def order(self, terms: PyTree) -> int | None:
        return self.solver.order(terms)

    def func(self, *inputs: PyTree) -> PyTree:  # type: ignore[override]
        return self.solver.func(*inputs)

    def init(self, *inputs: PyTree) -> PyTree:  # type: ignore[override]
        return self.solver.init(*inputs)

    def step(
        self, terms: PyTree, t0: Scalar, t1: Scalar, y0: Array, args: None, memory: PyTree, _: Flag
    ) -> PyTree:  # type: ignore[override]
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


class _Limited(diffrax.AbstractStepSizeController):
    """A controller's steps, no shorter than a switch needs and no longer than a stride."""

    control: diffrax.PIDController
    radius: State
    time_scale: Scalar
    first: Pace
    budget: Count

    def wrap(self, direction: PyTree) -> "_Limited":
        return self

    def init(self, terms: PyTree, t0: Scalar, *_: PyTree) -> tuple[Scalar, Pace]:  # type: ignore[override]
        return t0 + self.first.step, self.first

    def adapt_step_size(
        self,
        t0: Scalar,
        t1: Scalar,
        y0: Array,
        y1: Array,
        args: None,
        error: Array,
        order: int,
        pace: Pace,
    ) -> PyTree:  # type: ignore[override]
        h, n, one = t1 - t0, len(self.radius), np.ones(())
        accurate, begin, end, *_ = self.control.adapt_step_size(
            0.0, h, y0, y1, args, error, order, (one, one, False)
        )
        distances = jnp.abs(y0[:n]) / self.radius
        in_state = jnp.max(jnp.abs(error[:n]) / self.radius / jnp.maximum(distances, 1))
        chatters = (in_state < CHATTER / 2) & jnp.isfinite(error).all()
        shortest = jnp.where(chatters, SHORTEST_STEP * self.time_scale, 0)
        accepted = accurate | (pace.step <= shortest)
        step = jnp.maximum(jnp.nan_to_num(end - begin, nan=h / 5), shortest)
        # A step that was cut short at the segment's end says little of the next.
        step = jnp.where(accepted & (h < 0.99 * pace.step), jnp.maximum(pace.step, step), step)
        moved = jnp.max(jnp.abs(y1 - y0)[:n] / self.radius) + 1e-300
        stride = jnp.maximum(_STRIDE * h / moved, shortest)
        step = jnp.where(accepted & (distances.max() < 2), jnp.minimum(step, stride), step)

        stuck = step < _STUCK * (self.time_scale + 1)
        pace = Pace(step, pace.forced | (step <= 8 * shortest), stuck, pace.steps + 1)
        halts = stuck | (pace.steps >= self.budget) | (distances.max() > FAR)
        result = diffrax.RESULTS.where(
            halts, diffrax.RESULTS.event_occurred, diffrax.RESULTS.successful
        )
        t = jnp.where(accepted, t1, t0)
        return accepted, t, t + step, False, pace, result
