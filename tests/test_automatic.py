"""`solve(problem)` with no settings: right, or saying why not."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import quad

import ipijax as ipi

from . import truth

LN10 = np.log(10)


@pytest.mark.parametrize(
    ("known", "method", "bound"),
    [
        (truth.non_affine(), ipi.IEPI(basis=ipi.Polynomials(8)), 1e-3),
        (truth.bang_bang(), None, 1e-2),
        (truth.vamvoudakis(), ipi.IQPI(basis=ipi.Polynomials(12)), 1e-3),
    ],
    ids=["non-affine", "bang-bang", "vamvoudakis-iqpi"],
)
def test_known_optima(known, method, bound):
    solution = ipi.solve(known.problem, method)
    assert truth.value_error(known, solution) < bound
    assert truth.regret(known, solution) < bound / 10


@pytest.mark.slow
def test_a_switching_policy_on_which_plain_collocation_wanders():
    problem = truth.scalar(lambda x, u, a: u, lambda x, u, a: -x @ x - abs(u[0]), 2.0, 1.0, 0.5)
    solution = ipi.solve(problem, ipi.IPI(basis=ipi.Splines(256)))
    # Fuel is worth spending down to |x| = 1/4, where resting costs x²/ρ for ever.
    moving = quad(lambda t: np.exp(-t / 2) * ((1.5 - t) ** 2 + 1), 0, 1.25)[0]
    assert solution.value([1.5]) == pytest.approx(-moving - np.exp(-1.25 / 2) / 8, abs=1e-2)
    np.testing.assert_allclose(solution.policy([[-1.0], [0.1], [1.0]]), [[1], [0], [-1]], atol=1e-6)


@pytest.mark.slow
def test_ramsey_and_its_slope_in_the_discount_rate():
    known = truth.ramsey()
    solution = ipi.solve(
        known.problem, ipi.IPI(basis=ipi.Polynomials(16)), initial_policy=lambda x: x**0.3 / 2
    )
    assert truth.value_error(known, solution) < 1e-3

    def solved(rate):
        again = ipi.solve(truth.ramsey(rate).problem, solution.method)
        return jnp.append(again.value([4.0]), again.policy([4.0]))

    true = [jax.grad(lambda rate: truth.ramsey(rate).value(np.array([4.0])))(0.05), 4 / 0.3]
    np.testing.assert_allclose(truth.jit(jax.jacfwd(solved))(0.05), true, rtol=1e-3)


def test_random_nonlinear_problems_report_their_error_and_repeat():
    for seed in range(10):
        known = truth.converse(seed)
        solution = ipi.solve(known.problem)
        assert truth.value_error(known, solution) < max(1e-8, 10 * solution.error) < 1e-3, seed
    x = truth.uniform(known.problem)
    np.testing.assert_array_equal(ipi.solve(known.problem).policy(x), solution.policy(x))


def test_units_and_origins_do_not_matter():
    known = truth.converse(0)
    base = known.problem

    def inner(x, u, units):
        return (x - units["x0"]) / units["x"], (u - units["u0"]) / units["u"], base.args

    plain = {"x": np.ones(2), "u": 1.0, "t": 1.0, "r": 1.0, "x0": np.zeros(2), "u0": 0.0}
    changes = [{name: plain[name] * size} for name in "xutr" for size in (1e-3, 1e3)]
    changes += [{"x": np.array([1e3, 1e-3])}, {"x0": np.array([300.0, -7.0]), "u0": 50.0}]
    for change in changes:
        units = plain | change
        problem = ipi.Problem(
            lambda x, u, s: base.dynamics(*inner(x, u, s)) * s["x"] / s["t"],
            lambda x, u, s: base.reward(*inner(x, u, s)) * s["r"] / s["t"],
            ipi.Box(units["x0"] - units["x"], units["x0"] + units["x"]),
            ipi.Box(-np.inf, np.inf),
            args=units,
        )
        rescaled = truth.Known(
            problem, lambda x, s=units: s["r"] * known.value((x - s["x0"]) / s["x"])
        )
        assert truth.value_error(rescaled, ipi.solve(problem)) < 1e-5, change


def test_a_bellman_solution_is_not_taken_for_a_value():
    problem = truth.scalar(lambda x, u, args: 2 * x + u, rate=LN10)
    with pytest.raises(ipi.SolveError, match="cost is infinite"):
        ipi.evaluate(problem, jnp.zeros_like)
    assert (
        truth.relative(truth.gain(ipi.solve(problem).policy, 1), truth.riccati(2, 1, 1, 1, LN10)[1])
        < 1e-6
    )


def test_an_unstable_optimum_is_returned_and_said_to_be():
    solution = ipi.solve(truth.scalar(lambda x, u, args: 1 * x + u, rate=LN10))
    assert solution.policy([1.0]) == pytest.approx(-0.860, abs=1e-3)
    assert "does not settle" in str(solution)


@pytest.mark.parametrize(
    ("problem", "degree", "code"),
    [
        (truth.scalar(lambda x, u, args: 3 * x + u, limit=1.0, rate=LN10), 2, "INFINITE_COST"),
        (truth.scalar(lambda x, u, args: x**3 + u, radius=2.0, limit=1.0, rate=1.0), 2, "ESCAPES"),
        (
            truth.scalar(lambda x, u, a: u - x, lambda x, u, a: 4 * x @ x - u @ u, rate=1.0),
            None,
            "UNBOUNDED",
        ),
        (truth.non_affine().problem, 2, "INACCURATE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failures_name_their_cause(problem, degree, code):
    solution = ipi.solve(problem, ipi.IPI(basis=degree and ipi.Polynomials(degree)), throw=False)
    assert not solution.success and solution.result.name == code
    assert solution.result.message in str(solution)


def test_a_value_that_the_basis_cannot_hold_is_inaccurate():
    poor = ipi.IPI(basis=ipi.Polynomials(2))
    evaluation = ipi.evaluate(truth.non_affine().problem, lambda x: -x / 4, poor, throw=False)
    assert evaluation.result == ipi.Code.INACCURATE


def test_an_undiscounted_value_is_zero_where_the_loop_ends_even_without_a_smooth_goal():
    problem = dataclasses.replace(
        truth.scalar(lambda x, u, args: u, lambda x, u, args: 0.4 - x[0]), states=ipi.Box([0], [3])
    )
    evaluation = ipi.evaluate(problem, lambda x: 0.4 - x)
    np.testing.assert_allclose(evaluation.value([[0.0], [2.0]]), [0.4, -1.6], atol=1e-5)
