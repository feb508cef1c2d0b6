"""One closed-loop path across one span of time, by an adaptive diffrax solve.

The solved vector holds the state's offset from the box's centre, then the return and the return of
|R| since the solve began.
"""

import enum
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import optimistix as optx

from ipijax.flow.field import closed_loop_rates, with_cheap_slope
from ipijax.flow.solvers import Rodas3
from ipijax.flow.stepping import CHATTER, FAR, SHORTEST_STEP, STUCK, Edges, Limited, Pace, Sliding
from ipijax.problem.sampling import next_sample
from ipijax.tracing.types import Action, Array, Count, Flag, Policy, Scalar, State

_STEPS_IN_PLACE = 1024  # A path that chatters in place this long does so to its segment's end.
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
    VIOLATES = enum.auto()


class Reached(NamedTuple):
    """How far a path got: the time, the state, the returns of R and of |R|, and the pace.

    With a sample time it also has the action that is held.
    """

    t: Scalar
    x: State
    earned: Scalar
    absolute: Scalar
    pace: Pace
    action: Action | None


class Precision(NamedTuple):
    """A step may err by ``accuracy`` of the box, and by that share of ``scale`` in the return.

    Attributes:
        hold: The time for which each action is held, if it is.
        patience: How many times the usual counts of steps that calls for.
    """

    time_scale: Scalar
    accuracy: Scalar
    scale: Scalar
    hold: Scalar | None = None
    patience: Count | int = 1


def cross(
    edges: Edges,
    policy: Policy,
    start: Reached,
    end: Scalar,
    precision: Precision,
    budget: Count,
    stiff: bool,
) -> tuple[Reached, Count]:
    """Carry a path on to the time ``end``, in at most ``budget`` steps. Also gives its outcome."""
    plant, box, time_scale = edges.plant, edges.plant.states, precision.time_scale
    policy = with_cheap_slope(policy, plant) if stiff else policy

    def solved(last: Reached) -> Reached:
        if precision.hold is None:
            return _solve(edges, policy, last, end, precision, budget, stiff)
        due, until = next_sample(last.t, precision.hold)
        u = jnp.where(due, policy(last.x), last.action)  # type: ignore[arg-type]
        last, until = last._replace(action=u), jnp.minimum(until, end)
        if plant.targeted or plant.constraints:  # The last step says nothing of where u leads.
            step = jnp.minimum(last.pace.step, edges.first_step(last.x, u, time_scale))
            last = last._replace(pace=last.pace._replace(step=step))
        return _solve(edges, lambda x: u, last, until, precision, budget, stiff)

    def advance(last: Reached) -> Reached:
        now = solved(last)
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
        return (now.t < end) & ~now.pace.stuck & (now.pace.steps < budget) & ~edges.stop(now.x)

    last = jax.lax.while_loop(unfinished, advance, start)
    stuck = jnp.where(box.distance(last.x) > _BLOWN_UP, Outcome.ESCAPES, Outcome.UNDEFINED)
    stuck = jnp.where(last.pace.stuck, stuck, Outcome.FINITE)
    return last, jnp.where(edges.violated(last.x), Outcome.VIOLATES, stuck)


def _solve(
    edges: Edges,
    policy: Policy,
    last: Reached,
    end: Scalar,
    precision: Precision,
    budget: Count,
    stiff: bool,
) -> Reached:
    plant, box, n = edges.plant, edges.plant.states, edges.plant.states.size
    offset = box.offset(last.x, box.centre)
    origin, length = last.x - offset, jnp.maximum(end - last.t, STUCK * precision.time_scale)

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
        Sliding(solver, sizes, accuracy, SHORTEST_STEP * time_scale),
        t0=0.0,
        t1=1.0,
        dt0=None,
        y0=jnp.pad(offset, (0, 2)),
        saveat=diffrax.SaveAt(t1=True, controller_state=True),
        stepsize_controller=Limited(control, edges, origin, time_scale, first, budget),
        adjoint=diffrax.ForwardMode(),
        max_steps=_STEPS_IN_PLACE,
        throw=False,
    )
    share, y, pace = solved.ts[0], solved.ys[0], solved.controller_state  # type: ignore[index]
    t, pace = (
        jnp.where(share < 1, last.t + length * share, end),
        pace._replace(step=length * pace.step),
    )
    returns = last.earned + y[n], last.absolute + y[n + 1]
    return Reached(t, origin + y[:n], *returns, pace, last.action)
