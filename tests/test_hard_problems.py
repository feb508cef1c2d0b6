"""Problems on which no smooth fit is right: wells, kinks, switches, jumps and walls."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import quad

import ipijax as ipi

from . import truth
from .test_pendulum import exported_actions


def wells(low, high):
    """Without a discount the cost to the deeper well is ∫ 2√W dx, by Maupertuis's principle."""

    def reward(x, u, args):
        return -((x[0] - 1) ** 2) * ((x[0] + 1) ** 2 + 0.05) - u[0] ** 2

    problem = ipi.Problem(lambda x, u, args: u, reward, ipi.Box([low], [high]))
    return problem, lambda x: -abs(quad(lambda y: 2 * (-reward([y], [0], None)) ** 0.5, x, 1)[0])


@pytest.fixture(scope="module")
def solved_wells():
    return ipi.solve(wells(-1.6, 0.2)[0])


def test_a_better_well_beyond_the_box_is_found(solved_wells):
    problem, value = wells(-1.6, 0.2)
    x = truth.uniform(problem, 20)
    returns, ends = truth.simulate(problem, solved_wells.policy, x, 40.0, 4000)
    np.testing.assert_allclose(returns, [value(start) for start in x[:, 0]], rtol=2e-3)
    np.testing.assert_allclose(solved_wells.value(x), returns, rtol=5e-3)
    np.testing.assert_allclose(ends, 1, atol=1e-9)
    assert solved_wells.verdict.rest == pytest.approx(1, abs=1e-3) and solved_wells.regret < 2e-3


def test_a_grid_policy_saves_and_exports(solved_wells, tmp_path):
    x = np.linspace(-4, 3, 50)[:, None]
    ipi.save(tmp_path / "saved", solved_wells)
    loaded = ipi.load(tmp_path / "saved")
    np.testing.assert_allclose(loaded.value(x), solved_wells.value(x), atol=1e-10)
    assert loaded.regret == solved_wells.regret
    for u in (loaded.policy(x), *exported_actions(solved_wells, x, tmp_path)):
        np.testing.assert_allclose(u, solved_wells.policy(x), atol=1e-9)


def test_a_fit_that_rests_in_the_wrong_well_is_refused_however_small_its_error():
    problem = dataclasses.replace(wells(-1.4, -0.6)[0], discount_rate=0.02)
    solution = ipi.solve(
        problem, ipi.IPI(basis=ipi.Polynomials(8)), initial_policy=lambda x: -1 - x, throw=False
    )
    assert solution.result == ipi.Code.WRONG_REST and solution.error < 1e-3
    assert solution.verdict.rest[0] < 0 and "trusted" not in str(solution)


def test_a_kink_at_the_goal_needs_no_discount():
    problem = truth.scalar(lambda x, u, args: u, lambda x, u, args: -abs(x[0]) - u[0] ** 2)
    known = truth.Known(problem, lambda x: -4 / 3 * abs(x[0]) ** 1.5, 4.0)
    solution = ipi.solve(problem)
    assert truth.value_error(known, solution) < 1e-3 and truth.regret(known, solution) < 1e-3


FISHERY = ipi.Problem(
    lambda x, u, args: args["growth"] * x * (1 - x) - u * x,
    lambda x, u, args: u[0] * x[0],
    ipi.Box([0.02], [1.0]),
    ipi.Box([0.0], [2.0]),
    0.2,
    {"growth": 1.0},
)


def fishery_value(x, growth):
    """From below the best stock, which grows to it untouched."""
    best = (1 - 0.2 / growth) / 2
    waiting = np.log(best / (1 - best) * (1 - x) / x) / growth
    return np.exp(-0.2 * waiting) * growth * best * (1 - best) / 0.2


def test_a_singular_arc_is_reached_at_full_effort_and_held():
    solution = ipi.solve(FISHERY)
    # The stock rests where its marginal growth is the discount rate, and below that is left alone.
    assert solution.verdict.rest == pytest.approx(0.4, abs=5e-3)
    np.testing.assert_allclose(solution.policy([[0.1], [0.8]]), [[0], [2]], atol=1e-6)
    assert solution.value([0.02]) == pytest.approx(fishery_value(0.02, 1.0), rel=5e-3)


@pytest.mark.slow
def test_a_region_of_nan_is_a_wall():
    def reward(x, u, args):
        return x[0] - u[0] ** 2 + 0 * jnp.sqrt(1.2 - x[0])

    problem = truth.scalar(lambda x, u, args: u, reward, limit=1.0, rate=1.0)
    solution = ipi.solve(problem)
    returns, ends = truth.simulate(problem, solution.policy, np.array([[-1.0], [1.0]]), 15.0)
    assert np.isfinite(returns).all() and np.all((ends > 1.15) & (ends <= 1.2))


@pytest.mark.slow
def test_a_heavy_weight_on_one_state_does_not_hide_another():
    problem = ipi.Problem(
        lambda x, u, args: jnp.array([jnp.sin(2 * x[0]) + u[0], -2 * x[1]]),
        lambda x, u, args: -((x[0] - 0.5) ** 2) - (u[0] + np.sin(1)) ** 2 - 1e7 * x[1] ** 2,
        ipi.Box([-3, -1], [3, 1]),
        ipi.Box([-1.5], [1.5]),
        0.05,
    )
    ends = truth.simulate(problem, ipi.solve(problem).policy, truth.uniform(problem), 40.0)[1]
    np.testing.assert_allclose(ends[:, 0], 0.5, atol=1e-3)


def _wrapped(x):
    return jnp.arctan2(jnp.sin(x[0]), jnp.cos(x[0]))


PENDULUM_REWARDS = {
    "quadratic": ipi.Separable(
        lambda x, args: -(_wrapped(x) ** 2) - 0.01 * x[1] ** 2, ipi.SaturatingPenalty(5.0, 0.01)
    ),
    "binary": lambda x, u, args: 1.0 * ((abs(_wrapped(x)) <= np.pi / 6) & (abs(x[1]) <= 0.5)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PENDULUM_REWARDS)
def test_other_rewards_swing_the_pendulum_up(name, tmp_path):
    changes = {"reward": PENDULUM_REWARDS[name], "actions": ipi.Box([-5.0], [5.0])}
    problem = dataclasses.replace(ipi.systems.pendulum(), **changes)
    solution, x = ipi.solve(problem), truth.uniform(problem, 200)
    returns, ends = truth.simulate(problem, solution.policy, x, 10.0, 10_000)
    assert np.mean(np.cos(ends[:, 0]) > np.cos(0.55)) > 0.97
    assert np.sqrt(np.mean((solution.value(x) - returns) ** 2)) < 0.015 * np.ptp(returns)
    ipi.save(tmp_path / "saved", solution)
    np.testing.assert_allclose(ipi.load(tmp_path / "saved").value(x), solution.value(x), atol=1e-6)


@pytest.mark.slow
def test_the_time_to_reach_a_strip_is_that_of_full_thrust():
    problem = ipi.Problem(
        lambda x, u, args: jnp.array([x[1], u[0]]),
        lambda x, u, args: -1.0 * (x[0] < 1),
        ipi.Box([-1, -1], [0.5, 1]),
        ipi.Box([-1.0], [1.0]),
        0.3,
    )
    x = truth.uniform(problem)
    times = np.sqrt(x[:, 1] ** 2 + 2 * (1 - x[:, 0])) - x[:, 1]
    np.testing.assert_allclose(ipi.solve(problem).value(x), np.expm1(-0.3 * times) / 0.3, atol=0.02)


def test_derivatives_on_a_grid_are_those_of_the_optimum():
    solution = ipi.solve(FISHERY)
    for x in (0.05, 0.2):
        study = solution.sensitivity([x]).table.loc["growth"]
        true = (fishery_value(x, 1.001) - fishery_value(x, 0.999)) / 0.002
        assert abs(study.derivative - true) < study.error < 0.01 * true
    true = (fishery_value(0.2001, 1.0) - fishery_value(0.1999, 1.0)) / 0.0002
    assert jax.grad(solution.value)(np.array([0.2])) == pytest.approx(true, rel=2e-3)
    with pytest.raises(ValueError, match="where the value is known"):
        solution.sensitivity([50.0])

    for growth in (0.7, 1.5):
        again = ipi.solve(dataclasses.replace(FISHERY, args={"growth": growth}), solution.method)
        assert again.value([0.1]) == pytest.approx(fishery_value(0.1, growth), rel=2e-3)


@pytest.mark.slow
def test_derivatives_hold_at_the_goal_and_a_second_one_is_not_made_up():
    def problem(weight):
        return truth.scalar(lambda x, u, args: u, lambda x, u, args: -weight * x @ x, limit=1.0)

    # The value is −weight·|x|³/3.
    method = ipi.solve(problem(1.0)).method

    def value(weight, x):
        return ipi.solve(problem(weight), method).value(x[None])

    slopes = jax.grad(value, (0, 1))
    np.testing.assert_allclose(slopes(1.0, jnp.array(0.6)), [-0.072, -0.36], rtol=3e-3)
    np.testing.assert_allclose(slopes(1.0, jnp.array(0.0)), 0, atol=1e-4)
    assert np.isnan(jax.hessian(value)(1.0, jnp.array(0.6)))


@pytest.mark.slow
def test_derivatives_hold_while_a_path_slides_along_a_kink():
    problem = ipi.Problem(
        lambda x, u, loss: u - loss * x,
        lambda x, u, loss: -u[0] - 10 * jnp.maximum(1 - x[0], 0),
        ipi.Box([0.0], [2.0]),
        ipi.Box([0.0], [3.0]),
        0.5,
        args=1.0,
    )

    def value(loss):
        """The state falls freely from 1.5 to 1, and is held there."""
        return -2 * loss * 1.5 ** (-0.5 / loss)

    found = ipi.solve(problem).sensitivity([1.5]).table.derivative.iloc[0]
    assert found == pytest.approx((value(1.001) - value(0.999)) / 0.002, rel=0.01)


@pytest.mark.slow
def test_derivatives_hold_across_a_jump_in_the_dynamics():
    problem = dataclasses.replace(
        truth.scalar(lambda x, u, gain: u * jnp.where(x > 0.5, gain, 2.0)), args=1.0
    )
    # Beyond the jump the cost is (x² − 1/4)/gain + 1/8.
    solution = ipi.solve(problem)
    assert solution.sensitivity([0.9]).table.derivative.item() == pytest.approx(0.56, rel=0.01)
    assert jax.grad(solution.value)(np.array([0.9])) == pytest.approx(-1.8, rel=0.01)


def _stage(x, u, args):
    return jnp.array([x[1], 250 * (u[0] - 1.5 * jnp.sign(x[1]) - 0.005 * x[1])])


STAGE = ipi.Problem(
    _stage,
    lambda x, u, args: -(x[0] ** 2) - 0.05 * u[0] ** 2,
    ipi.Box([-10, -150], [10, 150]),
    ipi.Box([-6.0], [6.0]),
    discount_rate=1.0,
)


def test_a_rollout_follows_a_mass_that_dry_friction_holds():
    path = ipi.rollout(STAGE, lambda x: jnp.array([-1.0]), [0.3, 0.0], 1.0)
    assert path.discounted_return == pytest.approx(-0.14 * (1 - np.exp(-1)), rel=0.01)


@pytest.mark.slow
def test_lqr_is_not_handed_a_goal_that_friction_stops_it_short_of():
    policy = ipi.solve(STAGE).policy
    # LQR sticks, at a cost of 0.23. A PD law that compensates for the friction costs 0.066.
    assert ipi.rollout(STAGE, policy, [1.0, 0.0], 1.0).discounted_return > -0.066


@pytest.mark.slow
def test_the_value_around_the_box_is_true_or_nan():
    def levitation(x, u, args):
        return jnp.array([x[1], 9.81 * (1 - (0.008 * u[0] / x[0]) ** 2)])

    def reward(x, u, args):
        return -(((x[0] - 0.008) / 1e-3) ** 2) - (x[1] / 0.1) ** 2 - 1.3 * (u[0] - 1) ** 2

    box = ipi.Box([0.005, -0.1], [0.012, 0.1])
    problem = ipi.Problem(levitation, reward, box, ipi.Box([0.0], [2.5]))
    solution = ipi.solve(problem)
    starts = box.centre + 2 * box.radius * np.random.default_rng(0).uniform(-1, 1, (400, 2))
    values = np.asarray(solution.value(starts))
    known, inside = ~np.isnan(values), np.all(np.abs(starts - box.centre) <= box.radius, axis=1)
    assert known[inside].all() and known[~inside].any()
    returns = ipi.rollout(problem, solution.policy, starts[known], 1.0, points=2).discounted_return
    np.testing.assert_allclose(values[known], returns, atol=0.05 * np.ptp(values[inside]))


def gompertz(most):
    """The best harvest is (discount rate + crowding) times the stock, which rests at 1."""
    return ipi.Problem(
        lambda x, u, args: x * (0.05 - 0.03 * jnp.log(x)) - u,
        lambda x, u, args: jnp.log(u[0]),
        ipi.Box(0.5, 2.0),
        ipi.Box(0.001, most),
        discount_rate=0.02,
    )


def test_the_goal_is_found_where_the_reward_alone_presses_the_action_against_a_limit():
    regulator = ipi.lqr(gompertz(1.0))
    found = [*regulator.state, *regulator.action, *regulator.gain[0]]
    np.testing.assert_allclose(found, [1, 0.05, -0.05], rtol=1e-6)


def test_a_grid_has_the_true_gain_where_actions_are_small_in_their_range():
    solution, x = (
        ipi.solve(gompertz(0.3), ipi.IPI(basis=ipi.Grid(2049))),
        truth.uniform(gompertz(1)),
    )
    np.testing.assert_allclose(solution.policy(x), 0.05 * x, rtol=0.005)
    np.testing.assert_allclose(solution.gain(x), -0.05, rtol=0.05)
