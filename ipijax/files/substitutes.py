"""Programs that only approximate a policy, and the closed-loop trial that they must pass."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ipijax.core.feasible import Feasible
from ipijax.critics.improvement.regulated import Regulated
from ipijax.files.capture import checked_program, domain_of, sample_states
from ipijax.files.interpreter import Interpreted, Interpreter
from ipijax.files.program import Program
from ipijax.files.signature import Signature
from ipijax.search.attempt import bench_of
from ipijax.search.imitation import Imitation
from ipijax.verdict.substitute import MOST_LOSS, Trial

# Without a model, this share of the states must have actions within this share of their range.
# The others may lie on a switch.
_AGREEING, _AGREEMENT = 0.95, 1e-3
# A wider network would learn little more in the time that it is given.
_WIDTHS = (64, 56, 48, 44, 40, 36, 32, 28, 24, 20, 16, 12, 8, 4)
# Characters for the note on the trial, and for weights that grow longer in training.
_NOTE, _GROWTH = 200, 1.02


def in_single_precision(solution: Any, program: Program) -> Program:
    """The program with its numbers rounded, unless computing so spoils it."""
    narrow, trial = narrowed(program), _trial(solution)
    if trial is not None:
        fault = trial.fault(_as_policy(solution, narrow, True))
    else:
        states = sample_states(*Signature.of(solution).ends(*domain_of(solution)))
        exact, found = (
            np.asarray(jax.jit(jax.vmap(Interpreter(p).__call__))(states.astype(kind)))
            for p, kind in ((program, np.float64), (narrow, np.float32))
        )
        close = np.abs(found - exact) <= _AGREEMENT * np.ptp(exact, axis=0) + 1e-6 * np.abs(exact)
        fault = "" if close.all(axis=1).mean() >= _AGREEING else "its actions change"
    if fault:
        raise ValueError(
            f"In float32 this policy fails: {fault}. Export it in float64, or give a max_bytes "
            "below its size, so that a small network takes its place."
        )
    return narrow


def within_bytes(
    solution: Any, single: bool, size: Callable[[Program], int], limit: int
) -> tuple[Program, list[str]]:
    """The program of a small policy that has passed its trial, and a note on how it fared."""
    trial, signature = _trial(solution), Signature.of(solution)
    if trial is None or not isinstance(trial.original, Regulated):
        raise ValueError(
            f"The policy takes more than {limit:,} bytes, and judging a smaller one needs "
            "the model. Export the answer of an ordinary solve from a model, or raise max_bytes."
        )

    def program(policy: Any) -> Program:
        function = dataclasses.replace(solution.policy, single=policy)
        found = checked_program("policy", function, signature, *domain_of(solution))
        return narrowed(found) if single else found

    def bytes_of(policy: Any) -> int:
        return size(program(policy)) + _NOTE

    # Sizes are nearly linear in the weights, so two of them tell which width fits.
    imitation, small, large = Imitation(trial), _WIDTHS[-1], _WIDTHS[len(_WIDTHS) // 2]
    counts = [imitation.count(width) for width in (small, large)]
    line = np.polyfit(counts, [bytes_of(imitation.blank(width)) for width in (small, large)], 1)
    fitting = [w for w in _WIDTHS if _GROWTH * np.polyval(line, imitation.count(w)) <= limit]
    least = _GROWTH * np.polyval(line, counts[0])
    fault = f"the smallest network takes {least:,.0f}, and a useful one several times as much"
    for policy in imitation.candidates(fitting[0] if fitting else None):
        found = program(policy)
        judged = _as_policy(solution, found, single)
        needed = size(found) + _NOTE
        fault = (
            f"the one that was trained takes {needed:,}" if needed > limit else trial.fault(judged)
        )
        if not fault:
            loss, kind = trial.loss(judged), "a network" if policy.radius < np.inf else "LQR"
            return found, [
                f"To save space this is {kind}, which was judged again in closed loop:",
                f"it costs {loss:.2%} more, where {MOST_LOSS:.0%} is allowed.",
            ]
    raise ValueError(f"No policy of {limit:,} bytes was good enough: {fault}. Raise max_bytes.")


def _trial(solution: Any) -> Trial | None:
    if getattr(solution, "study", None) is None or not np.isfinite(solution.verdict.mean_return):
        return None
    loop, feasible = solution.study.loop, solution.feasible.single
    bench = bench_of(loop.plant, solution.method)
    return Trial(bench, loop.policy, feasible if isinstance(feasible, Feasible) else None)


def _as_policy(solution: Any, program: Program, single: bool) -> Interpreted:
    kind = np.float32 if single else np.float64
    return Interpreted(Interpreter(program), solution.policy.horizon, kind, np.float64)


def narrowed(program: Program) -> Program:
    """Guards such as 1e-100 become the least that float32 holds, and not zero."""
    limits = np.finfo(np.float32)

    def rounded(table: np.ndarray) -> np.ndarray:
        sizes = np.clip(np.abs(table), 1e3 * limits.tiny, limits.max / 1e3)
        kept = np.where(np.isfinite(table), np.sign(table) * sizes, table)
        return kept.astype(np.float32).astype(np.float64)

    return dataclasses.replace(program, tables=tuple(map(rounded, program.tables)))
