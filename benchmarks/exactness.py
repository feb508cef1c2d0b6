"""Random problems with known optima: how often `solve` succeeds, and how honest its error is."""

from typing import Any

import numpy as np

import ipijax as ipi
from tests import truth

from .measure import publish


def trial(name: str, count: int = 100) -> dict[str, Any]:
    successes = []
    for seed in range(count):
        known = getattr(truth, name)(seed)
        solution = ipi.solve(known.problem, throw=False)
        if solution.success:
            successes.append((truth.value_error(known, solution), float(solution.error)))
    true, reported = np.array(successes).T
    misreported = int(np.sum(true > np.maximum(1e-8, 10 * reported)))
    return {
        "family": name,
        "problems": count,
        "successes": len(true),
        "worst_error": true.max(),
        "misreported": misreported,
    }


if __name__ == "__main__":
    publish("exactness", [trial("linear"), trial("converse")])
