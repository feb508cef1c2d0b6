"""Running a portable program in JAX."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy

from ipijax.files.program import COMPARISONS, REDUCTIONS, Block, Loop, Program, Shape, slices

_SPECIAL = {"logistic": "expit", "erf": "erf", "erfc": "erfc"}


class Interpreter(eqx.Module):
    """A program as a function of one state, computed in that state's precision."""

    tables: tuple[jax.Array, ...]
    block: Block = eqx.field(static=True)
    output: int = eqx.field(static=True)

    def __init__(self, program: Program) -> None:
        self.tables = tuple(jax.device_put(list(program.tables)))
        self.block = program.block
        self.output = program.output

    def __call__(self, x: jax.Array) -> jax.Array:
        return self._run(self.block, {0: x})[self.output]

    def _run(self, block: Block, values: dict[int, jax.Array]) -> dict[int, jax.Array]:
        for item in block:
            if isinstance(item, Loop):
                values.update(zip(item.carries, self._repeat(item, values), strict=True))
            elif item.op == "table":
                values[item.name] = self.tables[item.params[0]].astype(values[0].dtype)
            else:
                args = [values[name] for name in item.args]
                values[item.name] = evaluate(jnp, item.op, args, item.shape, item.params)
        return values

    def _repeat(self, loop: Loop, values: dict[int, jax.Array]) -> list[jax.Array]:
        def body(count: jax.Array, carries: list[jax.Array]) -> list[jax.Array]:
            inside = values | dict(zip(loop.carries, carries, strict=True))
            inside[loop.counter] = jnp.asarray(count, values[0].dtype)
            self._run(loop.body, inside)
            return [inside[name] for name in loop.updates]

        return jax.lax.fori_loop(0, loop.count, body, [values[name] for name in loop.initial])


class Interpreted(eqx.Module):
    """A program, which takes the time, as the solver calls a policy: with the time to go.

    Attributes:
        precision, result: The types that it computes in, and that it returns.
    """

    program: Interpreter
    horizon: Any
    precision: type = eqx.field(static=True)
    result: type = eqx.field(static=True)

    def __call__(self, x: Any) -> jax.Array:
        x = x if self.horizon is None else jnp.append(x[:-1], self.horizon - x[-1])
        return self.program(x.astype(self.precision)).astype(self.result)


def evaluate(
    xp: ModuleType, op: str, args: Sequence[Any], shape: Shape, params: tuple[int, ...]
) -> Any:
    """One operation of a valid program, with `xp` either `numpy` or `jax.numpy`."""
    x = args[0]
    match op:
        case "reshape":
            return xp.reshape(x, shape)
        case "broadcast":
            return xp.broadcast_to(x, shape)
        case "transpose":
            return xp.transpose(x, params)
        case "slice":
            return x[slices(shape, params)]
        case "concatenate":
            return xp.concatenate(args)
        case "take":
            index = xp.where(args[1] > 0, xp.minimum(args[1], x.size - 1.0), 0.0)
            return xp.take(x, index.astype(np.int32), mode="clip")
        case "where":
            return xp.where(x != 0, args[1], args[2])
        case "single":
            return x.astype(np.float32).astype(x.dtype)
    if op in _SPECIAL:
        return getattr(scipy.special if xp is np else jax.scipy.special, _SPECIAL[op])(x)
    if op in REDUCTIONS:
        return getattr(xp, op)(x, axis=-1).astype(x.dtype)
    result = getattr(xp, op)(*args)
    return result.astype(x.dtype) if op in COMPARISONS else result
