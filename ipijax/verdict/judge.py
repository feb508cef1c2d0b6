"""The verdict on a value and a policy, from closed-loop paths that start at fresh points.

The value's error is its distance from the simulated returns. For a solution, what a greedier
action would gain along those paths is added: to first order that is how far the returns
themselves lie below the optimum.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import corners, rms, scatter, span
from ..compiler import compiled_with, total
from ..improvement.maximiser import Maximiser
from ..methods.base import Method, Policy
from ..problem.box import Box
from ..problem.plant import Plant
from ..report import numbers
from .faults import first_fault, inspect
from .paths import SEGMENT_ENDS, Paths, follow
from .result import Code

#: The accuracy of simulation that suffices unless the value is nearly exact.
ROUGH = 1e-5

_STARTS = 256
_RECIPE_STARTS = 64
# Paths count as going somewhere while the discount leaves this much weight on them.
_RELEVANT = 0.02


class Verdict(eqx.Module):
    """The evidence on an answer. Errors are shares of the value's range over the box.

    Attributes:
        code: The outcome.
        error: The estimated rms error of the value.
        worst: The greatest error at any start, which is at the witness.
        residual: The rms Bellman residual at fresh points, as a share of the reward's range.
        mean_return: The mean closed-loop return from the box.
        settles: The share of paths that come to rest.
        leaves: The share of paths that leave the region where the critic was fitted.
        low: The least of each state along the paths.
        high: The greatest.
        witness: The start whose path failed, or else was worst predicted.
    """

    code: Array
    error: Array
    worst: Array
    residual: Array
    mean_return: Array
    settles: Array
    leaves: Array
    low: Array
    high: Array
    witness: Array

    def lines(self, domain: Box) -> list[tuple[str, str]]:
        """The evidence in words."""
        region = f"{numbers(domain.low)} to {numbers(domain.high)}"
        if not np.isfinite(self.mean_return):
            return [("closed loop", f"fails from x = {numbers(self.witness)}"), ("trusted", region)]
        settling = f"{float(self.settles):.0%} of paths come to rest"
        if self.settles < 0.5:
            settling = "it does not settle: it is unstable, keeps moving, or is very slow"
        leaving = "no path leaves it"
        if self.leaves > 0:
            extent = f"{numbers(self.low)} to {numbers(self.high)}"
            leaving = f"{float(self.leaves):.1%} of paths leave it, reaching {extent}"
        return [
            ("worst", f"{float(self.worst):.2g} of that range, at x = {numbers(self.witness)}"),
            ("residual", f"{float(self.residual):.2g} of the reward's range, rms at fresh points"),
            ("closed loop", f"mean return {float(self.mean_return):.6g}; {settling}"),
            ("trusted", f"{region}; {leaving}"),
        ]


def closed_loop(
    plant: Plant, method: Method, policy: Policy, accuracy: float = ROUGH, seed: int = 1
) -> Paths:
    """Paths from quasi-random points of the box, and then from its corners."""
    n, count = plant.states.size, _RECIPE_STARTS if method.recipe else _STARTS
    starts = plant.states.at(np.vstack([scatter(count, n, seed), corners(n, 16)]))
    least = np.array(max(accuracy, 1e-7 if method.plan.stiff else 0))
    return follow(plant, policy, starts, method.plan.units.time, least, method.plan.stiff)


def relevant(rate: Any, time_scale: Any, paths: Paths) -> Any:
    """Which of the paths' states matter to the value in the box."""
    early = rate * time_scale * np.append(0.0, SEGMENT_ENDS) < -np.log(_RELEVANT)
    return (paths.weights > 0) & early[:, None] & (paths.codes == Code.SUCCESS)[None, :]


def judge(
    plant: Plant,
    method: Method,
    value: Callable[[Array], Array],
    policy: Policy,
    paths: Paths,
    tolerance: Array,
    optimal: bool,
) -> Verdict:
    """Judge the value as that of the policy, or with ``optimal`` as the optimal one.

    The arguments must carry no derivatives.
    """
    plan = method.plan
    fault = inspect(plant, plan.usual, method.needs_affine)[0]
    claims = _claims(plant, plan.usual, value, policy, paths, optimal)
    scales = plant.states, plan.domain, plant.discount_rate, plan.units.time
    return _weigh(scales, claims, paths, fault, tolerance, np.array(optimal))


class _Claims(NamedTuple):
    """For each start: the value, the reward, the Bellman residual and the regret of its path."""

    predicted: Array
    reward: Array
    residual: Array
    regret: Array


@compiled_with("optimal", light=True)
def _claims(
    plant: Plant, usual: Box, value: Any, policy: Policy, paths: Paths, optimal: bool
) -> _Claims:
    terms = functools.partial(_terms, plant, Maximiser.of(plant, usual), value, policy, optimal)

    # Most segments are empty, since paths converge long before the last one.
    def at(part: tuple[Array, Array]) -> tuple[Array, ...]:
        blank = (jnp.zeros(len(part[0])),) * 4
        return jax.lax.cond(part[1].any(), jax.vmap(terms), lambda _: blank, part[0])

    predicted, reward, residual, gain = jax.lax.map(at, (paths.states, paths.weights > 0))
    regret = jnp.sum(jnp.where(paths.weights > 0, paths.weights * gain, 0), axis=0)
    return _Claims(predicted[0], reward[0], residual[0], regret)


# It sees only shapes, so one compilation serves every problem, method and basis.
@compiled_with(light=True)
def _weigh(
    scales: Any, claims: _Claims, paths: Paths, fault: Array, tolerance: Array, optimal: Any
) -> Verdict:
    box, domain, rate, time_scale = scales
    starts = paths.states[0]
    inner = slice(0, len(starts) - len(corners(box.size, 16)))
    miss = jnp.abs(claims.predicted - paths.returns) + claims.regret
    admissible = jnp.all(paths.codes == Code.SUCCESS)
    error = rms(miss[inner]) / span(paths.returns[inner])
    error = jnp.where(admissible & ~jnp.isnan(error), error, jnp.inf)

    finite = jnp.isfinite(claims.predicted).all()
    # A policy that came from a broken fit says nothing about the problem.
    failures = [
        (jnp.any(paths.codes == code), code)
        for code in (Code.UNBOUNDED, Code.ESCAPES, Code.INFINITE_COST)
    ]
    code = first_fault(
        (~finite & optimal, Code.NUMERICAL),
        *failures,
        (~finite, Code.NUMERICAL),
        *[(jnp.any(paths.codes == code), code) for code in (Code.UNDEFINED, Code.UNDECIDED)],
        (~(error <= tolerance), Code.INACCURATE),
    )

    seen = relevant(rate, time_scale, paths)[..., None]
    visited = jax.vmap(jax.vmap(box.wrap))(paths.states)
    outside = jnp.abs(jax.vmap(jax.vmap(domain.normalise))(visited)) > 1 + 1e-9
    return Verdict(
        code=jnp.where(fault != Code.SUCCESS, fault, code),
        error=error,
        worst=jnp.max(miss) / span(paths.returns[inner]),
        residual=rms(claims.residual[inner]) / span(claims.reward[inner]),
        mean_return=jnp.where(admissible, jnp.mean(paths.returns[inner]), -jnp.inf),
        settles=jnp.mean(paths.settled[inner], dtype=float),
        leaves=jnp.mean((seen & outside).any(axis=(0, 2))[inner], dtype=float),
        low=jnp.min(jnp.where(seen, visited, box.low[None, None]), axis=(0, 1)),
        high=jnp.max(jnp.where(seen, visited, box.high[None, None]), axis=(0, 1)),
        witness=starts[jnp.argmax(jnp.where(admissible, miss, (paths.codes == code) * 1.0))],
    )


def _terms(
    plant: Plant, maximiser: Maximiser, value: Any, policy: Policy, optimal: bool, x: Array
) -> tuple[Array, ...]:
    """At x: the value, the reward, the Bellman residual, and what the best action would gain."""
    predicted, costate = jax.value_and_grad(value)(x)

    def hamiltonian(u: Array) -> Array:
        return plant.reward(x, u) + total(costate * plant.dynamics(x, u))

    u, gain = policy(x), jnp.zeros(())
    if optimal:
        rivals = maximiser.rivals(hamiltonian, u)
        gain = jnp.maximum(jnp.nanmax(jax.vmap(hamiltonian)(rivals)) - hamiltonian(u), 0)
    residual = hamiltonian(u) - plant.discount_rate * predicted
    return predicted, plant.reward(x, u), residual, gain
