"""The five policy iterations. A new method is one subclass of `Method`."""

from ipijax.interfaces.method import Method
from ipijax.methods.iapi import IAPI
from ipijax.methods.icpi import ICPI
from ipijax.methods.iepi import IEPI
from ipijax.methods.ipi import IPI
from ipijax.methods.iqpi import IQPI

__all__ = ["IAPI", "ICPI", "IEPI", "IPI", "IQPI", "Method"]
