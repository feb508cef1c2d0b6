"""Families of ordinary control problems, with random parameters, weights, limits and boxes.

Each model is written once, over a namespace ``m`` of functions, for JAX and for CasADi alike.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import ipijax as ipi

PI = np.pi


class Draw(NamedTuple):
    """One problem. Its transients are over within ``duration``."""

    model: Callable[..., tuple[list[Any], Any]]
    parameters: dict[str, float]
    states: ipi.Box
    actions: ipi.Box
    discount_rate: float
    duration: float

    def problem(self) -> ipi.Problem:
        return ipi.Problem(
            lambda x, u, p: jnp.stack(self.model(x, u, p, jnp)[0]),
            lambda x, u, p: -self.model(x, u, p, jnp)[1],
            self.states,
            self.actions,
            self.discount_rate,
            self.parameters,
        )


class Dice:
    """Positive numbers whose logarithms are uniform, and what problems make of them."""

    def __init__(self, seed: int):
        self._generator = np.random.default_rng(seed)

    def __call__(self, low: float, high: float) -> float:
        return float(np.exp(self._generator.uniform(np.log(low), np.log(high))))

    def each(self, **ranges: tuple[float, float]) -> dict[str, float]:
        return {name: self(*ends) for name, ends in ranges.items()}

    def discount(self, most: float) -> float:
        """Zero for one draw in three."""
        return self(most / 10, most) * (self._generator.random() > 1 / 3)

    def box(self, *radii: float, periodic: Any = False) -> ipi.Box:
        """Each end moved by up to three tenths, but for an angle's."""
        ends = np.array([[self(0.7, 1.3) for _ in radii] for _ in "ab"])
        low, high = np.where(periodic, 1, ends) * radii
        return ipi.Box(-low, high, periodic)


def _within(*limits: float) -> ipi.Box:
    return ipi.Box(-np.array(limits), np.array(limits))


def pendulum(dice: Dice) -> Draw:
    """A swing-up, with a torque of a quarter to four fifths of what holds the arm level."""

    def model(x: Any, u: Any, p: Any, m: Any) -> Any:
        rates = [x[1], p["g"] * (m.sin(x[0]) + u[0]) - p["damping"] * x[1]]
        return rates, 2 * (1 - m.cos(x[0])) + p["q"] * x[1] ** 2 + p["r"] * u[0] ** 2

    p = dice.each(g=(5, 25), damping=(0.01, 0.2), q=(0.01, 0.2), r=(0.03, 2))
    states, swing = dice.box(PI, 2.2 * p["g"] ** 0.5, periodic=[True, False]), p["g"] ** -0.5
    return Draw(model, p, states, _within(dice(0.25, 0.8)), dice.discount(0.5), 45 * swing)


def wells(dice: Dice) -> Draw:
    """Two wells of unequal depth; the box may hold only the shallower."""

    def model(x: Any, u: Any, p: Any, m: Any) -> Any:
        cost = p["height"] * (x[0] ** 2 - 1) ** 2 - p["tilt"] * x[0] + p["r"] * u[0] ** 2
        return [u[0] - p["leak"] * x[0]], cost

    p = dice.each(height=(0.3, 3), tilt=(0.05, 0.6), r=(0.2, 3), leak=(0.01, 0.3))
    states = ipi.Box([-dice(1.2, 5)], [dice(0.5, 5) - 0.7])
    return Draw(model, p, states, _within(dice(1, 10)), dice(0.03, 0.5), 25)


def reactor(dice: Dice) -> Draw:
    """An exothermic stirred tank, held at an unstable temperature by its jacket."""

    def model(x: Any, u: Any, p: Any, m: Any) -> Any:
        def speed(temperature: Any) -> Any:
            return 7.2e10 * m.exp(-8750 / temperature)

        level = 1 / (1 + speed(p["wanted"]))
        jacket = p["wanted"] - (350 - p["wanted"] + 209 * speed(p["wanted"]) * level) / p["cooling"]
        burn = speed(x[1]) * x[0]
        rates = [1 - x[0] - burn, 350 - x[1] + 209 * burn + p["cooling"] * (u[0] - x[1])]
        misses = p["q"] * (x[0] - level) ** 2 + ((x[1] - p["wanted"]) / 10) ** 2
        return rates, misses + p["r"] * (u[0] - jacket) ** 2

    p = dice.each(wanted=(345, 353), cooling=(2, 2.6), q=(20, 300), r=(3e-4, 5e-3))
    states = ipi.Box([dice(0.25, 0.4), dice(330, 340)], [dice(0.6, 0.7), dice(354, 358)])
    return Draw(model, p, states, ipi.Box([dice(235, 255)], [dice(335, 360)]), dice.discount(1), 7)


def duffing(dice: Dice) -> Draw:
    """A buckled beam, to be held straight by a force too weak to lift it out of a well."""

    def model(x: Any, u: Any, p: Any, m: Any) -> Any:
        rates = [x[1], x[0] - p["cubic"] * x[0] ** 3 - p["damping"] * x[1] + u[0]]
        return rates, x[0] ** 2 + p["q"] * x[1] ** 2 + p["r"] * u[0] ** 2

    p = dice.each(cubic=(0.6, 1.5), damping=(0.02, 0.15), q=(0.05, 1), r=(0.05, 2))
    return Draw(model, p, dice.box(1.5, 1), _within(dice(0.25, 1)), dice.discount(0.3), 35)


def van_der_pol(dice: Dice) -> Draw:
    """A limit cycle to be quenched, by a force with no limit for one draw in two."""

    def model(x: Any, u: Any, p: Any, m: Any) -> Any:
        rates = [x[1], p["mu"] * (1 - x[0] ** 2) * x[1] - x[0] + u[0]]
        return rates, x[0] ** 2 + p["q"] * x[1] ** 2 + p["r"] * u[0] ** 2

    p = dice.each(mu=(0.3, 2), q=(0.1, 2), r=(0.1, 3))
    limit = dice(1, 2) * p["mu"] if dice(1, 4) < 2 else np.inf
    return Draw(model, p, dice.box(2, 2), _within(limit), dice.discount(0.5), 25)


def switching(dice: Dice) -> Draw:
    """A mass with drag and a free, limited force: bang-bang, and then a singular arc."""

    def model(x: Any, u: Any, p: Any, m: Any) -> Any:
        return [x[1], u[0] - p["drag"] * x[1] + p["load"]], x[0] ** 2 + p["q"] * x[1] ** 2

    p = dice.each(drag=(0.01, 0.6), load=(0.01, 0.3), q=(0.02, 1))
    return Draw(model, p, dice.box(1.5, 1), _within(dice(0.8, 2)), dice.discount(0.5), 14)


def fuel(dice: Dice) -> Draw:
    """A servo with friction, that pays for the size of its error and of its thrust."""

    def model(x: Any, u: Any, p: Any, m: Any) -> Any:
        rates = [x[1], u[0] - p["friction"] * m.tanh(8 * x[1])]
        return rates, m.abs(x[0]) + p["price"] * m.abs(u[0]) + p["r"] * u[0] ** 2

    p = dice.each(friction=(0.03, 0.3), price=(0.05, 0.6), r=(0.01, 0.3))
    return Draw(model, p, dice.box(2, 1), _within(dice(0.8, 2)), dice(0.05, 0.5), 12)


def harvest(dice: Dice) -> Draw:
    """A fishery whose stock collapses below a threshold, with profit linear in the effort."""

    def model(x: Any, u: Any, p: Any, m: Any) -> Any:
        growth = p["growth"] * x[0] * (1 - x[0]) * (x[0] - p["least"]) / (x[0] + 0.2)
        return [growth - u[0] * x[0]], (p["cost"] - x[0]) * u[0]

    p = dice.each(growth=(0.6, 2), least=(0.02, 0.15), cost=(0.05, 0.35))
    states = ipi.Box([dice(0.05, 0.3)], [dice(0.9, 1.3)])
    return Draw(model, p, states, ipi.Box([0], [dice(0.6, 2)]), dice(0.05, 0.3), 50)


def lake(dice: Dice) -> Draw:
    """A lake that can tip to a turbid state, with the loading's benefit logarithmic."""

    def model(x: Any, u: Any, p: Any, m: Any) -> Any:
        rates = [u[0] - p["loss"] * x[0] + x[0] ** 2 / (1 + x[0] ** 2)]
        return rates, p["damage"] * x[0] ** 2 - m.log(u[0])

    p = dice.each(loss=(0.52, 0.7), damage=(0.3, 1.5))
    states = ipi.Box([0], [dice(0.7, 3)])
    return Draw(model, p, states, ipi.Box([1e-3], [dice(0.5, 2)]), dice(0.03, 0.15), 90)


def predators(dice: Dice) -> Draw:
    """Lotka and Volterra's cycle, damped by culling the predators only."""

    def model(x: Any, u: Any, p: Any, m: Any) -> Any:
        rates = [p["births"] * x[0] * (1 - x[1]), x[1] * (x[0] - 0.8 - u[0])]
        return rates, (x[0] - 1) ** 2 + p["q"] * (x[1] - 1) ** 2 + p["r"] * u[0] ** 2

    p = dice.each(births=(0.6, 1.6), q=(0.2, 3), r=(0.1, 3))
    states = ipi.Box([dice(0.3, 0.6), dice(0.3, 0.6)], [dice(1.5, 2.2), dice(1.5, 2.2)])
    return Draw(model, p, states, ipi.Box([0], [dice(0.5, 1.5)]), dice(0.03, 0.3), 35)


def tanks(dice: Dice) -> Draw:
    """Two tanks in series, in metres and seconds; the pump's cost moves the best level."""

    def model(x: Any, u: Any, p: Any, m: Any) -> Any:
        first, second = p["upper"] * m.sqrt(x[0]), p["lower"] * m.sqrt(x[1])
        rates = [1e-3 * u[0] - first, first - second]
        return rates, 1e4 * (x[1] - p["wanted"]) ** 2 + p["r"] * u[0] ** 2

    p = dice.each(upper=(6e-3, 0.012), lower=(6e-3, 0.012), wanted=(0.12, 0.25), r=(0.02, 1))
    states = ipi.Box([0.05, 0.05], [dice(0.3, 0.5), dice(0.3, 0.45)])
    return Draw(model, p, states, ipi.Box([0], [dice(7, 14)]), dice(2e-3, 0.02), 500)


def rigid_body(dice: Dice) -> Draw:
    """A tumbling body with a limited torque about each of two axes, and three rates to stop."""

    def model(x: Any, u: Any, p: Any, m: Any) -> Any:
        rates = [p["a"] * x[1] * x[2] + u[0], u[1] - p["b"] * x[0] * x[2]]
        spin = p["c"] * x[0] * x[1] + p["skew"] * u[0] - p["damping"] * x[2]
        cost = x[0] ** 2 + x[1] ** 2 + p["q"] * x[2] ** 2 + p["r"] * (u[0] ** 2 + u[1] ** 2)
        return [*rates, spin], cost

    p = dice.each(a=(0.3, 1), b=(0.3, 1), c=(0.2, 1), skew=(0.1, 0.5), damping=(0.1, 0.4))
    p |= dice.each(q=(0.3, 3), r=(0.1, 2))
    limits = _within(dice(0.4, 1.5), dice(0.4, 1.5))
    return Draw(model, p, dice.box(1, 1, 1), limits, dice.discount(0.3), 30)


def motor(dice: Dice) -> Draw:
    """A swing-up through a motor whose current lags its command."""

    def model(x: Any, u: Any, p: Any, m: Any) -> Any:
        rates = [x[1], p["g"] * (m.sin(x[0]) + x[2]), (u[0] - x[2] - p["emf"] * x[1]) / p["lag"]]
        return rates, 2 * (1 - m.cos(x[0])) + p["q"] * x[1] ** 2 + p["r"] * u[0] ** 2

    p = dice.each(g=(6, 15), emf=(0.005, 0.04), lag=(0.04, 0.2), q=(0.02, 0.2), r=(0.05, 1))
    limit = dice(0.6, 1.3)
    states = dice.box(PI, 2 * p["g"] ** 0.5, 0.7 * limit, periodic=[True, False, False])
    return Draw(model, p, states, _within(limit), dice.discount(0.5), 9)


FAMILIES = (
    *(pendulum, wells, reactor, duffing, van_der_pol, switching, fuel),
    *(harvest, lake, predators, tanks, rigid_body, motor),
)


def draw(seed: int) -> tuple[str, Draw]:
    """The family's name, and its problem for this seed."""
    family = FAMILIES[seed % len(FAMILIES)]
    return family.__name__, family(Dice(seed))
