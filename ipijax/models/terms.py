"""The terms from which a sparse model is made: products of states, harmonics and actions."""

import collections
import dataclasses
import functools
import itertools
import math
import operator
from types import ModuleType
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from ipijax.logs.scales import spread, thinned
from ipijax.logs.steps import Steps
from ipijax.problem.box import Box
from ipijax.tracing.types import Array, Scalar

# Products are offered up to the greatest degree that gives no more than so many of them.
_MOST_OFFERED, _MOST_DEGREE, _MOST_ACTION_DEGREE = 1500, 6, 3
# Beyond the logs, a power in a nonlinear term grows to this many times its greatest logged size.
_REACH = 4.0
# Dry friction sets in over about this share of a speed's deviation. Sharper would make it stiff.
_FRICTION_WIDTH = 0.03


class Factor(NamedTuple):
    """``kind`` is "x", "sin", "cos" or "sign" of a state, or "u" for an action."""

    kind: str
    axis: int


Term = tuple[Factor, ...]
#: The harmonics of each angle by which an equation may be divided.
DIVISORS = (("cos",), ("cos", "cos"), ("sin",), ("cos", "sin"))


class Coordinates(eqx.Module):
    """How states and then actions are scaled.

    Attributes:
        origin: Zero where the logs come near it, since laws are sparse about it; else their middle.
        size: The logs' reach from the origin, or on a periodic axis one radian.
        logged: The range of the logs.
        widths: For each state, the speed over which dry friction sets in.
    """

    origin: Array
    size: Array
    logged: Box
    widths: Array
    periodic: tuple[bool, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, steps: Steps, box: Box, noise: np.ndarray) -> Self:
        some = thinned(len(steps.dt))
        points = np.hstack([steps.x[some, 0], steps.u[some, 0]])
        low, high = points.min(0), points.max(0)
        high = np.maximum(high, low + 1e-9 * (1 + np.abs(low)))
        angles = np.append(box.periodic, np.zeros(steps.u.shape[2], bool))
        near = np.abs(low + high) <= 2 * (high - low)
        origin = np.where(near | angles, 0, (low + high) / 2)
        size = np.maximum(high - origin, origin - low)
        size[angles] = box.radius[np.array(box.periodic)] / np.pi
        widths = np.maximum(_FRICTION_WIDTH * spread(steps, box), noise) + 1e-300
        return cls(origin, size, Box(low, high), widths, box.periodic)

    def factors(self, x: Array, u: Array, widths: Array, reach: Scalar) -> "Factors":
        """At a point, or in NumPy at a batch of them along the last axis."""
        return Factors(self, [*x, *u], widths, reach, np if isinstance(x, np.ndarray) else jnp)

    def offered(self, actions: bool) -> list[Term]:
        """The terms that a model may have, the affine ones first."""
        plain, signs = [], []
        for axis, angle in enumerate(self.periodic):
            plain += [Factor(kind, axis) for kind in (("cos", "sin") if angle else ("x",))]
            reverses = self.logged.low[axis] < 0 < self.logged.high[axis] and not angle
            signs += [Factor("sign", axis)] * int(reverses)
        plain += [Factor("u", k) for k in range(len(self.origin) - len(self.periodic))] * actions
        counts = {d: math.comb(len(plain) + d, d) for d in range(1, _MOST_DEGREE + 1)}
        degree = max(d for d, count in counts.items() if count <= _MOST_OFFERED or d == 1)
        terms = [
            term
            for d in range(degree + 1)
            for term in itertools.combinations_with_replacement(plain, d)
            # sin² is 1 − cos².
            if all(term.count(factor) == 1 for factor in term if factor.kind == "sin")
            and _action_degree(term) <= _MOST_ACTION_DEGREE
        ]
        drags = [(sign, *[Factor("x", sign.axis)] * 2) for sign in signs]
        return terms + [(sign,) for sign in signs] + drags

    @property
    def divisors(self) -> list[Term]:
        angles = np.flatnonzero(self.periodic).tolist()
        return [
            tuple(Factor(kind, axis) for kind in kinds) for axis in angles for kinds in DIVISORS
        ]

    def unit(self, term: Term) -> float:
        """What the term is divided by, beside the same product in the logs' own units."""
        return float(np.prod([self.size[self.place(f)] for f in term if f.kind in ("x", "u")]))

    def place(self, factor: Factor) -> int:
        return factor.axis + len(self.periodic) * (factor.kind == "u")


def is_affine(term: Term) -> bool:
    """Whether it is a constant, a state, an action, or the sine or cosine of an angle."""
    return len(term) <= 1 and all(factor.kind != "sign" for factor in term)


def _action_degree(term: Term) -> int:
    return sum(factor.kind == "u" for factor in term)


@dataclasses.dataclass
class Factors:
    """The values of terms at one point. Each power is computed once."""

    coordinates: Coordinates
    point: list[Array]
    widths: Array
    reach: Scalar
    xp: ModuleType

    def __post_init__(self) -> None:
        self._power = functools.cache(self._computed)

    def product(self, term: Term) -> Array:
        """A polynomial says nothing far from the logs, so there it levels off.

        Terms that are affine, or affine in the action, stay so.
        """
        held = {"x": len(term) > 1, "u": _action_degree(term) > 1}
        counts = collections.Counter(term).items()
        powers = [self._power(factor, count, held.get(factor.kind)) for factor, count in counts]
        return functools.reduce(operator.mul, powers) if term else self.xp.ones_like(self.point[0])

    def divisors(self) -> list[Array]:
        return [self.product(term) for term in self.coordinates.divisors]

    def states(self) -> list[Array]:
        """A network's inputs: the states, two harmonics for each angle, and one."""
        logged, inputs = self.coordinates.logged, []
        for axis, angle in enumerate(self.coordinates.periodic):
            if angle:
                inputs += [self.product((Factor(kind, axis),)) for kind in ("sin", "cos")]
            else:
                inputs += [(self.point[axis] - logged.centre[axis]) / logged.radius[axis]]
        return [*inputs, self.product(())]

    def actions(self) -> list[Array]:
        count = len(self.point) - len(self.coordinates.periodic)
        return [self.product((Factor("u", axis),)) for axis in range(count)]

    def _computed(self, factor: Factor, power: int, held: bool | None) -> Array:
        scales, xp, k = self.coordinates, self.xp, self.coordinates.place(factor)
        value = self.point[k]
        if factor.kind == "sign":
            return xp.tanh(value / (scales.widths[k] * xp.exp(self.widths[k]))) ** power
        if held:
            growth = xp.maximum(_REACH * xp.exp(self.reach), 1) ** (1 / power)
            middle, radius = scales.logged.centre[k], growth * scales.logged.radius[k]
            value = xp.clip(value, middle - radius, middle + radius)
        value = (value - scales.origin[k]) / scales.size[k]
        return (getattr(xp, factor.kind)(value) if held is None else value) ** power
