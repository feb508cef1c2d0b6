"""Refusing work that would not fit in memory, before anything is allocated."""

import os

import jax


def available() -> float:
    """The bytes of the default device's memory, or for the CPU of the machine's."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return float(statistics["bytes_limit"])
    if hasattr(os, "sysconf"):
        return float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return 16e9


class TooLarge(ValueError):
    """A request that needs more memory than there is."""


def require_memory(needed: float, windows: int, unknowns: int) -> None:
    """Raise if the request needs more than three quarters of the memory."""
    if needed > 0.75 * available():
        raise TooLarge(
            f"This request is too large: {unknowns:,} weights and {windows:,} windows need about "
            f"{needed / 1e9:,.1f} GB of memory, and there are {available() / 1e9:,.1f} GB. Use a "
            "smaller basis or fewer samples, or leave both to the solver."
        )
