"""Rules that remove work without changing a bit of any result. They decide nothing that they cannot prove."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from recurro.ir.dims import Dim, maximum, minimum, provably_nonnegative
from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.ops.array import full
from recurro.ops.builder import Tensor, reshape
from recurro.ops.primitives.reductions import identity
from recurro.ops.primitives.sources import without_repeats
from recurro.ops.primitives.views import replaced
from recurro.passes.rules.driver import Rules, emit, made_by

SIMPLIFY = Rules()
rule = SIMPLIFY.on

#: A concat of this many parts is not opened into another, where it could double again and again.
MAX_OPENED = 64


@rule(p.Reshape, p.Broadcast)
def same_shape(op: p.Reshape | p.Broadcast, x: Tensor) -> Tensor | None:
    return x if op.shape == x.shape else None


@rule(p.Reshape, p.Broadcast)
def only_the_last_shape_counts(op: p.Reshape | p.Broadcast, x: Tensor) -> Tensor | None:
    inner = made_by(x, type(op))
    return emit(op, *inner[1]) if inner else None


@rule(p.Transpose)
def transpose_of_transpose(op: p.Transpose, x: Tensor) -> Tensor | None:
    inner = made_by(x, p.Transpose)
    return emit(p.Transpose(tuple(inner[0].order[axis] for axis in op.order)), *inner[1]) if inner else None


@rule(p.Transpose)
def transpose_that_moves_nothing(op: p.Transpose, x: Tensor) -> Tensor | None:
    long = [axis for axis in op.order if x.shape[axis] != 1]
    return reshape(x, [x.shape[axis] for axis in op.order]) if long == sorted(long) else None


@rule(p.Slice)
def slice_of_everything(op: p.Slice, x: Tensor) -> Tensor | None:
    forward = all(step == 1 or size == 1 for step, size in zip(op.steps, op.shape, strict=True))
    return x if op.shape == x.shape and forward else None


@rule(p.Slice)
def slice_of_slice(op: p.Slice, x: Tensor) -> Tensor | None:
    if not (found := made_by(x, p.Slice)):
        return None
    inner, operands = found
    starts = (a + b * step for a, b, step in zip(inner.starts, op.starts, inner.steps, strict=True))
    steps = (1 if size == 1 else a * b for a, b, size in zip(inner.steps, op.steps, op.shape, strict=True))
    return emit(p.Slice(tuple(starts), op.shape, tuple(steps)), *operands)


@rule(p.Slice)
def slice_of_broadcast(op: p.Slice, x: Tensor) -> Tensor | None:
    if not (found := made_by(x, p.Broadcast)) or 0 in op.shape:
        return None
    (small,) = found[1]
    axes = zip(small.shape, op.starts, op.shape, op.steps, strict=True)
    starts, shape, steps = zip(*((0, 1, 1) if have == 1 else own for have, *own in axes), strict=True)
    return emit(p.Broadcast(op.shape), emit(p.Slice(starts, shape, steps), small))


@rule(p.Slice)
def slice_of_concat(op: p.Slice, x: Tensor) -> Tensor | None:
    """Drops the parts that the slice misses."""
    if not (found := made_by(x, p.Concat)) or op.steps[found[0].axis] != 1:
        return None
    concat, parts = found
    axis, kept = concat.axis, []
    for part, offset in zip(parts, accumulate((part.shape[axis] for part in parts), initial=0), strict=False):
        start, size = _overlap(op.starts[axis] - offset, op.shape[axis], part.shape[axis])
        if provably_nonnegative(size - 1):
            kept.append(
                (p.Slice(replaced(op.starts, axis, start), replaced(op.shape, axis, size), op.steps), part)
            )
        elif not provably_nonnegative(-size):
            return None
    if not 0 < len(kept) < len(parts) or sum(piece.shape[axis] for piece, _ in kept) != op.shape[axis]:
        return None
    return emit(concat, *(emit(piece, part) for piece, part in kept))


@rule(p.Slice)
def slice_of_pad(op: p.Slice, x: Tensor) -> Tensor | None:
    if not (found := made_by(x, p.Pad)) or set(op.steps) != {1}:
        return None
    pad, (inner,) = found
    firsts = [start - before for start, before in zip(op.starts, pad.before, strict=True)]
    starts, sizes = zip(*map(_overlap, firsts, op.shape, inner.shape), strict=True)
    if any(provably_nonnegative(-size) for size in sizes):
        return _filled(x, op.shape, pad.value)
    if not all(provably_nonnegative(size - 1) for size in sizes):
        return None
    before = tuple(start - first for start, first in zip(starts, firsts, strict=True))
    after = tuple(whole - lead - size for whole, lead, size in zip(op.shape, before, sizes, strict=True))
    return emit(p.Pad(before, after, pad.value), emit(p.Slice(starts, sizes, op.steps), inner))


@rule(p.Slice)
def slice_through_unit_axes(op: p.Slice, x: Tensor) -> Tensor | None:
    """Lets a slice reach the slice or concat behind a squeeze or an unsqueeze."""
    if not (found := made_by(x, p.Reshape)) or 0 in op.shape:
        return None
    (inner,) = found[1]
    long = [axis for axis, size in enumerate(x.shape) if size != 1]
    if [x.shape[axis] for axis in long] != [size for size in inner.shape if size != 1]:
        return None
    if not any(made_by(inner, kind) for kind in (p.Concat, p.Slice)):
        return None
    own = ((op.starts[axis], op.shape[axis], op.steps[axis]) for axis in long)
    starts, shape, steps = zip(*((0, 1, 1) if size == 1 else next(own) for size in inner.shape), strict=True)
    return reshape(emit(p.Slice(starts, shape, steps), inner), op.shape)


@rule(p.Concat)
def concat_of_fewer_parts(op: p.Concat, *parts: Tensor) -> Tensor | None:
    """Drops empty parts, opens concats along the same axis, and joins slices that lie side by side."""
    kept: list[Tensor] = []
    for part in [part for part in parts if part.shape[op.axis] != 0] or parts[:1]:
        inner = made_by(part, p.Concat, sole=True)
        for piece in inner[1] if inner and inner[0] == op and len(inner[1]) < MAX_OPENED else [part]:
            joined = _joined(kept[-1], piece, op.axis) if kept else None
            kept[len(kept) - (joined is not None) :] = [piece if joined is None else joined]
    if len(kept) == 1:
        return kept[0]
    return None if [x.value for x in kept] == [x.value for x in parts] else emit(op, *kept)


@rule(p.Matmul)
def operand_as_narrow_as_its_weights(op: p.Matmul, x: Tensor, weights: Tensor) -> Tensor | None:
    """A product widens its factors itself, and matrix instructions need both in 16 bits."""
    if x.dtype is not DType.F32 or weights.dtype not in (DType.F16, DType.BF16):
        return None
    inner = made_by(x, p.Cast)
    return emit(op, inner[1][0], weights) if inner and inner[1][0].dtype is weights.dtype else None


@rule(p.Pad)
def pad_by_nothing(op: p.Pad, x: Tensor) -> Tensor | None:
    return x if all(amount == 0 for amount in (*op.before, *op.after)) else None


@rule(p.Pad, p.Reduce, p.Matmul)
def empty_operand(op: p.Pad | p.Reduce | p.Matmul, x: Tensor, *others: Tensor) -> Tensor | None:
    if 0 not in x.shape:
        return None
    result = op.infer(x.guards, x.type, *(other.type for other in others))
    if isinstance(op, p.Pad):
        return _filled(x, result.shape, op.value)
    return full(x.builder, result.shape, identity(getattr(op, "function", "add"), x.dtype), result.dtype)


@rule(p.Cast)
def cast_to_the_same(op: p.Cast, x: Tensor) -> Tensor | None:
    return x if x.dtype is op.dtype else None


@rule(p.Cast)
def cast_of_exact_cast(op: p.Cast, x: Tensor) -> Tensor | None:
    inner = made_by(x, p.Cast)
    return emit(op, *inner[1]) if inner and _holds(x.dtype, inner[1][0].dtype) else None


@rule(p.Conv)
def conv_of_widened(op: p.Conv, x: Tensor, weights: Tensor) -> Tensor | None:
    """A convolution widens its operands by itself, and a GPU multiplies two of 16 bits as they are."""
    inner = made_by(x, p.Cast)
    is_widened = inner and inner[1][0].dtype is weights.dtype and weights.dtype.computed_as is x.dtype
    return emit(op, *inner[1], weights) if inner and is_widened else None


@rule(p.Pointwise)
def neutral_operand(op: p.Pointwise, *operands: Tensor) -> Tensor | None:
    """Adding +0.0 is not neutral: it turns -0.0 into +0.0."""
    neutral = {"mul": 1.0, "div": 1.0, "add": -0.0, "sub": 0.0}.get(op.function)
    if neutral is None:
        return None
    a, b = operands
    if _is_all(b, neutral):
        return a
    return b if op.function in ("mul", "add") and _is_all(a, neutral) else None


@rule(p.Pointwise)
def known_choice(op: p.Pointwise, *operands: Tensor) -> Tensor | None:
    if op.function != "select":
        return None
    condition, a, b = operands
    return a if _is_all(condition, True) or a is b else b if _is_all(condition, False) else None


@rule(p.Pointwise)
def undone(op: p.Pointwise, x: Tensor, *others: Tensor) -> Tensor | None:
    inner = made_by(x, p.Pointwise) if op.function in ("neg", "not") else None
    return inner[1][0] if inner and inner[0] == op else None


@rule(p.Pointwise, p.Cast)
def work_before_repeating(op: p.Pointwise | p.Cast, *operands: Tensor) -> Tensor | None:
    """Along an axis where every operand only repeats itself, so does the result."""
    shape, smalls = operands[-1].shape, list(map(unrepeated, operands))
    least = tuple(1 if all(x.shape[n] == 1 for x in smalls) else size for n, size in enumerate(shape))
    if least == shape or all(x.known is not None for x in operands):
        return None
    return emit(p.Broadcast(shape), emit(op, *(emit(p.Broadcast(least), x) for x in smalls)))


def unrepeated(x: Tensor) -> Tensor:
    """What `x` is a broadcast of, which may be `x`."""
    if found := made_by(x, p.Broadcast):
        (x,) = found[1]
    known = x.known
    if known is None or known.dtype == object or known.size == 0:
        return x
    return x.builder.constant(without_repeats(known))


def _is_all(x: Tensor, value: float) -> bool:
    """Whether every element is known to have the bits of `value`."""
    known = unrepeated(x).known
    if known is None or known.dtype == object or known.size == 0:
        return False
    bits = f"u{known.itemsize}"
    return bool((known.view(bits) == np.array(value).astype(known.dtype).view(bits)).all())


def _overlap(start: Dim, size: Dim, length: Dim) -> tuple[Dim, Dim]:
    """The start and size of the part of a range that lies within 0..length."""
    first = maximum(start, 0)
    return first, minimum(start + size, length) - first


def _joined(a: Tensor, b: Tensor, axis: int) -> Tensor | None:
    left, right = made_by(a, p.Slice), made_by(b, p.Slice)
    if not (left and right and left[1][0] is right[1][0]):
        return None
    first, second = left[0], right[0]
    following = replaced(first.starts, axis, first.starts[axis] + first.shape[axis])
    if first.steps[axis] != 1 or (second.starts, second.steps) != (following, first.steps):
        return None
    shape = replaced(first.shape, axis, first.shape[axis] + second.shape[axis])
    return emit(p.Slice(first.starts, shape, first.steps), *left[1])


def _filled(like: Tensor, shape: Sequence[Dim], value: float) -> Tensor:
    return full(like.builder, shape, value, like.dtype)


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether `wide` has every value of `narrow`. An integer that passes through a float does not wrap."""
    if narrow is DType.BOOL:
        return True
    if wide.itemsize <= narrow.itemsize or wide.is_float != narrow.is_float:
        return False
    return narrow.is_unsigned or not wide.is_unsigned
