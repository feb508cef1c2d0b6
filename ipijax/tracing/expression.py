"""A user's function, traced into a formula and the numbers that it uses.

Every entry point traces the user's functions afresh, so an answer is never stale. The formula is
compared by structure and the numbers are array leaves, so a function that differs only in its
numbers (arguments, closed-over arrays, literals) reuses the compiled core, and derivatives reach
the values that it closes over.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import PyTree

from ipijax.tracing.checks import is_traced
from ipijax.tracing.quick import QUICK
from ipijax.tracing.small_solves import written_out
from ipijax.tracing.types import (
    Array,
)

_LINEAR = frozenset(
    {"add", "add_any", "sub", "neg", "concatenate", "stack", "unstack", "split", "slice", "pad"}
    | {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "reduce_sum", "copy", "tile"}
    | {"cumsum"}
)
_PIECEWISE = frozenset(
    {"abs", "sign", "max", "min", "clamp", "reduce_max", "reduce_min", "select_n", "cond"}
    | {"custom_jvp_call", "custom_vjp_call"}
)
_LINEAR_IN_FIRST = frozenset({"div", "convert_element_type", "gather", "dynamic_slice"})
_LINEAR_IN_LAST = frozenset({"custom_linear_solve", "triangular_solve"})
_LINEAR_IN_ENDS = frozenset({"scatter", "scatter-add"})


class _Slot(NamedTuple):
    number: int


class _Step(NamedTuple):
    primitive: Any
    params: dict[str, Any]
    inputs: tuple[Any, ...]  # Slots, or literals that are part of the formula.
    outputs: tuple[_Slot, ...]
    rule: Any


class Formula:
    """A straight-line program over numbered slots, with nested ``jit`` calls inlined."""

    def __init__(self, closed: core.ClosedJaxpr):
        self._slots = 0
        self._steps: list[_Step] = []
        self._arrays: dict[_Slot, Any] = {}
        self._scalars: dict[_Slot, float] = {}
        self._inputs = [self._slot() for _ in closed.in_avals]
        (self._output,) = self._inline(closed, self._inputs)
        self._steps = _needed(self._steps, self._output)
        steps = [(s.primitive, _fingerprint((s.params, s.inputs)), s.rule) for s in self._steps]
        arrays = [jax.typeof(array) for array in self._arrays.values()]
        #: The shapes and types of what `run` takes.
        self.operands = jax.typeof(np.zeros(len(self._scalars))), arrays, closed.in_avals
        self._key = (tuple(steps), _fingerprint(self._output), *self._arrays, None, *self._scalars)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._key == other._key

    def __deepcopy__(self, memo: dict[int, Any]) -> "Formula":
        return self

    def take_numbers(self) -> tuple[np.ndarray, tuple[Any, ...]]:
        """Hand over the literals and captured arrays; compilation caches must not keep them."""
        numbers = np.array(list(self._scalars.values()), float), tuple(self._arrays.values())
        self._arrays = dict.fromkeys(self._arrays)
        return numbers

    def run(
        self, scalars: Array, arrays: Sequence[Array], inputs: Sequence[Array], quick: bool = False
    ) -> Array:
        values = dict(zip([*self._arrays, *self._inputs], [*arrays, *inputs], strict=True))
        values |= {slot: scalars[k] for k, slot in enumerate(self._scalars)}

        def read(operand: Any) -> Any:
            return values[operand] if isinstance(operand, _Slot) else operand

        for primitive, params, operands, outputs, _ in self._steps:
            if quick and primitive.name in QUICK:
                out = QUICK[primitive.name](*map(read, operands))
            else:
                out = primitive.bind(*map(read, operands), **primitive.get_bind_params(params))
            values.update(zip(outputs, out if primitive.multiple_results else [out], strict=True))
        return read(self._output)

    def degree(self, *positions: int) -> float:
        """An upper bound on the polynomial degree in some inputs; infinite if none is evident."""
        degrees: dict[_Slot, float] = {self._inputs[position]: 1 for position in positions}
        for primitive, params, operands, outputs, _ in self._steps:
            known = [degrees.get(o, 0) if isinstance(o, _Slot) else 0 for o in operands]
            name, degree = primitive.name, math.inf
            if not any(known):
                continue
            if name in _LINEAR or (name == "select_n" and not known[0]):
                degree = max(known)
            elif name in _LINEAR_IN_FIRST and not any(known[1:]):
                degree = known[0] if params.get("new_dtype", np.float64) == np.float64 else degree
            elif name in _LINEAR_IN_ENDS and not any(known[1:-1]):
                degree = max(known)
            elif name in _LINEAR_IN_LAST and not any(known[:-1]):
                degree = known[-1]
            elif name in ("mul", "dot_general"):
                degree = sum(known)
            elif name == "square" or (name == "integer_pow" and params["y"] > 0):
                degree = known[0] * params.get("y", 2)
            degrees.update(dict.fromkeys(outputs, degree))
        return degrees.get(self._output, 0) if isinstance(self._output, _Slot) else 0

    def piecewise(self, *positions: int) -> bool:
        """Whether it may have a kink or a jump in some inputs."""
        reached = {self._inputs[position] for position in positions}
        for step in self._steps:
            if any(isinstance(o, _Slot) and o in reached for o in step.inputs):
                if step.primitive.name in _PIECEWISE:
                    return True
                reached.update(step.outputs)
        return False

    def reads_whole(self, position: int) -> bool:
        """Whether one input is used other than by picking out entries."""
        users = [s for s in self._steps if any(o is self._inputs[position] for o in s.inputs)]
        return any(step.primitive.name not in ("slice", "squeeze") for step in users)

    def _slot(self) -> _Slot:
        self._slots += 1
        return _Slot(self._slots)

    def _capture(self, value: Any) -> _Slot:
        slot = self._slot()
        if not is_traced(value) and np.shape(value) == () and np.asarray(value).dtype == float:
            self._scalars[slot] = float(value)
        else:
            self._arrays[slot] = value if isinstance(value, Array) else np.array(value)
        return slot

    def _inline(self, closed: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        _check_indices(jaxpr)
        operands = [*map(self._capture, closed.consts), *inputs]
        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], operands, strict=True))

        def read(atom: Any, structural: bool = False) -> Any:
            if not isinstance(atom, core.Literal):
                return names[atom]
            kind: Any = atom.aval
            is_float = jnp.issubdtype(kind.dtype, jnp.floating)
            if kind.shape or (is_float and not structural):
                return self._capture(np.asarray(atom.val, kind.dtype))
            return atom.val

        for eqn in jaxpr.eqns:
            operands = [read(atom, eqn.primitive.name == "pow") for atom in eqn.invars]
            if eqn.primitive.name == "jit":
                outputs = self._inline(eqn.params["jaxpr"], operands)
            elif (plain := written_out(eqn)) is not None:
                outputs = self._inline(plain, operands)
            else:
                outputs = [self._slot() for _ in eqn.outvars]
                step = eqn.primitive, eqn.params, (*operands,), (*outputs,), _rule(eqn, True)
                self._steps.append(_Step(*step))
            names.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]


def _needed(steps: list[_Step], output: Any) -> list[_Step]:
    """The steps that lead to the output, or that are there for an effect such as printing."""
    wanted, kept = {output} if isinstance(output, _Slot) else set(), []
    for step in reversed(steps):
        if not step.outputs or wanted.intersection(step.outputs):
            wanted.update(operand for operand in step.inputs if isinstance(operand, _Slot))
            kept.append(step)
    return kept[::-1]


def _check_indices(jaxpr: core.Jaxpr) -> None:
    """JAX reads the last entry when a constant index is out of range; that is always a slip."""
    constants = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "select_n" and isinstance(eqn.invars[1], core.Literal):
            constants[eqn.outvars[0]] = eqn.invars[1].val
        elif eqn.primitive.name == "dynamic_slice":
            shape = eqn.invars[0].aval.shape  # type: ignore[attr-defined]
            for start, length in zip(eqn.invars[1:], shape, strict=True):
                index = start.val if isinstance(start, core.Literal) else constants.get(start, 0)
                if index >= length:
                    raise IndexError(f"index {int(index)} is out of range for shape {shape}")


def _rule(eqn: core.JaxprEqn, wanted: bool) -> Any:
    """The fingerprint of an operation's custom derivative, if it has one."""
    if not (wanted and eqn.primitive.name.startswith(("custom_jvp", "custom_vjp"))):
        return None
    kinds: list[Any] = [atom.aval for atom in eqn.invars]
    closed = eqn.params["num_consts"]

    def pulled_back(*operands: Array) -> Any:
        def call(*free: Array) -> Any:
            params = eqn.primitive.get_bind_params(eqn.params)
            return eqx.filter(
                eqn.primitive.bind(*operands[:closed], *free, **params), eqx.is_inexact_array
            )

        results, pull_back = jax.vjp(call, *operands[closed:])
        return pull_back(results)

    try:
        return _fingerprint(jax.make_jaxpr(pulled_back)(*kinds), rules=False)
    except Exception:  # A rule that cannot be traced here is not known to equal any other.
        return object()


def _fingerprint(item: Any, rules: bool = True) -> Any:
    """A hashable summary that is equal for two traces of the same computation."""
    if isinstance(item, _Slot):
        return item
    if isinstance(item, dict):
        # Derivative rules are fresh closures at every trace, so `_rule` compares what they compute.
        closures = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")
        return tuple(
            (name, _fingerprint(v, rules)) for name, v in item.items() if name not in closures
        )
    if isinstance(item, tuple | list):
        return tuple(_fingerprint(part, rules) for part in item)
    if isinstance(item, core.ClosedJaxpr | core.Jaxpr):
        jaxpr = getattr(item, "jaxpr", item)
        made = [var for eqn in jaxpr.eqns for var in eqn.outvars]
        order = {var: k for k, var in enumerate([*jaxpr.constvars, *jaxpr.invars, *made])}

        def atoms(variables: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(
                _fingerprint(np.asarray(v.val)) if isinstance(v, core.Literal) else order[v]
                for v in variables
            )

        body = [
            (e.primitive, _fingerprint(e.params, rules), atoms(e.invars), _rule(e, rules))
            for e in jaxpr.eqns
        ]
        return (*body, atoms(jaxpr.outvars), _fingerprint(getattr(item, "consts", ())))
    if hasattr(item, "shape") and hasattr(item, "__array__") and not isinstance(item, type):
        array = np.asarray(item)
        return array.dtype, array.shape, array.tobytes()
    return type(item), item


_run = jax.jit(lambda formula, *operands: formula.run(*operands), static_argnums=(0, 4))


class Term(Protocol):
    """An `Expression`, or a function that is built on one."""

    @property
    def formula(self) -> Formula: ...

    def __call__(self, x: Array, u: Array, /) -> Array: ...


class Expression(eqx.Module):
    """A traced function of one or two vectors. It no longer needs the function it came from."""

    formula: Formula = eqx.field(static=True)
    shape: tuple[int, ...] = eqx.field(static=True)
    scalars: Array
    arrays: tuple[Any, ...]
    parameters: tuple[Any, ...]

    def __init__(
        self, function: Callable[..., PyTree], lengths: Sequence[int], parameters: PyTree = None
    ):
        """Trace ``function(*vectors, parameters)`` for vectors of the given lengths."""
        numbers, rest = eqx.partition(parameters, eqx.is_array)
        leaves, structure = jax.tree.flatten(numbers)

        def flat(*inputs: Array) -> Array:
            tree = eqx.combine(jax.tree.unflatten(structure, inputs[len(lengths) :]), rest)
            return jnp.asarray(function(*inputs[: len(lengths)], tree), float)

        closed = jax.make_jaxpr(flat)(*(np.zeros(length) for length in lengths), *leaves)
        self.formula = Formula(closed)
        self.shape = closed.out_avals[0].shape
        self.scalars, self.arrays = self.formula.take_numbers()
        self.parameters = tuple(a.copy() if isinstance(a, np.ndarray) else a for a in leaves)

    def __call__(self, *vectors: Array) -> Array:
        return _run(self.formula, self.scalars, self.arrays, (*vectors, *self.parameters), False)

    def quickly(self, *vectors: Array) -> Array:
        """The same to eleven digits, in a form that is faster over a batch."""
        return _run(self.formula, self.scalars, self.arrays, (*vectors, *self.parameters), True)

    def __repr__(self) -> str:
        return f"Expression(shape={self.shape})"
