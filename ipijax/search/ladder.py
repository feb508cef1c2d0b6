"""The bases that are tried, cheapest first."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..arrays import scatter
from ..bases import Basis, Gaussians, Grid, Network, Polynomials, Splines
from ..checks import per_axis
from ..compiler import compiled_with
from ..core.attempt import Task
from ..fitters.descent import ROUNDS
from ..methods.base import Method, OffPolicy
from ..problem.plant import Plant
from ..problem.regulator import Regulator, RiccatiValue
from .planning import FIRST_ROUNDS, collocates, optimises_windows

_CHEAP_WEIGHTS = 600
_MOST_WEIGHTS = 2000
_MOST_KNOTS = 70_000
_MOST_NODES = 400_000
_DEGREES = {1: (2, 8, 16), 2: (2, 6, 14), 3: (2, 4, 8, 12)}
_SPLINE_SIZES = {1: (256, 1024), 2: (88, 176, 260, 512, 1024), 3: (24, 40, 64, 96)}
_GAUSSIAN_SIZES, _GAUSSIAN_RIDGE = (14, 20), 1e-5
_GRID_SIZES = {1: (2049,), 2: (341, 601, 1001), 3: (49, 73, 109)}
_SCOUTING_SIZES = {1: 161, 2: 81, 3: 25}
# A first grid or network leaves a few thousandths of regret, and each later one about half as much.
_WORTH_TRYING, _WORTH_REFINING = 2e-3, 1e-2
# With this much discount in the time of the slowest motion, plans seldom span several swings, so
# the value has few kinks. This only orders the search: a grid follows if splines fall short.
_MYOPIC = 0.5
# As a share of the reward's spread. This too only orders the search.
_NEARLY_LINEAR = 0.5
_LONGEST_STAGE = 2  # In first stages of training.


class Rung(NamedTuple):
    """A basis to try.

    Attributes:
        error, regret: It is passed over if the best attempt so far is within both.
        ridge: Its ridge, if not the basis's own.
        hopeless: An error above which it is given up at once, since a surer basis follows.
        rounds: If set, the last network goes on learning for this many rounds.
    """

    basis: Basis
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

    rungs: list[Rung]
    hopeless: float = np.inf
    converges: bool = True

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
        return [Family([Rung(method.basis)])]
    box, tolerance = task.plant.states, float(task.tolerance)
    grids = _grids(box.size, tolerance, budget) if converged_only and collocates(method) else []
    smooth, local = _polynomials(method, task, budget), _local(method, task, budget)
    if grids:
        myopic = task.plant.discount_rate * slow_time > _MYOPIC
        first = local[: int(box.size == 2 and myopic)] if any(box.periodic) else smooth
        # A Hamiltonian that is linear in the action makes the policy switch, which only grids bear.
        first = [] if task.plant.action_degree <= 1 else first
        first = [rung._replace(hopeless=2 * tolerance) for rung in first]
        ladder = [Family(first, hopeless=tolerance / 3), Family(grids, converges=False)]
    elif (
        converged_only and box.size not in _GRID_SIZES and optimises_windows(method, task.regulator)
    ):
        first = [rung._replace(hopeless=10 * tolerance) for rung in smooth] * nearly_linear(task)
        ladder = [Family(first, hopeless=10 * tolerance), _training(tolerance, budget)]
    elif any(box.periodic):
        ladder = [Family(local), Family([rung._replace(error=tolerance) for rung in smooth])]
    else:
        ladder = [Family(smooth), Family(local, hopeless=np.finfo(float).max)]
    return [family for family in ladder if family.rungs]


def _training(tolerance: float, budget: float) -> Family:
    """A network that learns in ever longer stages."""
    stages = [FIRST_ROUNDS * 2**k for k in range(1, 8) if 2**k <= _LONGEST_STAGE * budget]
    later = [Rung(Network(), np.inf, _WORTH_REFINING, rounds=rounds) for rounds in stages]
    return Family([Rung(Network(), tolerance / 2, _WORTH_TRYING), *later], converges=False)


def nearly_linear(task: Task) -> bool:
    """Whether LQR's value nearly meets the Bellman equation, so that polynomials may mend it."""
    assert task.regulator is not None
    return bool(
        task.regulator.exists and _lqr_residual(task.plant, task.regulator) < _NEARLY_LINEAR
    )


@compiled_with(light=True)
def _lqr_residual(plant: Plant, regulator: Regulator) -> Array:
    def terms(x: Array) -> tuple[Array, Array]:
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


def _polynomials(method: Method, task: Task, budget: float) -> list[Rung]:
    plant, tolerance = task.plant, float(task.tolerance)
    box, action_degrees = plant.states, method.action_degrees(plant.actions.size)

    def weights(degree: int) -> int:
        return sum(Polynomials(max(degree - d, 0)).place(box).count for d in action_degrees)

    aim, fair = min(tolerance / 10, 1e-6), min(tolerance / 2, 1e-3)
    rungs = [
        Rung(Polynomials(degree), aim if weights(degree) <= _CHEAP_WEIGHTS else fair)
        for degree in _DEGREES.get(box.size, (2, 4, 6, 8))
        if degree == 2 or weights(degree) <= _MOST_WEIGHTS * budget
    ]
    # The regulator is the quadratic's answer near the goal already.
    begun = task.regulator is not None and collocates(method) and box.size in _DEGREES
    return rungs[1:] if begun and len(rungs) > 1 and not plant.linear_quadratic else rungs


def _local(method: Method, task: Task, budget: float) -> list[Rung]:
    """Bases that can follow a kink, and whose rounds are the paper's."""
    n, tolerance = task.plant.states.size, float(task.tolerance)
    if n not in _SPLINE_SIZES and not isinstance(method, OffPolicy):
        rounds = ROUNDS if task.regulator is None else FIRST_ROUNDS
        return [Rung(Network(rounds=max(round(rounds * budget), 1)), tolerance)]
    sizes = _SPLINE_SIZES.get(n, ())
    bases: list[Basis] = [Splines(size) for size in sizes if size**n <= _MOST_KNOTS * budget]
    ridge = None
    if not collocates(method):
        # Least squares affords few splines on an axis, and so few ring at kinks more than bumps do.
        outputs = len(method.action_degrees(task.plant.actions.size))
        largest = math.floor((_MOST_WEIGHTS * budget / outputs) ** (1 / n))
        widths = sorted({min(size, largest) for size in _GAUSSIAN_SIZES})
        bases = [Gaussians(size) for size in widths if size >= 8] if n > 1 else [Splines(128)]
        ridge = _GAUSSIAN_RIDGE if n > 1 else None
    first = min(tolerance / 10, 1e-4)
    return [Rung(b, tolerance / 2 if k else first, ridge=ridge) for k, b in enumerate(bases)]


def _grids(n: int, tolerance: float, budget: float) -> list[Rung]:
    sizes = _GRID_SIZES.get(n, ())
    first = [min(size, max(int((_MOST_NODES * budget) ** (1 / n)), 9)) for size in sizes[:1]]
    finer = [size for size in sizes[1:] if size**n <= _MOST_NODES * budget]
    # Rivals are blind to a jump in the reward, so the fit's own error must be small too.
    rungs = [Rung(Grid(size), tolerance / 4, _WORTH_TRYING) for size in first]
    return rungs + [Rung(Grid(size), np.inf, _WORTH_REFINING) for size in finer]
