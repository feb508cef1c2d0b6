"""Taking a program from a solution, and checking it against the function that it came from."""

import os
from typing import Any

import jax
import numpy as np

from ipijax.files.graph import Unsupported
from ipijax.files.interpreter import Interpreter
from ipijax.files.lowering import lower
from ipijax.files.program import Program, validate
from ipijax.files.signature import Signature

_SAMPLES = 64
# Allowed differences, as shares of the size of each output. A function that amplifies rounding
# is allowed a multiple of what rounding the state does to it, up to the ceiling.
_FLOOR, _CEILING, _NOISE_MULTIPLE = 1e-10, 1e-6, 100


def require_success(solution: Any, force: bool) -> None:
    """Refuse anything but one solution, and a failed one unless forced."""
    if isinstance(solution, str | os.PathLike) or not hasattr(solution, "policy"):
        raise TypeError(
            f"Expected a solution from `solve` or `load`, not {type(solution).__name__}. "
            "The calls are `save(path, solution)` and `export_policy(solution, path)`."
        )
    if isinstance(solution.success, jax.core.Tracer):
        raise ValueError("Files cannot be written under `jit`, `vmap` or `grad`: do it outside.")
    if np.ndim(solution.success):
        raise ValueError(
            "This is a batch of solutions. Pick one with `jax.tree.map(lambda a: a[i], solution)`."
        )
    if not (force or solution.success):
        raise ValueError(
            "This solution did not succeed, so its policy should not be trusted. Print it to see "
            "why, or pass `force=True` to write it anyway."
        )


def domain_of(solution: Any) -> tuple[np.ndarray, np.ndarray]:
    """The low and high corners of the region on which a solution was fitted."""
    domain = solution.method.plan.domain if hasattr(solution, "method") else solution.domain
    n = solution.policy.states
    return np.asarray(domain.low, np.float64)[:n], np.asarray(domain.high, np.float64)[:n]


def sample_time_of(solution: Any) -> float | None:
    return getattr(solution, "sample_time", None)


def capture(solution: Any, name: str) -> Program:
    """The checked program for the solution's "policy", "value" or "feasible"."""
    # A value that follows a switching loop magnifies rounding, but not beyond its stated error.
    slack = np.nan_to_num(float(solution.error), posinf=0) if name == "value" else 0.0
    function, signature = getattr(solution, name), Signature.of(solution)
    return checked_program(name, function, signature, *domain_of(solution), slack)


def checked_program(
    name: str,
    function: Any,
    signature: Signature,
    low: np.ndarray,
    high: np.ndarray,
    slack: float = 0.0,
) -> Program:
    """The program for a function, which agrees with it about the box between these corners."""
    function, (low, high) = signature.joined(function), signature.ends(low, high)
    states = len(low)
    try:
        program = lower(function, states)
    except Unsupported as error:
        raise ValueError(f"The {name} cannot be written to a file: {error}") from None
    try:
        shape = validate(program)
    except ValueError as error:
        raise ValueError(
            f"The {name} cannot be written to a file: {error}. Use a smaller basis or model."
        ) from None
    if len(shape) != (name == "policy"):
        raise ValueError(f"The {name} returns an array of shape {shape} for one state.")
    _compare(name, function, program, sample_states(low, high), slack)
    return program


def sample_states(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Random states: half in the domain, and half in a box twice as wide."""
    spread = np.random.default_rng(0).uniform(-0.5, 0.5, (_SAMPLES, low.size))
    spread[_SAMPLES // 2 :] *= 2
    return (low + high) / 2 + spread * (high - low)


def _compare(name: str, function: Any, program: Program, states: np.ndarray, slack: float) -> None:
    original = jax.jit(lambda x: function(x))
    interpreter, run = Interpreter(program), jax.jit(lambda f, x: f(x))
    expected = np.array([np.ravel(original(x)) for x in states], np.float64)
    nudged = np.array([np.ravel(original(x * (1 + 2**-51))) for x in states], np.float64)
    found = np.array([np.ravel(run(interpreter, x)) for x in states])

    def largest(values: np.ndarray) -> np.ndarray:
        return np.max(np.abs(values), axis=0, where=np.isfinite(values), initial=0.0)

    with np.errstate(invalid="ignore"):
        # An output that is zero but for rounding is judged against the others.
        size = np.maximum(largest(expected), 1e-3 * largest(expected).max())
        noise = _NOISE_MULTIPLE * largest(nudged - expected)
        allowed = np.clip(noise, _FLOOR * size, _CEILING * size) + slack * size + 1e-14
        agree = (np.abs(found - expected) <= allowed) | (found == expected)
    agree |= np.isnan(found) & np.isnan(expected)
    if not agree.all():
        worst = int(np.argmin(agree.all(axis=1)))
        raise ValueError(
            f"The {name} cannot be written to a file faithfully: at x = {states[worst].tolist()} "
            f"it gives {expected[worst].tolist()}, but its portable form gives "
            f"{found[worst].tolist()}. Look in the model for float32 arithmetic, integers that "
            "overflow or a nearly singular matrix."
        )
