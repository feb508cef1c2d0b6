"""Derivatives against Riccati solutions, closed forms, differences and simulation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ipijax as ipi

from . import truth

A, B = np.array([[0.0, 1.0], [0.5, -0.2]]), np.array([[0.1], [1.0]])
X = np.array([0.6, -0.3])
NOMINAL = np.array([0.5, 1.0, 2.0, 0.7, 0.3])


def matrices(p):
    xp = jnp if isinstance(p, jax.Array) else np
    corner = np.array([[0, 0], [1.0, 0]])
    return A + (p[0] - 0.5) * corner, B * p[1], xp.diag(xp.array([p[2], 1])), p[3], p[4]


def by_riccati(p):
    P, K = truth.riccati(*matrices(p))
    return np.append(-X @ P @ X, -K @ X)


def differences(function, p, step=1e-5):
    return np.stack(
        [(function(p + d) - function(p - d)) / (2 * step) for d in step * np.eye(len(p))], -1
    )


@pytest.fixture(scope="module")
def method():
    return ipi.solve(ipi.lqr_problem(*matrices(NOMINAL))).method


def by_solving(p, method, **options):
    solution = ipi.solve(ipi.lqr_problem(*matrices(p)), method, **options)
    return jnp.append(solution.value(X), solution.policy(X))


def test_reverse_mode_through_solve_matches_riccati_and_is_nan_for_a_failure(method):
    slopes = truth.jit(jax.jacrev(lambda p: by_solving(p, method, throw=False)))
    assert truth.relative(slopes(NOMINAL), differences(by_riccati, NOMINAL)) < 1e-5
    undiscounted = NOMINAL * [1, 1, 1, 1, 0]
    assert truth.relative(slopes(undiscounted), differences(by_riccati, undiscounted)) < 1e-5
    assert np.isnan(slopes(NOMINAL * [1, 0, 1, 1, 1])).all()


def test_second_derivatives_through_solve_match_riccati(method):
    found = truth.jit(
        jax.hessian(lambda a: by_solving(jnp.append(a, NOMINAL[1:]), method, throw=False))
    )(0.5)
    step = 1e-3 * np.eye(5)[0]
    true = (
        by_riccati(NOMINAL + step) - 2 * by_riccati(NOMINAL) + by_riccati(NOMINAL - step)
    ) / 1e-6
    assert truth.relative(found, true) < 1e-5


def test_the_derivative_of_a_few_rounds_goes_through_the_actor():
    optimizer = optax.adam(optax.cosine_decay_schedule(0.3, 200))
    method = ipi.IAPI(basis=ipi.Polynomials(2), optimizer=optimizer, actor_steps=200, recipe=True)

    def action(pole):
        problem = ipi.lqr_problem(pole, 1.0, 1.0, 1.0, 0.5)
        return ipi.solve(problem, method, iterations=1, throw=False).policy([0.7])[0]

    # One round from the zero policy gives the gain 1/(ρ − 2·pole).
    found = truth.jit(jax.value_and_grad(action))(-1.0)
    np.testing.assert_allclose(found, [-0.7 / 2.5, -1.4 / 2.5**2], rtol=2e-3)


@pytest.mark.slow
def test_a_sweep_gives_each_problem_its_own_verdict(method):
    numbers = NOMINAL * np.array(
        [[1, 1, 1, 1, 1], [1, 0, 1, 1, 1], [6, 0.5, 3, 1, 0], [1, 1, 1, 1, -1]]
    )
    solutions = ipi.sweep(jax.vmap(lambda p: ipi.lqr_problem(*matrices(p)))(numbers), method)
    assert solutions.success.tolist() == [True, False, True, False]
    assert solutions.result.code[3] == ipi.Code.MALFORMED
    values = jax.vmap(lambda solution: solution.value(X))(solutions)
    np.testing.assert_allclose(values[::2], [by_riccati(p)[0] for p in numbers[::2]], rtol=1e-6)
    assert np.isnan(values[1]) and "MALFORMED" in str(solutions)
    assert solutions[2].value(X) == pytest.approx(values[2]) and "FAILED" in str(solutions[1])
    with pytest.raises(ValueError, match="vmap"):
        solutions.value(X)


def test_a_failure_under_jit_raises(method):
    with pytest.raises(jax.errors.JaxRuntimeError, match="not admissible"):
        truth.jit(lambda p: by_solving(p, method))(NOMINAL * [1, 0, 1, 1, 1]).block_until_ready()


def test_a_failure_under_grad_alone_raises_with_its_report(method):
    with pytest.raises(ipi.SolveError, match="closed loop"):
        jax.grad(lambda p: by_solving(p, method)[0])(jnp.array(NOMINAL * [1, 0, 1, 1, 1]))


def test_a_transform_asks_for_a_planned_method():
    with pytest.raises(ValueError, match="solution.method"):
        jax.grad(lambda p: by_solving(p, None)[0])(jnp.array(NOMINAL))


def test_new_numbers_compile_nothing_and_a_changed_global_is_seen():
    compilations, plant = [], {"pole": 1.0}

    def dynamics(x, u, args):
        return plant["pole"] * x + args["b"] * u

    def solved(b, radius, rate):
        problem = dataclasses.replace(
            truth.scalar(dynamics, radius=radius, rate=rate), args={"b": b}
        )
        return truth.gain(ipi.solve(problem).policy, 1)

    def count(event, seconds, **details):
        compilations.extend([details] * event.endswith("backend_compile_duration"))

    solved(1.0, 1.0, 0.1)
    jax.monitoring.register_event_duration_secs_listener(count)
    plant["pole"] = 2.5
    found = solved(3.0, 2.0, 0.4)
    jax.monitoring.unregister_event_duration_listener(count)
    assert compilations == []
    assert truth.relative(found, truth.riccati(2.5, 3, 1, 1, 0.4)[1]) < 1e-6


@pytest.mark.slow
def test_evaluation_slopes_match_simulation_in_plant_policy_and_state():
    def parts(p):
        return (
            truth.vamvoudakis(p[0]).problem,
            lambda x: -x[:1] - p[1] * x[1:],
            jnp.array([p[2], 0.5]),
        )

    nominal = jnp.array([2.0, 4.0, -0.4])
    method = ipi.evaluate(*parts(nominal)[:2]).method

    def fitted(p):
        problem, policy, x = parts(p)
        return ipi.evaluate(problem, policy, method).value(x)

    def simulated(p):
        problem, policy, x = parts(p)
        return truth.simulate(problem, policy, x[None], 15.0)[0][0]

    np.testing.assert_allclose(fitted(nominal), simulated(nominal), rtol=1e-4)
    np.testing.assert_allclose(jax.grad(fitted)(nominal), jax.jacfwd(simulated)(nominal), rtol=1e-2)


def test_a_dependent_basis_and_a_moving_goal_give_true_slopes():
    def problem(target):
        return truth.scalar(
            lambda x, u, args: u, lambda x, u, args: -((x[0] - target) ** 2) - u @ u
        )

    method = ipi.IPI(
        basis=ipi.Features(lambda x: jnp.array([1, x[0], x[0] ** 2, 2 * x[0] ** 2, 0]))
    )

    def value(target):
        return ipi.evaluate(problem(target), lambda x: target - x, method).value(jnp.array([0.0]))

    np.testing.assert_allclose(jax.value_and_grad(value)(0.3), [-0.09, -0.6], rtol=1e-5)


def test_rollout_slopes_match_the_closed_form():
    def total(k):
        return ipi.rollout(
            truth.scalar(lambda x, u, args: u), lambda x: -k * x, [1.0], 20.0
        ).discounted_return

    np.testing.assert_allclose(jax.value_and_grad(total)(2.0), [-1.25, -0.375], rtol=1e-6)
    np.testing.assert_allclose(jax.jacfwd(total)(2.0), -0.375, rtol=1e-6)


def test_the_sensitivity_table_matches_riccati(method):
    study = ipi.sensitivity(ipi.lqr_problem(*matrices(NOMINAL)), X, method=method)
    true = differences(by_riccati, NOMINAL)[0]
    rows = study.table.loc[["A[1, 0]", "Q[0, 0]"]]
    np.testing.assert_allclose(rows.derivative, true[[0, 2]], rtol=1e-5)
    np.testing.assert_allclose(rows.elasticity, (true * NOMINAL)[[0, 2]] / study.value, rtol=1e-5)
    assert len(study.table) == 10 and study.table.error.max() < 1e-3
    assert len(study.plot()[0].patches) == 10
