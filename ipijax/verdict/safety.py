"""Looking for a violation from a start that is called feasible, above all at the edge of those."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.core.feasible import Feasible
from ipijax.flow.paths import Paths
from ipijax.flow.segment import Outcome
from ipijax.tracing.compiler import compiled, compiled_with
from ipijax.tracing.types import Array, States
from ipijax.verdict.bench import Bench
from ipijax.verdict.judge import Simulated
from ipijax.verdict.result import Code

# Lines from a kept start to a lost one, and halvings of each, which end within 0.4% of its length.
_LINES, _HALVINGS = 34, 8


def with_safety(verdict: Simulated, bench: Bench, feasible: Feasible, paths: Paths) -> Simulated:
    """The verdict on `feasible`, by adaptive paths. The arguments must carry no derivatives."""
    called, edge, on_edge = called_feasible(feasible, paths.states[0])
    at_edge = bench.follow(feasible.policy, edge)
    return _weigh(verdict, bench.count, called, paths, on_edge, at_edge)


@compiled
def called_feasible(feasible: Feasible, starts: States) -> tuple[Array, States, Array]:
    """Which starts are; as many states that close in on the edge, and which of those are."""
    called = jax.vmap(feasible)(starts)
    order, kept, lines = jnp.argsort(~called), called.sum(), np.arange(_LINES)
    inner = starts[order[lines % jnp.maximum(kept, 1)]]
    outer = starts[order[-1 - lines % jnp.maximum(len(starts) - kept, 1)]]

    def halve(ends: tuple[States, States], _: None) -> tuple[tuple[States, States], States]:
        middle = (ends[0] + ends[1]) / 2
        inside = jax.vmap(feasible)(middle)[:, None]
        ends = jnp.where(inside, middle, ends[0]), jnp.where(inside, ends[1], middle)
        return ends, ends[0]

    edge = jax.lax.scan(halve, (inner, outer), length=_HALVINGS, reverse=True)[1]
    return called, jnp.resize(edge, starts.shape), jnp.full(len(starts), kept > 0)


@compiled_with("count", light=True)
def _weigh(
    verdict: Simulated, count: int, called: Array, paths: Paths, on_edge: Array, at_edge: Paths
) -> Simulated:
    called, starts, outcomes, margins = (
        jnp.concatenate(pair)
        for pair in [
            (called, on_edge),
            (paths.states[0], at_edge.states[0]),
            (paths.outcomes, at_edge.outcomes),
            (paths.margins, at_edge.margins),
        ]
    )
    broken = called & (outcomes == Outcome.VIOLATES)
    fault = jnp.where(broken.any(), Code.UNSAFE, jnp.where(called.any(), 0, Code.INFEASIBLE))
    fails = (fault != Code.SUCCESS) & jnp.isfinite(verdict.mean_return)
    return dataclasses.replace(
        verdict,
        code=jnp.where(fails, fault, verdict.code),
        feasible=jnp.mean(1.0 * called[:count]),
        margin=jnp.min(jnp.where(called, margins, jnp.inf)),
        witness=jnp.where(fails, starts[jnp.argmax(broken)], verdict.witness),
    )
