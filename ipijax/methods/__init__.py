"""The five policy iterations. A new method is one subclass of `Method`."""

from .base import Method
from .iapi import IAPI
from .icpi import ICPI
from .iepi import IEPI
from .ipi import IPI
from .iqpi import IQPI

__all__ = ["IAPI", "ICPI", "IEPI", "IPI", "IQPI", "Method"]
