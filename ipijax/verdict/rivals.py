"""Regret: what other ways of acting earn from the same starts.

Every rival's return is simulated, so regret is a lower bound on the true loss. Clipped LQR runs
from all starts. The trajectory optimiser runs from a sample of them, from where the policy rests
and from near there; after its plan ends, the policy or LQR takes over.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.critics.improvement.regulated import Regulated
from ipijax.flow.optimiser import Trajectory
from ipijax.flow.paths import Paths
from ipijax.flow.segment import Outcome
from ipijax.problem.box import Box
from ipijax.problem.regulator import Regulator
from ipijax.tracing.arrays import scatter
from ipijax.tracing.checks import is_traced
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Array,
    Count,
    Scalar,
    State,
    States,
)
from ipijax.verdict.bench import Bench, emphasis
from ipijax.verdict.plans import Optimised, optimise, planner

# With three guesses each, these fill one batch of the common starts' size, which is compiled
# already.
_SAMPLED, _RESTS, _NEARBY = 48, 6, 16
# Each start has three guesses: the policy's path, LQR's, and the policy's after a random kick.
_GUESSES = 3
_HARDEST = 8.0  # The hardest kick, in half-widths of the action range.
# In half-widths of the box: two rests are one, a start is near a rest, a path has run away.
_SAME, _NEAR, _AWAY = 0.02, 0.05, 10.0
# The optimiser's steps are stable up to this horizon, in times of the fastest motion it resolves.
_LONGEST = 40.0
# A share of the mean cost that simulation cannot resolve.
_RESOLUTION = 1e-4
# A rest clearly misses the goal if LQR from there saves this share of its cost.
_CLEAR_SHARE = 0.25
# A start from which a rival keeps the constraints, and the policy does not, counts as this share of
# the mean cost. So the allowed regret lets 6% of the feasible set go, and no more.
_LOST_START = 0.5


class Contest(NamedTuple):
    """How the policy fared. Gains are shares of the mean cost above the best.

    Attributes:
        regret: The mean gain of the best rival over the box.
        local_regret: The same near where paths end, as a share of the cost there.
        rest_gain: The greatest gain from a state where paths end.
        worst_rest: That state.
        lqr_return: The mean return of clipped LQR, or NaN if there is no Riccati gain.
        all_held: Whether some rival has a finite return from every start that was tried.
        runs_away: Whether the policy runs far from the box where it loses most.
        witness: The start from which it loses most, or which no rival holds.
    """

    regret: Array
    local_regret: Array
    rest_gain: Array
    worst_rest: Array
    lqr_return: Array
    all_held: Array
    runs_away: Array
    witness: Array


class _Trials(NamedTuple):
    """The optimiser's starts: those sampled from the box, then rests, then states near a rest.

    Attributes:
        sampled: Which of the common starts come first.
        weights: Their weights in a mean over the box.
        resting: Whether any path ends where the later starts mean something.
        astray: Whether any comes to rest away from the goal.
        scale: The policy's mean cost above its least.
        care: The `emphasis` on each of the common starts.
    """

    starts: Array
    sampled: Array
    weights: Array
    resting: Array
    astray: Array
    scale: Array
    care: Array


def contest(
    bench: Bench,
    policy: Regulated,
    paths: Paths,
    lqr_returns: Array,
    known: Array,
    everywhere: bool = False,
) -> Contest:
    """Set the rivals against a policy. The arguments must carry no derivatives.

    Args:
        paths: The policy's paths from the common starts.
        lqr_returns: LQR's returns from there.
        known: The best returns of any other controllers from there.
        everywhere: Whether to optimise from every start, and not from a sample.
    """
    sampled = bench.count if everywhere else _SAMPLED
    trials = _trials(bench, policy.region, policy.regulator.state, paths, sampled)
    # Riccati's answer is known to be the best there, so no optimiser could add to it.
    exact = bench.plant.linear_quadratic or bench.plant.has_only_lqr
    plans = None if exact else optimise(bench, *_guesses(bench, policy, paths, trials))
    starts, rests, least = _follow_ups(trials, plans, len(known))
    both = policy, policy.alone()
    later = [bench.follow(p, starts, least_scale=least) for p in both]
    result = _scored(
        bench, policy.regulator.exists, paths, lqr_returns, known, trials, plans, *later
    )
    if exact or not (is_traced(trials) or (policy.regulator.exists and trials.astray)):
        return result
    at_rest = [bench.follow(p, rests) for p in both]
    return _with_goal_missed(bench, result, policy.regulator, trials, *at_rest)


def commonest(box: Box, states: Array, counted: Array) -> tuple[Array, Array]:
    """Of the counted states, the one that most others coincide with, and how many do."""
    apart = jax.vmap(lambda x: _distances(box, states, x))(states)
    counts = jnp.sum((apart < _SAME) & counted[None, :] & counted[:, None], axis=1)
    best = jnp.argmax(counts - jnp.mean(jnp.where(apart < _SAME, apart, 0), axis=1))
    return box.wrap(states[best]), counts[best]


def _distances(box: Box, states: Array, x: State) -> Array:
    return jax.vmap(box.distance, (0, None))(states, x)


@compiled_with("sampled", light=True)
def _trials(bench: Bench, region: Box, goal: Array, paths: Paths, sampled: int) -> _Trials:
    box, finite = bench.plant.states, jnp.isfinite(paths.returns)
    care = emphasis(paths.returns, bench.plant.ending is not None)
    returns, centred = bench.above_rest(paths.returns, paths.states[0]), bench.centred(paths.ends)
    cost = care * jnp.where(finite, jnp.max(returns) - returns, 0)
    scale = bench.mean(cost) + 1e-9 * bench.units.reward * bench.units.time
    # Rivals can gain only where there is cost, so costly starts are drawn more often. A failure
    # outweighs them all.
    inner = np.arange(len(cost)) < bench.count
    chances = (cost / scale + 0.5) * inner
    chances = jnp.where(
        finite, chances if sampled < bench.count else 1.0 * (chances > 0), len(cost)
    )
    if (constraints := bench.plant.constraints) is not None:
        savable = (jax.vmap(constraints)(paths.states[0]).min(axis=1) >= 0) & inner
        chances = jnp.where(paths.kept, chances, 0.5 * savable) + 1e-12 * inner
    order = jnp.argsort(cost)
    marks = (np.arange(sampled) + 0.5) / sampled * chances.sum()
    chosen = order[jnp.sum(jnp.cumsum(chances[order])[None, :] < marks[:, None], axis=1)]
    weights = care[chosen] * chances.sum() / chances[chosen] / (sampled * bench.count)

    inside = jax.vmap(lambda x: jnp.all(region.nearest(x) == x) & (box.distance(x) < _AWAY))
    ending = paths.settled | (finite & ~paths.ended & inside(paths.ends))
    rest = jnp.where(ending.any(), commonest(box, centred, ending)[0], box.centre)

    def farthest(apart: Array, _: None) -> tuple[Array, Array]:
        x = jnp.where(ending.any(), paths.ends[jnp.argmax(jnp.where(ending, apart, -1))], rest)
        return jnp.minimum(apart, _distances(box, paths.ends, x)), x

    others = jax.lax.scan(farthest, _distances(box, paths.ends, rest), length=_RESTS - 1)[1]
    ends = jnp.minimum(box.low, rest), jnp.maximum(box.high, rest)
    moves = _NEAR * (2 * scatter(_NEARBY, box.size) - 1)
    nearby = jax.vmap(lambda move: jnp.clip(rest + move * box.radius, *ends))(moves)
    if bench.track is not None:
        shifted = nearby + bench.track.goals(_NEARBY) - goal[None, :]
        nearby = jnp.asarray(jax.vmap(region.nearest)(shifted))
    astray = jnp.any(paths.settled & (_distances(box, centred, goal) > _SAME))
    starts = jnp.vstack([paths.states[0, chosen], rest, others, nearby])
    return _Trials(starts, chosen, weights, jnp.any(ending), astray, scale, care)


@compiled_with(light=True)
def _guesses(
    bench: Bench, policy: Regulated, paths: Paths, trials: _Trials
) -> tuple[States, Trajectory, Array, Array]:
    """The optimiser's starts, first paths and horizons, and the gain that is not worth a sweep."""
    count, m = len(trials.starts), bench.action_range.size
    longest = _LONGEST * (bench.slow_time / 4 if bench.two_speed else bench.units.time)
    draws = scatter(count, m + 3)
    # A plan's kept part should outlast the policy's own transient.
    own = 2 * paths.settling_times(bench.units.time, 0.01)[trials.sampled]
    own = jnp.append(own, jnp.full(_RESTS + _NEARBY, jnp.median(own) / 2))
    own = jnp.clip(own, longest / _LONGEST, longest)
    horizons = jnp.concatenate([own, jnp.sqrt(own * longest), longest * (1 + draws[:, 0]) / 2])

    def guess(kind: Count, draw: Array, x: State, horizon: Scalar) -> Trajectory:
        def act(time: Array, x: State) -> Array:
            share, x = time / horizon, bench.modes.lift(x)
            sides = jnp.sign(jnp.sin(2 * np.pi * draw[3:] + 60 * draw[2] ** 2 * share))
            kick = bench.action_range.centre + bench.action_range.radius * sides * _HARDEST ** (
                draw[0] ** 2
            )
            kicked = (kind == 2) & (share < 0.3 * draw[1] ** 2 + 0.01)
            return jnp.where(kicked, kick, jnp.where(kind == 1, policy.regulator(x), policy(x)))

        return planner(bench, horizon).guess(act, bench.modes.project(x), parts=8)

    kinds, repeated = np.repeat(np.arange(_GUESSES), count), (_GUESSES, 1)
    starts = jnp.tile(trials.starts, repeated)
    guesses = jax.vmap(guess)(kinds, np.tile(draws, repeated), starts, horizons)
    local = np.arange(count) >= count - _NEARBY
    return (
        starts,
        guesses,
        horizons,
        trials.scale * _RESOLUTION * np.tile(np.where(local, 0.1, 1), _GUESSES),
    )


@compiled_with("size", light=True)
def _follow_ups(trials: _Trials, plans: Optimised | None, size: int) -> tuple[Array, Array, Array]:
    """Two batches of a size that is compiled already, and the scale of the first one's returns.

    The first holds the starts about rests and the plans' ends, and the second the rests alone.
    """
    starts = trials.starts[-_RESTS - _NEARBY :]
    starts = starts if plans is None else jnp.vstack([starts, plans.end])
    padding = jnp.tile(starts[0], (max(size - len(starts), 0), 1))
    rests = starts[np.arange(size) % _RESTS]
    return jnp.vstack([starts, padding]), rests, 10 * _RESOLUTION * trials.scale


@compiled_with(light=True)
def _with_goal_missed(
    bench: Bench, result: Contest, regulator: Regulator, trials: _Trials, own: Paths, lqr: Paths
) -> Contest:
    """Also weigh each rest away from the goal by its own cost, which one heavy weight can hide."""
    box, rests = regulator.states, own.states[0]
    away = own.settled & (_distances(box, bench.centred(own.ends), regulator.state) > _SAME)
    costs = jax.vmap(lambda x: regulator.near(x).level)(rests) - own.returns
    counted = regulator.exists & trials.resting & away & (costs > 0)
    shares = (lqr.returns - own.returns - own.blur) / costs
    shares = jnp.where(counted & (shares > _CLEAR_SHARE), shares, 0)
    worse = shares.max() > result.rest_gain
    return result._replace(
        rest_gain=jnp.maximum(shares.max(), result.rest_gain),
        worst_rest=jnp.where(worse, box.wrap(rests[jnp.argmax(shares)]), result.worst_rest),
    )


@compiled_with(light=True)
def _scored(
    bench: Bench,
    exists: Array,
    paths: Paths,
    lqr_returns: Array,
    known: Array,
    trials: _Trials,
    plans: Optimised | None,
    own_later: Paths,
    lqr_later: Paths,
) -> Contest:
    box, sampled, extra = bench.plant.states, len(trials.sampled), _RESTS + _NEARBY
    later = jnp.maximum(own_later.returns, lqr_later.returns)
    best = jnp.maximum(jnp.maximum(paths.returns, lqr_returns), known)
    before = jnp.append(best[trials.sampled], later[:extra])
    after = before
    if plans is not None:
        rest = jnp.where(plans.discount > 0, later[extra : extra + len(plans.end)], 0)
        planned = plans.earned + plans.discount * rest
        after = jnp.fmax(before, jnp.nanmax(planned.reshape(_GUESSES, -1), axis=0))

    price: Scalar | float = jnp.inf
    if bench.plant.constraints is not None:
        price = _LOST_START * trials.scale / bench.mean(1.0 * paths.kept)

    def gain(better: Array, worse: Array) -> Array:
        return jnp.where(better > worse, jnp.where(jnp.isfinite(worse), better - worse, price), 0)

    found = trials.weights @ gain(after, before)[:sampled]
    best = best.at[trials.sampled].max(after[:sampled])
    held, losses = jnp.isfinite(best), trials.care * gain(best, paths.returns)
    known_gain = bench.mean(trials.care * gain(jnp.maximum(lqr_returns, known), paths.returns))
    # No cost is counted where the return is highest, which is at a rest if that is in the box.
    at_rest = jax.vmap(box.distance)(trials.starts[sampled:]) <= 1
    resting = bench.above_rest(after, trials.starts)[sampled:]
    most, own = (bench.above_rest(returns, paths.states[0]) for returns in (best, paths.returns))
    top = jnp.maximum(most.max(), jnp.max(jnp.where(at_rest, resting, -jnp.inf)))
    admissible, floor = paths.admissible, trials.scale * _RESOLUTION
    own_cost = bench.mean(trials.care * jnp.where(paths.kept, top - own, 0))
    scale = jnp.maximum(own_cost - known_gain - found, floor)

    given_up = bench.barrier.given_up(
        bench.plant, trials.starts[sampled], bench.action_range.centre
    )
    # A path that is stuck uses up its steps in chatter, and its loss must count all the same.
    undecided = own_later.outcomes == Outcome.UNDECIDED
    earned = jnp.where(undecided, own_later.earned[-1], own_later.returns) + own_later.blur
    gains = gain(after[sampled:], earned[:extra] + given_up)
    gains = jnp.where(trials.resting & own_later.kept[:extra], gains, 0)
    nearby = resting[-_NEARBY:]
    local_cost = jnp.maximum(nearby.max(), resting[0]) - nearby
    local_scale = jnp.mean(jnp.where(jnp.isfinite(nearby), local_cost, 0)) + _RESOLUTION * scale
    tried = jnp.zeros(len(best), bool).at[trials.sampled].set(True) & paths.kept
    all_held = jnp.all(held | ~tried)
    worst = jnp.where(all_held, jnp.argmax(losses), jnp.argmax(tried & ~held))
    lqr_return = jnp.where(
        jnp.isfinite(lqr_returns).all(where=paths.kept),
        bench.mean(lqr_returns, paths.kept),
        -jnp.inf,
    )
    return Contest(
        regret=jnp.where(admissible, (known_gain + found) / scale, jnp.inf),
        local_regret=jnp.where(admissible, jnp.mean(gains[_RESTS:]) / local_scale, jnp.inf),
        rest_gain=gains[:_RESTS].max() / scale,
        worst_rest=box.wrap(trials.starts[sampled + jnp.argmax(gains[:_RESTS])]),
        lqr_return=jnp.where(exists, lqr_return, jnp.nan),
        all_held=all_held,
        runs_away=box.distance(paths.ends[worst]) > _AWAY,
        witness=paths.states[0, worst],
    )
