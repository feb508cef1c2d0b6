"""A method, a basis and a critic that are written with public names alone."""

import dataclasses

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipijax as ipi

from . import truth
from .test_pendulum import exported_actions


class Averaged(ipi.Method):
    """The Bellman equation in differential form, averaged over the window."""

    def row(self, window, policy, plant):
        weights = window.integral(plant.discount_rate)
        rewards = jax.vmap(plant.reward)(window.x, window.u)
        velocities = jnp.gradient(window.x, axis=0) / (window.t[1] - window.t[0])
        return ipi.Rows(
            points=window.x,
            weights=plant.discount_rate * weights[:, None],
            directions=-weights[:, None] * velocities,
            target=weights @ rewards,
        )


class EvenPowers(ipi.Basis):
    @property
    def count(self):
        return 4

    def features(self, x):
        return jnp.stack([self.domain.normalise(x)[0] ** k for k in (0, 2, 4, 6)])


class Bumps(ipi.Critic):
    """Softplus ridges whose slopes and places are learned too."""

    def init(self, outputs):
        return {
            "slopes": np.resize([2.0, -2.0], (12, 1)),
            "places": np.linspace(-2, 2, 12),
            "heights": np.zeros((12, outputs)),
            "offset": np.zeros(()),
        }

    def apply(self, weights, x):
        ridges = jax.nn.softplus(weights["slopes"] @ self.domain.normalise(x) + weights["places"])
        return self.scale * (ridges @ weights["heights"] + weights["offset"])


def _dynamics(x, u, pole):
    return pole * x + u


def problem(pole=-0.5):
    base = truth.scalar(_dynamics, rate=0.5)
    return eqx.tree_at(
        lambda p: p.args, base, jnp.asarray(pole, float), is_leaf=lambda a: a is None
    )


def cost(pole):
    """The Riccati equation's solution."""
    return pole - 0.25 + jnp.sqrt((pole - 0.25) ** 2 + 1)


@pytest.mark.parametrize(
    ("method", "name", "accuracy"),
    [
        (Averaged(ipi.Polynomials(2)), "Averaged", 1e-3),
        pytest.param(ipi.IPI(EvenPowers()), "EvenPowers", 1e-6, marks=pytest.mark.slow),
        pytest.param(ipi.IPI(Bumps(), samples=256), "Bumps", 1e-2, marks=pytest.mark.slow),
    ],
    ids=["method", "basis", "critic"],
)
def test_it_solves_prints_differentiates_saves_and_exports(method, name, accuracy, tmp_path):
    solution, x = ipi.solve(problem(), method), np.linspace(-1, 1, 9)[:, None]
    np.testing.assert_allclose(solution.value(x), -cost(-0.5) * x[:, 0] ** 2, atol=accuracy)
    np.testing.assert_allclose(solution.policy(x), -cost(-0.5) * x, atol=5 * accuracy)
    assert name in str(solution)

    slope = jax.grad(lambda pole: ipi.solve(problem(pole), solution.method).value([0.8]))(-0.5)
    assert slope == pytest.approx(-0.64 * float(jax.grad(cost)(-0.5)), rel=1e-2)

    ipi.save(tmp_path / "saved", solution)
    np.testing.assert_allclose(ipi.load(tmp_path / "saved").value(x), solution.value(x), atol=1e-9)
    for u in exported_actions(solution, x, tmp_path):
        np.testing.assert_allclose(u, solution.policy(x), atol=1e-9)


@pytest.mark.slow
def test_a_critic_of_your_own_needs_no_discount():
    undiscounted = dataclasses.replace(problem(), discount_rate=0.0)
    solution = ipi.solve(undiscounted, ipi.IPI(Bumps(), samples=256))
    np.testing.assert_allclose(solution.value([[0.0], [1.0]]), [0, -cost(-0.25)], atol=1e-2)
    assert solution.method.plan.horizon is None


@pytest.mark.parametrize(
    "solver", [diffrax.Dopri5(), diffrax.Kvaerno3()], ids=["explicit", "implicit"]
)
def test_any_diffrax_solver_integrates_the_windows(solver):
    found = ipi.evaluate(problem(), jnp.negative, ipi.IPI(ipi.Polynomials(2), integrator=solver))
    assert found.value([1.0]) == pytest.approx(-2 / 3.5, rel=1e-5)
