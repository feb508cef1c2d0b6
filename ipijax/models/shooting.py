"""The error of a model's simulation along segments of the logs, and its normal equations.

Each segment starts from a state of its own, which is eliminated at once, so the cost is linear in
the rows. The sensitivities to the weights are integrated along with the state.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ipijax.flow.solvers import march
from ipijax.models.equations import Equations, sensed
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.linalg import inverse
from ipijax.tracing.types import Array, Scalar

# A segment's start is believed to within this share of the states' deviation before it is fitted.
_START = 1.0
# A simulation that misses by so many deviations has run away, and its slopes mean nothing.
_LOST = 30.0


class Stretch(NamedTuple):
    """One segment, or any batch of them.

    Attributes:
        dt, x: As in `Segments`.
        u: The actions that act over each step.
        later: Their derivative in the delay's weight.
        start: The state's, and then the reading's, offset from the first sample, in deviations.
    """

    dt: Array
    x: Array
    u: Array
    later: Array
    start: Array


class Normal(NamedTuple):
    """The weighted least-squares problem in the free weights, for each block of segments.

    Attributes:
        squares: (B, S, n) the mean square miss of each state, in deviations, from the best start.
        actual: The same from the start that was given.
        curvature: (B, P, P) JᵀWJ.
        slope: (B, P) JᵀWr.
        given, start: (B, S, 2n) the start that was given, and the best one.
        follows: (B, S, 2n, P) its derivative in the weights.
    """

    squares: np.ndarray
    actual: np.ndarray
    curvature: np.ndarray
    slope: np.ndarray
    given: np.ndarray
    start: np.ndarray
    follows: np.ndarray


@compiled_with("parts")
def normal_equations(
    equations: Equations,
    weights: Array,
    free: Array,
    stretches: Stretch,
    sizes: Array,
    typical: Array,
    parts: int,
) -> Normal:
    """For each block at its own flat ``weights``, of which ``free`` lists those to vary.

    ``sizes`` are the states' deviations. A segment whose mean square miss is far above ``typical``
    loses weight, as under Student's distribution. Each step is taken in so many ``parts``.
    """

    def block(own: tuple[Array, Stretch]) -> Normal:
        def one(stretch: Stretch) -> PyTree:
            misses, slopes = _misses(equations, own[0], free, stretch, sizes, parts)
            return _projected(stretch, misses, slopes, typical)

        squares, actual, rows, misses, *starts = jax.vmap(one)(own[1])
        rows = rows.reshape(-1, len(free))
        return Normal(squares, actual, rows.T @ rows, misses.ravel() @ rows, *starts)

    return jax.lax.map(block, (weights, stretches))


def _misses(
    equations: Equations, weights: Array, free: Array, stretch: Stretch, sizes: Array, parts: int
) -> tuple[Array, Array]:
    """The readings less the logs, and their derivatives in the start and in the free weights."""
    n, count, delay = len(sizes), len(free), equations.weights.delay

    def step(y: PyTree, now: tuple[Scalar, Array, Array]) -> tuple[PyTree, Array]:
        def rates(x: Array, weights: Array) -> tuple[Array, Array]:
            model = equations.with_weights(weights)
            return (model(x, now[1] + now[2] * (model.weights.delay - delay)),) * 2

        def field(_: Scalar, y: Array) -> Array:
            (in_state, in_weights), f = jax.jacrev(rates, (0, 1), has_aux=True)(y[:, 0], weights)
            pushed = jnp.pad(in_weights[:, free], ((0, 0), (n, 0)))
            return jnp.column_stack([f, jnp.sum(in_state[:, :, None] * y[None, :, 1:], 1) + pushed])

        return (march(field, y, now[0], parts, "rk4")[-1],) * 2

    start, reading = stretch.x[0] + sizes * stretch.start.reshape(2, n)
    first = jnp.column_stack([start, jnp.diag(sizes), jnp.zeros((n, count))])
    path = jax.lax.scan(step, first, (stretch.dt, stretch.u, stretch.later))[1]

    def readings(path: Array, first: Array, reading: Array, lags: Array) -> Array:
        def read(last: tuple[Array, Array], now: tuple[Array, Scalar]) -> tuple[tuple, Array]:
            y = sensed(*last, *now, lags)
            return (y, now[0]), y

        return jnp.vstack([reading, jax.lax.scan(read, (reading, first), (path, stretch.dt))[1]])

    def lags(weights: Array) -> Array:
        return equations.with_weights(weights).lags

    def padded(slopes: Array) -> Array:
        return jnp.pad(slopes, [(0, 0)] * (slopes.ndim - 1) + [(n, 0)])

    # Columns are the first reading's offset from the state, the state, and the weights.
    offset = jnp.pad(jnp.diag(sizes), ((0, 0), (0, n + count)))
    in_lags = padded(padded(jax.jacrev(lags)(weights)[:, free]))
    tangents = padded(path[..., 1:]), padded(first[:, 1:]), padded(first[:, 1:]) + offset, in_lags
    primals = path[..., 0], start, reading, lags(weights)
    y, slopes = jax.vmap(lambda *t: jax.jvp(readings, primals, t), -1, (None, -1))(*tangents)
    return (y - stretch.x) / sizes, slopes / sizes[:, None]


def _projected(stretch: Stretch, misses: Array, slopes: Array, typical: Array) -> tuple[Array, ...]:
    """The mean squares, and the weighted rows and misses with the start's share taken out."""
    n, used = misses.shape[1], jnp.append(stretch.dt[0], stretch.dt)[:, None] > 0
    held = jnp.all(jnp.where(used, jnp.abs(misses), 0) < _LOST) & jnp.isfinite(slopes).all()
    misses, slopes = jnp.where(used & held, misses, 0), jnp.where(used[..., None] & held, slopes, 0)
    table = jnp.concatenate([misses[..., None], slopes[..., 2 * n :]], axis=2)
    own, squares = slopes[..., : 2 * n], jnp.zeros(n)
    # The first pass finds how far the segment is to be trusted.
    for columns in (table[..., :1], table):
        scale = 1 / jnp.sqrt(squares + typical)[:, None]
        rows, weighted = (own * scale).reshape(-1, 2 * n), columns * scale
        gram = rows.T @ rows
        gram += jnp.diag(1 / _START**2 + 1e-12 * jnp.diag(gram))
        best = -inverse(gram) @ (rows.T @ weighted.reshape(len(rows), -1))
        left = columns + own @ best
        squares = jnp.sum(left[..., 0] ** 2, axis=0) / jnp.maximum(used.sum() - 2, 1)
    # From the offset of the reading from the state, back to its offset from the sample.
    best = jnp.vstack([best[n:], best[n:] + best[:n]])
    start = jnp.where(held, stretch.start + best[:, 0], 0)
    left *= np.sqrt(2) * scale
    actual = jnp.sum(misses**2, axis=0) / jnp.maximum(used.sum() - 2, 1)
    both = jnp.where(held, jnp.stack([squares, actual]), _LOST**2)
    return *both, left[..., 1:], left[..., 0], stretch.start, start, best[:, 1:]
