"""Past three states. The full cart-pole, satellite and chain of masses are in the benchmarks."""

import jax
import numpy as np
import pytest

import ipijax as ipi
from benchmarks.plants import stable_linear

from . import truth
from .test_pendulum import exported_actions


def test_thirty_states():
    matrices = stable_linear(30, 5)
    solution = ipi.solve(ipi.lqr_problem(*matrices))
    assert truth.relative(truth.gain(solution.policy, 30), truth.riccati(*matrices)[1]) < 1e-6


def test_a_network_finds_the_optimum_with_derivatives_and_exports(tmp_path):
    def regulator(weight):
        return ipi.lqr_problem([[0, 1], [0.5, 0]], [[0], [1]], weight * np.eye(2), 1, 0.5)

    def exact(weight):
        return truth.riccati([[0, 1], [0.5, 0]], [[0], [1]], weight * np.eye(2), 1, 0.5)[0]

    known = truth.Known(regulator(1.0), lambda x: -x @ exact(1.0) @ x)
    solution = ipi.solve(known.problem, ipi.IPI(basis=ipi.Network(16, 2, rounds=200), samples=512))
    assert truth.value_error(known, solution) < 3 * solution.error < 0.01
    x = truth.uniform(known.problem)
    for u in exported_actions(solution, x, tmp_path):
        np.testing.assert_allclose(u, solution.policy(x), atol=1e-9)

    def outputs(weight):
        again = ipi.solve(regulator(weight), solution.method, throw=False)
        return again.value(x[0]), again.policy(x[0])

    of_value, of_action = truth.jit(jax.jacfwd(outputs))(1.0)
    assert of_value == pytest.approx(-x[0] @ (exact(1.001) - exact(0.999)) @ x[0] / 0.002, rel=1e-2)
    assert np.isnan(of_action).all()


def test_networks_as_critic_and_actor_need_no_model_and_can_be_saved(tmp_path):
    matrices = [[0, 1], [0.5, 0]], [[0], [1]], np.eye(2), 1, 0.5
    method = ipi.IAPI(basis=ipi.Network(24, 2, rounds=300), samples=512)
    solution = ipi.solve(problem := ipi.lqr_problem(*matrices), method)
    known = truth.Known(problem, lambda x: -x @ truth.riccati(*matrices)[0] @ x)
    assert truth.regret(known, solution) < 1e-3
    ipi.save(tmp_path / "saved", solution)
    x = truth.uniform(problem)
    np.testing.assert_allclose(
        ipi.load(tmp_path / "saved").policy(x), solution.policy(x), atol=1e-12
    )


def test_the_cartpole_and_the_satellite_obey_their_conservation_laws():
    cart, x = ipi.systems.cartpole(), np.array([0.3, 2.0, -1.0, 4.0])
    momentum = jax.grad(lambda x: 1.1 * x[2] + 0.05 * x[3] * jax.numpy.cos(x[1]))(x)
    assert momentum @ cart.dynamics(x, np.array([3.0]), cart.args) == pytest.approx(3.0)

    satellite, x = ipi.systems.satellite(), np.array([0.5, 0.5, -0.5, 0.5, 0.3, -0.8, 0.6])
    rates = satellite.dynamics(x, np.zeros(3), satellite.args)
    assert x[:4] @ rates[:4] == pytest.approx(0)
    assert (satellite.args["inertia"] * x[4:]) @ rates[4:] == pytest.approx(0)
