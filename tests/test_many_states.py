"""Past three states, and models as users write them."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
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


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_the_acrobot_the_quadrotor_and_the_reactor_obey_theirs():
    def energy(x):
        arm, outer = x[2], x[2] + x[3]
        moving = 2 / 3 * arm**2 + outer**2 / 6 + jnp.cos(x[1]) * arm * outer / 2
        return moving + 9.81 * (1.5 * jnp.cos(x[0]) + jnp.cos(x[0] + x[1]) / 2)

    links, x = ipi.systems.acrobot(damping=0.0), np.array([0.4, 2.0, -1.0, 3.0])
    assert jax.grad(energy)(x) @ links.dynamics(x, np.array([2.0]), links.args) == pytest.approx(6)

    def attitude(x):
        turns = [
            jax.scipy.linalg.expm(x[3 + k] * np.cross(np.eye(3), np.eye(3)[k])) for k in range(3)
        ]
        return turns[2] @ turns[1] @ turns[0]

    craft, x = ipi.systems.quadrotor(), np.linspace(-0.7, 1.1, 12)
    rates = craft.dynamics(x, np.ones(4), craft.args)
    momentum = jax.jacfwd(lambda x: attitude(x) @ (craft.args["inertia"] * x[9:]))(x)
    np.testing.assert_allclose(momentum @ rates, 0, atol=1e-12)
    np.testing.assert_allclose(rates[6:9], 8 * attitude(x)[:, 2] - np.array([0, 0, 9.81]))

    # The textbook's steady state.
    tank = ipi.lqr(ipi.systems.reactor())
    np.testing.assert_allclose([*tank.state, *tank.action], [0.5, 350, 300], rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("system", [ipi.systems.cartpole, ipi.systems.quadrotor])
def test_short_training_swings_up_and_hovers(system):
    problem = system()
    if system is ipi.systems.quadrotor:
        box = ipi.Box(0.7 * problem.states.low, 0.7 * problem.states.high)
        problem = dataclasses.replace(problem, states=box)
    solution = ipi.solve(problem, ipi.IPI(ipi.Network(rounds=80)), tolerance=0.05)
    x = truth.uniform(problem, 40)
    returns, ends = truth.simulate(problem, solution.policy, x, 15.0)
    assert np.abs(problem.states.wrap(ends)).max() < 1e-2
    assert np.sqrt(np.mean((solution.value(x) - returns) ** 2)) < 0.05 * np.ptp(returns)
    assert (
        returns.mean()
        > np.nan_to_num(truth.simulate(problem, ipi.lqr(problem), x, 15.0)[0], nan=-1e9).mean()
    )


class Learned(eqx.Module):
    net: eqx.nn.MLP

    def __call__(self, x, u, args):
        return self.net(x) + u


def _through_args(x, u, net):
    return net(x) + u


@pytest.mark.slow
@pytest.mark.parametrize("in_args", [False, True])
def test_an_equinox_network_serves_as_the_model_in_a_sweep(in_args):
    def linear(seed):
        key = jax.random.key(seed)
        return eqx.nn.MLP(1, 1, 4, 1, jnp.negative, use_bias=False, use_final_bias=False, key=key)

    base = truth.scalar(_through_args, rate=0.1)
    changes = [{"args": linear(k)} if in_args else {"dynamics": Learned(linear(k))} for k in (0, 1)]
    problems = [dataclasses.replace(base, **change) for change in changes]
    swept = ipi.sweep(problems, ipi.solve(problems[0]).method)
    true = truth.riccati(linear(1)(np.ones(1)), 1, 1, 1, 0.1)[1]
    np.testing.assert_allclose(truth.gain(swept[1].policy, 1), true, rtol=1e-5)
