"""A progress bar for long solves, in a terminal or a notebook only."""

import sys

from tqdm import tqdm

DELAY = 2.0


def progress_bar(name: str, rounds: int | None) -> tqdm:
    """A bar that counts rounds. It appears after `DELAY` seconds and is cleared at the end."""
    watched = "ipykernel" in sys.modules or getattr(sys.stderr, "isatty", bool)()
    return tqdm(
        desc=name, total=rounds, unit=" rounds", delay=DELAY, leave=False, disable=not watched
    )
