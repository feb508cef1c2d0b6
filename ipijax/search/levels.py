"""The bases that are tried, cheapest first."""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ipijax.critics import Critic, Gaussians, Grid, Network, Polynomials, Quadratic, Splines
from ipijax.fitters.descent import ROUNDS
from ipijax.interfaces.method import Method
from ipijax.problem.plant import Plant
from ipijax.problem.regulator import Regulator, RiccatiValue
from ipijax.search.attempt import Task
from ipijax.search.schemes import FIRST_ROUNDS, use_of
from ipijax.tracing.arrays import scatter
from ipijax.tracing.checks import per_axis
from ipijax.tracing.compiler import compiled_with
from ipijax.tracing.types import (
    Array,
    State,
)

_CHEAP_WEIGHTS = 600
_MOST_WEIGHTS = 2000
_MOST_KNOTS = 70_000
_MOST_NODES = 400_000
_GAUSSIAN_SIZES, _GAUSSIAN_RIDGE = (14, 28, 40), 1e-5
_SCOUTING_SIZES = {1: 161, 2: 81, 3: 25}
# A first grid or network leaves a few thousandths of regret, and each later one about half as much.
_WORTH_TRYING, _WORTH_REFINING = 2e-3, 1e-2
# With this much discount in the time of the slowest motion, plans seldom span several swings, so
# the value has few kinks. This only orders the search: a grid follows if splines fall short.
_MYOPIC = 0.5
# As a share of the reward's spread. This too only orders the search.
_NEARLY_LINEAR = 0.5
# Training goes on while its regret is above the first, and falls to the second share in a stage.
_WORTH_TRAINING, _PROGRESS = 4e-3, 0.7
_LATER_STAGES = 2


_C = TypeVar("_C", bound=Critic)


class Level(NamedTuple):
    """A basis to try.

    Attributes:
        error, regret: It is passed over if the best attempt so far is within both.
        ridge: Its ridge, if not the basis's own.
        hopeless: An error above which it is given up at once, since a surer basis follows.
        rounds: If set, the last network goes on learning for this many rounds.
    """

    basis: Critic
    error: float = 0.0
    regret: float = np.inf
    ridge: float | None = None
    hopeless: float = np.inf
    rounds: int | None = None


class Family(NamedTuple):
    """Bases from coarse to fine.

    Attributes:
        hopeless: An error that no finer basis of the family is worth trying after.
        converges: Whether errors must keep falling fast for the next one to be tried.
    """

    levels: list[Level]
    hopeless: float = np.inf
    converges: bool = True

    def levels_off(self, regrets: list[float]) -> bool:
        """Whether the last level cut the regret by too little to try another."""
        return len(regrets) > 1 and regrets[-1] > _PROGRESS * regrets[-2] and self.trains

    @property
    def trains(self) -> bool:
        return any(level.rounds for level in self.levels)

    def stalls(self, errors: list[float]) -> bool:
        if errors[-1] > self.hopeless:
            return True
        # One coarse step may gain little. Failures so far are no reason to stop.
        known = self.converges and len(errors) > 1 and errors[-2] < np.inf
        return known and errors[-1] >= errors[-2] / (3 if len(errors) > 2 else 1)


def families(
    method: Method, task: Task, slow_time: float, budget: float, converged_only: bool
) -> list[Family]:
    """The families to try, in order.

    Polynomials converge very fast on a smooth value and are cheap, so they are pushed far below
    the tolerance. They stall on a kink, which every value has that goes round a periodic axis, and
    there splines take their place if kinks are few. A grid follows where either leaves any doubt.
    Past three states a network does.
    """
    if method.basis is not None:
        return [Family([Level(method.basis)])]
    box, tolerance = task.plant.states, float(task.tolerance)
    use = use_of(method, task.regulator is not None)
    grids = _grids(box.size, tolerance, budget) if converged_only and use.own_samples else []
    smooth, local = _polynomials(method, task, budget), _local(method, task, budget)
    if task.plant.conditions:  # These make kinks and cliffs, on which smooth fits are wasted.
        rough = Family(grids, converges=False) if grids else _training(tolerance, budget)
        # Looking ahead gives a given policy's value, with little help from any fit.
        order = [rough if use.optimising else Family([Level(Polynomials(2), hopeless=0.0)])]
    elif grids:
        myopic = task.plant.discount_rate * slow_time > _MYOPIC and not task.plant.extensions
        first = local[: int(box.size == 2 and myopic)] if any(box.periodic) else smooth
        # A Hamiltonian that is linear in the action makes the policy switch, which only grids bear.
        first = [] if task.plant.action_degree <= 1 else first
        first = [level._replace(hopeless=2 * tolerance) for level in first]
        order = [Family(first, hopeless=tolerance / 3), Family(grids, converges=False)]
    elif converged_only and box.size not in Grid.sizes and use.optimising:
        first = [level._replace(hopeless=10 * tolerance) for level in smooth] * nearly_linear(task)
        order = [Family(first, hopeless=10 * tolerance), _training(tolerance, budget)]
    elif any(box.periodic):
        order = [Family(local), Family([level._replace(error=tolerance) for level in smooth])]
    else:
        order = [Family(smooth), Family(local, hopeless=np.finfo(float).max)]
    quadratic = task.plant.has_quadratic_value or task.plant.has_only_lqr
    if quadratic and converged_only and use.own_samples and use.optimising:
        order.insert(0, Family([Level(Quadratic(), hopeless=tolerance)]))
        order = order[:1] if task.plant.has_only_lqr and task.regulator.exists else order  # type: ignore[union-attr]
    return [family for family in order if family.levels]


def _refinements(critic: _C, states: int) -> Iterator[_C]:
    """The critic, and then ever finer ones."""
    yield critic
    if (finer := critic.finer(states)) is not None:
        yield from _refinements(finer, states)


def _training(tolerance: float, budget: float) -> Family:
    """A network that learns in stages."""
    stages = [2 * FIRST_ROUNDS] * int(_LATER_STAGES * budget)
    later = [Level(Network(), np.inf, _WORTH_TRAINING, rounds=rounds) for rounds in stages]
    return Family([Level(Network(), tolerance / 2, _WORTH_TRYING), *later], converges=False)


def nearly_linear(task: Task) -> bool:
    """Whether LQR's value nearly meets the Bellman equation, so that polynomials may mend it."""
    assert task.regulator is not None
    return bool(
        task.regulator.exists and _lqr_residual(task.plant, task.regulator) < _NEARLY_LINEAR
    )


@compiled_with(light=True)
def _lqr_residual(plant: Plant, regulator: Regulator) -> Array:
    def terms(x: State) -> tuple[Array, Array]:
        u = regulator(x)
        value, change = jax.jvp(RiccatiValue(regulator), (x,), (plant.dynamics(x, u),))
        return plant.reward(x, u), change - plant.discount_rate * value

    rewards, changes = jax.vmap(terms)(jax.vmap(plant.states.at)(scatter(256, plant.states.size)))
    return jnp.std(rewards + changes) / jnp.std(rewards)


def scouting_grid(grid: Grid, states: int) -> Grid:
    """The coarse grid that goes before one."""
    most = _SCOUTING_SIZES.get(states, 9)
    sizes = tuple(min(size, most) for size in per_axis(grid.size, states, "The size of Grid"))
    return Grid(sizes[0] if isinstance(grid.size, int) else sizes)


def _polynomials(method: Method, task: Task, budget: float) -> list[Level]:
    plant, tolerance = task.plant, float(task.tolerance)
    box, action_degrees = plant.states, method.action_degrees(plant.actions.size)

    def weights(degree: int) -> int:
        return sum(Polynomials(max(degree - d, 0)).place(box).count for d in action_degrees)

    aim, fair = min(tolerance / 10, 1e-6), min(tolerance / 2, 1e-3)
    levels = [
        Level(Polynomials(degree), aim if weights(degree) <= _CHEAP_WEIGHTS else fair)
        for degree in (p.degree for p in _refinements(Polynomials(2), box.size))
        if degree == 2 or weights(degree) <= _MOST_WEIGHTS * budget
    ]
    # The regulator is the quadratic's answer near the goal already.
    begun = all(use_of(method, task.regulator is not None)) and box.size in Grid.sizes
    return levels[1:] if begun and len(levels) > 1 and not plant.linear_quadratic else levels


def _local(method: Method, task: Task, budget: float) -> list[Level]:
    """Bases that can follow a kink, and whose rounds are the paper's."""
    n, tolerance = task.plant.states.size, float(task.tolerance)
    if n not in Splines.sizes and method.on_policy:
        rounds = ROUNDS if task.regulator is None else FIRST_ROUNDS
        return [Level(Network(rounds=max(round(rounds * budget), 1)), tolerance)]
    bases: list[Critic]
    ridge = None
    if use_of(method, False).own_samples:
        splines = _refinements(Splines(Splines.sizes[n][0]), n)
        bases = [basis for basis in splines if np.max(basis.size) ** n <= _MOST_KNOTS * budget]
    else:
        # Least squares affords few splines on an axis, and so few ring at kinks more than bumps do.
        outputs = len(method.action_degrees(task.plant.actions.size))
        largest = math.floor((_MOST_WEIGHTS * budget / outputs) ** (1 / n))
        widths = sorted({min(size, largest) for size in _GAUSSIAN_SIZES})
        bases = [Gaussians(size) for size in widths if size >= 8] if n > 1 else [Splines(128)]
        ridge = _GAUSSIAN_RIDGE if n > 1 else None
    first = min(tolerance / 10, 1e-4)
    return [Level(b, tolerance / 2 if k else first, ridge=ridge) for k, b in enumerate(bases)]


def _grids(n: int, tolerance: float, budget: float) -> list[Level]:
    if n not in Grid.sizes:
        return []
    _, *finer = _refinements(Grid(Grid.sizes[n][0]), n)
    most = max(int((_MOST_NODES * budget) ** (1 / n)), 9)
    # Rivals are blind to a jump in the reward, so the fit's own error must be small too.
    levels = [Level(Grid(min(Grid.sizes[n][0], most)), tolerance / 4, _WORTH_TRYING)]
    return levels + [Level(g, np.inf, _WORTH_REFINING) for g in finer if np.max(g.size) <= most]
