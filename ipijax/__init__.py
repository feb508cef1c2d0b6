"""Optimal feedback control in continuous time, by Lee and Sutton's integral policy iterations."""

from . import paper, systems
from .bases import Basis, Features, Gaussians, Network, Polynomials, Splines
from .files.export import export_policy
from .files.read_log import read_log
from .files.store import load, save
from .methods import IAPI, ICPI, IEPI, IPI, IQPI, Method
from .problem.box import Box
from .problem.penalties import QuadraticPenalty, SaturatingPenalty
from .problem.problem import Problem
from .problem.structure import ControlAffine, Decomposed, Separable
from .rollout import Rollout, rollout
from .solution import Evaluation, Solution
from .solve import evaluate, solve
from .systems import lqr_problem
from .verdict.result import Code, SolveError
from .windows.behaviour import Held, Probing
from .windows.episode import Episode

__all__ = [
    "IAPI",
    "ICPI",
    "IEPI",
    "IPI",
    "IQPI",
    "Basis",
    "Box",
    "Code",
    "ControlAffine",
    "Decomposed",
    "Episode",
    "Evaluation",
    "Features",
    "Gaussians",
    "Held",
    "Method",
    "Network",
    "Polynomials",
    "Probing",
    "Problem",
    "QuadraticPenalty",
    "Rollout",
    "SaturatingPenalty",
    "Separable",
    "Solution",
    "SolveError",
    "Splines",
    "evaluate",
    "export_policy",
    "load",
    "lqr_problem",
    "paper",
    "read_log",
    "rollout",
    "save",
    "solve",
    "systems",
]
