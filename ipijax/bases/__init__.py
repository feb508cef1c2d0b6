"""Representations of the critic. A new basis is one subclass of `Basis`."""

from .base import Basis
from .features import Features
from .gaussians import Gaussians
from .grid import Grid
from .network import Network
from .polynomials import Polynomials
from .splines import Splines

__all__ = ["Basis", "Features", "Gaussians", "Grid", "Network", "Polynomials", "Splines"]
