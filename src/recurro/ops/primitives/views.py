"""Primitives that only rearrange elements, by a rule known at compile time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Dim, Shape, product, total
from recurro.ir.dtype import Array
from recurro.ir.graph import TensorType
from recurro.ir.guards import Guards
from recurro.ops.primitives.spec import Primitive

#: Padding lets a small file ask for a window of any size, and so for any amount of work.
MAX_WINDOW = 1 << 24


def _sliced(x: Array, last_axes: Iterable[slice]) -> Array:
    place: Any = (..., *last_axes)
    return np.asarray(x[place])


def _ints(dims: Shape) -> tuple[int, ...]:
    return cast(tuple[int, ...], dims)


@dataclass(frozen=True)
class Broadcast(Primitive, name="broadcast"):
    """Repeats along axes of size 1. The rank stays."""

    shape: Shape

    def infer(self, guards: Guards, x: TensorType) -> TensorType:
        if len(x.shape) != len(self.shape) or not all(
            have == 1 or guards.equal(have, want) for have, want in zip(x.shape, self.shape, strict=True)
        ):
            raise ShapeError(f"shape {guards.show(x.shape)} does not broadcast to {guards.show(self.shape)}")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, _ints(self.shape))


@dataclass(frozen=True)
class Reshape(Primitive, name="reshape"):
    shape: Shape

    def infer(self, guards: Guards, x: TensorType) -> TensorType:
        if not guards.equal(x.size, product(self.shape)):
            raise ShapeError(f"shape {guards.show(x.shape)} cannot be reshaped to {guards.show(self.shape)}")
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(_ints(self.shape))


@dataclass(frozen=True)
class Transpose(Primitive, name="transpose"):
    """Axis n of the result is axis `order[n]` of the operand."""

    order: tuple[int, ...]

    def infer(self, guards: Guards, x: TensorType) -> TensorType:
        if sorted(self.order) != list(range(len(x.shape))):
            raise ShapeError(
                f"{list(self.order)} is not an order of the axes of shape {guards.show(x.shape)}"
            )
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.order))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)


@dataclass(frozen=True)
class Slice(Primitive, name="slice"):
    """Element i of each axis is the operand's start + i * step. Its builder keeps those in bounds."""

    starts: Shape
    shape: Shape
    steps: tuple[int, ...]

    def infer(self, guards: Guards, x: TensorType) -> TensorType:
        assert len(self.starts) == len(self.shape) == len(self.steps) == len(x.shape)
        return TensorType(x.dtype, self.shape)

    def evaluate(self, x: Array) -> Array:
        from_start = _sliced(x, map(slice, self.starts, [None] * x.ndim, self.steps))
        return _sliced(from_start, map(slice, self.shape))


@dataclass(frozen=True)
class Concat(Primitive, name="concat"):
    axis: int

    def infer(self, guards: Guards, *parts: TensorType) -> TensorType:
        first, axis = parts[0], self.axis
        for part in parts:
            if part.dtype is not first.dtype:
                raise ModelError(f"cannot join tensors of dtype {first.dtype} and {part.dtype}")
            if len(part.shape) != len(first.shape) or not guards.same_shape(
                replaced(part.shape, axis, 0), replaced(first.shape, axis, 0)
            ):
                shapes = f"{guards.show(first.shape)} and {guards.show(part.shape)}"
                raise ShapeError(f"cannot join shapes {shapes} along axis {axis}")
        return TensorType(first.dtype, replaced(first.shape, axis, total(part.shape[axis] for part in parts)))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Pad(Primitive, name="pad"):
    """Surrounds the operand with `value`. No amount is negative."""

    before: Shape
    after: Shape
    value: float

    def infer(self, guards: Guards, x: TensorType) -> TensorType:
        return TensorType(x.dtype, tuple(map(total, zip(self.before, x.shape, self.after, strict=True))))

    def evaluate(self, x: Array) -> Array:
        before, after = _ints(self.before), _ints(self.after)
        result = np.full(tuple(map(sum, zip(before, x.shape, after, strict=True))), self.value, x.dtype)
        result[tuple(slice(start, start + size) for start, size in zip(before, x.shape, strict=True))] = x
        return result


@dataclass(frozen=True)
class Window(Primitive, name="window"):
    """Slides a window over the last len(sizes) axes. They become the window's positions, and as many new
    last axes run over the elements of one window."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def infer(self, guards: Guards, x: TensorType) -> TensorType:
        kept, moving = x.shape[: -len(self.sizes)], x.shape[-len(self.sizes) :]
        spans = [(size - 1) * step + 1 for size, step in zip(self.sizes, self.dilations, strict=True)]
        if math.prod(self.sizes) > MAX_WINDOW:
            raise ShapeError(f"a window of {list(self.sizes)} is over the limit of {MAX_WINDOW:,} elements")
        if not all(map(guards.at_least, moving, spans)):
            raise ShapeError(f"a window of {spans} does not fit in the padded shape {guards.show(moving)}")
        counts = ((n - span) // by + 1 for n, span, by in zip(moving, spans, self.strides, strict=True))
        return TensorType(x.dtype, (*kept, *counts, *self.sizes))

    def evaluate(self, x: Array) -> Array:
        spans = [(size - 1) * step + 1 for size, step in zip(self.sizes, self.dilations, strict=True)]
        axes = tuple(range(x.ndim - len(spans), x.ndim))
        windows = np.lib.stride_tricks.sliding_window_view(x, spans, axes)
        return _sliced(windows, (slice(None, None, step) for step in (*self.strides, *self.dilations)))


def replaced(shape: Shape, axis: int, dim: Dim) -> Shape:
    return (*shape[:axis], dim, *shape[axis + 1 :])


#: The names of the ops that only pick or repeat the elements of one operand.
VIEWS = frozenset(op.name for op in (Reshape, Transpose, Slice, Broadcast))
