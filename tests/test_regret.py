"""The rivals, LQR at the goal, and what the search promises of its answer."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipijax as ipi

from . import truth


def test_lqr_is_the_riccati_gain_at_a_goal_that_it_finds():
    def dynamics(x, u, args):
        return jnp.array([x[1], -9 * jnp.sin(x[0]) - 0.2 * x[1] + u[0]])

    def reward(x, u, args):
        return -6 * (1 - jnp.cos(x[0] - 3)) - x[1] ** 2 - 0.5 * (u[0] - 9 * np.sin(3)) ** 2

    states = ipi.Box([-np.pi, -5], [np.pi, 5], periodic=[True, False])
    found = ipi.lqr(ipi.Problem(dynamics, reward, states, ipi.Box([-4], [4]), 0.3))
    K = truth.riccati([[0, 1], [-9 * np.cos(3), -0.2]], [[0], [1]], np.diag([3, 1]), 0.5, 0.3)[1]
    np.testing.assert_allclose(found.gain, K, rtol=1e-8)
    np.testing.assert_allclose([*found.state, *found.action], [3, 0, 9 * np.sin(3)], atol=1e-8)
    # Across the seam the goal is near, and far from it the action is clipped.
    np.testing.assert_allclose(found([-3.1, -0.7]), found([2 * np.pi - 3.1, -0.7]))
    assert found([3.0, 4.0]) == -4


def test_lqr_allows_for_a_goal_that_trades_the_state_against_the_action():
    found, rate = ipi.lqr(truth.ramsey().problem), 0.05
    assert found.state == pytest.approx((0.3 / (rate + 0.05)) ** (1 / 0.7))
    assert -found.gain == pytest.approx((rate + 0.035) / 0.3)


def test_lqr_is_refused_where_there_is_no_gain():
    with pytest.raises(ValueError, match="no Riccati gain"):
        ipi.lqr(truth.bang_bang().problem)


def test_the_regret_of_a_detuned_gain_is_its_excess_cost():
    # With ẋ = u and u = −kx, the cost is (1 + k²)/(2k) of the best. The limit is never reached.
    problem = truth.scalar(lambda x, u, args: u, limit=50.0)
    for k in (1.0, 1.3, 0.4):
        assert ipi.regret(problem, lambda x, k=k: -k * x) == pytest.approx(
            (1 + k**2) / (2 * k) - 1, rel=0.01, abs=1e-4
        )
    assert ipi.regret(problem, lambda x: 0.1 * x) == np.inf


@pytest.mark.slow
def test_the_regret_of_lqr_on_a_nonlinear_plant_is_found_by_the_optimiser():
    known = truth.non_affine()
    problem, x = known.problem, np.linspace(-1.5, 1.5, 401)[:, None]

    def policy(x):
        return -x / (1 + 4 * x**2)

    best = jax.vmap(known.value)(x)
    excess = np.mean(best - truth.simulate(problem, policy, x, 40.0)[0]) / -best.mean()
    assert ipi.regret(problem, policy) == pytest.approx(float(excess), rel=0.05)


def cubic():
    return truth.scalar(lambda x, u, args: u + x**3, radius=2.0)


@pytest.mark.slow
def test_a_near_miss_and_a_runaway_are_told_apart():
    poor = ipi.IPI(basis=ipi.Polynomials(2))
    stable = truth.scalar(lambda x, u, args: u - x**3, radius=3.0)
    near = ipi.solve(
        stable, poor, initial_policy=lambda x: -x, iterations=1, tolerance=0.01, throw=False
    )
    assert near.result == ipi.Code.SUBOPTIMAL and 0.03 < near.regret < np.inf
    away = ipi.solve(cubic(), ipi.IPI(basis=ipi.Features(lambda x: jnp.tanh(x) ** 2)), throw=False)
    assert away.result == ipi.Code.RUNAWAY and "not at fault" in str(away)


def test_a_time_limit_ends_the_search_with_no_less_than_the_initial_policy(caplog):
    def best(x):
        return -(x**3) - x * jnp.sqrt(1 + x**4)

    with caplog.at_level(logging.INFO, "ipijax"):
        solution = ipi.solve(cubic(), initial_policy=best, time_limit=1e-3)
    x = truth.uniform(cubic())
    np.testing.assert_allclose(solution.policy(x), jax.vmap(best)(x))
    np.testing.assert_allclose(
        solution.value(x), truth.simulate(cubic(), best, x, 15.0, 10_000)[0], atol=0.05
    )
    assert "the initial policy, which earned more" in str(solution)
    assert "ended by the time limit" in str(solution)
    stages = " ".join(caplog.messages)
    assert "Polynomials(8)" in stages and "rivals" in stages and "Polynomials(16)" not in stages


def test_a_time_limit_is_refused_where_it_cannot_be_kept():
    with pytest.raises(ValueError, match="time_limit"):
        jax.jit(lambda: ipi.solve(cubic(), ipi.IPI(basis=ipi.Polynomials(2)), time_limit=1))()


def test_a_small_reward_on_the_way_is_not_stepped_over():
    def reward(x, u, args):
        return 1.0 * (abs(x[0] - 1.5) < 0.05)

    problem = truth.scalar(lambda x, u, args: 1 + 0 * x + u, reward, limit=1.0, rate=0.5)
    method = ipi.IPI(basis=ipi.Polynomials(2))
    found = ipi.evaluate(problem, jnp.zeros_like, method, throw=False).verdict.mean_return
    true = np.exp(-0.75) * 4 * np.sinh(0.025) * np.sinh(0.5) / 0.5
    assert found == pytest.approx(true, rel=1e-2)
