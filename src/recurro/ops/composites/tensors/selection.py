"""Ops that keep the elements that a mask picks, so that the data decides the size of the result."""

from recurro.errors import ShapeError
from recurro.ir.dims import Dim
from recurro.ir.dtype import DType
from recurro.ops.array import cast, full, gather, iota, move_axis, stack, unsqueeze
from recurro.ops.builder import Tensor, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.tensors.masks import (
    Selection,
    count_of,
    note_rows,
    select,
    true_positions,
    unravelled,
)
from recurro.ops.measuring import can_measure, is_empty, is_measured


def rows_of(x: Tensor, axis: int | None) -> Tensor:
    """Gives `x` with `axis` first, or flattened if there is no axis."""
    return reshape(x, (x.type.size,)) if axis is None else move_axis(x, axis, 0)


@composite("count_true", method=None)
def count_true(x: Tensor) -> Tensor:
    if is_empty(x.builder, x.type.size):
        return x.builder.constant(0, DType.I64)
    if x.known is not None or not can_measure(x.builder):
        return count_of(x)
    places, run = select(x)
    return x.builder.constant(places.shape[0] * run, DType.I64)


@composite("nonzero", onnx="NonZero", sized_by="count_true")
def nonzero(size: Tensor, x: Tensor) -> Tensor:
    count = size.count("the number of non-zero elements")
    if x.rank == 0 or count == 0:
        return full(x.builder, (x.rank, count), 0, DType.I64)
    selection = _selection(x, count)
    indices = stack(unravelled(_flat_places(selection), x.shape), 0)
    note_rows(indices, selection, x.shape)
    return indices


@composite("compressed_size", method=None)
def compressed_size(x: Tensor, condition: Tensor) -> Tensor:
    return count_true(condition)


@composite("compress", onnx="Compress", sized_by="compressed_size")
def compress(size: Tensor, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.rank != 1:
        raise ShapeError(f"condition: expected a vector, got shape {x.guards.show(condition.shape)}")
    kept = _flat_places(_selection(condition, size.count("the number of kept elements")))
    return gather(
        rows_of(x, None) if axis is None else x, [kept], axis or 0, "the true places of the condition"
    )


def _selection(x: Tensor, count: Dim) -> Selection:
    if is_measured(x.builder, count):
        return select(x)
    return Selection(true_positions(rows_of(cast(x, DType.BOOL), None), count), 1)


def _flat_places(selection: Selection) -> Tensor:
    places, run = selection
    return places if run == 1 else rows_of(unsqueeze(places, 1) * run + iota(places.builder, run), None)
