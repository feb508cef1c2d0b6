"""Every method against the Riccati equation and the paper's theorems."""

import numpy as np
import pytest
from scipy.linalg import solve_continuous_lyapunov

import ipijax as ipi

from . import truth

A = np.array([[0.4, 1.0, 0.0], [-1.0, 0.2, 0.5], [0.3, 0.0, -4.0]])
B = np.array([[0.0, 0.2], [1.0, 0.0], [0.5, 2.0]])
Q, R, RATE = np.diag([2.0, 1.0, 0.5]), np.array([[1.0, 0.3], [0.3, 0.5]]), 0.3
START = np.array([[2.0, 4.0, 0.0], [0.0, 0.0, 1.0]])
PROBLEM = ipi.lqr_problem(A, B, Q, R, RATE)
P, K = truth.riccati(A, B, Q, R, RATE)
PROBING = ipi.Probing(
    lambda x: -START @ x, decay=3.0, amplitudes=[0.5, 0.2], frequencies=[7.0, 19.0]
)
METHODS = {
    "IPI": ipi.IPI(),
    "IAPI": ipi.IAPI(),
    "IQPI": ipi.IQPI(beta=0.5, kappa1=-2.0, kappa2=-7.0),
    "IEPI": ipi.IEPI(behaviour=PROBING),
    "ICPI": ipi.ICPI(behaviour=PROBING),
}


def kleinman(gain, rounds):
    for _ in range(rounds):
        loop = A - RATE / 2 * np.eye(3) - B @ gain
        cost = solve_continuous_lyapunov(loop.T, -Q - gain.T @ R @ gain)
        gain = np.linalg.solve(R, B.T @ cost)
        yield cost, gain


@pytest.mark.parametrize("name", METHODS)
def test_theorem_7_every_method_makes_the_same_iterates_and_finds_the_gain(name):
    method = METHODS[name].replace(basis=ipi.Polynomials(2))
    solution = ipi.solve(PROBLEM, method, initial_policy=lambda x: -START @ x, iterations=4)
    for iterate, (cost, gain) in zip(solution.history, kleinman(START, 4), strict=True):
        assert truth.relative(truth.quadratic_form(iterate.value, 3), cost) < 1e-6
        assert truth.relative(truth.gain(iterate.policy, 3), gain) < 1e-6
    solution = ipi.solve(PROBLEM, METHODS[name], initial_policy=lambda x: -START @ x)
    assert truth.relative(truth.gain(solution.policy, 3), K) < 1e-6


def test_theorem_6_convergence_is_monotone_and_quadratic():
    history = ipi.solve(PROBLEM, initial_policy=lambda x: -START @ x, iterations=5).history
    costs = [truth.quadratic_form(iterate.value, 3) for iterate in history]
    for earlier, later in zip(costs, [*costs[1:], P], strict=True):
        assert np.linalg.eigvalsh(earlier - later).min() > -1e-7
    errors = np.array([truth.relative(cost, P) for cost in costs])
    constants = errors[1:4] / errors[:3] ** 2
    assert constants.max() < 10 * constants.min() and errors[-1] < 1e-9


@pytest.mark.parametrize("name", ["IAPI", "IQPI", "ICPI"])
def test_each_method_learns_its_own_function(name):
    evaluation = ipi.evaluate(PROBLEM, lambda x: -K @ x, METHODS[name])
    x, u = np.array([0.3, -0.5, 0.8]), np.array([0.7, -0.2])
    advantage = -(u + K @ x) @ R @ (u + K @ x)
    found, true = {
        "IAPI": lambda: (evaluation.advantage(x, u), advantage),
        "IQPI": lambda: (evaluation.q(x, u), -2 * (-x @ P @ x + advantage / -7)),
        "ICPI": lambda: (evaluation.c(x), -2 * B.T @ P @ x),
    }[name]()
    np.testing.assert_allclose(found, true, rtol=1e-6)


def test_random_regulators_need_no_stabilising_start_and_report_their_error():
    for seed in range(20):
        known = truth.linear(seed)
        solution = ipi.solve(known.problem)
        assert truth.value_error(known, solution) < max(1e-8, 10 * solution.error) < 1e-5, seed


def test_a_discounted_optimum_whose_actions_grow_without_bound():
    known = truth.linear(79)
    assert truth.value_error(known, ipi.solve(known.problem)) < 1e-7


def test_a_stiff_plant():
    matrices = [[-0.01, 1.0], [0.0, -2e4]], [[0.0], [2e4]], np.diag([1e-4, 0]), 1.0
    solution = ipi.solve(ipi.lqr_problem(*matrices))
    assert truth.relative(truth.gain(solution.policy, 2), truth.riccati(*matrices)[1]) < 1e-6


def test_compare_tabulates_methods_and_names_a_refusal():
    table = ipi.compare(PROBLEM, {"good": ipi.IPI(), "bad": ipi.ICPI(actions=np.eye(2))})
    assert table.result["good"] == "SUCCESS" and "(54)" in table.result["bad"]
    assert table.closed_loop_return["good"] == pytest.approx(-np.trace(P) / 3, rel=1e-2)
