"""Bases, the maximiser and the solvers, each against a plain or exact counterpart."""

import subprocess
import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize

import ipijax as ipi
from ipijax.critics.improvement.maximiser import Maximiser
from ipijax.flow.solvers import march
from ipijax.tracing.arrays import chunked_map
from ipijax.tracing.expression import Expression
from ipijax.tracing.linalg import inverse

from . import truth

BOX = ipi.Box([-1, 2, 0], [3, 2.5, 7], periodic=[False, False, True])


@pytest.mark.parametrize(
    "basis", [ipi.Polynomials(5), ipi.Gaussians(4), ipi.Splines((6, 7, 8))], ids=str
)
def test_fast_paths_equal_the_features_and_are_periodic(basis):
    basis, generator = basis.place(BOX), np.random.default_rng(0)
    weights, x = generator.normal(size=(basis.count, 2)), BOX.at(generator.random((50, 3)))

    def both(weights, x):
        plain = (
            basis.features(x) @ weights,
            jax.grad(lambda y: basis.features(y) @ weights[:, 0])(x),
        )
        turned = x + np.array([0, 0, 14.0])
        return plain, (basis.combine(weights, turned), basis.slope(weights, turned))

    table, features = truth.jit(lambda x: (basis.table(x), jax.vmap(basis.features)(x)))(x)
    np.testing.assert_allclose(table, features.T, atol=1e-12)
    for plain, fast in zip(*truth.jit(jax.vmap(both, (None, 0)))(weights, x), strict=True):
        np.testing.assert_allclose(fast, plain, atol=1e-9)


def test_a_full_penalty_is_maximised_over_the_box_and_not_clipped():
    box, generator = ipi.Box([-1, 0, -0.3], [0.5, np.inf, 2]), np.random.default_rng(0)
    maximiser = Maximiser(box, ipi.Box([-1, 0, -0.3], [0.5, 3, 2]), True)
    best = jax.jit(lambda slope, weight: maximiser.separable(slope, ipi.QuadraticPenalty(weight)))
    for _ in range(200):
        root, target = generator.normal(size=(3, 3)), 2 * generator.normal(size=3)
        true = optimize.lsq_linear(root, target, (box.low, box.high), method="bvls", tol=1e-14).x
        np.testing.assert_allclose(best(2 * root.T @ target, root.T @ root), true, atol=1e-7)


def test_the_best_of_several_peaks_is_found_with_its_derivative():
    box = ipi.Box([-2], [3])
    grid = np.linspace(-2, 3, 200_001)

    def best(tilt):
        return Maximiser(box, box, True)(
            lambda u: jnp.sin(4 * u[0]) + tilt * u[0] - u[0] ** 2 / 4, np.inf
        )[0]

    tilts = np.array([-3.0, -0.6, 0.1, 0.9, 9.0])
    found, slopes = jax.jit(jax.vmap(jax.value_and_grad(best)))(tilts)
    true = grid[np.argmax(np.sin(4 * grid) + tilts[:, None] * grid - grid**2 / 4, axis=1)]
    np.testing.assert_allclose(found, true, atol=1e-4)
    inside = (true > -2) & (true < 3)
    np.testing.assert_allclose(slopes, inside / (16 * np.sin(4 * found) + 0.5), atol=1e-9)


def test_the_saturating_penalty_is_the_integral_31():
    penalty = ipi.SaturatingPenalty([2.0, 5.0], [3.0, 0.5])
    terms = [(3.0, 2.0, -1.2), (0.5, 5.0, 5.0)]
    true = sum(
        integrate.quad(lambda w, a=a, b=b: a * b * np.arctanh(w / b), 0, u)[0] for a, b, u in terms
    )
    assert penalty(jnp.array([-1.2, 5.0])) == pytest.approx(true)
    slope = jnp.array([4.0, -1.0])
    np.testing.assert_allclose(jax.grad(lambda u: penalty(u))(penalty.best(slope)), slope)


@pytest.mark.parametrize(("solver", "order"), [("rk4", 4), ("rodas3", 3), (diffrax.Kvaerno3(), 3)])
def test_solvers_have_their_order(solver, order):
    ends = [
        march(lambda t, y: -t * y**2, jnp.ones(1), 2.0, steps, solver)[-1, 0] for steps in (40, 80)
    ]
    assert np.log2((ends[0] - 1 / 3) / (ends[1] - 1 / 3)) == pytest.approx(order, abs=0.3)


def test_chunks_change_nothing():
    x = np.arange(23.0)
    np.testing.assert_allclose(chunked_map(jnp.square, x, chunk=5), x**2)


def test_expressions_differ_in_numbers_only_if_their_functions_do():
    def traced(scale, matrix, function=jnp.sin):
        inner = jax.jit(lambda x: matrix @ jax.nn.relu(x))
        return Expression(lambda x, u, args: scale * function(inner(x)) * u**2, [2, 2])

    one, other = traced(2.0, np.eye(2)), traced(3.0, np.ones((2, 2)))
    assert one.formula == other.formula != traced(2.0, np.eye(2), jnp.cos).formula
    np.testing.assert_allclose(other(np.array([1.0, -1.0]), np.ones(2)), 3 * np.sin([1, 1]))
    assert (one.formula.degree(0), one.formula.degree(1)) == (np.inf, 2)


@pytest.mark.parametrize("size", [2, 5, 12])
def test_a_linear_solve_in_a_function_is_right_and_seen_to_be_linear(size):
    matrix = np.random.default_rng(size).normal(size=(size, size)) * (1 - np.eye(size))

    def dynamics(x, u, args):
        return jnp.linalg.solve(matrix + x[0] * jnp.eye(size), x.at[1].add(u[0]))

    expression, x, u = Expression(dynamics, [size, 1]), np.arange(float(size)), np.ones(1)
    assert (expression.formula.degree(0), expression.formula.degree(1)) == (np.inf, 1)
    np.testing.assert_allclose(expression(x, u), np.linalg.solve(matrix, x + np.eye(size)[1]))
    found = truth.jit(jax.jacfwd(lambda x: expression(x, u)))(x)
    np.testing.assert_allclose(found, truth.jit(jax.jacfwd(dynamics))(x, u, None), atol=1e-9)


def test_batches_of_matrices_reach_lapack_one_at_a_time():
    matrices = np.random.default_rng(0).normal(size=(2, 40, 12, 12)) + 6 * np.eye(12)
    slope = jax.vmap(jax.vmap(lambda a: jax.jvp(inverse, (a,), (a.T,))))
    found, changes = jax.jit(slope)(matrices)
    np.testing.assert_allclose(found, true := np.linalg.inv(matrices), atol=1e-10)
    np.testing.assert_allclose(changes, -true @ matrices.swapaxes(2, 3) @ true, atol=1e-9)
    calls = [s for s in jax.jit(slope).lower(matrices).as_text().splitlines() if "lapack" in s]
    assert not [call for call in calls if "x12x12xf64" in call]


def test_importing_leaves_out_the_libraries_for_tables_and_plots():
    script = "import sys, ipijax; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "jax" in loaded and not {"pandas", "matplotlib"} & set(loaded)
