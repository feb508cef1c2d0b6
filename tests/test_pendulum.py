"""The default solution of the pendulum, and taking it to the plant."""

import ctypes
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipijax as ipi

from . import truth

PENDULUM = ipi.systems.pendulum()
STATES = truth.uniform(PENDULUM, 200)


@pytest.fixture(scope="module")
def solution():
    return ipi.solve(PENDULUM)


def test_it_swings_up_predicts_its_returns_and_a_finer_basis_gains_little(solution):
    returns, ends = truth.simulate(PENDULUM, solution.policy, STATES, 8.0)
    assert np.mean(np.cos(ends[:, 0]) > np.cos(0.02)) >= 0.99
    error = np.sqrt(np.mean((solution.value(STATES) - returns) ** 2)) / np.ptp(returns)
    assert error < 3 * solution.error < 0.01
    finer = ipi.solve(PENDULUM, ipi.IPI(basis=ipi.Splines(2 * solution.method.basis.size)))
    assert 0 < np.mean(truth.simulate(PENDULUM, finer.policy, STATES, 8.0)[0] - returns) < 0.02


@pytest.mark.slow
def test_an_off_policy_method_swings_up_with_no_settings(solution):
    found = ipi.solve(PENDULUM, ipi.IEPI())
    ours, best = (truth.simulate(PENDULUM, s.policy, STATES, 8.0)[0] for s in (found, solution))
    assert np.mean(best - ours) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ipi.IAPI, ipi.IQPI])
def test_a_saturating_penalty_is_a_feature_of_the_action_and_follows_the_problem(kind):
    def problem(limit):
        """Its value is −x², and its policy −limit·tanh(2x / limit)."""
        reward = ipi.Separable(
            lambda x, _: -(limit**2) * jnp.log(jnp.cosh(2 * x[0] / limit)),
            ipi.SaturatingPenalty(limit),
        )
        return ipi.Problem(lambda x, u, _: u, reward, ipi.Box(-1, 1))

    method = ipi.solve(problem(1.0), kind(basis=ipi.Polynomials(16))).method
    x = np.linspace(-1, 1, 21)[:, None]
    found = ipi.solve(problem(1.3), method).policy(x)
    np.testing.assert_allclose(found, -1.3 * np.tanh(2 * x / 1.3), atol=1e-3)


@pytest.mark.slow
def test_the_slope_in_gravity_matches_simulation(solution):
    def value(g):
        return ipi.solve(ipi.systems.pendulum(g=g), solution.method).value(STATES)

    def returns(g):
        return truth.simulate(ipi.systems.pendulum(g=g), solution.policy, STATES, 8.0)[0]

    found, true = truth.jit(jax.jacfwd(value))(9.8), jax.jacfwd(returns)(9.8)
    assert np.median(np.abs(found / true - 1)) < 0.05


@pytest.fixture(scope="module", params=["pendulum", "linear"])
def controller(request):
    if request.param == "pendulum":
        return request.getfixturevalue("solution"), STATES * 1.5
    problem = truth.linear(0).problem
    return ipi.solve(problem, ipi.IQPI()), truth.uniform(problem)


def test_a_saved_solution_loads_in_a_fresh_process(controller, tmp_path):
    solution, x = controller
    ipi.save(tmp_path / "saved", solution)
    np.save(tmp_path / "x.npy", x)
    script = (
        "import jax, numpy as np, ipijax; jax.config.update('jax_enable_x64', True);"
        "import sys, os;"
        "os.chdir(sys.argv[1]); s, x = ipijax.load('saved'), np.load('x.npy');"
        "np.savez('out.npz', u=s.policy(x), v=s.value(x))"
    )
    subprocess.run(
        [sys.executable, "-c", script, tmp_path], check=True, cwd=Path(ipi.__file__).parents[1]
    )
    with np.load(tmp_path / "out.npz") as out:
        np.testing.assert_allclose(out["u"], solution.policy(x), rtol=0, atol=1e-12)
        np.testing.assert_allclose(out["v"], solution.value(x), rtol=0, atol=1e-12)


def exported_actions(solution, x, folder):
    """The actions of the exported Python and, where there is a compiler, of the exported C."""
    for name in ("policy.py", "policy.c"):
        ipi.export_policy(solution, folder / name, force=True)
    yield runpy.run_path(str(folder / "policy.py"))["policy"](x)
    if shutil.which("cc"):
        subprocess.run(
            ["cc", "-std=c99", "-shared", "-fPIC", "policy.c", "-o", "policy.so", "-lm"],
            check=True,
            cwd=folder,
        )
        policy, u = (
            ctypes.CDLL(str(folder / "policy.so")).policy,
            np.zeros(solution.policy(x).shape),
        )
        for state, action in zip(np.ascontiguousarray(x), u, strict=True):
            policy(state.ctypes, action.ctypes)
        yield u


def test_exported_code_gives_the_same_actions(controller, tmp_path):
    solution, x = controller
    for u in exported_actions(solution, x, tmp_path):
        np.testing.assert_allclose(u, solution.policy(x), rtol=0, atol=1e-9)


def test_a_version_1_file_still_loads():
    loaded = ipi.load(Path(__file__).parent / "files" / "double_integrator_v1.ipijax")
    P, K = truth.riccati([[0, 1], [0, 0]], [[0], [1]], np.eye(2), 1)
    assert truth.relative(truth.gain(loaded.policy, 2), K) < 1e-6
    assert truth.relative(truth.quadratic_form(loaded.value, 2), P) < 1e-6


def test_a_version_2_file_still_loads():
    """It is for ẋ = u, with the cost of u² for one second and then x²."""
    loaded = ipi.load(Path(__file__).parent / "files" / "deadline_v2.ipijax")
    assert loaded.policy([0.6], t=0.5) == pytest.approx(-0.4, rel=1e-4)
    assert loaded.value([0.6]) == pytest.approx(-0.18, rel=1e-4)
    assert loaded.feasible([0.6]) and loaded.sample_time is None


def test_plots_show_the_solution(solution):
    shown = ipi.plot.value(solution).collections[0].get_array()
    assert shown[60, 60] == pytest.approx(solution.value([0.0, 0.0]))
    assert np.abs(ipi.plot.policy(solution).collections[0].get_array()).max() <= 5
    assert len(ipi.plot.convergence(solution).lines[0].get_xdata()) == solution.iterations
