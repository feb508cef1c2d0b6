"""Constraints, targets and horizons, against closed forms."""

import ctypes
import dataclasses
import runpy
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

import ipijax as ipi
from ipijax.api.solve import _checked
from ipijax.core.feasible import Feasible
from ipijax.interfaces.plan import Horizon
from ipijax.problem.barrier import Barrier
from ipijax.search.attempt import bench_of
from ipijax.verdict.safety import with_safety

from . import truth

LINE = np.linspace(-1, 1, 21)[:, None]


def _moved(x, u, args):
    return u


def on_a_line(reward, rate=0.0, limit=1.0, **conditions):
    return ipi.Problem(_moved, reward, ipi.Box(-1, 1), ipi.Box(-limit, limit), rate, **conditions)


def _rightward(x, u, args):
    return x[0]


def _before_the_wall(x, args):
    return args["wall"] - x[0]


def walled(wall=0.5):
    """Run right at full speed, and stop at the wall."""
    return on_a_line(_rightward, 1.0, constraints=_before_the_wall, args={"wall": wall})


def walled_value(x, wall=0.5):
    return x + 1 - np.exp(x - wall)


@pytest.fixture(scope="module")
def at_the_wall():
    return ipi.solve(walled())


def test_a_wall_is_kept_and_starts_beyond_it_return_at_full_speed(at_the_wall):
    x = LINE[:15]
    assert at_the_wall.feasible(x).all() and not at_the_wall.feasible([[0.51], [np.nan]]).any()
    np.testing.assert_allclose(at_the_wall.value(x), walled_value(x[:, 0]), atol=5e-3)
    assert ipi.rollout(walled(), at_the_wall.policy, x, 5.0).x.max() <= 0.5
    np.testing.assert_allclose(at_the_wall.policy([[0.6], [0.9]]), -1, atol=1e-6)
    assert float(at_the_wall.verdict.feasible) == pytest.approx(0.75, abs=0.01)
    assert "feasible" in str(at_the_wall) and at_the_wall.verdict.margin > 0


def test_the_value_around_a_constrained_box_is_true_or_nan(at_the_wall):
    x = np.linspace(-4, -1, 61)
    values = np.asarray(at_the_wall.value(x[:, None]))
    known = ~np.isnan(values)
    assert known[-2:].all() and not known[0]
    np.testing.assert_allclose(values[known], walled_value(x[known]), atol=0.03)


def test_what_is_feasible_is_saved(at_the_wall, tmp_path):
    ipi.save(tmp_path / "saved", at_the_wall)
    loaded = ipi.load(tmp_path / "saved")
    np.testing.assert_array_equal(loaded.feasible(LINE + 0.01), LINE[:, 0] < 0.45)


def test_a_violation_from_a_start_called_feasible_is_a_failure(at_the_wall):
    hopeful = at_the_wall.feasible.single
    nearer = jax.tree.map(np.asarray, ipi.problem.tracing.trace_problem(walled(0.45)))
    bench = bench_of(nearer, at_the_wall.method)
    verdict = with_safety(at_the_wall.verdict, bench, hopeful, bench.follow(hopeful.policy))
    with pytest.raises(ipi.SolveError, match="UNSAFE"):
        _checked(dataclasses.replace(at_the_wall, verdict=verdict), True)


@pytest.mark.slow
def test_a_wall_has_its_price_and_can_be_swept(at_the_wall):
    price = at_the_wall.sensitivity([0.0]).table.derivative["wall"]
    assert price == pytest.approx(np.exp(-0.5), rel=0.02)
    walls = np.array([0.3, 0.6, -2.0, np.nan])
    swept = ipi.sweep([walled(wall) for wall in walls], at_the_wall.method)
    assert swept.success[:2].all() and swept[2].result == ipi.Code.INFEASIBLE
    assert swept[3].result == ipi.Code.CONDITION_NOT_FINITE
    for k in range(2):
        assert swept[k].value([0.0]) == pytest.approx(walled_value(0.0, walls[k]), abs=0.01)


def _time(x, u, args):
    return -1.0


def _interval(x, args):
    return jnp.abs(x[0] - args["place"]) - 0.1


def _bonus(x, args):
    return 3.0 + x[0]


def racing(place=0.2, **more):
    return on_a_line(_time, target=_interval, terminal_reward=_bonus, args={"place": place}, **more)


def racing_value(x):
    return 3 + np.clip(x, 0.1, 0.3) - np.maximum(np.abs(x - 0.2) - 0.1, 0)


def test_a_target_ends_the_run_and_pays():
    solution = ipi.solve(racing())
    np.testing.assert_allclose(solution.value(LINE), racing_value(LINE[:, 0]), atol=2e-3)
    assert solution.verdict.arrives == 1 and solution.feasible(LINE).all()
    paths = ipi.rollout(racing(), solution.policy, [[-0.9], [0.25], [0.8]], 3.0)
    np.testing.assert_allclose(paths.x[:, -1, 0], [0.1, 0.25, 0.3], atol=1e-8)
    np.testing.assert_allclose(paths.discounted_return, racing_value(paths.x[:, 0, 0]), atol=1e-3)
    assert solution.sensitivity([0.8]).table.derivative["place"] == pytest.approx(2, rel=0.01)


@pytest.mark.slow
def test_a_given_policy_is_evaluated_to_a_target_with_its_derivative():
    def policy(x):
        return 0.2 - x

    found = ipi.evaluate(racing(), policy)
    assert found.value([0.8]) == pytest.approx(3.3 - np.log(6), abs=0.01)
    assert found.sensitivity([0.8]).table.derivative["place"] == pytest.approx(11, rel=0.02)
    assert ipi.evaluate(racing(), jnp.ones_like, throw=False).result == ipi.Code.UNREACHED


A, B, FINAL = np.array([[0, 1], [1, 0.0]]), np.array([[0], [1.0]]), np.diag([4.0, 1.0])


def _final(x, args):
    return -x @ FINAL @ x


def timed(horizon=2.0):
    regulator = ipi.lqr_problem(A, B, np.eye(2), 1.0, 0.2)
    return dataclasses.replace(regulator, horizon=horizon, terminal_reward=_final)


def riccati_slope(_, flat):
    P = flat.reshape(2, 2)
    return (A.T @ P + P @ A - 0.2 * P - P @ B @ B.T @ P + np.eye(2)).ravel()


COSTS = solve_ivp(
    riccati_slope, (0, 2), FINAL.ravel(), dense_output=True, rtol=1e-11, atol=1e-12
).sol
X = np.array([0.7, -0.4])


@pytest.fixture(scope="module")
def regulator():
    return ipi.solve(timed())


def test_a_horizon_gives_the_riccati_differential_equation(regulator):
    for t in (0.0, 0.8, 1.9, 2.0):
        P = COSTS(2 - t).reshape(2, 2)
        assert regulator.value(X, t) == pytest.approx(-X @ P @ X, rel=1e-4)
        np.testing.assert_allclose(regulator.gain(X, t=t), P[1:], atol=1e-4)
    np.testing.assert_allclose(regulator.policy(X, [0.0, 1.0])[0], regulator.policy(X))
    path = ipi.rollout(timed(), regulator.policy, X)
    assert (path.t[-1], path.x.shape) == (2, (501, 2))
    assert path.discounted_return == pytest.approx(-X @ COSTS(2).reshape(2, 2) @ X, rel=1e-6)
    with pytest.raises(ValueError, match="between 0 and the horizon"):
        regulator.policy(X, t=2.1)
    assert ipi.plot.policy(regulator, t=1.0).get_xlabel() == "x[0]"


def test_the_time_is_saved_and_exported(regulator, tmp_path):
    ipi.save(tmp_path / "saved", regulator)
    loaded, u = ipi.load(tmp_path / "saved"), -COSTS(0.5).reshape(2, 2)[1] @ X
    assert loaded.value(X, 1.5) == pytest.approx(float(regulator.value(X, 1.5)))
    for name in ("policy.py", "policy.c"):
        ipi.export_policy(loaded, tmp_path / name)
    assert runpy.run_path(tmp_path / "policy.py")["policy"](X, 1.5) == pytest.approx(u, rel=1e-4)
    if shutil.which("cc"):
        flags = ["-std=c99", "-Wall", "-Werror", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, "policy.c", "-o", "p.so", "-lm"], check=True, cwd=tmp_path)
        found = np.zeros(1)
        ctypes.CDLL(str(tmp_path / "p.so")).policy(X.ctypes, ctypes.c_double(1.5), found.ctypes)
        assert found == pytest.approx(u, rel=1e-4)


@pytest.mark.slow
def test_the_value_has_its_derivative_in_the_horizon(regulator):
    slope = jax.grad(lambda horizon: ipi.solve(timed(horizon), regulator.method).value(X))(1.5)
    assert slope == pytest.approx(-X @ riccati_slope(0, COSTS(1.5)).reshape(2, 2) @ X, rel=0.01)


@pytest.mark.slow
def test_all_four_combine():
    """Left is the way to the target, unless a deadline comes first; the wall is on the right."""

    def paid(x, args):
        return jnp.where(x[0] < -0.49, 2.0, x[0])

    ends = {"target": lambda x, args: x[0] + 0.5, "horizon": 1.0, "terminal_reward": paid}
    problem = on_a_line(lambda x, u, args: 0.0, constraints=lambda x, args: 0.8 - x[0], **ends)
    solution = ipi.solve(problem, tolerance=0.05)
    x, t = np.array([[0.2], [0.2], [0.7]]), np.array([0.0, 0.7, 0.0])
    np.testing.assert_allclose(solution.value(x, t), [2, 0.5, 0.8], atol=0.03)
    assert solution.feasible([[0.7], [0.9]], 0.5).tolist() == [True, False]


@pytest.mark.slow
def test_braking_before_a_wall_is_feasible_where_it_can_be():
    problem = ipi.Problem(
        lambda x, u, args: jnp.array([x[1], u[0]]),
        lambda x, u, args: -((x[0] - 0.9) ** 2) - 0.01 * u[0] ** 2,
        ipi.Box([-1, -1.5], [1.2, 1.5]),
        ipi.Box(-1, 1),
        constraints=lambda x, args: 1 - x[0],
    )
    solution, x = ipi.solve(problem), truth.uniform(problem, 1000)
    called, savable = solution.feasible(x), x[:, 0] + np.maximum(x[:, 1], 0) ** 2 / 2 <= 1
    assert not (called & ~savable).any() and called[savable].mean() > 0.97
    assert ipi.rollout(problem, solution.policy, x[called][:200], 6.0).x[..., 0].max() <= 1


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"constraints": lambda x, args: jnp.ones((2, 2))}, "a number or a vector"),
        ({"constraints": lambda x, args: x[0] < 1}, "not a comparison"),
        ({"constraints": lambda x, args: jnp.log(x)}, "NaN or infinity"),
        ({"target": lambda x, args: jnp.tile(x, 2)}, "one number"),
        ({"target": lambda x, args: x[0] ** 2 + 1}, "target is not reached"),
        ({"horizon": 0.0}, "horizon must be one finite positive"),
        ({"terminal_reward": _bonus}, "never does"),
    ],
)
def test_bad_conditions_are_named(conditions, message):
    with pytest.raises(ValueError, match=message):
        ipi.solve(on_a_line(_time, **conditions))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"method": ipi.IEPI()}, "IEPI"),
        ({"iterations": 3}, "iterations="),
        ({"data": ipi.Episode([0, 1], [0, 1], [1, 1])}, "Learning from logs"),
    ],
)
def test_what_cannot_serve_a_condition_refuses_it_by_name(options, name):
    with pytest.raises(ValueError, match=f"{name} cannot serve a problem with a target"):
        ipi.solve(racing(), **options)


def test_feasible_holds_over_many_switches():
    @jax.tree_util.Partial
    def relay(x):
        return jnp.sign(jnp.sin(9 * x[:1] + x[1:]) - x[:1])

    problem = ipi.Problem(
        lambda x, u, args: jnp.array([x[1], u[0]]),
        lambda x, u, args: -x @ x,
        ipi.Box([-1, -1], [1, 1]),
        constraints=lambda x, args: 0.8 - x[0] ** 2,
    )
    plant, coarse = ipi.problem.tracing.trace_problem(problem), Horizon(np.array(4.0), 128)
    barrier = Barrier(np.ones(1), np.array(0.01), np.array([0.01]))
    x = truth.uniform(problem, 4000)
    called = np.asarray(jax.vmap(Feasible(plant, relay, barrier, coarse, False).__call__)(x))

    def advance(x, _):
        x += 2e-4 * jax.vmap(lambda x: problem.dynamics(x, relay(x), None))(x)
        return x, x[:, 0] ** 2 > 0.8

    breaks = np.asarray(jax.lax.scan(advance, x, length=20_000)[1].any(0))
    assert not np.any(called & breaks) and called.sum() > 0.95 * np.sum(~breaks)


@pytest.mark.slow
def test_a_ceiling_that_is_met_in_the_last_moment():
    """Each kelvin of back-off costs a third of what separates the starts."""

    def warming(x, u, args):
        return (u - 2e-9 * (x**4 - 300.0**4)) / 500

    problem = ipi.Problem(
        warming,
        lambda x, u, args: -1e-8 * u[0] ** 2,
        ipi.Box([300], [900]),
        ipi.Box([0], [1000]),
        args={"ceiling": 780.0},
        constraints=lambda x, args: args["ceiling"] - x[0],
        horizon=600.0,
        terminal_reward=lambda x, args: -0.01 * (x[0] - 800) ** 2,
    )
    solution = ipi.solve(problem)

    def extremal(costate):
        def slope(t, y):
            u = min(y[1] / 500 / 2e-8, 1000)
            return [warming(y[0], u, None), y[1] * 8e-9 * y[0] ** 3 / 500, 1e-8 * u**2]

        return solve_ivp(slope, (0, 600), [500, costate, 0], rtol=1e-9, atol=1e-12).y[:, -1]

    _, costate, spent = extremal(brentq(lambda costate: extremal(costate)[0] - 780, 1e-4, 1e-2))
    assert solution.value([500.0]) == pytest.approx(-4 - spent, rel=0.015)
    price = solution.sensitivity([500.0]).table.derivative["ceiling"]
    assert price == pytest.approx(0.4 - costate, rel=0.01)
