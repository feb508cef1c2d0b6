"""Saving a solution, and loading it without the functions that defined its problem."""

import dataclasses
import functools
import os
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ipijax.core.feasible import Everywhere
from ipijax.files import container
from ipijax.files.atomic import write_atomically
from ipijax.files.capture import capture, domain_of, require_success, sample_time_of
from ipijax.files.container import integers
from ipijax.files.interpreter import Interpreted, Interpreter
from ipijax.files.program import Block, Loop, Program, Step, validate
from ipijax.files.signature import Signature
from ipijax.tracing.checks import require_x64
from ipijax.tracing.function import StateFunction
from ipijax.tracing.ranges import Ranges, check_names

# Figures that a file need not hold.
_OPTIONAL = ("regret", "tolerance")


class Domain(NamedTuple):
    """The corners of the region on which a solution was fitted."""

    low: jax.Array
    high: jax.Array


class LoadedSolution(eqx.Module):
    """What `load` returns. `save` and `export_policy` accept it like any solution.

    Attributes:
        policy, value, feasible: Functions of a state, or of states with any leading batch axes.
        error, regret, tolerance, success: The verdict on the solution that was saved.
        domain: The region on which it was fitted, with corners `low` and `high`.
        report: What printing it showed.
        sample_time: The time for which each action is to be held, if any.
    """

    policy: StateFunction
    value: StateFunction
    feasible: StateFunction
    error: jax.Array
    regret: jax.Array
    tolerance: jax.Array
    success: jax.Array
    domain: Domain
    report: str = eqx.field(static=True)
    sample_time: float | None = eqx.field(static=True)

    def __str__(self) -> str:
        return self.report


def save(path: str | os.PathLike[str], solution: Any, *, force: bool = False) -> None:
    """Write a solution's policy, value and verdict to one file, at exactly `path`.

    The file holds the arithmetic itself, model terms included, so it loads without your
    functions and under other versions of JAX. It is written atomically.

    Args:
        path: Where to write. An existing file is replaced, but only on success.
        solution: A result of `solve` or `load`.
        force: Save even if `solution.success` is false.

    Raises:
        ValueError: The solution failed, or it cannot be saved faithfully.
    """
    require_x64()
    require_success(solution, force)
    arrays = [np.array(float(solution.error)), *domain_of(solution)]
    header: dict[str, Any] = {"success": bool(solution.success), "report": str(solution)}
    for name in _OPTIONAL:
        header[name] = _place(np.array(float(getattr(solution, name, np.nan))), arrays)
    horizon, ranges = Signature.of(solution)
    for name, time in (("horizon", horizon), ("sample_time", sample_time_of(solution))):
        header |= {} if time is None else {name: _place(np.array(time), arrays)}
    if ranges is not None:
        table = np.array([ranges.low, ranges.high, ranges.nominal])
        header |= {"parameters": ranges.names, "ranges": _place(table, arrays)}
    for name in filter(functools.partial(hasattr, solution), ("policy", "value", "feasible")):
        program = capture(solution, name)
        header[name] = {
            "block": [dataclasses.asdict(item) for item in program.block],
            "output": program.output,
            "tables": [_place(table, arrays) for table in program.tables],
        }
    write_atomically(path, container.pack(header, arrays))


def load(path: str | os.PathLike[str]) -> LoadedSolution:
    """Read a file written by `save`. Nothing in the file is executed as code.

    Raises:
        ValueError: The file is truncated, corrupt, too large, of another kind, or from a newer
            version of the format.
    """
    require_x64()
    content = container.read(path)
    try:
        header, arrays = container.unpack(*content)
        error, low, high = arrays[:3]
        success, report = header["success"], header["report"]
        regret, tolerance = (
            arrays[integers([header[name]])[0]] if name in header else np.array(np.nan)
            for name in _OPTIONAL
        )
        described = isinstance(success, bool) and isinstance(report, str)
        described &= error.ndim == regret.ndim == tolerance.ndim == 0
        if not (described and low.ndim == 1 and low.shape == high.shape):
            raise ValueError("its verdict or its domain is malformed")
        horizon, period = (_time(header, arrays, name) for name in ("horizon", "sample_time"))
        ranges = _ranges(header, arrays)
        inputs = low.size + len(header.get("parameters", ())) + (horizon is not None)

        def function(name: str, rank: int) -> StateFunction:
            program = Interpreter(_program(header[name], arrays, inputs, rank))
            single = Interpreted(program, horizon, float, bool if name == "feasible" else float)
            return StateFunction(single, low.size, horizon=horizon, ranges=ranges)

        policy, value = function("policy", 1), function("value", 0)
        everywhere = dataclasses.replace(value, single=Everywhere())
        feasible = function("feasible", 0) if "feasible" in header else everywhere
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as fault:
        raise ValueError(f"{path} is corrupt: it holds no valid solution ({fault}).") from None
    return LoadedSolution(
        policy=policy,
        value=value,
        feasible=feasible,
        error=jnp.asarray(error),
        regret=jnp.asarray(regret),
        tolerance=jnp.asarray(tolerance),
        success=jnp.asarray(success),
        domain=Domain(jnp.asarray(low), jnp.asarray(high)),
        report=report,
        sample_time=None if period is None else float(period),
    )


def _time(header: dict[str, Any], arrays: list[np.ndarray], name: str) -> np.ndarray | None:
    time = arrays[integers([header[name]])[0]] if name in header else None
    if time is not None and (time.ndim or not 0 < time < np.inf):
        raise ValueError(f"its {name} is malformed")
    return time


def _ranges(header: dict[str, Any], arrays: list[np.ndarray]) -> Ranges | None:
    if "parameters" not in header:
        return None
    names, table = tuple(header["parameters"]), arrays[integers([header["ranges"]])[0]]
    check_names(names)
    if table.shape != (3, len(names)) or not np.isfinite(table).all():
        raise ValueError("the ranges of its parameters are malformed")
    return Ranges(names, *table)


def _place(table: np.ndarray, arrays: list[np.ndarray]) -> int:
    """The table's number among the file's arrays. Policy and value share their weights."""
    for number, array in enumerate(arrays):
        if array.shape == table.shape and array.tobytes() == table.tobytes():
            return number
    arrays.append(table)
    return len(arrays) - 1


def _program(entry: dict[str, Any], arrays: list[np.ndarray], states: int, rank: int) -> Program:
    (output,), numbers = integers([entry["output"]]), integers(entry["tables"])
    program = Program(states, _block(entry["block"]), output, tuple(arrays[i] for i in numbers))
    if sum(table.nbytes for table in program.tables) > container.MAX_BYTES:
        raise ValueError("its tables are over the size limit")
    if len(validate(program)) != rank:
        raise ValueError("a result has the wrong shape")
    return program


def _block(entries: list[dict[str, Any]]) -> Block:
    items: list[Step | Loop] = []
    for entry in entries:
        if "body" in entry:
            count, counter = integers([entry["count"], entry["counter"]])
            carries, first, updates = (
                integers(entry[k]) for k in ("carries", "initial", "updates")
            )
            items.append(Loop(count, counter, carries, first, updates, _block(entry["body"])))
        else:
            (name,) = integers([entry["name"]])
            args, shape, params = (integers(entry[key]) for key in ("args", "shape", "params"))
            items.append(Step(name, str(entry["op"]), args, shape, params))
    return tuple(items)
