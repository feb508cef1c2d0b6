"""The table of a closed loop's margins."""

from collections.abc import Sequence

import numpy as np

from ipijax.api.display import Table, tabulated
from ipijax.api.sensitivity_table import Study
from ipijax.tracing.checks import require_positive
from ipijax.verdict.bench import Bench
from ipijax.verdict.margins import Change, greatest_multiples

# Each takes two searches.
_MOST_NUMBERS = 32


def margins(study: Study, bench: Bench, names: Sequence[str] | None, within: float) -> Table:
    """See `ipijax.Solution.margins`."""
    require_positive(within, "within")
    labels, numbers = study.labels, np.asarray(study.loop.plant.numbers)
    names = labels if names is None else [names] if isinstance(names, str) else list(names)
    if unknown := set(names) - set(labels):
        raise ValueError(
            f"args has no number called {min(unknown)}. It has {labels[:_MOST_NUMBERS]}."
        )
    if len(names) > _MOST_NUMBERS:
        raise ValueError(
            f"args holds {len(names)} numbers, and margins are found for at most {_MOST_NUMBERS}. "
            "Name those that are in doubt, or pass [] for the gain and the delay alone."
        )
    rows = [0, 1, *(2 + labels.index(name) for name in names)]
    nominal = np.array([1.0, 0.0, *numbers])[rows]
    sizes = np.where(nominal == 0, 1, np.abs(nominal))
    sizes[1] = bench.slow_time / 4
    sides = np.array([-1.0, 1.0])[:, None]
    moves = (sides * sizes)[..., None] * np.eye(2 + len(labels))[rows]
    # No number is taken past zero, and no delay is negative.
    caps = np.where(sides * nominal < 0, 0.999, np.inf)
    tried = np.ones(caps.shape, bool)
    tried[0, 1] = False
    changes = Change(moves[tried][:, 0], moves[tried][:, 1], moves[tried][:, 2:])
    multiples = np.zeros(caps.shape)
    multiples[tried] = greatest_multiples(
        bench, study.loop, study.feeds, changes, caps[tried], within
    )
    least, most = nominal + sides * sizes * np.where(caps < 1, np.minimum(multiples, 1), multiples)
    columns = {"nominal": nominal, "least": least, "most": most}
    return tabulated(columns, index=["loop gain", "loop delay", *names])
