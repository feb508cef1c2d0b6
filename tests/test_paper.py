"""The paper's pendulum study."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipijax as ipi
from benchmarks import numpy_baseline
from ipijax.__main__ import main
from ipijax.api import study
from ipijax.critics.rows import Rows
from ipijax.tracing.arrays import Points

from . import truth

PENDULUM = ipi.systems.pendulum()
STATES = truth.uniform(PENDULUM, 400)


@pytest.mark.parametrize("name", ipi.paper.NAMES)
def test_each_method_swings_up_and_evaluates_as_numpy_does(name):
    solution = ipi.solve(PENDULUM, ipi.paper.method(name), iterations=10)
    assert solution.iterations == len(solution.history) == 10
    assert (
        3.3 < study.swing_up_time(ipi.rollout(PENDULUM, solution.policy, study.START, 10.0)) < 4.3
    )

    # The second round evaluates the policy that the first one gave.
    first = solution.history[0].policy
    true = numpy_baseline.evaluate(name, lambda x: np.asarray(first(x))[:, 0])(STATES)
    assert np.abs(solution.history[1].value(STATES) - true).max() < 1e-2 * np.ptp(true)

    # A batch of this size, with the weights as constants, is what XLA has miscompiled.
    many = truth.uniform(PENDULUM, 4913)
    for function in (solution.policy, solution.value):
        np.testing.assert_allclose(jax.jit(function)(many), function(many), atol=1e-6)


@pytest.mark.slow
def test_derivatives_of_an_evaluation_match_differences():
    @jax.jit
    def value(p):
        problem = ipi.systems.pendulum(g=p[0], discount_rate=p[1])
        saturating = lambda x: 9 * jnp.sin(x[:1]) + x[1:]  # noqa: E731
        evaluation = ipi.evaluate(problem, saturating, ipi.paper.method("iepi"), throw=False)
        return evaluation.value(np.array([[1.0, 2.0], [0.0, 0.0], [np.pi, 0.0]]))

    p = np.array([9.8, np.log(10)])
    true = np.stack([(value(p + d) - value(p - d)) / 2e-2 for d in 1e-2 * np.eye(2)], axis=1)
    assert truth.relative(jax.jacrev(value)(p), true) < 2e-4


@pytest.mark.parametrize("seamless", [False, True])
def test_the_structured_gram_matrix_equals_the_plain_one(seamless):
    generator = np.random.default_rng(0)
    basis = ipi.Gaussians((5, 4), seamless=seamless).place(PENDULUM.states)
    grid = np.linspace(-np.pi, np.pi, 6), np.linspace(-6, 6, 7)
    starts = np.repeat(np.stack(np.meshgrid(*grid, indexing="ij"), -1).reshape(-1, 2), 30, axis=0)
    points = np.stack([starts, starts + generator.normal(size=starts.shape)], axis=1)
    weights = generator.normal(size=(len(starts), 2, 5))
    for ends in (1, 2):
        rows = Rows(points[:, :ends], weights[:, :ends], generator.normal(size=len(starts)))
        features = jax.jit(jax.vmap(jax.vmap(lambda x: basis.features(x))))(rows.points)
        design = np.einsum("rjk,rjn->knr", rows.weights, features).reshape(-1, len(starts))
        gram, moment = jax.jit(lambda rows: basis.gram([rows]))(
            dataclasses.replace(rows, grid=grid)
        )
        np.testing.assert_allclose(gram.reshape(len(design), -1), design @ design.T, atol=1e-11)
        np.testing.assert_allclose(moment, design @ rows.target, atol=1e-11)
    critic = generator.normal(size=(basis.count, 5))
    on_grid = jax.jit(lambda critic: basis.at(critic, Points(starts[::30], grid)))(critic)
    np.testing.assert_allclose(on_grid, features[::30, 0] @ critic, atol=1e-11)


def test_rud_follows_algorithm_d1():
    optimizer, weights = ipi.paper.rud(), np.array([40.0, -25.0])
    state, true, velocity = optimizer.init(weights), weights, 0.0
    for j in range(1, 400):
        rate = 1e-3 if j <= 30 else 1e-3 / (j - 30)
        if j == 1 or np.linalg.norm(velocity) >= 0.01:
            velocity = 0.999 * (1 - 1e3 * rate) * velocity - rate * 20 * true
            true = true + velocity
        update, state = jax.jit(optimizer.update)(20 * weights, state)
        weights = optax.apply_updates(weights, update)
    assert state.stopped
    np.testing.assert_allclose(weights, true, rtol=1e-12)


def test_the_main_job_prints_its_table_and_writes_both_figures(tmp_path, capsys):
    assert main(["paper", "--out", str(tmp_path), "--methods", "ipi", "icpi"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:4]]
    assert [row[0] for row in rows] == ["IPI", "ICPI"]
    assert all(3.3 < float(row[-1]) < 4.3 for row in rows)
    assert [file.read_bytes()[1:4] for file in tmp_path.iterdir()] == [b"PNG"] * 2
