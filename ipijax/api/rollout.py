"""Simulating a closed loop."""

from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jaxtyping import PyTree

from ipijax.flow.field import closed_loop_rates
from ipijax.flow.holding import Holding, UpToSamples
from ipijax.flow.solvers import Rodas3
from ipijax.problem.plant import Plant
from ipijax.problem.problem import Problem
from ipijax.problem.sampling import next_sample
from ipijax.problem.tracing import trace_policy, trace_problem
from ipijax.tracing.checks import as_count, as_floats, is_traced, require_positive
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.ranges import refuse_unknown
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

# Chatter rejects several steps for each of the shortest that is taken, and rejections count.
_MOST_STEPS, _MOST_SAMPLES = 16**5, 500_000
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
    **parameters: Numbers,
) -> Rollout:
    """Simulate the policy from ``x0``, a state or any batch of them, for ``duration``.

    Steps adapt to a relative tolerance of 1e-9, but are never shorter than 1/60,000 of the
    duration, so that a switching policy is followed too. A path that leaves the finite numbers
    raises `SolveError`, or under a transform ends in NaN.

    A horizon is the default duration, and the longest. From where a path reaches a target, its
    state and its action stay as they were. The return includes the terminal reward if the run ends.
    With a sample time, the policy is asked at each sample from time zero, and its action is held.

    Args:
        points: The number of times to record.
        stiff: Use an implicit solver, which is faster for stiff plants.
        parameters: Values for the problem's ``parameters``, which the plant and the policy get.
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
    refuse_unknown(parameters, plant.parameters)
    parts = [starts, *(plant.ranges.chosen(parameters) if plant.ranges else [])]
    if (
        plant.sampling
        and not is_traced((length, plant.sampling))
        and length > _MOST_SAMPLES * plant.sampling.time
    ):
        raise ValueError(f"The duration is over {_MOST_SAMPLES:,} samples. Simulate it in pieces.")
    inputs = plant, trace_policy(policy, plant), parts, length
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
    parts: list[Array],
    duration: Scalar,
    points: int,
    stiff: bool,
    transformed: bool,
) -> Rollout:
    box, shares = jax.lax.stop_gradient(plant.states), np.linspace(0, 1, points)
    ending, n, size = plant.ending, plant.own, box.size
    clock: Array = jnp.zeros(0)
    if ending is not None and ending.horizon is not None:
        duration, clock = (
            jnp.where(duration < ending.horizon, duration, ending.horizon),
            ending.horizon[None],
        )

    def state(y: Array) -> State:
        return box.centre + box.radius * y[:size]

    def sampled(y: Array) -> Array:
        return jnp.asarray(y).at[size:-1].set(policy(state(y)))

    # Time and state are scaled to order one, so that one tolerance suits any units.
    def field(share: Any, y: Array, loop: tuple[Plant, Policy, Array]) -> Array:
        plant, policy, duration = loop
        act = (lambda x: y[size:-1]) if plant.sampling else policy
        velocity, reward = closed_loop_rates(plant, act, duration * share, state(y))
        return duration * jnp.concatenate([velocity / box.radius, held, reward[None]])

    # Only DirectAdjoint gives both modes of differentiation, but it is slow to compile.
    adjoint = diffrax.DirectAdjoint() if transformed else diffrax.ForwardMode()
    longest, event = None, None
    if ending is not None and (target := ending.target) is not None:
        longest = 1 / _STEPS_TO_A_TARGET
        event = diffrax.Event(
            lambda t, y, args, **_: target(state(y)), optx.Newton(1e-10, 1e-12), False
        )
    controller: Any = diffrax.PIDController(
        rtol=1e-9, atol=1e-11, dtmin=1 / 60_000, dtmax=longest, norm=optx.max_norm
    )
    if stiff:
        controller = diffrax.ClipStepSizeController(controller, step_ts=jnp.asarray(shares))
    solver: diffrax.AbstractSolver = Rodas3() if stiff else diffrax.Tsit5(scan_kind="bounded")
    held = np.zeros(0)
    if plant.sampling is not None:
        period, held = plant.sampling.time / duration, np.zeros(plant.actions.size)
        solver, controller = Holding(solver, period, sampled), UpToSamples(controller, period)

    def path(*parts: Array) -> tuple[Array, Array, Array]:
        x = jnp.concatenate([*parts, clock])
        length = duration if ending is None else jnp.where(ending.over(x), 0, duration)
        solved = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            solver,
            t0=0.0,
            t1=1.0,
            dt0=1e-4,
            y0=jnp.concatenate([box.normalise(x), held, np.zeros(1)]),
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
        x = jnp.asarray(jax.vmap(state)(y))
        earned: Array = y[-1, -1]
        if ending is not None:
            over = arrived | (length == 0) | jnp.any(duration >= clock)
            earned += over * jnp.exp(-plant.discount_rate * length * share) * ending.paid(x[-1])
        u: Array = jax.vmap(policy)(x)
        if plant.sampling is not None:
            due = next_sample(shares, period)[0] & ~(arrived & (shares >= share))
            u = jnp.where(due[:, None], u, y[:, size:-1])
        return x[:, :n], u, earned

    signature = "(n)" + ",(p)" * (len(parts) - 1) + "->(t,n),(t,m),()"
    batch = jnp.broadcast_shapes(*(part.shape[:-1] for part in parts))
    parts = [jnp.broadcast_to(part, (*batch, part.shape[-1])) for part in parts]
    return Rollout(duration * shares, *jnp.vectorize(path, signature=signature)(*parts))
