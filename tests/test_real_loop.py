"""Parameters that change at run time, sample times, margins, and python-control."""

import dataclasses
import runpy

import control
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, optimize

import ipijax as ipi

from . import truth
from .test_conditions import on_a_line

A, B = np.array([[0, 1], [9.0, 0]]), np.array([[0], [1.0]])


def discrete_riccati(A, B, Q, R, period, rate=0.0):
    """P and K for a held action, by Van Loan's exponential."""
    n, size = len(A), len(A) + len(B.T)
    motion = np.pad(np.hstack([A, B]), ((0, size - n), (0, 0))) - rate / 2 * np.eye(size)
    both = linalg.expm(
        period * np.block([[-motion.T, linalg.block_diag(Q, R)], [0 * motion, motion]])
    )
    step, cost = both[size:, size:], both[size:, size:].T @ both[:size, size:]
    (A, B), cost = np.hsplit(step[:n], [n]), (cost + cost.T) / 2
    P = linalg.solve_discrete_are(A, B, cost[:n, :n], cost[n:, n:], s=cost[:n, n:])
    return P, np.linalg.solve(cost[n:, n:] + B.T @ P @ B, B.T @ P @ A + cost[n:, :n])


@pytest.fixture(scope="module")
def sampled():
    system = control.ss(A, B, np.eye(2), 0)
    problem = ipi.lqr_problem(system, np.eye(2), 0.01, sample_time=0.25)
    return problem, ipi.solve(problem), *discrete_riccati(A, B, np.eye(2), 0.01, 0.25)


def test_a_sampled_regulator_has_the_discrete_gain(sampled):
    _, solution, P, K = sampled
    assert truth.relative(truth.gain(solution.policy, 2), K) < 1e-9
    assert truth.relative(truth.quadratic_form(solution.value, 2), P) < 1e-6


@pytest.mark.parametrize("seed", range(4))
def test_lqr_at_any_rate_and_discount(seed):
    generator = np.random.default_rng(seed)
    A, B = generator.normal(size=(3, 3)), generator.normal(size=(3, 2))
    period, rate = 10.0 ** (seed - 3.3), seed / 4
    problem = ipi.lqr_problem(A, B, np.eye(3), np.eye(2), rate, sample_time=period)
    K = discrete_riccati(A, B, np.eye(3), np.eye(2), period, rate)[1]
    assert truth.relative(ipi.lqr(problem).gain, K) < 1e-7


def test_rollout_holds_each_action(sampled):
    problem, solution, P, K = sampled
    path = ipi.rollout(problem, solution.policy, [1, 0], 6.0, points=49)
    np.testing.assert_allclose(path.u[::2], -path.x[::2] @ K.T, atol=1e-8)
    np.testing.assert_allclose(path.u[1::2], path.u[:-1:2], atol=1e-8)
    assert path.discounted_return == pytest.approx(-P[0, 0], rel=1e-4)


def test_python_control_closes_the_loop(sampled):
    _, solution, _, K = sampled
    plant = control.ss(A, B, np.eye(2), 0, outputs=["x[0]", "x[1]"]).sample(0.25)
    loop = control.interconnect([plant, solution.to_control()], inputs=0, outlist=["x[0]", "x[1]"])
    found = control.input_output_response(loop, 0.25 * np.arange(5), initial_state=[1, 0]).outputs
    np.testing.assert_allclose(found[:, 4], np.linalg.matrix_power(plant.A - plant.B @ K, 4)[:, 0])
    with pytest.raises(ValueError, match="discrete time"):
        ipi.lqr_problem(plant, np.eye(2), 1)


def _leaking(x, u, args):
    return args["growth"] * x + u


def _following(x, u, args):
    return -((x[0] - args["wanted"]) ** 2) - (u[0] + args["growth"] * args["wanted"]) ** 2


def follower(**more):
    """At any value of its parameters the gain is growth + √(growth² + 1)."""
    args = {"wanted": 0.2, "growth": 1.0}
    return ipi.Problem(_leaking, _following, ipi.Box(-1, 1), args=args, **more)


def follower_gain(growth):
    return growth + np.sqrt(growth**2 + 1)


@pytest.fixture(scope="module")
def scheduled():
    problem = follower(parameters={"wanted": (-0.5, 0.5), "growth": (0.5, 1.5)})
    return problem, ipi.solve(problem)


def test_the_goal_and_the_gain_move_with_the_parameters(scheduled):
    problem, solution = scheduled
    x, wanted, growth = np.random.default_rng(0).uniform([-1, -0.5, 0.5], [1, 0.5, 1.5], (50, 3)).T
    given, gain = {"wanted": wanted, "growth": growth}, follower_gain(growth)
    found = solution.policy(x[:, None], **given)[:, 0]
    np.testing.assert_allclose(found, -growth * wanted - gain * (x - wanted), atol=1e-6)
    np.testing.assert_allclose(solution.gain(x[:, None], **given)[:, 0, 0], gain, rtol=1e-6)
    found = solution.value(x[:, None], **given)
    np.testing.assert_allclose(found, -gain * (x - wanted) ** 2, rtol=0.02, atol=1e-3)
    assert solution.policy([0.2]) == pytest.approx(-0.2)
    ends = ipi.rollout(problem, solution.policy, [1.0], 20.0, wanted=wanted).x[:, -1, 0]
    np.testing.assert_allclose(ends, wanted, atol=1e-6)


def test_values_outside_a_range(scheduled):
    policy = scheduled[1].policy
    with pytest.raises(ValueError, match="wanted = 0.6 is outside"):
        policy([0.0], wanted=0.6)
    with pytest.raises(TypeError, match="want is not one.*wanted, growth"):
        policy([0.0], want=0.1)
    held = jax.jit(lambda wanted: policy([0.0], wanted=wanted))
    assert held(0.6) == pytest.approx(policy([0.0], wanted=0.5))
    assert np.isnan(policy([0.0], wanted=np.nan))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parameters": {"mass": (0, 1)}}, "key of args"),
        ({"parameters": {"wanted": (1, 0)}}, "low, high"),
        ({"parameters": {"wanted": (0.5, 1)}}, "outside its range"),
        ({"parameters": {"*/ a": (0, 1)}}, "cannot name"),
        ({"sample_time": 0}, "sample_time must be"),
    ],
)
def test_bad_statements(settings, message):
    with pytest.raises(ValueError, match=message):
        follower(**settings)


def test_other_methods_refuse_by_name():
    with pytest.raises(ValueError, match="IEPI cannot serve .* parameters and a sample time"):
        ipi.solve(follower(parameters={"wanted": (0, 1)}, sample_time=0.1), ipi.IEPI())


@pytest.mark.slow
def test_parameters_are_saved_exported_and_differentiated(scheduled, tmp_path):
    solution, given = scheduled[1], {"wanted": -0.3, "growth": 0.7}
    expected = 0.21 - follower_gain(0.7) * 0.8
    ipi.save(tmp_path / "saved", solution)
    loaded = ipi.load(tmp_path / "saved")
    assert loaded.policy([0.5], **given) == pytest.approx(expected)
    assert loaded.policy([0.2]) == pytest.approx(-0.2)
    assert loaded.value([0.5], **given) == pytest.approx(-follower_gain(0.7) * 0.64, rel=0.02)
    with pytest.raises(ValueError, match="outside"):
        loaded.policy([0.5], growth=2)
    ipi.export_policy(loaded, tmp_path / "policy.py")
    assert runpy.run_path(tmp_path / "policy.py")["policy"]([0.5], **given) == pytest.approx(
        expected
    )
    slopes = solution.sensitivity([0.7]).table.derivative
    assert slopes["wanted"] == pytest.approx(follower_gain(1), rel=0.01)
    assert slopes["growth"] == pytest.approx(-0.25 * (1 + 0.5**0.5), rel=0.01)


@pytest.mark.slow
def test_margins_of_a_first_order_loop():
    """With ẋ = ax − kx(t − d), the loop is stable for k > a and d < arccos(a/k)/√(k² − a²)."""
    table, gain = ipi.solve(follower()).margins(["growth"]), follower_gain(1)
    delay = np.arccos(1 / gain) / np.sqrt(gain**2 - 1)
    assert 0.9 * delay < table.most["loop delay"] < delay
    assert 1 / gain < table.least["loop gain"] < 1.2 / gain
    # An error e in the growth leaves an offset of 0.2e/(k − 1 − e), which must be within 0.05.
    assert table.most["growth"] == pytest.approx(1 + (gain - 1) / 5, rel=0.01)


@pytest.mark.slow
def test_the_delay_margin_of_a_problem_with_no_args():
    """With ẋ = −kx(t − d) and k = 10, the loop is stable for d < π/20."""
    reward = ipi.Separable(lambda x, args: -x @ x, ipi.QuadraticPenalty(0.01))
    table = ipi.solve(ipi.Problem(lambda x, u, args: u, reward, ipi.Box([-1], [1]))).margins()
    assert 0.7 * np.pi / 20 < table.most["loop delay"] < np.pi / 20


@pytest.mark.slow
def test_a_coarse_sample_time_against_another_optimiser():
    """Each action of the cubic plant is held for 0.5 s, and a limit binds."""

    def dynamics(x, u, args):
        return x - x**3 + u

    problem = truth.scalar(dynamics, radius=1.5, limit=1.0)
    problem = dataclasses.replace(problem, sample_time=0.5)
    solution = ipi.solve(problem)

    @jax.jit
    def cost(actions, x):
        def advance(y, u):
            def slope(y):
                return jnp.array([dynamics(y[0], u, None), y[0] ** 2 + u**2])

            return y + 0.005 * slope(y + 0.0025 * slope(y)), None

        return jax.lax.scan(advance, jnp.array([x, 0.0]), jnp.repeat(actions, 100))[0][1]

    for x in (0.3, -1.4):
        both, limits = jax.jit(jax.value_and_grad(cost)), [(-1, 1)] * 12
        best = optimize.minimize(both, np.zeros(12), (x,), jac=True, bounds=limits).fun
        assert ipi.rollout(problem, solution.policy, [x], 10.0).discounted_return == pytest.approx(
            -best, rel=2e-3
        )
        assert solution.value([x]) == pytest.approx(-best, rel=0.01)


@pytest.mark.slow
def test_a_moving_wall_is_kept_between_samples():
    problem = on_a_line(
        lambda x, u, args: x[0],
        1.0,
        constraints=lambda x, args: args["wall"] - x[0],
        args={"wall": 0.5},
        parameters={"wall": (0.2, 0.8)},
        sample_time=0.1,
    )
    solution, walls = ipi.solve(problem), np.array([0.2, 0.437, 0.8])
    x = ipi.rollout(problem, solution.policy, [-0.53], 4.0, wall=walls).x[..., 0]
    assert np.all(x.max(axis=1) <= walls) and np.all(x[:, -1] > walls - 0.02)
    assert solution.feasible([0.3], wall=walls).tolist() == [False, True, True]


@pytest.mark.slow
def test_a_hold_that_would_cross_the_target_ends_there():
    def target(x, args):
        return jnp.abs(x[0]) - 0.01

    problem = on_a_line(lambda x, u, args: -1.0, target=target, sample_time=0.25)
    x = np.linspace(0.02, 1, 50)[:, None]
    for answer in (ipi.solve(problem), ipi.evaluate(problem, lambda x: -jnp.sign(x))):
        np.testing.assert_allclose(answer.value(x), 0.01 - x[:, 0], atol=2e-3)
