"""NumPy-like functions on tensors, in which composites are written."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Literal

import numpy as np

from recurro.errors import ShapeError
from recurro.ir.dims import Dim, product
from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.ops.builder import Builder, Operand, Tensor, broadcast_to, common_shape, pointwise, reshape
from recurro.ops.measuring import is_empty
from recurro.ops.primitives.reductions import Combiner
from recurro.ops.primitives.views import replaced


def axis_of(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def full(builder: Builder, shape: Sequence[Dim], value: float, dtype: DType) -> Tensor:
    return broadcast_to(builder.constant(value, dtype), shape)


def iota(builder: Builder, size: Dim) -> Tensor:
    return builder.emit(p.Iota(size))


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else x.builder.emit(p.Cast(dtype), x)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """At least one of `a` and `b` is a tensor."""
    return pointwise("select", condition, a, b)


def transpose(x: Tensor, order: Iterable[int]) -> Tensor:
    order = tuple(order)
    return x if order == tuple(range(x.rank)) else x.builder.emit(p.Transpose(order), x)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != axis_of(source, x.rank)]
    order.insert(axis_of(destination, x.rank), axis_of(source, x.rank))
    return transpose(x, order)


def unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, x.rank)
    if not x.guards.equal(x.shape[axis], 1):
        raise ShapeError(f"cannot remove axis {axis} of shape {x.guards.show(x.shape)}: its size is not 1")
    return reshape(x, (*x.shape[:axis], *x.shape[axis + 1 :]))


def narrow(x: Tensor, axis: int, start: Dim, size: Dim, step: int = 1) -> Tensor:
    """`size` elements along `axis`, from `start` on."""
    axis, guards = axis_of(axis, x.rank), x.guards
    if (start, size, step) == (0, x.shape[axis], 1):
        return x
    ends = (start, start + (size - 1) * step)[:: 1 if step > 0 else -1]
    # A run that lies inside the axis may be empty in some calls, with no guard.
    if size == 0 or not (
        guards.at_least(size, 0)
        and guards.at_least(ends[0], 0)
        and guards.at_least(x.shape[axis] - 1, ends[1])
    ):
        if not is_empty(x.builder, size):
            shape = guards.show(x.shape)
            raise ShapeError(f"elements {guards.show(ends)} lie outside axis {axis} of shape {shape}")
        start = size = 0
    steps = tuple(step if n == axis and size != 1 else 1 for n in range(x.rank))
    return x.builder.emit(
        p.Slice(replaced((0,) * x.rank, axis, start), replaced(x.shape, axis, size), steps), x
    )


def flip(x: Tensor, axis: int) -> Tensor:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def split(x: Tensor, sizes: int | Sequence[Dim], axis: int = -1) -> list[Tensor]:
    """Into parts of these sizes, or into this many equal ones."""
    whole = x.shape[axis_of(axis, x.rank)]
    parts = [whole // sizes] * sizes if isinstance(sizes, int) else list(sizes)
    *starts, end = accumulate(parts, initial=0)
    if not x.guards.equal(end, whole):
        shape = x.guards.show(x.shape)
        raise ShapeError(f"cannot split axis {axis} of shape {shape} into sizes {x.guards.show(parts)}")
    return [narrow(x, axis, start, size) for start, size in zip(starts, parts, strict=True)]


def is_view_of_slices(size: Dim, stride: Dim) -> bool:
    """Whether `stacked_slices` can take slices of this size that lie so far apart."""
    return stride in (size, -size) or (size == 1 and isinstance(stride, int))


def stacked_slices(x: Tensor, axis: int, first: Dim, size: Dim, stride: Dim, count: Dim) -> Tensor:
    """`count` slices of `size` along `axis`, each `stride` after the last, stacked as a view of `x`."""
    if size == 1 and isinstance(stride, int):
        return unsqueeze(move_axis(narrow(x, axis, first, count, stride), axis, 0), axis + 1)
    walked = narrow(x, axis, first if stride == size else first + (count - 1) * stride, count * size)
    slices = move_axis(reshape(walked, (*x.shape[:axis], count, size, *x.shape[axis + 1 :])), axis, 0)
    return slices if stride == size else flip(slices, 0)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    op = p.Concat(axis_of(axis, parts[0].rank))
    op.infer(parts[0].guards, *(part.type for part in parts))
    filled = [part for part in parts if part.shape[op.axis] != 0] or parts[:1]
    return filled[0] if len(filled) == 1 else filled[0].builder.emit(op, *filled)


def stack(parts: Sequence[Tensor], axis: int) -> Tensor:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def join(stacked: Tensor, axis: int) -> Tensor:
    """The concatenation of the entries of `stacked`, along that `axis` of theirs."""
    axis, (count, *shape) = axis_of(axis, stacked.rank - 1), stacked.shape
    shape[axis] *= count
    return reshape(move_axis(stacked, 0, axis), shape)


def repeat_each(x: Tensor, axis: int, times: int) -> Tensor:
    """`x` with each element along `axis` repeated in place, as NumPy's `repeat` does."""
    column = unsqueeze(x, axis + 1)
    copies = broadcast_to(column, replaced(column.shape, axis + 1, times))
    return reshape(copies, replaced(x.shape, axis, x.shape[axis] * times))


def pad(x: Tensor, before: Sequence[Dim], after: Sequence[Dim], value: float = 0) -> Tensor:
    """No amount is negative."""
    if all(amount == 0 for amount in (*before, *after)):
        return x
    return x.builder.emit(p.Pad(tuple(before), tuple(after), value), x)


def reduce(function: Combiner, x: Tensor, axes: Iterable[int], *, keep: bool = True) -> Tensor:
    chosen = sorted({axis_of(axis, x.rank) for axis in axes})
    if longer := tuple(axis for axis in chosen if x.shape[axis] != 1):
        x = x.builder.emit(p.Reduce(function, longer), x)
    return x if keep else reshape(x, [dim for axis, dim in enumerate(x.shape) if axis not in chosen])


def bounded(x: Tensor, low: Dim, high: Dim, what: str) -> Tensor:
    """`x` as int64. An element outside low..high raises an InputError at run time, which names `what`."""
    return x.builder.emit(p.Bounded(low, high, what), cast(x, DType.I64))


def gather(x: Tensor, indices: Sequence[Tensor], axis: int, what: str) -> Tensor:
    """x[:, ..., i, j, ...]. Indices broadcast together, count from the end if negative, and are checked."""
    axis = axis_of(axis, x.rank)
    if x.guards.is_idle:
        picked = common_shape(x.guards, *(index.shape for index in indices))
        return full(x.builder, (*x.shape[:axis], *picked, *x.shape[axis + len(indices) :]), 0, x.dtype)
    return x.builder.emit(p.Gather(axis), x, *_checked(x, indices, axis, what))


def scatter(
    x: Tensor,
    updates: Tensor,
    indices: Sequence[Tensor],
    axis: int,
    what: str,
    combine: Literal["set", "add", "mul", "min", "max"] = "set",
) -> Tensor:
    axis = axis_of(axis, x.rank)
    return x.builder.emit(p.Scatter(axis, combine), x, updates, *_checked(x, indices, axis, what))


def _checked(x: Tensor, indices: Sequence[Tensor], axis: int, what: str) -> list[Tensor]:
    shape, guards, builder = common_shape(x.guards, *(index.shape for index in indices)), x.guards, x.builder
    sizes = x.shape[axis : axis + len(indices)]
    if len(sizes) < len(indices) or (
        is_empty(builder, product(sizes)) and not guards.equal(product(shape), 0)
    ):
        raise ShapeError(
            f"{what}: no element of shape {guards.show(x.shape)} can be indexed from axis {axis}"
        )
    checked = []
    for index, size in zip(indices, sizes, strict=True):
        known = index.known
        index = bounded(index, -size, size - 1, what)
        if known is None or known.dtype == object or np.any(known < 0):
            index = where(index < 0, index + size, index)
        checked.append(broadcast_to(index, shape))
    return checked
