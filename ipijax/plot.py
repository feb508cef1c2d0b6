"""Matplotlib pictures of answers. Each draws on the axes given, or on a new figure's."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ipijax.api.display import subplots
from ipijax.api.rollout import Rollout
from ipijax.api.solution import Answer, Solution
from ipijax.tracing.types import (
    Numbers,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RESOLUTION = 121


def value(
    answer: Answer,
    ax: "Axes | None" = None,
    *,
    axes: Sequence[int] = (0, 1),
    at: Numbers | None = None,
    t: float | None = None,
    **style: Any,
) -> "Axes":
    """The value over the problem's box: a curve for one state, and otherwise a map.

    Args:
        axes: The two states to vary.
        at: The state that gives the others; by default the box's centre.
        t: The time, if the problem has a horizon; by default 0.
        style: Passed to Matplotlib.
    """
    return _field(answer, lambda x: answer.value(x, t=t), "value", ax, axes, at, style)


def policy(
    solution: Solution,
    ax: "Axes | None" = None,
    *,
    action: int = 0,
    axes: Sequence[int] = (0, 1),
    at: Numbers | None = None,
    t: float | None = None,
    **style: Any,
) -> "Axes":
    """One action over the problem's box. See `value` for the other arguments."""
    return _field(
        solution,
        lambda x: solution.policy(x, t=t)[..., action],
        f"u[{action}]",
        ax,
        axes,
        at,
        style,
    )


def trajectories(paths: Rollout | Mapping[str, Rollout], axs: Any = None) -> Any:
    """Each state and then each action against time, for one rollout or several by name."""
    named = paths if isinstance(paths, Mapping) else {"": paths}
    first = next(iter(named.values()))
    labels = [f"{v}[{k}]" for v, a in (("x", first.x), ("u", first.u)) for k in range(a.shape[-1])]
    if axs is None:
        axs = subplots(len(labels), 1, sharex=True, figsize=(7, 1 + 1.6 * len(labels)))
    for number, (name, path) in enumerate(named.items()):
        signals = np.concatenate([path.x, path.u], axis=-1).reshape(-1, len(path.t), len(labels))
        for k, (ax, label) in enumerate(zip(axs, labels, strict=False)):
            ax.plot(path.t, signals[..., k].T, color=f"C{number}")[0].set_label(name)
            ax.set_ylabel(label)
    axs[-1].set_xlabel("time")
    if any(named):
        axs[0].legend(ncols=min(len(named), 5))
    return axs


def convergence(solution: Solution, ax: "Axes | None" = None) -> "Axes":
    """How far each round moved the value, as a share of its range."""
    ax = ax or subplots()
    changes = np.maximum(solution.history.changes, 1e-17)
    ax.semilogy(np.arange(1, len(changes) + 1), changes, marker=".", label=solution.method.name)
    ax.set(xlabel="round", ylabel="change of the value")
    return ax


def _field(
    answer: Answer,
    function: Callable[[Any], Any],
    label: str,
    ax: "Axes | None",
    axes: Sequence[int],
    at: Numbers | None,
    style: dict[str, Any],
) -> "Axes":
    box, ax = answer.states, ax or subplots()
    ticks = np.linspace(box.low, box.high, _RESOLUTION)
    if box.size == 1:
        ax.plot(ticks[:, 0], function(ticks), **style)
        ax.set(xlabel="x[0]", ylabel=label)
        return ax
    across, up = axes
    states = np.tile(
        np.asarray(box.centre if at is None else at, float), (_RESOLUTION, _RESOLUTION, 1)
    )
    states[..., across], states[..., up] = np.meshgrid(ticks[:, across], ticks[:, up])
    mesh = ax.pcolormesh(
        ticks[:, across], ticks[:, up], function(states), **{"shading": "gouraud", **style}
    )
    ax.figure.colorbar(mesh, ax=ax, label=label)
    ax.set(xlabel=f"x[{across}]", ylabel=f"x[{up}]")
    return ax
