"""Action penalties S(u), with the inverse σ of their gradient that equation (30) needs."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ipijax.tracing.checks import as_floats, is_traced
from ipijax.tracing.compiler import total
from ipijax.tracing.types import (
    Array,
    Numbers,
)


class QuadraticPenalty(eqx.Module):
    """S(u) = u'Γu, equation (32).

    Args:
        weight: Γ: a positive number, its diagonal, or a positive definite matrix.
    """

    weight: Array

    def __init__(self, weight: Numbers):
        self.weight = _weight(weight)
        self.check()

    def check(self) -> None:
        """Raise if the weight is known to be invalid."""
        if is_traced(self):
            return
        weight = np.asarray(self.weight)
        if not np.isfinite(weight).all() or np.any(
            (np.linalg.eigvalsh(weight + weight.T) if weight.ndim == 2 else weight) <= 0
        ):
            raise ValueError(f"The penalty's weight must be positive definite, not {weight}.")

    @property
    def decoupled(self) -> bool:
        """Whether each action is penalised on its own, so that `best` may be clipped."""
        return self.weight.ndim < 2 or self.weight.size == 1

    def __call__(self, u: Array) -> Array:
        return u @ (self.weight @ u if self.weight.ndim == 2 else self.weight * u)

    def best(self, slope: Array) -> Array:
        """The maximiser of slope·u − S(u), for a decoupled penalty."""
        return slope / (2 * self.weight.reshape(-1))


class SaturatingPenalty(eqx.Module):
    """S(u) = Σ Γ ∫₀ᵘ limit·atanh(w / limit) dw, equation (31), which keeps |u| within the limit.

    Args:
        limit: The largest magnitude of each action: one number, or one for each.
        weight: Γ: a positive number, its diagonal, or a diagonal matrix.
    """

    limit: Array
    weight: Array

    def __init__(self, limit: Numbers, weight: Numbers = 1.0):
        self.limit = as_floats(limit, "The penalty's limit")
        self.weight = _weight(weight)
        if self.limit.ndim > 1:
            raise ValueError(f"The penalty's limit must have shape (m,), not {self.limit.shape}.")
        self.check()

    def check(self) -> None:
        """Raise if the limit or the weight is known to be invalid."""
        if is_traced(self):
            return
        weight = np.asarray(self.weight)
        if weight.ndim == 2 and np.any(weight != np.diag(np.diag(weight))):
            raise ValueError(
                "A SaturatingPenalty's weight must be diagonal: otherwise the integral (31) "
                "depends on its path. For a full matrix use QuadraticPenalty and an action Box."
            )
        diagonal = np.diag(weight) if weight.ndim == 2 else weight
        for name, value in (("limit", np.asarray(self.limit)), ("weight", diagonal)):
            if not np.all((value > 0) & np.isfinite(value)):
                raise ValueError(f"The penalty's {name} must be finite and positive, not {value}.")

    @property
    def decoupled(self) -> bool:
        return True

    @property
    def _diagonal(self) -> Array:
        return jnp.diagonal(self.weight) if self.weight.ndim == 2 else self.weight

    def __call__(self, u: Array) -> Array:
        # The slope is infinite at the limit, so stop one rounding error short of it.
        share = jnp.clip(u / self.limit, -1 + 1e-15, 1 - 1e-15)
        entropy = (1 + share) * jnp.log1p(share) + (1 - share) * jnp.log1p(-share)
        return total(self._diagonal * self.limit**2 / 2 * entropy)

    def best(self, slope: Array) -> Array:
        """The maximiser of slope·u − S(u)."""
        return self.limit * jnp.tanh(slope / (self._diagonal * self.limit))


Penalty = QuadraticPenalty | SaturatingPenalty


def _weight(value: Numbers) -> Array:
    weight = as_floats(value, "The penalty's weight")
    if weight.ndim > 2 or (weight.ndim == 2 and weight.shape[0] != weight.shape[1]):
        raise ValueError(
            f"The penalty's weight must be a number or have shape (m, m), not {weight.shape}."
        )
    return weight
