"""The algebraic Riccati equation, for a continuous action or a held one."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from ipijax.tracing.linalg import singly
from ipijax.tracing.types import Flag, Matrix, Scalar

# A residual below this share of the equation's terms is rounding.
_NEGLIGIBLE = 1e-7
# A sample is halved this often, which leaves a second-order step exact to rounding.
_HALVINGS = 30


def riccati(
    dynamics: Matrix, weights: Matrix, decay: Scalar, period: Scalar | None
) -> tuple[Matrix, Matrix, Flag]:
    """P, K and whether they exist, for ẋ = [A B]z and the cost exp(−2·decay·t) z'[Q N; N' R]z.

    With a period, the action is held for that long.
    """
    n, size = dynamics.shape
    solve = singly(functools.partial(_solved, discrete=period is not None))
    if period is None:
        return solve(dynamics - decay * jnp.eye(n, size), weights)
    motion = jnp.pad(dynamics, ((0, size - n), (0, 0))) - decay * jnp.eye(size)
    step, cost = _over(period, motion, weights)
    return solve(step[:n], cost)


def _over(period: Scalar, motion: Matrix, weights: Matrix) -> tuple[Matrix, Matrix]:
    """Φ = exp(motion·period) and ∫ Φ'·weights·Φ dt, by doubling, which no stiffness upsets."""
    h, eye = period / 2**_HALVINGS, jnp.eye(len(motion))
    middle = eye + h / 2 * motion

    def doubled(_: int, so_far: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        change, cost = so_far
        return 2 * change + change @ change, cost + (eye + change).T @ cost @ (eye + change)

    first = h * motion @ middle, h * middle.T @ weights @ middle
    change, cost = jax.lax.fori_loop(0, _HALVINGS, doubled, first)
    return eye + change, cost


def _solved(dynamics: Matrix, weights: Matrix, discrete: bool) -> tuple[Matrix, Matrix, Flag]:
    n = len(dynamics)
    (A, B), Q, N = jnp.split(dynamics, [n], axis=1), weights[:n, :n], weights[:n, n:]
    factor = jax.scipy.linalg.cho_factor(weights[n:, n:])
    to_gain, direct = jnp.split(jax.scipy.linalg.cho_solve(factor, jnp.hstack([B.T, N.T])), 2, 1)
    A, G, Q, eye = A - B @ direct, B @ to_gain, Q - N @ direct, jnp.eye(n)
    if discrete:  # Cayley's transform takes the inside of the unit circle to the left half-plane.
        now, then = _blocks(A, 0 * eye, -Q, eye), _blocks(eye, G, 0 * eye, A.T)
        P, found = _stable_graph(jnp.linalg.solve(now + then, now - then))
        costate = P @ jnp.linalg.solve(eye + G @ P, A)
        terms = jnp.stack([A.T @ costate, -P, Q])
    else:
        P, found = _stable_graph(_blocks(A, -G, -Q, -A.T))
        costate, terms = P, jnp.stack([A.T @ P, P @ A, -P @ G @ P, Q])
    met = jnp.linalg.norm(terms.sum(0)) <= _NEGLIGIBLE * jnp.linalg.norm(terms)
    return P, to_gain @ costate + direct, met & found


def _blocks(a: Matrix, b: Matrix, c: Matrix, d: Matrix) -> Matrix:
    return jnp.vstack([jnp.hstack([a, b]), jnp.hstack([c, d])])


def _stable_graph(hamiltonian: Matrix) -> tuple[Matrix, Flag]:
    """P such that [I; P] spans the stable subspace, and whether there is one.

    It comes from the matrix's sign function, by Roberts's iteration, which unlike a Schur form
    needs only what JAX has on every device: https://doi.org/10.1080/00207178008922881.
    """
    n = len(hamiltonian) // 2

    def advance(state: PyTree) -> PyTree:
        sign, inverse = state[0], jnp.linalg.inv(state[0])
        balance = jnp.sqrt(jnp.linalg.norm(inverse) / jnp.linalg.norm(sign))
        new = (balance * sign + inverse / balance) / 2
        return new, jnp.linalg.norm(new - sign) / jnp.linalg.norm(new), state[2] + 1

    start = hamiltonian, jnp.ones(()), jnp.array(0)
    sign, change, _ = jax.lax.while_loop(lambda s: (s[1] > 1e-13) & (s[2] < 60), advance, start)
    table = jnp.linalg.qr(jnp.roll(sign + jnp.eye(2 * n), n, axis=1), mode="r")
    P = -jax.scipy.linalg.solve_triangular(table[:n, :n], table[:n, n:])
    # If a mode cannot be stabilised, the subspace is no graph over the states.
    return (P + P.T) / 2, (change < _NEGLIGIBLE) & (jnp.abs(P).max() < 1e14)
