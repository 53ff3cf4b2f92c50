"""Ops that read or write the places that a tensor of indices names."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Dim, product
from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.ops.array import (
    axis_of,
    bounded,
    cast,
    concat,
    flip,
    full,
    gather,
    iota,
    move_axis,
    narrow,
    scatter,
    split,
    squeeze,
    unsqueeze,
    where,
)
from recurro.ops.builder import Tensor, broadcast_to, common_shape, pointwise, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.elementwise.arithmetic import clamp, mod
from recurro.ops.composites.precision import widen
from recurro.ops.composites.tensors.masks import rows_named_by
from recurro.ops.composites.tensors.patterns import along, positions
from recurro.ops.measuring import is_empty
from recurro.ops.primitives.views import replaced

Reduction: TypeAlias = Literal["none", "add", "mul", "min", "max", "mean"]


def take(x: Tensor, indices: Sequence[Tensor], axis: int) -> Tensor:
    """Gathers by indices that a builder has computed. Unlike in `gather`, one out of range reads the nearest
    element.
    """
    axis, guards = axis_of(axis, x.rank), x.guards
    shape, sizes = (
        common_shape(guards, *(index.shape for index in indices)),
        x.shape[axis : axis + len(indices)],
    )
    if is_empty(x.builder, product(sizes)) and not guards.equal(product(shape), 0):
        raise ShapeError(f"shape {guards.show(x.shape)} has no element to read")
    inside = (
        broadcast_to(clamp(index, 0, size - 1), shape) for index, size in zip(indices, sizes, strict=True)
    )
    return x.builder.emit(p.Gather(axis), x, *inside)


def take_along(x: Tensor, index: Tensor, axis: int) -> Tensor:
    """NumPy's `take_along_axis`, with the bounds of `take`."""
    return take(x, _places(x, index, axis), 0)


@composite("gather_elements", onnx="GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return take_along(x, _from_front(indices, x.shape[axis_of(axis, x.rank)]), axis)


@composite("gather_nd", onnx="GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    guards = x.guards
    if not 0 <= batch_dims < min(x.rank, indices.rank):
        raise ShapeError(f"batch_dims is {batch_dims}, but the ranks are {x.rank} and {indices.rank}")
    if not batch_dims and (rows := rows_named_by(indices, x)):
        picked = x.builder.emit(p.Gather(0), x, *rows.indices)
        return reshape(picked, (indices.shape[0], *x.shape[len(rows.shape) :]))
    common_shape(guards, x.shape[:batch_dims], indices.shape[:batch_dims])
    batch = [along(iota(x.builder, x.shape[axis]), axis, indices.rank - 1) for axis in range(batch_dims)]
    components = _components(indices, x.rank - batch_dims)
    if not components:
        raise ShapeError(f"indices of shape {guards.show(indices.shape)} name no axis")
    return gather(x, [*batch, *components], 0, "indices")


@composite("scatter_elements", onnx="ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    return _scatter(x, updates, _places(x, indices, axis), reduction)


@composite("scatter_nd", onnx="ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    rows = rows_named_by(indices, x) if reduction == "none" else None
    if rows and updates.shape == (indices.shape[0], *x.shape[len(rows.shape) :]):
        whole_rows = reshape(updates, (*rows.indices[0].shape, *x.shape[len(rows.indices) :]))
        return x.builder.emit(p.Scatter(0, "set"), x, whole_rows, *rows.indices)
    components = _components(indices, x.rank)
    if not components:
        whole = full(x.builder, indices.shape[:-1], 0, DType.I64)
        return squeeze(_scatter(unsqueeze(x, 0), updates, [whole], reduction), 0)
    if reduction == "none" and (box := _box(x, indices)) is not None:
        p.Scatter(0, "set").infer(
            x.guards, x.type, updates.type, *(cast(i, DType.I64).type for i in components)
        )
        starts, sizes = box
        return _overwritten(x, reshape(updates, (*sizes, *x.shape[len(sizes) :])), starts, 0)
    return _scatter(x, updates, components, reduction)


@composite("tensor_scatter", onnx="TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    if axis_of(axis, cache.rank) == 0:
        raise ModelError("axis: the sequence cannot lie along the batch axis")
    old, new = move_axis(cache, axis, 1), move_axis(update, axis, 1)
    batch, length = old.shape[:2]
    steps = iota(cache.builder, new.shape[1])
    if write_indices is not None:
        steps = steps + reshape(write_indices, (batch, 1))
    if mode == "circular":
        steps = mod(steps, cache.builder.constant(length, DType.I64))
    places = [unsqueeze(iota(cache.builder, batch), 1), bounded(steps, 0, length - 1, "write_indices")]
    return move_axis(scatter(old, new, places, 0, "write_indices"), 1, axis)


@composite("reverse_sequence", onnx="ReverseSequence")
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Tensor:
    if batch_axis == time_axis:
        raise ModelError(f"batch_axis and time_axis are both {time_axis}")
    if x.rank < 2 or not x.guards.same_shape(lengths.shape, (x.shape[batch_axis],)):
        shapes = f"of shape {x.guards.show(x.shape)}, got shape {x.guards.show(lengths.shape)}"
        raise ShapeError(f"sequence_lens: expected a length for each row {shapes}")
    if lengths.filled_with == x.shape[time_axis]:
        return flip(x, time_axis)
    steps, rows = (along(iota(x.builder, x.shape[axis]), axis, 2) for axis in (time_axis, batch_axis))
    ends = along(bounded(lengths, 0, x.shape[time_axis], "sequence_lens"), batch_axis, 2)
    times = where(steps < ends, ends - 1 - steps, steps)
    return take(x, [rows, times] if time_axis else [times, rows], 0)


def _from_front(indices: Tensor, size: Dim) -> Tensor:
    index = bounded(indices, -size, size - 1, "indices")
    return where(index < 0, index + size, index)


def _places(x: Tensor, index: Tensor, axis: int) -> list[Tensor]:
    """Gives an index for every axis of `x`: `index` along `axis`, and its elements' own positions
    elsewhere.
    """
    axis, guards = axis_of(axis, x.rank), x.guards
    if index.rank != x.rank or not all(map(guards.at_least, x.shape, replaced(index.shape, axis, 0))):
        raise ShapeError(
            f"indices of shape {guards.show(index.shape)} do not suit shape {guards.show(x.shape)}"
        )
    return [index if n == axis else positions(index, n) for n in range(x.rank)]


def _components(indices: Tensor, most: int) -> list[Tensor]:
    """Splits the tuples along the last axis of `indices` into a tensor for each of their positions."""
    guards = indices.guards
    if indices.rank == 0 or not guards.at_least(most, indices.shape[-1]):
        raise ShapeError(f"indices of shape {guards.show(indices.shape)} cannot index {most} axes")
    return [squeeze(part, -1) for part in split(indices, [1] * guards.fix(indices.shape[-1]))]


def _scatter(x: Tensor, updates: Tensor, places: Sequence[Tensor], reduction: Reduction) -> Tensor:
    if reduction == "none":
        return scatter(x, updates, places, 0, "indices")
    if reduction != "mean":
        if x.dtype is DType.BOOL and reduction in ("add", "mul"):
            reduction = "max" if reduction == "add" else "min"
        return cast(scatter(widen(x), widen(updates), places, 0, "indices", reduction), x.dtype)
    dtype = DType.F64 if x.dtype.is_float else DType.U64 if x.dtype.is_unsigned else DType.I64
    sums = scatter(cast(x, dtype), cast(updates, dtype), places, 0, "indices", "add")
    ones = (full(x.builder, v.shape, 1, dtype) for v in (x, updates))
    counts = scatter(next(ones), next(ones), places, 0, "indices", "add")
    means = sums / counts
    if dtype is DType.I64:
        means = where(pointwise("rem", sums, counts) < 0, means - 1, means)
    return cast(means, x.dtype)


def _box(x: Tensor, indices: Tensor) -> tuple[list[int], list[int]] | None:
    """Gives the corner and the sizes of the block of `x` that stored indices list in row-major order, if they
    do.

    That is how exporters write an assignment to a slice.
    """
    known = indices.known
    if known is None or known.dtype.kind != "i" or known.size == 0:
        return None
    tuples = known.reshape(-1, known.shape[-1])
    starts, ends = tuples[0].tolist(), [last + 1 for last in tuples[-1].tolist()]
    sizes = [end - start for start, end in zip(starts, ends, strict=True)]
    if min(starts) < 0 or min(sizes) < 1 or product(sizes) != len(tuples):
        return None
    listed = np.array_equal(tuples, np.indices(sizes).reshape(len(sizes), -1).T + starts)
    return (starts, sizes) if listed and all(map(x.guards.at_least, x.shape, ends)) else None


def _overwritten(x: Tensor, block: Tensor, starts: Sequence[int], axis: int) -> Tensor:
    if axis == len(starts):
        return block
    start, size = starts[axis], block.shape[axis]
    middle = _overwritten(narrow(x, axis, start, size), block, starts, axis + 1)
    return concat(
        [narrow(x, axis, 0, start), middle, narrow(x, axis, start + size, x.shape[axis] - start - size)], axis
    )
