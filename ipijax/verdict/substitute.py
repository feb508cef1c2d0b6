"""Whether another policy may stand in for one that has been judged."""

import dataclasses
import functools

import jax
import numpy as np

from ipijax.core.feasible import Feasible
from ipijax.flow.paths import Paths
from ipijax.tracing.types import Policy, States
from ipijax.verdict.bench import Bench, emphasis
from ipijax.verdict.safety import called_feasible

#: As a share of the original's mean cost.
MOST_LOSS = 0.02
# A path that rested may now be too slow to be seen to, for this share of the starts.
_UNSETTLED = 0.02


@dataclasses.dataclass
class Trial:
    """Both policies, from the verdict's starts and from the edge of the feasible set."""

    bench: Bench
    original: Policy
    feasible: Feasible | None

    def __post_init__(self) -> None:
        self._last: tuple[Policy, Paths] | None = None

    @functools.cached_property
    def paths(self) -> Paths:
        """The original's."""
        return jax.device_get(self.bench.follow(self.original))

    @functools.cached_property
    def safe(self) -> tuple[np.ndarray, States | None]:
        """Which starts must keep the constraints, and more that must, near the edge of those."""
        if self.feasible is None:
            return np.asarray(self.paths.kept), None
        called, edge, _ = jax.device_get(called_feasible(self.feasible, self.paths.states[0]))
        return called & self.paths.kept, edge

    def loss(self, policy: Policy) -> float:
        """What it earns less than the original, as a share of that one's mean cost."""
        ours, safe = self.paths, self.safe[0]
        care = emphasis(ours.returns, self.bench.plant.ending is not None)[safe]
        returns = np.asarray(self.bench.above_rest(ours.returns, ours.states[0]))[safe]
        lost = ours.returns[safe] - self._followed(policy).returns[safe]
        return float(care @ lost / (care @ (returns.max() - returns) + 1e-300))

    def fault(self, policy: Policy) -> str:
        """Why it may not stand in, or nothing if it may."""
        (safe, edge), paths, loss = self.safe, self._followed(policy), self.loss(policy)
        if not paths.kept[safe].all():
            return "it breaks a constraint from a feasible start"
        if not np.isfinite(loss):
            return "from some start its cost is not finite"
        if loss > MOST_LOSS:
            return f"it costs {loss:.1%} more, where {MOST_LOSS:.0%} is allowed"
        if np.mean(self.paths.settled[safe]) - np.mean(paths.settled[safe]) > _UNSETTLED:
            return "its paths do not come to rest"
        if edge is not None and not self.bench.follow(policy, edge).kept.all():
            return "it breaks a constraint from the edge of the feasible set"
        return ""

    def _followed(self, policy: Policy) -> Paths:
        if self._last is None or self._last[0] is not policy:
            self._last = policy, jax.device_get(self.bench.follow(policy))
        return self._last[1]
