"""The ops that sort: TopK and Unique."""

import numpy as np

from recurro.errors import NeedsDataError, ShapeError
from recurro.ir.dims import Dim, ceil_divide, maximum, product
from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.ops.array import cast, full, iota, move_axis, narrow, pad, reduce, scatter, unsqueeze, where
from recurro.ops.builder import Tensor, reshape
from recurro.ops.composite import Method, composite
from recurro.ops.composites.elementary import equal, logical_and, logical_not, logical_or
from recurro.ops.composites.elementwise.logic import is_nan
from recurro.ops.composites.tensors.cumulative import running
from recurro.ops.composites.tensors.indexing import take, take_along
from recurro.ops.composites.tensors.masks import count_of, true_positions
from recurro.ops.composites.tensors.selection import rows_of
from recurro.ops.control import scan
from recurro.ops.measuring import is_measured
from recurro.ops.primitives.reductions import identity

_GROUP, _SHORT = 8, 32


def arg_sort(x: Tensor, *, descending: bool = False) -> Tensor:
    if is_measured(x.builder, x.type.size):
        raise NeedsDataError("the size of what it sorts depends on the data")
    return x.builder.emit(p.Sort(descending), x)


@composite("top_k", onnx="TopK", method=Method(results=("values", "indices")))
def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """Gives the `k` largest or smallest elements and their indices. They are always in order, which
    `sorted=0` allows.
    """
    rows, count = move_axis(x, axis, -1), k.dim("k")
    if not (x.guards.at_least(count, 0) and x.guards.at_least(rows.shape[-1], count)):
        raise ShapeError(f"k is {x.guards.show([count])}, for axis {axis} of shape {x.guards.show(x.shape)}")
    index = _best(rows, count, largest)
    return move_axis(take_along(rows, index, -1), -1, axis), move_axis(index, -1, axis)


def _best(x: Tensor, count: Dim, largest: bool) -> Tensor:
    """Gives the indices of the `count` best elements of each row, in order.

    They lie in the `count` groups whose best are best, so a long row is narrowed to those before it is
    sorted.
    """
    *leading, length = x.shape
    # Both ways are right for any length, so the choice needs no guard.
    if not x.guards.at_least(count, 1) or x.guards.hint(length - 2 * _GROUP * count) < _SHORT:
        return narrow(arg_sort(x, descending=largest), -1, 0, count)
    groups = maximum(ceil_divide(length, _GROUP), count)
    worst = np.nan if x.dtype.is_float and not largest else identity("max" if largest else "min", x.dtype)
    padded = pad(x, (0,) * x.rank, (*[0] * len(leading), groups * _GROUP - length), worst)
    chosen = _best(_extreme(reshape(padded, (*leading, groups, _GROUP)), largest), count, largest)
    # Equal elements keep their order only if the groups do.
    chosen = take_along(chosen, arg_sort(chosen), -1)
    places = reshape(unsqueeze(chosen, x.rank) * _GROUP + iota(x.builder, _GROUP), (*leading, count * _GROUP))
    order = arg_sort(take_along(padded, places, -1), descending=largest)
    return take_along(places, narrow(order, -1, 0, count), -1)


def _extreme(x: Tensor, largest: bool) -> Tensor:
    """Gives the greatest or the least element along the last axis, with NaN as the greatest."""
    if largest or not x.dtype.is_float:
        return reduce("max" if largest else "min", x, [-1], keep=False)
    least = reduce("min", where(is_nan(x), np.inf, x), [-1], keep=False)
    return where(reduce("min", is_nan(x), [-1], keep=False), np.nan, least)


@composite("unique_count", method=None)
def unique_count(x: Tensor, *, axis: int | None = None) -> Tensor:
    _, starts = _runs(rows_of(x, axis))
    return count_of(starts)


@composite(
    "unique",
    onnx="Unique",
    sized_by="unique_count",
    method=Method(results=("values", "indices", "inverse", "counts")),
)
def unique(size: Tensor, x: Tensor, *, axis: int | None = None, sorted: bool = True) -> list[Tensor]:
    """The distinct slices, where each first occurs, which of them each slice of `x` is, and their counts."""
    rows, count = rows_of(x, axis), size.count("the number of distinct elements")
    order, starts = _runs(rows)
    first = take(order, [true_positions(starts, count)], 0)
    inverse = take(running("add", cast(starts, DType.I64), 0) - 1, [arg_sort(order)], 0)
    if not sorted:
        by_occurrence = arg_sort(first)
        first, inverse = take(first, [by_occurrence], 0), take(arg_sort(by_occurrence), [inverse], 0)
    zeros, ones = full(x.builder, (count,), 0, DType.I64), full(x.builder, inverse.shape, 1, DType.I64)
    counts = scatter(zeros, ones, [inverse], 0, "distinct elements", "add")
    return [move_axis(take(rows, [first], 0), 0, axis or 0), first, inverse, counts]


def _runs(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The lexical order of the rows, and whether each row in that order starts a run of equal ones."""
    builder, count, width = rows.builder, rows.shape[0], product(rows.shape[1:])
    table = reshape(rows, (count, width))

    def sort_by(orders: list[Tensor], columns: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return [take(orders[0], [arg_sort(take(columns[0], orders, 0))], 0)], []

    if rows.rank == 1:
        order = arg_sort(rows)
    else:
        columns = [move_axis(table, 1, 0)]
        (order,), _ = scan(builder, sort_by, [iota(builder, count)], columns, width, reverse=(True,))
    places = iota(builder, count)
    this, previous = take(table, [order], 0), take(table, [take(order, [places - 1], 0)], 0)
    same = logical_or(equal(this, previous), logical_and(is_nan(this), is_nan(previous)))
    return order, logical_or(equal(places, 0), logical_not(reduce("min", same, [1], keep=False)))
