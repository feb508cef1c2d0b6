"""What JAX's compiler and caches must not change: sums, and custom derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ipijax as ipi
from ipijax.tracing.guard import guarded

from . import truth

UNARY = (
    *(jnp.negative, jnp.square, jnp.abs, jnp.tanh, jnp.exp, jnp.sin, jax.nn.sigmoid, jax.nn.relu),
    lambda x: jnp.log1p(jnp.tanh(x) / 2),
    lambda x: jnp.log1p(x / (2 + x**2)) + jnp.log1p(-x / (2 + x**2)),
    lambda x: jnp.sqrt(1 + x**2),
)
BINARY = (jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, lambda a, b: a / (1 + b**2))


def random_sum(seed):
    """A function of a vector that sums a random tree of products and elementwise operations."""
    generator = np.random.default_rng(seed)
    n = int(generator.choice([2, 3, 4, 8, 20]))

    def pick(options):
        return options[generator.integers(len(options))]

    def tree(depth):
        if depth == 0:
            matrix = generator.normal(size=(n, n)) / n
            return pick([lambda x: x, lambda x: matrix @ x, lambda x: matrix[0] * x])
        left, right, one, two = tree(depth - 1), tree(depth - 1), pick(UNARY), pick(BINARY)
        return pick([lambda x: one(left(x)), lambda x: two(left(x), right(x))])

    terms, reduce = tree(generator.integers(1, 4)), pick([jnp.sum, jnp.mean, lambda v: v @ v])
    return lambda x: reduce(terms(x)), generator.uniform(-0.7, 0.7, (pick([300, 5000, 40_000]), n))


def barrier(x):
    return jnp.sum(jnp.log1p(x) + jnp.log1p(-x))


def squared_product(x):
    return jnp.sum((np.array([[1.0, 0.4], [-0.3, 2.0]]) @ x) ** 2)


POINTS = np.random.default_rng(0).uniform(-0.7, 0.7, (5000, 2))
SUMS = [(barrier, POINTS), (squared_product, POINTS), *map(random_sum, range(30))]


@pytest.mark.parametrize(("function", "points"), SUMS)
def test_compiled_sums_and_their_slopes_are_those_of_eager_arithmetic(function, points):
    both = jax.vmap(jax.value_and_grad(guarded(function)))
    eager = jax.vmap(jax.value_and_grad(function))(points[:64])
    for found, true in zip(jax.jit(both)(points), eager, strict=True):
        np.testing.assert_allclose(found[:64], true, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("function", [barrier, squared_product])
def test_a_jitted_rollout_earns_the_sum_that_the_user_wrote(function):
    problem = ipi.Problem(
        lambda x, u, args: u,
        lambda x, u, args: function(x) + u[0],
        ipi.Box([-0.7, -0.7], [0.7, 0.7]),
        ipi.Box([-9.0, -9.0], [9.0, 9.0]),
    )

    def held(x):
        """No action, as a sum that the compiler must get right to know that."""
        return jnp.zeros(2) + barrier(x) - jnp.log((1 - x[0] ** 2) * (1 - x[1] ** 2))

    earned = jax.jit(lambda x: ipi.rollout(problem, held, x, 2.0, points=2).discounted_return)
    np.testing.assert_allclose(earned(POINTS), 2 * jax.vmap(function)(POINTS), atol=1e-9)


@pytest.mark.slow
def test_a_wide_sweep_of_barriers_gives_true_values():
    def problem(weight):
        states, actions = ipi.Box([-0.7, -0.7], [0.7, 0.7]), ipi.Box([-0.3], [0.3])
        return ipi.Problem(drifting, walled, states, actions, 0.5, weight)

    def drifting(x, u, weight):
        return jnp.array([x[1] / 2 - x[0], u[0] - x[1]])

    def walled(x, u, weight):
        return weight * barrier(x) - 0.05 * u[0] ** 2

    method = ipi.solve(problem(2.0), ipi.IPI(basis=ipi.Grid(121))).method
    swept = ipi.sweep([*map(problem, np.linspace(2, 2.2, 20))], method)
    x = truth.uniform(problem(2.2), 20)
    returns = truth.simulate(problem(2.2), swept[19].policy, x, 20.0)[0]
    assert swept.success.all() and np.all(returns < 0)
    np.testing.assert_allclose(swept[19].value(x), returns, atol=0.01 * np.ptp(returns))
    beyond = (swept[19].method.plan.domain.high + 0.7) / 2
    assert beyond.max() > 0.702 and np.isnan(swept[19].value(beyond))  # It was not tried there.


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_a_changed_derivative_rule_is_used(kind):
    def slope(factor):
        rate = kind(lambda k: k)
        if kind is jax.custom_jvp:
            rate.defjvps(lambda tangent, *_: factor * tangent)
        else:
            rate.defvjp(lambda k: (k, None), lambda _, cotangent: (factor * cotangent,))

        def end(k):
            problem = truth.scalar(lambda x, u, args: u - rate(k) * x)
            return ipi.rollout(problem, jnp.zeros_like, [1.0], 1.0, points=2).x[-1, 0]

        return jax.grad(end)(1.0)

    np.testing.assert_allclose([slope(1.0), slope(3.0)], -np.array([1, 3]) / np.e, rtol=1e-6)


def test_a_policy_with_a_table_is_saved_and_exported(tmp_path):
    effect = functools.partial(jnp.interp, xp=np.array([-1, 0.2, 1]), fp=np.array([2.0, 2, 2]))
    solution = ipi.solve(truth.scalar(lambda x, u, args: x + effect(x) * u))
    ipi.save(tmp_path / "saved", solution)
    ipi.export_policy(solution, tmp_path / "policy.py")
    exec((tmp_path / "policy.py").read_text(), scope := {})
    true = -0.7 * truth.riccati(1, 2, 1, 1)[1][0]
    for policy in (ipi.load(tmp_path / "saved").policy, scope["policy"]):
        np.testing.assert_allclose(policy(np.array([0.7])), true, rtol=1e-5)
