"""Remembers which float tensors are scaled bytes, so that their products can be done in integers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from recurro.ir.dims import Dim, bounds, product
from recurro.ir.dtype import DType
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.array import cast
from recurro.ops.builder import Builder, Tensor
from recurro.ops.primitives.sources import without_repeats

BYTES = (DType.U8, DType.I8)
#: A sum of more products of bytes than this may not fit 32 bits.
MAX_BYTE_DEPTH = (1 << 31) // (255 * 255)


@dataclass(frozen=True)
class Scaled:
    """(codes - zero) * scale. All have one rank, and the last two have size 1 where they do not vary."""

    codes: Tensor
    scale: Tensor
    zero: Tensor | None

    def changed(self, codes: Tensor, change: Callable[[Tensor], Tensor | None]) -> Scaled | None:
        """With other codes, and `change` done to the scale and the zero point, if it can be."""
        scale, zero = change(self.scale), None if self.zero is None else change(self.zero)
        return None if scale is None or (zero is None) != (self.zero is None) else Scaled(codes, scale, zero)

    def is_uniform(self, axes: Sequence[int]) -> bool:
        return all(x.shape[axis] == 1 for x in (self.scale, self.zero) if x is not None for axis in axes)


class CompositeBuilder(Builder):
    """The builder into which composites expand. It multiplies dequantized tensors by their bytes."""

    def __init__(self, guards: Guards) -> None:
        super().__init__(guards)
        #: The tensors that were dequantized, and each view of one with the op and the operand that made it.
        self.scaled: dict[Tensor, Scaled | tuple[p.Primitive, Tensor]] = {}
        #: For the lengths of a ragged tensor's rows: the first step of each, and the steps in its buffer.
        self.ragged: dict[Tensor, tuple[Tensor, Dim]] = {}

    def emit(self, op: p.Primitive, *operands: Tensor) -> Tensor:
        result = super().emit(op, *operands)
        if isinstance(op, p.Transpose | p.Slice | p.Reshape | p.Broadcast) and operands[0] in self.scaled:
            self.scaled.setdefault(result, (op, operands[0]))
        return result

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """Multiplies the bytes that the operands stand for, wherever their scales can be applied after."""
        multiply = super().matmul
        if a.dtype.accumulated_as is not DType.F32 or b.dtype.accumulated_as is not DType.F32:
            return multiply(a, b)
        right = _uniform(b, [-2])
        left = _uniform(a, [-1])
        if right is None and left and _are_weights(codes := centred(left.codes, left.zero)):
            # Bytes meet floats only as the right operand.
            return _swapped(multiply(_swapped(b), _swapped(codes))) * left.scale
        return _product(a, left, b, right, bounds(a.shape[-1])[1], multiply)


def mark_scaled(x: Tensor, codes: Tensor, scale: Tensor, zero: Tensor | None) -> None:
    """Notes that `x` is (codes - zero) * scale. The scale and the zero point broadcast against the codes."""
    if codes.dtype in BYTES and scale.dtype is DType.F32 and (zero is None or zero.dtype in BYTES):
        ranked = Scaled(codes, scale, zero).changed(codes, lambda part: _ranked(part, codes.rank))
        assert ranked is not None and isinstance(x.builder, CompositeBuilder)
        x.builder.scaled[x] = ranked


def find_scaled(x: Tensor) -> Scaled | None:
    """The bytes and scales that `x` stands for, if it was dequantized or is a view of such a tensor."""
    if not isinstance(x.builder, CompositeBuilder):  # The passes keep no marks.
        return None
    views, known = [], x.builder.scaled
    while isinstance(found := known.get(x), tuple):
        op, x = found
        views.append(op)
    for op in reversed(views):
        found = found and _viewed(found, op)
    return found


def centred(codes: Tensor, zero: Tensor | None) -> Tensor:
    """The difference of two bytes fits 16 bits. Constants that fit 8 are given those."""
    if zero is not None and zero.filled_with != 0:
        codes = cast(codes, DType.I16) - cast(zero, DType.I16)
    known = codes.known
    if known is None or known.size == 0 or known.dtype == object or codes.dtype not in (DType.U8, DType.I16):
        return codes
    stored = without_repeats(known)
    return cast(codes, DType.I8) if stored.min() >= -128 and stored.max() <= 127 else codes


def scaled_conv(op: p.Conv, x: Tensor, w: Tensor) -> Tensor:
    def multiply(x: Tensor, w: Tensor) -> Tensor:
        return x.builder.emit(op, x, w)

    if x.rank != w.rank or not x.dtype.accumulated_as is w.dtype.accumulated_as is DType.F32:
        return multiply(x, w)
    right = _uniform(w, range(1, w.rank))
    left, depth = right and _uniform(x, range(1, x.rank)), bounds(product(w.shape[1:]))[1]
    by_channel = p.Transpose((1, 0, *range(2, w.rank)))
    return _product(x, left, w, right, depth, multiply, lambda scale: x.builder.emit(by_channel, scale))


def _product(
    a: Tensor,
    left: Scaled | None,
    b: Tensor,
    right: Scaled | None,
    depth: int,
    multiply: Callable[[Tensor, Tensor], Tensor],
    placed: Callable[[Tensor], Tensor] = lambda scale: scale,
) -> Tensor:
    """`placed` lays the scales of `b` along the result's axes."""
    if right is None:
        return multiply(a, b)
    weights = centred(right.codes, right.zero)
    if left is not None and depth <= MAX_BYTE_DEPTH:
        sums = multiply(centred(left.codes, left.zero), weights)
        return cast(sums, DType.F32) * (left.scale * placed(right.scale))
    return multiply(a, weights) * placed(right.scale) if _are_weights(weights) else multiply(a, b)


def _are_weights(codes: Tensor) -> bool:
    """Whether they can meet floats as they are."""
    return codes.dtype is DType.I8 and codes.known is not None


def _swapped(x: Tensor) -> Tensor:
    return x.builder.emit(p.Transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2)), x)


def _uniform(x: Tensor, axes: Sequence[int]) -> Scaled | None:
    found = find_scaled(x)
    return found if found and found.is_uniform(axes) else None


def _viewed(x: Scaled, op: p.Primitive) -> Scaled | None:
    emit, codes = x.codes.builder.emit, x.codes.builder.emit(op, x.codes)

    def moved(part: Tensor) -> Tensor | None:
        if part.type.size == 1:
            return emit(p.Reshape((1,) * codes.rank), part)
        if isinstance(op, p.Transpose):
            return emit(op, part)
        if isinstance(op, p.Slice):
            axes = zip(part.shape, op.starts, op.shape, op.steps, strict=True)
            starts, shape, steps = zip(*((0, 1, 1) if n == 1 else own for n, *own in axes), strict=True)
            return emit(p.Slice(starts, shape, steps), part)
        if isinstance(op, p.Broadcast):
            return part
        spread = emit(op, emit(p.Broadcast(x.codes.shape), part))
        return None if spread.known is None else _ranked(spread, codes.rank)

    return x.changed(codes, moved)


def _ranked(part: Tensor, rank: int) -> Tensor:
    """With `rank` axes. A constant gets size 1 along those where it does not vary."""
    part = part.builder.emit(p.Reshape((1,) * (rank - part.rank) + part.shape), part)
    if (known := part.known) is None or known.size == 0:
        return part
    for axis in range(rank):
        first = known.take([0], axis)
        known = first if np.all(known == first) else known
    return part.builder.constant(known)
