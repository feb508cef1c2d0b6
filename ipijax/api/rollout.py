"""Simulating a closed loop."""

from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jaxtyping import PyTree

from ipijax.flow.field import closed_loop_rates
from ipijax.flow.solvers import Rodas3
from ipijax.problem.plant import Plant
from ipijax.problem.problem import Problem
from ipijax.problem.tracing import trace_policy, trace_problem
from ipijax.tracing.checks import as_count, as_floats, is_traced, require_positive
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Action,
    Array,
    Numbers,
    Policy,
    Scalar,
    State,
    UserFunction,
)
from ipijax.verdict.result import SolveError

_MOST_STEPS = 16**4
_STEPS_TO_A_TARGET = 2000  # At least, since a long step could leap a small one.


class Rollout(NamedTuple):
    """A closed-loop path at T evenly spaced times. Periodic axes are not wrapped.

    Attributes:
        t: (T,).
        x: (T, n), after any batch axes of the start.
        u: (T, m), likewise.
        discounted_return: ∫ exp(−discount_rate·t) R dt over the duration.
    """

    t: Array
    x: State
    u: Action
    discounted_return: Array


def rollout(
    problem: Problem,
    policy: UserFunction,
    x0: Numbers,
    duration: float | None = None,
    *,
    points: int = 501,
    stiff: bool = False,
) -> Rollout:
    """Simulate the policy from ``x0``, a state or any batch of them, for ``duration``.

    Steps adapt to a relative tolerance of 1e-9, but are never shorter than 1/60,000 of the
    duration, so that a switching policy is followed too. A path that leaves the finite numbers
    raises `SolveError`, or under a transform ends in NaN.

    A horizon is the default duration, and the longest. From where a path reaches a target, its
    state and its action stay as they were. The return includes the terminal reward if the run ends.

    Args:
        points: The number of times to record.
        stiff: Use an implicit solver, which is faster for stiff plants.
    """
    plant = trace_problem(problem)
    if plant.dynamics is None:
        raise ValueError("The problem's dynamics are unknown, so it cannot be simulated.")
    if duration is None and not plant.timed:
        raise TypeError("rollout needs a duration, since the problem has no horizon.")
    length = as_floats(problem.horizon if duration is None else duration, "duration")
    require_positive(length, "duration")
    starts, n = as_floats(x0, "x0"), problem.states.size
    starts = starts.reshape(1) if starts.ndim == 0 and n == 1 else starts
    if starts.shape[-1:] != (n,):
        raise ValueError(f"x0 has shape {starts.shape}, but its last axis must have length {n}.")
    inputs = plant, trace_policy(policy, plant), starts, length
    path = _rollout(*inputs, as_count(points, "points", 2), stiff, is_traced(inputs))
    if not is_traced(path) and not np.isfinite(path.discounted_return).all():
        broken = ~np.isfinite(path.x).all(axis=-1).reshape(-1, points).all(axis=0)
        raise SolveError(
            f"The path is not finite by t = {path.t[np.argmax(broken) or -1]:.4g}: the state "
            "escapes, or a function returns NaN along it. Shorten the duration, or for a very "
            "stiff plant pass stiff=True."
        )
    return path


@compiled_with("points", "stiff", "transformed")
def _rollout(
    plant: Plant,
    policy: Policy,
    x0: Array,
    duration: Scalar,
    points: int,
    stiff: bool,
    transformed: bool,
) -> Rollout:
    box, shares = jax.lax.stop_gradient(plant.states), np.linspace(0, 1, points)
    ending, n = plant.ending, x0.shape[-1]
    clock: Array = jnp.zeros(0)
    if ending is not None and ending.horizon is not None:
        duration, clock = (
            jnp.where(duration < ending.horizon, duration, ending.horizon),
            ending.horizon[None],
        )

    def state(y: Array) -> State:
        return box.centre + box.radius * y[:-1]

    # Time and state are scaled to order one, so that one tolerance suits any units.
    def field(share: Any, y: Array, loop: tuple[Plant, Policy, Array]) -> Array:
        plant, policy, duration = loop
        velocity, reward = closed_loop_rates(plant, policy, duration * share, state(y))
        return duration * jnp.append(velocity / box.radius, reward)

    # Only DirectAdjoint gives both modes of differentiation, but it is slow to compile.
    adjoint = diffrax.DirectAdjoint() if transformed else diffrax.ForwardMode()
    longest, event = None, None
    if ending is not None and (target := ending.target) is not None:
        longest = 1 / _STEPS_TO_A_TARGET
        event = diffrax.Event(
            lambda t, y, args, **_: target(state(y)), optx.Newton(1e-10, 1e-12), False
        )
    controller: diffrax.AbstractAdaptiveStepSizeController = diffrax.PIDController(
        rtol=1e-9, atol=1e-11, dtmin=1 / 60_000, dtmax=longest, norm=optx.max_norm
    )
    if stiff:
        controller = diffrax.ClipStepSizeController(controller, step_ts=jnp.asarray(shares))

    def path(x: State) -> tuple[Array, Array, Array]:
        x = jnp.concatenate([x, clock])
        length = duration if ending is None else jnp.where(ending.over(x), 0, duration)
        solved = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            Rodas3() if stiff else diffrax.Tsit5(scan_kind="bounded"),
            t0=0.0,
            t1=1.0,
            dt0=1e-4,
            y0=jnp.append(box.normalise(x), 0.0),
            args=(plant, policy, length),
            saveat=diffrax.SaveAt(
                subs=(diffrax.SubSaveAt(ts=jnp.asarray(shares)), diffrax.SubSaveAt(t1=True))
            ),
            event=event,
            stepsize_controller=controller,
            adjoint=adjoint,
            max_steps=_MOST_STEPS,
            throw=False,
        )
        saved: PyTree = solved
        y, last, share = saved.ys[0], saved.ys[1][0], saved.ts[1][0]
        arrived = solved.result == diffrax.RESULTS.event_occurred
        y = jnp.where((arrived & (shares >= share))[:, None], last[None, :], y)
        y = jnp.where(jnp.isfinite(y), y, jnp.nan)
        x, earned = jax.vmap(state)(y), y[-1, -1]
        if ending is not None:
            over = arrived | (length == 0) | jnp.any(duration >= clock)
            earned += over * jnp.exp(-plant.discount_rate * length * share) * ending.paid(x[-1])
        return x[:, :n], jax.vmap(policy)(x), earned

    return Rollout(duration * shares, *jnp.vectorize(path, signature="(n)->(t,n),(t,m),()")(x0))
