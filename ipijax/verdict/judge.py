"""The verdict on a value and a policy, from closed-loop paths that start at fresh points."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.flow.field import held_step
from ipijax.flow.paths import Paths
from ipijax.flow.segment import Outcome
from ipijax.problem.box import Box
from ipijax.problem.plant import Plant
from ipijax.tracing.arrays import numbers, span
from ipijax.tracing.compiler import compiled_with, total
from ipijax.tracing.ranges import in_words
from ipijax.tracing.types import (
    Array,
    Flag,
    Policy,
    Scalar,
    State,
    Value,
)
from ipijax.verdict.bench import Bench
from ipijax.verdict.faults import first_fault, inspect
from ipijax.verdict.result import Code, Verdict
from ipijax.verdict.rivals import Contest, commonest

#: The regret that counts as a success. Less than this is within the accuracy of most models.
MOST_REGRET = 0.03
#: The codes of an admissible policy.
USABLE = (Code.SUCCESS, Code.INACCURATE, Code.WRONG_REST, Code.SUBOPTIMAL)


class Simulated(Verdict):
    """The evidence from closed-loop paths. What was not measured is NaN.

    Attributes:
        worst: The value's greatest error at any start.
        local_regret: The regret from starts near where paths rest.
        lqr_return: The mean return of clipped LQR, if the goal has a Riccati gain.
        settles: The share of paths that come to rest.
        rest: Where most of those do.
        gathers: The share of paths that rest there.
        leaves: The share of paths that leave the region where the critic was fitted.
        low: The least of each state along the paths.
        high: The greatest.
        recovers: The multiple of the box, up to three, from which all paths tried came back.
        feasible: The share of the box from which the policy keeps the constraints.
        margin: The least of the constraints along any path from there.
        arrives: The share of those paths that reach the target.
        timed: Whether each state here has the time to go as a last entry.
        parameters: The names of the entries before that, which follow the user's own states.
        witness: The state that shows a failure, or else the start that was worst predicted.
    """

    worst: Array
    local_regret: Array
    lqr_return: Array
    settles: Array
    rest: Array
    gathers: Array
    leaves: Array
    low: Array
    high: Array
    recovers: Array
    feasible: Scalar
    margin: Scalar
    arrives: Scalar
    witness: Array
    timed: bool = eqx.field(static=True)
    parameters: tuple[str, ...] = eqx.field(static=True)

    def lines(self, domain: Box) -> list[tuple[str, str]]:
        lqr, place = "", f"x = {self._state(self.witness)}"
        place += in_words(self.parameters, self.witness[self._own :])
        place += f" with {float(self.witness[-1]):.4g} to go" * self.timed
        if not np.isnan(self.lqr_return):
            earns = f"earns {float(self.lqr_return):.6g}"
            lqr = f"; clipped LQR {earns if np.isfinite(self.lqr_return) else 'is not admissible'}"
        if not np.isfinite(self.mean_return):
            return [("closed loop", f"fails from {place}{lqr}")]
        lines = []
        if not np.isnan(self.regret):
            near = f", and {float(self.local_regret):.2g} near where paths rest"
            near *= not (self.timed or self.arrives == 1)
            lines += [("regret", f"{float(self.regret):.2g} of the mean cost{near}")]
        if self.code == Code.UNSAFE:
            lines += [("violation", f"from {place}")]
        elif int(self.code) in (Code.SUBOPTIMAL, Code.RUNAWAY, Code.WRONG_REST):
            lines += [("beaten", f"most from {place}")]
        else:
            lines += [("worst error", f"{float(self.worst):.2g} of the value's range, at {place}")]
        lines += [
            ("residual", f"{float(self.residual):.2g} of the reward's range, rms at fresh points"),
            ("closed loop", f"mean return {float(self.mean_return):.6g}{lqr}"),
        ]
        if not np.isnan(self.feasible):
            margin = f"the least margin from there is {float(self.margin):.3g}"
            lines += [("feasible", f"{float(self.feasible):.1%} of the box; {margin}")]
        if not np.isnan(self.arrives):
            lines += [("target", f"{float(self.arrives):.1%} of paths arrive")]
        lines += [("rest", self._resting())] * (not (self.timed or self.arrives == 1))
        if not np.isnan(self.recovers):
            origin = (
                f"from {float(self.recovers):g} times the box"
                if self.recovers > 1
                else "only from inside the box"
            )
            lines += [("outside", f"all paths tried come back {origin}")]
        leaving = f"no {'' if np.isnan(self.feasible) else 'feasible '}path leaves it"
        reach = np.abs(domain.normalise(np.stack([self.low, self.high])))
        if self.leaves > 0 or np.any(reach > 1 + 1e-9):
            extent = f"{self._state(self.low)} to {self._state(self.high)}"
            some = f"{float(self.leaves):.1%} of paths" if self.leaves > 0 else "some paths"
            leaving = f"{some} leave it, reaching {extent}"
        region = f"{self._state(domain.low)} to {self._state(domain.high)}; {leaving}"
        return lines + [("trusted", region)] * int(self.code == Code.SUCCESS)

    @property
    def _own(self) -> int:
        return len(self.witness) - len(self.parameters) - self.timed

    def _state(self, x: State) -> str:
        return numbers(x[: self._own])

    def _resting(self) -> str:
        if self.settles < 0.5:
            return "the loop does not settle: it is unstable, keeps moving, or is very slow"
        others = float(self.settles - self.gathers)
        elsewhere = f", and {others:.1%} elsewhere" if others > 0 else ""
        place = self._state(self.rest)
        if self.parameters:
            place = f"x = {place}{in_words(self.parameters, self.rest[self._own :])}"
            place += " (the rest moves with the goal)"
        return f"{float(self.gathers):.1%} of paths come to rest at {place}{elsewhere}"


class _Claims(NamedTuple):
    """For each start: the value, the reward and the Bellman residual."""

    predicted: Array
    reward: Array
    residual: Array


def judge(
    bench: Bench,
    domain: Box,
    needs_affine: bool,
    value: Value,
    critic: Value,
    policy: Policy,
    paths: Paths,
    tolerance: Scalar,
    fitted: bool,
) -> Simulated:
    """Judge the value as that of the policy. ``fitted`` says that the policy came from the value.

    The residual is the critic's. The arguments must carry no derivatives.
    """
    fault = inspect(bench.plant, bench.action_range, needs_affine)[0]
    claims = _claims(bench.plant, critic, policy, bench.starts())
    if value is not critic:
        claims = claims._replace(predicted=values_at(value, bench.starts()))
    return _weigh(_bare(bench), domain, claims, paths, fault, tolerance, np.array(fitted))


@compiled_with(light=True)
def values_at(value: Value, starts: Array) -> Array:
    return jax.vmap(value)(starts)


def _bare(bench: Bench) -> Bench:
    """Without the plant's functions, so that one compiled program serves every problem."""
    terms: dict[str, Any] = dict.fromkeys(("dynamics", "coupling", "reward", "penalty"))
    return dataclasses.replace(bench, plant=dataclasses.replace(bench.plant, **terms))


@compiled_with(light=True)
def _claims(plant: Plant, value: Value, policy: Policy, starts: Array) -> _Claims:
    def claim(x: State) -> _Claims:
        (predicted, costate), u = jax.value_and_grad(value)(x), policy(x)
        reward, change = plant.reward(x, u), total(costate * plant.dynamics(x, u))
        if plant.sampling is not None:
            end, earned, keep = held_step(plant, x, u, plant.sampling.time, False)
            missed = earned + keep * value(end) - predicted
            return _Claims(predicted, reward, missed / plant.sampling.time)
        return _Claims(predicted, reward, reward + change - plant.discount_rate * predicted)

    return jax.vmap(claim)(starts)


@compiled_with(light=True)
def _weigh(
    bench: Bench,
    domain: Box,
    claims: _Claims,
    paths: Paths,
    fault: Array,
    tolerance: Scalar,
    fitted: Flag,
) -> Simulated:
    box, inner = bench.plant.states, slice(bench.count)
    kept, finite, ending = paths.kept, paths.outcomes == Outcome.FINITE, bench.plant.ending
    miss = jnp.where(kept, jnp.abs(claims.predicted - paths.returns), 0)
    spread = span(jnp.where(kept, paths.returns, paths.returns[jnp.argmax(kept)])[inner])
    error = jnp.sqrt(bench.mean(miss**2, kept)) / spread
    error = jnp.where(paths.admissible & ~jnp.isnan(error), error, jnp.inf)
    unmeasured = jnp.array(jnp.nan, float)
    arrives: Scalar = unmeasured
    unreached = jnp.array(False)
    if ending is not None and ending.target is not None:
        inside = jax.vmap(ending.target)(paths.ends) <= 0
        arrives, outside = bench.mean(1.0 * inside, kept), ~jax.vmap(ending.over)(paths.states[0])
        if ending.horizon is None:
            endless = jnp.isin(paths.outcomes, np.array([Outcome.INFINITE_COST, Outcome.UNDECIDED]))
            unreached = endless.any() | ~jnp.any(inside & outside & kept)

    def any_path(*outcomes: Outcome) -> list[tuple[Array, Code]]:
        return [(jnp.any(paths.outcomes == outcome), Code[outcome.name]) for outcome in outcomes]

    broken = ~jnp.isfinite(claims.predicted).all(where=kept)
    code = first_fault(
        (broken & fitted, Code.NUMERICAL),  # Such a policy says nothing about the problem.
        (~kept[inner].any(), Code.INFEASIBLE),
        *any_path(Outcome.UNBOUNDED, Outcome.ESCAPES),
        (unreached, Code.UNREACHED),
        *any_path(Outcome.INFINITE_COST),
        (broken, Code.NUMERICAL),
        *any_path(Outcome.UNDEFINED, Outcome.UNDECIDED),
        (~(error <= tolerance), Code.INACCURATE),
    )

    seen = (bench.relevant(paths) & finite[None, :])[..., None]
    visited = jax.vmap(jax.vmap(box.wrap))(paths.states)
    leaves = jnp.abs(jax.vmap(jax.vmap(domain.normalise))(visited)) > 1 + 1e-9
    rest, gathered = commonest(box, bench.centred(paths.ends[inner]), paths.settled[inner])
    gravity = jnp.where(finite | ~kept, -jnp.inf, -paths.outcomes)
    return Simulated(
        code=jnp.where(fault != Code.SUCCESS, fault, code),
        error=error,
        worst=jnp.max(miss) / spread,
        residual=jnp.sqrt(bench.mean(claims.residual**2, kept))
        / jnp.maximum(span(claims.reward[inner]), bench.units.reward),
        mean_return=jnp.where(paths.admissible, bench.mean(paths.returns, kept), -jnp.inf),
        regret=unmeasured,
        local_regret=unmeasured,
        lqr_return=unmeasured,
        settles=bench.mean(1.0 * paths.settled, kept),
        rest=jnp.where(gathered > 0, rest, jnp.nan),
        gathers=gathered / kept[inner].sum(),
        leaves=bench.mean(1.0 * jnp.any(seen & leaves, axis=(0, 2))),
        low=jnp.min(jnp.where(seen, visited, box.low[None, None]), axis=(0, 1)),
        high=jnp.max(jnp.where(seen, visited, box.high[None, None]), axis=(0, 1)),
        recovers=unmeasured,
        feasible=unmeasured,
        margin=unmeasured,
        arrives=arrives,
        witness=paths.states[0, jnp.argmax(jnp.where(paths.admissible, miss, gravity))],
        timed=bench.plant.timed,
        parameters=bench.plant.parameters,
    )


@compiled_with(light=True)
def with_contest(verdict: Simulated, contest: Contest, tolerance: Scalar) -> Simulated:
    """The verdict after the rivals have run. With no tolerance, regret has no limit either."""
    limit = jnp.where(tolerance < jnp.inf, jnp.maximum(MOST_REGRET, tolerance), jnp.inf)
    admissible = jnp.isfinite(verdict.mean_return) & jnp.isin(verdict.code, np.array(USABLE))
    lost = jnp.isin(verdict.code, np.array([Code.ESCAPES, Code.INFINITE_COST, Code.UNDEFINED]))
    lost |= (verdict.code == Code.UNREACHED) & ~jnp.isfinite(verdict.mean_return)
    beaten, misplaced = admissible & (contest.regret > limit), contest.rest_gain > limit
    code = first_fault(
        ((lost & contest.all_held) | (beaten & contest.runs_away), Code.RUNAWAY),
        (admissible & misplaced, Code.WRONG_REST),
        (beaten | (admissible & (contest.local_regret > limit)), Code.SUBOPTIMAL),
    )
    witness = jnp.where(code == Code.WRONG_REST, contest.worst_rest, contest.witness)
    return dataclasses.replace(
        verdict,
        code=jnp.where(code != Code.SUCCESS, code, verdict.code),
        regret=contest.regret,
        local_regret=contest.local_regret,
        lqr_return=contest.lqr_return,
        witness=jnp.where((code != Code.SUCCESS) | lost, witness, verdict.witness),
    )
