"""New figures and tables. Matplotlib and pandas are slow to import, so that waits until now."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pandas import DataFrame as Table
else:
    Table = Any


def subplots(*shape: int, **options: Any) -> Any:
    """The axes of a new figure."""
    import matplotlib.pyplot as plt

    return plt.subplots(*shape, layout="constrained", **options)[1]  # type: ignore[call-overload]


def tabulated(data: Any, **labels: Any) -> Table:
    """A ``pandas.DataFrame``."""
    import pandas as pd

    return pd.DataFrame(data, **labels)
