"""Ops that keep the elements that a mask picks, so that the data decides the size of the result."""

from recurro.errors import ShapeError
from recurro.ir.dims import Dim, product
from recurro.ir.dtype import DType
from recurro.ops.array import cast, full, gather, iota, move_axis, narrow, reduce, scatter, stack, where
from recurro.ops.builder import Tensor, pointwise, reshape
from recurro.ops.composite import composite
from recurro.ops.composites.tensors.cumulative import running


def rows_of(x: Tensor, axis: int | None) -> Tensor:
    """Gives `x` with `axis` first, or flattened if there is no axis."""
    return reshape(x, (x.type.size,)) if axis is None else move_axis(x, axis, 0)


def true_positions(mask: Tensor, count: Dim) -> Tensor:
    """The indices of the `count` true elements of a vector. The others are written to a spare last place."""
    places = where(mask, running("add", cast(mask, DType.I64), 0) - 1, count)
    empty = full(mask.builder, (count + 1,), 0, DType.I64)
    return narrow(
        scatter(empty, iota(mask.builder, mask.shape[0]), [places], 0, "true elements"), 0, 0, count
    )


@composite("count_true", method=None)
def count_true(x: Tensor) -> Tensor:
    return reduce("add", cast(cast(x, DType.BOOL), DType.I64), range(x.rank), keep=False)


@composite("nonzero", onnx="NonZero", sized_by="count_true")
def nonzero(size: Tensor, x: Tensor) -> Tensor:
    count = size.count("the number of non-zero elements")
    if x.rank == 0 or x.guards.equal(count, 0):
        return full(x.builder, (x.rank, count), 0, DType.I64)
    flat = true_positions(rows_of(cast(x, DType.BOOL), None), count)
    return stack([pointwise("rem", flat / product(x.shape[n + 1 :]), x.shape[n]) for n in range(x.rank)], 0)


@composite("compressed_size", method=None)
def compressed_size(x: Tensor, condition: Tensor) -> Tensor:
    return count_true(condition)


@composite("compress", onnx="Compress", sized_by="compressed_size")
def compress(size: Tensor, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if condition.rank != 1:
        raise ShapeError(f"condition: expected a vector, got shape {x.guards.show(condition.shape)}")
    kept = true_positions(condition, size.count("the number of kept elements"))
    return gather(
        rows_of(x, None) if axis is None else x, [kept], axis or 0, "the true places of the condition"
    )
