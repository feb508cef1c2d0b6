"""Laying out a C function's arrays in one block of memory, reusing space that has fallen free."""

import math
from dataclasses import dataclass

from ipijax.files.program import Shape


@dataclass(frozen=True)
class View:
    """An array as strides into the C array `base`. With `literal`, `base` is its only value."""

    base: str
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0
    literal: bool = False

    @staticmethod
    def dense(base: str, shape: Shape, offset: int = 0) -> "View":
        """An array in row-major order."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(base, shape, strides, offset)

    def reshaped(self, shape: Shape) -> "View | None":
        """The same numbers in another shape, or None if that needs a copy."""
        axes = [
            (size, step) for size, step in zip(self.shape, self.strides, strict=True) if size > 1
        ]
        pairs = zip(axes, axes[1:], strict=False)
        if [size for size, _ in axes] == [size for size in shape if size > 1]:
            kept = iter(axes)
            strides = tuple(next(kept)[1] if size > 1 else 0 for size in shape)
        elif all(outer == size * inner for (_, outer), (size, inner) in pairs):
            strides = tuple(axes[-1][1] * step for step in View.dense("", shape).strides)
        else:
            return None
        return View(self.base, shape, strides, self.offset, self.literal)

    def at(self, indices: list[str]) -> str:
        """The C expression for one element. Axes of length one ignore their index."""
        if self.literal:
            return self.base
        terms = [str(self.offset)] if self.offset else []
        for index, size, stride in zip(indices, self.shape, self.strides, strict=True):
            if size > 1 and stride and index != "0":
                terms.append(index if stride == 1 else f"{stride} * {index}")
        return f"{self.base}[{' + '.join(terms) or 0}]"


@dataclass
class _Buffer:
    size: int
    first: int
    last: int


class Workspace:
    """Records when each array is in use. Time advances by one with each array made."""

    def __init__(self) -> None:
        self._buffers: dict[str, _Buffer] = {}

    @property
    def now(self) -> int:
        return len(self._buffers)

    def new(self, shape: Shape) -> View:
        """A fresh array, which overlaps none that is used from now on."""
        name, time = f"v{self.now}", self.now + 1
        self._buffers[name] = _Buffer(math.prod(shape), time, time)
        return View.dense(name, shape)

    def use(self, view: View) -> None:
        """Keep an array's contents until now."""
        if view.base in self._buffers:
            self._buffers[view.base].last = self.now

    def repeat_since(self, start: int) -> None:
        """A loop ends: older arrays that it used must last through all of its passes."""
        for buffer in self._buffers.values():
            if buffer.first <= start <= buffer.last:
                buffer.last = self.now

    def layout(self) -> tuple[dict[str, int], int]:
        """Each array's offset, in the lowest gap that fits it, and the total size."""
        offsets: dict[str, int] = {}
        live: list[tuple[int, int, int]] = []
        total = 0
        for name, buffer in self._buffers.items():
            live = sorted(span for span in live if span[2] >= buffer.first)
            offset = 0
            for start, stop, _ in live:
                if start - offset >= buffer.size:
                    break
                offset = stop
            offsets[name] = offset
            live.append((offset, offset + buffer.size, buffer.last))
            total = max(total, offset + buffer.size)
        return offsets, total
