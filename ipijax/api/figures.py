"""New figures, without importing Matplotlib before one is wanted."""

from typing import Any


def subplots(*shape: int, **options: Any) -> Any:
    """The axes of a new figure."""
    import matplotlib.pyplot as plt  # Slow to import, and it picks a backend.

    return plt.subplots(*shape, layout="constrained", **options)[1]  # type: ignore[call-overload]
