"""Optimal feedback control in continuous time, by Lee and Sutton's integral policy iterations."""

from typing import TYPE_CHECKING, Any

from ipijax import paper, plot, systems
from ipijax.api.baselines import LQR, lqr, regret
from ipijax.api.compare import compare
from ipijax.api.identify import identify
from ipijax.api.rollout import Rollout, rollout
from ipijax.api.sensitivity import sensitivity
from ipijax.api.sensitivity_table import Sensitivity
from ipijax.api.solution import Evaluation, Solution
from ipijax.api.solve import evaluate, solve
from ipijax.api.sweep import sweep
from ipijax.critics import (
    Basis,
    Critic,
    Features,
    Gaussians,
    Grid,
    Network,
    Polynomials,
    Quadratic,
    Splines,
)
from ipijax.critics.rows import Rows
from ipijax.files import pickling as _pickling
from ipijax.files.export import export_policy
from ipijax.files.store import load, save
from ipijax.flow.behaviour import Held, Probing
from ipijax.flow.window import Window
from ipijax.interfaces.method import OffPolicy
from ipijax.methods import IAPI, ICPI, IEPI, IPI, IQPI, Method
from ipijax.models.model import Model
from ipijax.problem.box import Box
from ipijax.problem.episode import Episode
from ipijax.problem.penalties import QuadraticPenalty, SaturatingPenalty
from ipijax.problem.problem import Problem
from ipijax.problem.structure import ControlAffine, Decomposed, Separable
from ipijax.systems import lqr_problem
from ipijax.verdict.result import Code, SolveError

if TYPE_CHECKING:
    from ipijax.readers.read_log import read_log

_pickling.register()


def __getattr__(name: str) -> Any:
    """The reader of logs needs pandas, which is slow to import."""
    if name != "read_log":
        raise AttributeError(f"module 'ipijax' has no attribute {name!r}")
    from ipijax.readers.read_log import read_log

    return read_log


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "IAPI",
    "ICPI",
    "IEPI",
    "IPI",
    "IQPI",
    "LQR",
    "Basis",
    "Box",
    "Code",
    "ControlAffine",
    "Critic",
    "Decomposed",
    "Episode",
    "Evaluation",
    "Features",
    "Gaussians",
    "Grid",
    "Held",
    "Method",
    "Model",
    "Network",
    "OffPolicy",
    "Polynomials",
    "Probing",
    "Problem",
    "Quadratic",
    "QuadraticPenalty",
    "Rollout",
    "Rows",
    "SaturatingPenalty",
    "Sensitivity",
    "Separable",
    "Solution",
    "SolveError",
    "Splines",
    "Window",
    "compare",
    "evaluate",
    "export_policy",
    "identify",
    "load",
    "lqr",
    "lqr_problem",
    "paper",
    "plot",
    "read_log",
    "regret",
    "rollout",
    "save",
    "sensitivity",
    "solve",
    "sweep",
    "systems",
]
