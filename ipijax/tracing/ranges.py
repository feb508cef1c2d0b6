"""Parameters that change at run time, and the keywords by which functions take them."""

import keyword
from collections.abc import Iterable, Mapping

import equinox as eqx
import numpy as np

from ipijax.tracing.arrays import clip
from ipijax.tracing.checks import as_floats, is_traced
from ipijax.tracing.types import Array, Numbers

# Each is one more axis for the solver, and the goal's polynomial gets poorer with each.
MOST_PARAMETERS = 6


class Ranges(eqx.Module):
    """The parameters' names, the ends of their ranges, and their values if left out."""

    names: tuple[str, ...] = eqx.field(static=True)
    low: Array
    high: Array
    nominal: Array

    def chosen(self, given: Mapping[str, Numbers]) -> list[Array]:
        """The value of each, with a last axis of length one.

        Compiled code cannot refuse a value, and holds it at the nearer end.
        """
        refuse_unknown(given, self.names)
        values = []
        for k, name in enumerate(self.names):
            value = as_floats(given[name], name) if name in given else self.nominal[k]
            low, high = self.low[k], self.high[k]
            slack = 1e-9 * (high - low)
            if not is_traced((value, slack)) and np.any(
                (value < low - slack) | (value > high + slack)
            ):
                raise ValueError(
                    f"{name} = {value} is outside the range that was solved for, {low:g} to "
                    f"{high:g}. Widen it in the problem's parameters, and solve again."
                )
            values.append(clip(*map(as_floats, (value, low, high)))[..., None])
        return values


def refuse_unknown(given: Iterable[str], names: tuple[str, ...]) -> None:
    for name in set(given) - set(names):
        known = f"The parameters are {', '.join(names)}." if names else "There are none."
        raise TypeError(f"{name} is not one of the problem's parameters. {known}")


def check_names(names: tuple[str, ...]) -> None:
    """A name is a keyword of the policy, and is written into exported code."""
    if len(names) > MOST_PARAMETERS or len(set(names)) < len(names):
        raise ValueError(f"There may be at most {MOST_PARAMETERS} parameters, all different.")
    for name in names:
        usable = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
        if not usable or name in ("x", "u", "t", "self") or name.startswith("_"):
            raise ValueError(
                f"{name!r} cannot name a parameter, since it must serve as a keyword of "
                "policy(x, u, t). Rename it to an identifier that begins with a letter."
            )


def in_words(names: tuple[str, ...], values: Array) -> str:
    """Such as " and wanted = 350", for each."""
    return "".join(f" and {name} = {float(values[k]):.4g}" for k, name in enumerate(names))
