"""Optimal feedback control in continuous time, by Lee and Sutton's integral policy iterations."""

from . import paper, plot, systems
from .baselines import LQR, lqr, regret
from .bases import Basis, Features, Gaussians, Grid, Network, Polynomials, Splines
from .compare import compare
from .files import pickling as _pickling
from .files.export import export_policy
from .files.read_log import read_log
from .files.store import load, save
from .methods import IAPI, ICPI, IEPI, IPI, IQPI, Method
from .problem.box import Box
from .problem.penalties import QuadraticPenalty, SaturatingPenalty
from .problem.problem import Problem
from .problem.structure import ControlAffine, Decomposed, Separable
from .rollout import Rollout, rollout
from .sensitivity import sensitivity
from .sensitivity_table import Sensitivity
from .solution import Evaluation, Solution
from .solve import evaluate, solve
from .sweep import sweep
from .systems import lqr_problem
from .verdict.result import Code, SolveError
from .windows.behaviour import Held, Probing
from .windows.episode import Episode

_pickling.register()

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
    "Decomposed",
    "Episode",
    "Evaluation",
    "Features",
    "Gaussians",
    "Grid",
    "Held",
    "Method",
    "Network",
    "Polynomials",
    "Probing",
    "Problem",
    "QuadraticPenalty",
    "Rollout",
    "SaturatingPenalty",
    "Sensitivity",
    "Separable",
    "Solution",
    "SolveError",
    "Splines",
    "compare",
    "evaluate",
    "export_policy",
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
