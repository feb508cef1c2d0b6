"""Telling the user how a solve is going, and keeping to its time limit."""

import logging
import sys
import time
from typing import Self

from tqdm import tqdm

DELAY = 2.0

_LOGGER = logging.getLogger("ipijax")


class Progress:
    """A line in the log for each stage, and in a terminal or a notebook a bar that counts rounds.

    The bar appears after `DELAY` seconds and is cleared at the end.
    """

    def __init__(self, name: str, rounds: int | None, time_limit: float | None = None):
        self._began, self._limit = time.monotonic(), time_limit
        watched = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
        self._bar = tqdm(
            desc=name, total=rounds, unit=" rounds", delay=DELAY, leave=False, disable=not watched
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    @property
    def limited(self) -> bool:
        return self._limit is not None

    @property
    def expired(self) -> bool:
        return self._limit is not None and time.monotonic() - self._began > self._limit

    def round(self) -> bool:
        """Count a round, and say whether time is up."""
        self._bar.update()
        return self.expired

    def stage(self, message: str) -> None:
        _LOGGER.info("%5.1f s  %s", time.monotonic() - self._began, message)
