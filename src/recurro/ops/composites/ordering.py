"""Ops that sort."""

from recurro.errors import ShapeError
from recurro.ir.dims import product
from recurro.ir.dtype import DType
from recurro.ops import primitives as p
from recurro.ops.array import cast, full, iota, move_axis, narrow, reduce, scatter
from recurro.ops.builder import Tensor, reshape
from recurro.ops.composite import Method, composite
from recurro.ops.composites.cumulative import running
from recurro.ops.composites.elementary import equal, logical_and, logical_not, logical_or
from recurro.ops.composites.indexing import take, take_along
from recurro.ops.composites.logic import is_nan
from recurro.ops.composites.selection import count_true, rows_of, true_positions
from recurro.ops.control import scan


def arg_sort(x: Tensor, *, descending: bool = False) -> Tensor:
    return x.builder.emit(p.Sort(descending), x)


@composite("top_k", onnx="TopK", method=Method(results=("values", "indices")))
def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """The result is always in order, which `sorted=0` allows."""
    rows, count = move_axis(x, axis, -1), k.dim("k")
    if not (x.guards.at_least(count, 0) and x.guards.at_least(rows.shape[-1], count)):
        raise ShapeError(f"k is {x.guards.show([count])}, for axis {axis} of shape {x.guards.show(x.shape)}")
    index = narrow(arg_sort(rows, descending=largest), -1, 0, count)
    return move_axis(take_along(rows, index, -1), -1, axis), move_axis(index, -1, axis)


@composite("unique_count", method=None)
def unique_count(x: Tensor, *, axis: int | None = None) -> Tensor:
    _, starts = _runs(rows_of(x, axis))
    return count_true(starts)


@composite(
    "unique",
    onnx="Unique",
    sized_by="unique_count",
    method=Method(results=("values", "indices", "inverse", "counts")),
)
def unique(size: Tensor, x: Tensor, *, axis: int | None = None, sorted: bool = True) -> list[Tensor]:
    """The distinct slices, where each first occurs, which of them each slice of `x` is, and their counts."""
    rows, count = rows_of(x, axis), size.dim("the number of distinct elements")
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
