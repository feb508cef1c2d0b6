"""How a run ends: at a target, at a horizon, or at whichever comes first.

A horizon makes the time to go one more state, the last. It runs down at unit rate, and the run ends
when it reaches zero. So the rest of the solver knows one kind of end: a gap that closes.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float

from ipijax.problem.box import Box
from ipijax.tracing.arrays import scatter
from ipijax.tracing.expression import Expression
from ipijax.tracing.types import (
    Array,
    Flag,
    Scalar,
    State,
)

# The search for a target looks this many half-widths out, and then halves its reach so many times.
_SEARCHED, _HALVINGS = 3.0, 24


class Ending(eqx.Module):
    """The target, the horizon and the terminal reward, of which any may be missing."""

    target: Expression | None
    horizon: Scalar | None
    reward: Expression | None

    def gaps(self, x: State) -> Float[Array, " ends"]:
        """The run goes on while all of these are positive."""
        to_target = [] if self.target is None else [self.target(x)]
        return jnp.stack(to_target + ([] if self.horizon is None else [x[-1]]))

    def over(self, x: State) -> Flag:
        return jnp.any(self.gaps(x) <= 0)

    def paid(self, x: State) -> Scalar:
        return jnp.zeros(()) if self.reward is None else self.reward(x)

    def inside(self, box: Box) -> State:
        """A state of the target near the box, or failing that the nearest to being one."""
        target = self.target
        assert target is not None
        cloud = 2 * scatter(256, box.size, seed=6) - 1

        def nearer(best: State, reach: Scalar) -> tuple[jax.Array, None]:
            states = jnp.vstack([best, jax.vmap(lambda z: best + reach * box.radius * z)(cloud)])
            gaps = jnp.nan_to_num(jax.vmap(target)(states), nan=jnp.inf)
            # A narrower cloud moves a state that is inside only if it comes nearer to the centre.
            return states[jnp.argmin(jnp.where(gaps > 0, gaps, -1 / (1 + away(states))))], None

        away = jax.vmap(box.distance)
        reaches = _SEARCHED * 0.5 ** jnp.arange(float(_HALVINGS))
        return box.wrap(jax.lax.scan(nearer, jnp.asarray(box.centre), reaches)[0])
