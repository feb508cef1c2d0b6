"""Representations of the value, the conditions on them, and the policies that they give."""

from ipijax.critics.basis import Basis
from ipijax.critics.critic import Critic
from ipijax.critics.features import Features
from ipijax.critics.gaussians import Gaussians
from ipijax.critics.grid import Grid
from ipijax.critics.network import Network
from ipijax.critics.polynomials import Polynomials
from ipijax.critics.quadratic import Quadratic
from ipijax.critics.splines import Splines

__all__ = [
    "Basis",
    "Critic",
    "Features",
    "Gaussians",
    "Grid",
    "Network",
    "Polynomials",
    "Quadratic",
    "Splines",
]
