"""Simulating a closed loop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from jax import Array

from ipijax.flow.field import closed_loop_rates
from ipijax.flow.solvers import Rodas3
from ipijax.problem.plant import Plant, trace_policy, trace_problem
from ipijax.problem.problem import Problem
from ipijax.tracing.checks import as_count, as_floats, is_traced, require_positive
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Policy,
)
from ipijax.verdict.result import SolveError

_MOST_STEPS = 16**4


class Rollout(NamedTuple):
    """A closed-loop path at T evenly spaced times. Periodic axes are not wrapped.

    Attributes:
        t: (T,).
        x: (T, n), after any batch axes of the start.
        u: (T, m), likewise.
        discounted_return: ∫ exp(−discount_rate·t) R dt over the duration.
    """

    t: Array
    x: Array
    u: Array
    discounted_return: Array


def rollout(
    problem: Problem,
    policy: Callable[[Array], Any],
    x0: Any,
    duration: float,
    *,
    points: int = 501,
    stiff: bool = False,
) -> Rollout:
    """Simulate the policy from ``x0``, a state or any batch of them, for ``duration``.

    Steps adapt to a relative tolerance of 1e-9, but are never shorter than 1/60,000 of the
    duration, so that a switching policy is followed too. A path that leaves the finite numbers
    raises `SolveError`, or under a transform ends in NaN.

    Args:
        points: The number of times to record.
        stiff: Use an implicit solver, which is faster for stiff plants.
    """
    plant = trace_problem(problem)
    if plant.dynamics is None:
        raise ValueError("The problem's dynamics are unknown, so it cannot be simulated.")
    x0, duration, n = as_floats(x0, "x0"), as_floats(duration, "duration"), plant.states.size
    require_positive(duration, "duration")
    x0 = x0.reshape(1) if x0.ndim == 0 and n == 1 else x0
    if x0.shape[-1:] != (n,):
        raise ValueError(f"x0 has shape {x0.shape}, but its last axis must have length {n}.")
    inputs = plant, trace_policy(policy, plant), x0, duration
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
    duration: Array,
    points: int,
    stiff: bool,
    transformed: bool,
) -> Rollout:
    box, shares = jax.lax.stop_gradient(plant.states), np.linspace(0, 1, points)

    # Time and state are scaled to order one, so that one tolerance suits any units.
    def field(share: Any, y: Array, loop: tuple[Plant, Policy, Array]) -> Array:
        plant, policy, duration = loop
        x = box.centre + box.radius * y[:-1]
        velocity, reward = closed_loop_rates(plant, policy, duration * share, x)
        return duration * jnp.append(velocity / box.radius, reward)

    # Only DirectAdjoint gives both modes of differentiation, but it is slow to compile.
    adjoint = diffrax.DirectAdjoint() if transformed else diffrax.ForwardMode()
    controller: Any = diffrax.PIDController(
        rtol=1e-9, atol=1e-11, dtmin=1 / 60_000, norm=optx.max_norm
    )
    if stiff:
        controller = diffrax.ClipStepSizeController(controller, step_ts=jnp.asarray(shares))

    def path(x: Array) -> tuple[Array, Array, Array]:
        y = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            Rodas3() if stiff else diffrax.Tsit5(scan_kind="bounded"),
            t0=0.0,
            t1=1.0,
            dt0=1e-4,
            y0=jnp.append(box.normalise(x), 0.0),
            args=(plant, policy, duration),
            saveat=diffrax.SaveAt(ts=jnp.asarray(shares)),
            stepsize_controller=controller,
            adjoint=adjoint,
            max_steps=_MOST_STEPS,
            throw=False,
        ).ys
        y = jnp.where(jnp.isfinite(y), y, jnp.nan)
        x = jax.vmap(lambda z: box.centre + box.radius * z)(y[:, :-1])
        return x, jax.vmap(policy)(x), y[-1, -1]

    return Rollout(duration * shares, *jnp.vectorize(path, signature="(n)->(t,n),(t,m),()")(x0))
