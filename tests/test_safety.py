"""What a controller does where it was not asked to work, and what answers say of themselves."""

import copy
import dataclasses
import pickle

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import ipijax as ipi
from benchmarks import recordings

from . import truth
from .test_pendulum import exported_actions

TANK = ipi.Problem(
    lambda x, u, args: (u - 0.4 * jnp.sqrt(x)) / 2,
    lambda x, u, args: -((x[0] - 1.0) ** 2) - 0.5 * u[0] ** 2,
    ipi.Box([0.2], [2.0]),
    ipi.Box([0.0], [1.5]),
    0.2,
)
ABOVE = np.array([[2.2], [3.0], [8.0]])


@pytest.fixture(scope="module")
def tank():
    return ipi.solve(TANK)


def assert_drains(solution):
    returns, ends = truth.simulate(TANK, solution.policy, ABOVE, 80.0)
    assert np.all((ends > 0.8) & (ends < 1))
    assert not np.any(np.abs(solution.value(ABOVE) / returns - 1) > 0.01)


def test_above_its_box_the_tank_drains_in_every_form(tank, tmp_path):
    assert_drains(tank)
    assert tank.verdict.recovers == 3 and "3 times the box" in str(tank)
    np.testing.assert_array_equal([*exported_actions(tank, ABOVE, tmp_path)], 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("basis", "rounds"),
    [
        (ipi.Polynomials(9), 6),
        (ipi.Gaussians(10, precision=1.5), None),
        (ipi.Splines(32), None),
        (ipi.Grid(257), None),
        (ipi.Network(16, 2), None),
    ],
    ids=str,
)
def test_every_basis_steers_back(basis, rounds):
    assert_drains(ipi.solve(TANK, ipi.IPI(basis=basis), iterations=rounds))


@pytest.mark.slow
def test_a_controller_from_logs_steers_back():
    generator = np.random.default_rng(0)
    inputs = generator.uniform(0, 1.5, (60, 21, 1)).repeat(5, axis=1)
    logs = recordings.record(
        lambda x, u: x + 0.01 * (u - 0.4 * np.sqrt(x)) / 2,
        generator.uniform(0.2, 1.9, (60, 1)),
        inputs,
        generator,
    )
    assert_drains(ipi.solve(dataclasses.replace(TANK, dynamics=None), data=logs))


@pytest.mark.slow
def test_with_no_riccati_gain_an_unstable_plant_is_still_brought_back():
    problem = truth.scalar(lambda x, u, args: x + u, lambda x, u, args: -(x[0] ** 4) - u[0] ** 4)
    ends = truth.simulate(problem, ipi.solve(problem).policy, np.array([[-9.0], [30.0]]), 20.0)[1]
    np.testing.assert_allclose(ends, 0, atol=0.01)


def test_a_dead_sensor_gives_no_action(tmp_path):
    solution = ipi.solve(truth.non_affine().problem, ipi.IPI(basis=ipi.Polynomials(16)))
    x = np.array([[np.nan], [0.5]])
    ipi.save(tmp_path / "saved", solution)
    loaded = ipi.load(tmp_path / "saved")
    for u in (solution.policy(x), loaded.policy(x), *exported_actions(solution, x, tmp_path)):
        assert np.isnan(u).tolist() == [[True], [False]]


@pytest.mark.parametrize(("pole", "weight"), [(2.0, 0.0), (1e-3, 1e-9), (0.3, 1e-7)])
def test_an_unstable_mode_is_stabilised_however_cheap(pole, weight):
    problem = ipi.lqr_problem(np.diag([-1, pole]), np.eye(2), np.diag([1, weight]), np.eye(2))
    found = truth.gain(ipi.solve(problem).policy, 2)
    np.testing.assert_allclose(np.diag(found), [2**0.5 - 1, pole + (pole**2 + weight) ** 0.5], 1e-5)


@pytest.mark.slow
def test_a_tank_may_empty():
    problem = ipi.Problem(
        lambda x, u, args: u - jnp.sqrt(x),
        lambda x, u, args: -x @ x - u @ u,
        ipi.Box([0.0], [1.0]),
        ipi.Box([0.0], [1.0]),
    )
    assert ipi.solve(problem).value([1.0]) == pytest.approx(-0.4, rel=1e-3)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_copies_are_whole(tank, clone):
    twin, x = clone(tank), truth.uniform(TANK)
    np.testing.assert_allclose(twin.policy(x), tank.policy(x), atol=1e-12)
    np.testing.assert_allclose(twin.value(x), tank.value(x), atol=1e-12)
    assert str(twin) == str(tank)


def test_replacing_a_setting_leaves_the_other_choices_to_the_solver(tank):
    assert eqx.tree_equal(tank.method.replace(basis=None), ipi.IPI())
    mine = ipi.solve(TANK, ipi.IPI(basis=tank.method.basis, samples=tank.method.samples)).method
    other = mine.replace(basis=ipi.Splines(16))
    assert (other.samples, other.ridge) == (tank.method.samples, None)


def test_an_export_of_one_round_does_not_claim_to_have_passed(tank, tmp_path):
    ipi.export_policy(ipi.solve(TANK, tank.method, iterations=1), tmp_path / "early.c")
    ipi.export_policy(tank, tmp_path / "final.c")
    assert "passed" not in (tmp_path / "early.c").read_text()
    assert "passed its checks" in (tmp_path / "final.c").read_text()


class Powers(ipi.Basis):
    @property
    def count(self):
        return 3

    def features(self, x):
        return x[0] ** np.arange(3)


def test_a_basis_needs_only_a_count_and_features(tmp_path):
    solution = ipi.solve(ipi.lqr_problem(1, 1, 1, 1), ipi.IPI(basis=Powers()))
    ipi.save(tmp_path / "saved", solution)
    assert "Powers()" in str(solution)
    assert ipi.load(tmp_path / "saved").policy([0.5]) == pytest.approx(-0.5 * (1 + 2**0.5))
