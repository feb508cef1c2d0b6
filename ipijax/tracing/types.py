"""Names for arrays, with their shapes. There are n states and m actions."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PyTree
from numpy.typing import ArrayLike

#: Concrete numbers stay in NumPy, where making them compiles nothing.
Array: TypeAlias = jax.Array | np.ndarray

Scalar: TypeAlias = Float[Array, ""]
Flag: TypeAlias = Bool[Array, ""]
Count: TypeAlias = Int[Array, ""]
State: TypeAlias = Float[Array, " n"]
Action: TypeAlias = Float[Array, " m"]
States: TypeAlias = Float[Array, "points n"]
Matrix: TypeAlias = Float[Array, "rows columns"]
#: A critic's or an actor's weights: an (N, K) matrix for a basis, and any arrays otherwise.
Parameters: TypeAlias = PyTree[Float[Array, "..."]]

Policy: TypeAlias = Callable[[State], Action]
Value: TypeAlias = Callable[[State], Scalar]

#: What a user may give for an array: also a number, or nested lists of them.
Numbers: TypeAlias = ArrayLike
UserFunction: TypeAlias = Callable[[State], Numbers]
