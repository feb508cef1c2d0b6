"""Writing a portable program as a Python module that needs only NumPy.

Every array in the module has one extra leading axis that runs over states. It has length one in
values that do not depend on the state.
"""

import base64
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ipijax.files.program import (
    COMPARISONS,
    REDUCTIONS,
    Block,
    Loop,
    Program,
    Step,
    slices,
    steps,
    validate,
)
from ipijax.files.signature import Signature

_CHUNK_ELEMENTS = 2**23
_LITERAL_ELEMENTS = 8
_PLAIN = Signature()

_EXPRESSIONS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "matmul": "{} @ {}",
    "logistic": "1.0 / (1.0 + np.exp(-{}))",
    "erf": "np.vectorize(math.erf, otypes=[float])({})",
    "erfc": "np.vectorize(math.erfc, otypes=[float])({})",
    "single": "{}.astype(np.float32).astype(float)",
    "where": "np.where({} != 0, {}, {})",
    "take": "_take({}, {})",
    **{op: f"np.{op}({{}}, {{}}).astype(float)" for op in COMPARISONS},
    **{op: f"{{}}.{op}(axis=-1)" for op in REDUCTIONS},
    "argmax": "{}.argmax(axis=-1).astype(float)",
}

_MODULE = '''\
"""A feedback policy exported by ipijax. It needs only NumPy.

{notes}
"""

import base64
import math

import numpy as np

STATES = {states}
ACTIONS = {actions}
_CHUNK = {chunk}


def policy(x{keywords}):
    """The action, of shape (..., ACTIONS), for a state of shape (..., STATES)."""
    return _policy(x{extras})


def _policy(x, *extras):
    x = np.asarray(x, dtype=float)
    if x.shape[-1:] != (STATES,):
        raise ValueError(f"Expected states of shape (..., {{STATES}}), not {{x.shape}}.")
    if extras:
        x = np.stack(np.broadcast_arrays(*np.moveaxis(x, -1, 0), *extras), axis=-1)
    rows = x.reshape(-1, x.shape[-1])
    u = np.empty((len(rows), ACTIONS))
    with np.errstate(all="ignore"):
        for start in range(0, len(rows), _CHUNK):
            u[start : start + _CHUNK] = _run(rows[start : start + _CHUNK])
    return u.reshape(x.shape[:-1] + (ACTIONS,))


def _take(table, index):
    index = np.where(index > 0, np.minimum(index, table.shape[1] - 1), 0).astype(np.intp)
    rows = np.arange(len(table)).reshape((-1,) + (1,) * (index.ndim - 1))
    return table[rows, index]


def _concatenate(*parts):
    count = max(len(part) for part in parts)
    return np.concatenate([np.broadcast_to(p, (count,) + p.shape[1:]) for p in parts], axis=1)


def _decode(text):
    return np.frombuffer(base64.b64decode(text), dtype="<f8")


def _run(v0):
{body}
    return v{output}


{tables}
'''


def to_numpy(program: Program, notes: Sequence[str] = (), signature: Signature = _PLAIN) -> str:
    """The source of a module that defines `policy(x)`, with `notes` in its docstring."""
    (actions,) = validate(program)
    defaults = zip(
        signature.names, signature.ranges.nominal if signature.ranges else (), strict=True
    )
    per_state = sum(math.prod(step.shape) for step in steps(program.block) if step.op != "table")
    return _MODULE.format(
        notes="\n".join(notes),
        states=program.states - signature.extras,
        keywords=", t=0.0" * signature.timed + "".join(f", {k}={float(v)!r}" for k, v in defaults),
        extras="".join(f", {name}" for name in signature.names + ("t",) * signature.timed),
        actions=actions,
        chunk=max(1, _CHUNK_ELEMENTS // max(per_state, 1)),
        body="\n".join(_lines(program.block, "    ")),
        output=program.output,
        tables="\n".join(f"_T{i} = {_table(table)}" for i, table in enumerate(program.tables)),
    )


def _names(names: Sequence[int]) -> str:
    return ", ".join(f"v{name}" for name in names)


def _lines(block: Block, indent: str) -> Iterator[str]:
    for item in block:
        if not isinstance(item, Loop):
            yield f"{indent}v{item.name} = {_expression(item)}"
            continue
        yield f"{indent}{_names(item.carries)} = {_names(item.initial)}"
        yield f"{indent}for v{item.counter} in np.arange({item.count}.0)[:, None]:"
        yield from _lines(item.body, indent + "    ")
        yield f"{indent}    {_names(item.carries)} = {_names(item.updates)}"


def _expression(step: Step) -> str:
    args = [f"v{name}" for name in step.args]
    match step.op:
        case "table":
            return f"_T{step.params[0]}"
        case "reshape":
            return f"{args[0]}.reshape({(-1, *step.shape)})"
        case "broadcast":
            return f"np.broadcast_to({args[0]}, {args[0]}.shape[:1] + {step.shape})"
        case "transpose":
            return f"{args[0]}.transpose({(0, *(axis + 1 for axis in step.params))})"
        case "slice":
            cuts = (f"{s.start}:{s.stop}:{s.step}" for s in slices(step.shape, step.params))
            return f"{args[0]}[:, {', '.join(cuts)}]"
        case "concatenate":
            return f"_concatenate({_names(step.args)})"
    if step.op in _EXPRESSIONS:
        return _EXPRESSIONS[step.op].format(*args)
    return f"np.{step.op}({_names(step.args)})"


def _table(table: np.ndarray) -> str:
    """Small tables are spelled out. Large ones are encoded, which keeps importing fast."""
    if table.size <= _LITERAL_ELEMENTS and np.isfinite(table).all():
        return f"np.array({table[None].tolist()})"
    text = base64.encodebytes(table.astype("<f8").tobytes()).decode()
    return f'_decode("""\n{text}""").reshape({(1, *table.shape)})'
