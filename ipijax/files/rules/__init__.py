"""How each JAX primitive is written in the portable operations.

A rule takes the jaxpr equation and its operands as nodes, and returns a node or a list of them.
It raises `Unsupported` for a case that it cannot carry.
"""

from collections.abc import Callable
from typing import Any

from ipijax.files.rules import algebra, arithmetic, indexing, shapes

RULES: dict[str, Callable[..., Any]] = {
    **arithmetic.RULES,
    **shapes.RULES,
    **indexing.RULES,
    **algebra.RULES,
}
