"""Writing a portable program as a C99 function.

Constants are static tables, and everything else lives in one array on the stack. Rearranging an
array only changes the strides with which it is read.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ipijax.files.dialect import Dialect, is_short
from ipijax.files.program import REDUCTIONS, UNARY, Block, Loop, Program, Shape, Step, validate
from ipijax.files.signature import Signature
from ipijax.files.workspace import View, Workspace

MAX_STACK_BYTES = 4 * 2**20

_EXPRESSIONS = {
    **{op: op.replace("arc", "a") + "({0})" for op in UNARY},
    "negative": "-{0}",
    "abs": "fabs({0})",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "logistic": "1 / (1 + exp(-{0}))",
    "single": "(float){0}",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "power": "pow({0}, {1})",
    "fmod": "fmod({0}, {1})",
    "arctan2": "atan2({0}, {1})",
    "nextafter": "nextafter({0}, {1})",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "where": "{0} != 0 ? {1} : {2}",
}
# For each reduction: where the accumulator `a` starts, and how it takes in the next element `e`.
_ACCUMULATORS = {
    "sum": ("a = 0", "a += e;"),
    "prod": ("a = 1", "a *= e;"),
    "max": ("a = -INFINITY", "if (e > a || e != e) a = e;"),
    "min": ("a = INFINITY", "if (e < a || e != e) a = e;"),
    "argmax": ("a = 0, b = -INFINITY", "if (b == b && !(e <= b)) { b = e; a = k; }"),
}

_FUNCTIONS = re.compile(r"\b(?!(?:if|for)\b)([a-z][a-z0-9]+)\(")

_OPENING = """\
/* A feedback policy exported by ipijax. C99; link with -lm, and do not use -ffast-math.
 *
 * {name}({call}) reads {states} {real}s from x and writes {actions} to u. It is re-entrant,
 * allocates nothing and keeps {stack} bytes of arrays on the stack.
 *
{notes}
 */
"""

_FILE = """\
{opening}#include <float.h>
#include <math.h>

#if FLT_RADIX != 2 || {digits}
#error "This compiler's {real} is too narrow for this policy.{advice}"
#endif

{declaration};

{tables}
{declaration}
{{
{joined}    {real} w[{size}] = {{0}};

{body}
}}
"""

_HEADER = """\
{opening}#ifndef IPIJAX_{name}_H
#define IPIJAX_{name}_H

#define {constant}_STATES {states}
#define {constant}_ACTIONS {actions}

#ifdef __cplusplus
extern "C"
#endif
{declaration};

#endif
"""


_PLAIN, _DOUBLE = Signature(), Dialect()


def to_c(
    program: Program,
    notes: Sequence[str] = (),
    signature: Signature = _PLAIN,
    dialect: Dialect = _DOUBLE,
) -> str:
    """The source of a C file that defines the policy, with `notes` in its opening comment."""
    return _FILE.format(**_parts(program, notes, signature, dialect))


def to_header(
    program: Program, notes: Sequence[str], signature: Signature, dialect: Dialect
) -> str:
    """The source of the header that declares it."""
    return _HEADER.format(**_parts(program, notes, signature, dialect))


def _parts(
    program: Program, notes: Sequence[str], signature: Signature, dialect: Dialect
) -> dict[str, Any]:
    (actions,) = validate(program)
    writer = _Writer(program, "z" if signature.extras else "x", dialect)
    offsets, size = writer.workspace.layout()
    if dialect.width * size > MAX_STACK_BYTES:
        raise ValueError(
            f"In C this policy needs {dialect.width * size / 2**20:.1f} MiB of stack, over the "
            f"limit of {MAX_STACK_BYTES >> 20} MiB. Use a smaller basis, or export to a .py file."
        )
    body = re.sub(
        r"\b(v\d+)\[(?:(\d+)(?=\]| \+)|)",
        lambda m: f"w[{offsets[m[1]] + int(m[2] or 0)}{'' if m[2] else ' + '}",
        "\n".join(writer.lines),
    )
    body = _FUNCTIONS.sub(r"\1f(", body) if dialect.single else body
    # Indices into a uniform array are never read, and compilers warn of unused tables.
    read = sorted({int(number) for number in re.findall(r"\bt(\d+)\[", body)})
    # Parameters are numbered, since a user's name for one may mean something else in C.
    time, numbered = ["t"] * signature.timed, [f"p{k}" for k in range(len(signature.names))]
    states, real, name = program.states - signature.extras, dialect.real, f"{dialect.prefix}policy"
    arguments = [f"const {real} *x", *(f"{real} {a}" for a in time + numbered), f"{real} *u"]
    inputs = ", ".join([*(f"x[{k}]" for k in range(states)), *numbered, *time])
    shared = {"name": name, "states": states, "actions": actions, "real": real}
    return shared | {
        "opening": _OPENING.format(
            **shared,
            call=", ".join(["x", *time, *signature.names, "u"]),
            stack=dialect.width * size,
            notes="\n".join(f" * {note}" for note in notes),
        ),
        "constant": name.upper(),
        "digits": "FLT_MANT_DIG < 24" if dialect.single else "DBL_MANT_DIG < 53",
        "advice": "" if dialect.single else " Export it with dtype float32.",
        "declaration": f"void {name}({', '.join(arguments)})",
        "joined": f"    const {real} z[] = {{{inputs}}};\n" * (signature.extras > 0),
        "size": size,
        "tables": "".join(dialect.table(f"t{number}", program.tables[number]) for number in read),
        "body": body,
    }


def _indices(shape: Shape) -> list[str]:
    return [f"i{axis}" for axis in range(len(shape))]


class _Writer:
    """Writes the statements of the function's body."""

    def __init__(self, program: Program, state: str, dialect: Dialect) -> None:
        self.program, self.dialect = program, dialect
        self.workspace = Workspace()
        self.lines: list[str] = []
        self.depth = 1
        self.views = {0: self._copy(View.dense(state, (program.states,)))}
        self._block(program.block)
        result = self.views[program.output]
        self._assign(View.dense("u", result.shape), result)

    def _line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def _each(self, shape: Shape, statement: str, *used: View) -> None:
        """Run a statement at every index of a shape."""
        heads = [f"for (long i{a} = 0; i{a} < {n}; ++i{a}) " for a, n in enumerate(shape) if n > 1]
        self._line("".join(heads) + statement)
        for view in used:
            self.workspace.use(view)

    def _assign(self, target: View, source: View) -> None:
        i = _indices(source.shape)
        self._each(source.shape, f"{target.at(i)} = {source.at(i)};", target, source)

    def _copy(self, source: View) -> View:
        target = self.workspace.new(source.shape)
        self._assign(target, source)
        return target

    def _block(self, block: Block) -> None:
        for item in block:
            if isinstance(item, Loop):
                self._loop(item)
            else:
                args = [self.views[name] for name in item.args]
                self.views[item.name] = self._view(item, args) or self._compute(item, args)

    def _loop(self, loop: Loop) -> None:
        carries = [self._copy(self.views[name]) for name in loop.initial]
        counter = self.workspace.new(())
        self.views.update(zip((loop.counter, *loop.carries), (counter, *carries), strict=True))
        start, n = self.workspace.now, f"n{self.depth}"
        self._line(f"for (long {n} = 0; {n} < {loop.count}; ++{n}) {{")
        self.depth += 1
        self._line(f"{counter.at([])} = {n};")
        self._block(loop.body)
        # The carries change all at once, so an update that is a view of one is copied first.
        bases = {carry.base for carry in carries}
        updates = [self.views[name] for name in loop.updates]
        updates = [self._copy(view) if view.base in bases else view for view in updates]
        for carry, update in zip(carries, updates, strict=True):
            self._assign(carry, update)
        self.depth -= 1
        self._line("}")
        self.workspace.repeat_since(start)

    def _view(self, step: Step, args: list[View]) -> View | None:
        """The result of a step that needs no arithmetic."""
        shape, params = step.shape, step.params
        match step.op, args:
            case "table", _:
                table = self.program.tables[params[0]]
                if table.size == 1:
                    text = f"({self.dialect.number(table.item())})"
                    return View(text, shape, (0,) * len(shape), literal=True)
                # Arithmetic on short integers would be integer arithmetic.
                return View.dense(
                    f"({self.dialect.real})" * is_short(table) + f"t{params[0]}", shape
                )
            case "reshape", [x]:
                return x.reshaped(shape) or self._copy(x).reshaped(shape)
            case "broadcast", [x]:
                strides = tuple(s if n > 1 else 0 for n, s in zip(x.shape, x.strides, strict=True))
                return replace(x, shape=shape, strides=strides)
            case "transpose", [x]:
                return replace(x, shape=shape, strides=tuple(x.strides[axis] for axis in params))
            case "slice", [x]:
                skipped = sum(s * i for s, i in zip(x.strides, params[: len(shape)], strict=True))
                strides = tuple(s * i for s, i in zip(x.strides, params[len(shape) :], strict=True))
                return replace(x, shape=shape, strides=strides, offset=x.offset + skipped)
        return None

    def _compute(self, step: Step, args: list[View]) -> View:
        result, i = self.workspace.new(step.shape), _indices(step.shape)
        if step.op == "concatenate":
            offset = 0
            for part in args:
                self._assign(View.dense(result.base, part.shape, offset), part)
                offset += math.prod(part.shape)
            return result
        target = result.at(i)
        if step.op == "take":
            table, index, last = args[0], args[1].at(i), args[0].shape[0] - 1
            clamped = f"({index} > 0 ? {index} < {last} ? (long){index} : {last} : 0)"
            statement = f"{target} = {table.at([clamped])};"
        elif step.op == "matmul":
            product = f"{args[0].at([i[0], i[1], 'k'])} * {args[1].at([i[0], 'k', i[2]])}"
            statement = self._accumulate("sum", target, product, args[0].shape[-1])
        elif step.op in REDUCTIONS:
            statement = self._accumulate(step.op, target, args[0].at([*i, "k"]), args[0].shape[-1])
        else:
            statement = f"{target} = {_EXPRESSIONS[step.op].format(*(x.at(i) for x in args))};"
        self._each(step.shape, statement, *args)
        return result

    def _accumulate(self, op: str, target: str, element: str, count: int) -> str:
        (start, update), real = _ACCUMULATORS[op], self.dialect.real
        loop = f"for (long k = 0; k < {count}; ++k) {{ const {real} e = {element}; {update} }}"
        return f"{{ {real} {start}; {loop} {target} = a; }}"
