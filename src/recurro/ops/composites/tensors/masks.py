"""Finds the true elements of a mask, and tells when two masks pick the same rows.

Exporters write `h[live] = f(h[live])` with one NonZero of `live` and another of its broadcast to the shape of
`h`. Both then have one measured count, and the places of the second are whole rows.
"""

from typing import NamedTuple

from recurro.ir.dims import Dim, Shape, product
from recurro.ir.dtype import DType
from recurro.ir.graph import Value
from recurro.ir.guards import UndecidedError
from recurro.ops import primitives as p
from recurro.ops.array import cast, full, iota, narrow, pad, reduce, where
from recurro.ops.builder import Builder, Tensor, pointwise, reshape
from recurro.ops.composites.tensors.cumulative import running
from recurro.ops.measuring import bound, expression, measure, note, noted


class Selection(NamedTuple):
    """The true elements of a mask, as the flat `places` of true runs of `run` elements each."""

    places: Tensor
    run: Dim


class PickedRows(NamedTuple):
    """The true elements of a mask of this `shape`, as indices for its leading axes, with all the others."""

    shape: Shape
    indices: list[Tensor]


def count_of(x: Tensor) -> Tensor:
    return reduce("add", cast(cast(x, DType.BOOL), DType.I64), range(x.rank), keep=False)


def true_positions(mask: Tensor, count: Dim) -> Tensor:
    """The indices of the `count` true elements of a vector. The others are written to a spare last place."""
    builder, length = mask.builder, bound(mask.builder, mask.shape[0])
    mask = pad(mask, [0], [length - mask.shape[0]], False)
    places = where(mask, running("add", cast(mask, DType.I64), 0) - 1, count)
    empty = full(builder, (count + 1,), 0, DType.I64)
    return narrow(builder.emit(p.Scatter(0, "set"), empty, iota(builder, length), places), 0, 0, count)


def select(x: Tensor) -> Selection:
    """Measures how many elements of `x` are not zero, unless that was done for the same mask."""
    builder = x.builder
    origin, run = _repeated(builder, x.value)
    key = (Selection, expression(builder, origin))
    if (places := noted(builder, key)) is None:
        size = product(origin.shape)
        mask = cast(reshape(narrow(reshape(x, (size, run)), 1, 0, 1), (size,)), DType.BOOL)
        places = true_positions(mask, measure(count_of(mask), 0, size))
        note(builder, key, places)
    return Selection(places, run)


def unravelled(places: Tensor, shape: Shape) -> list[Tensor]:
    """The index along each axis of `shape` of these flat places."""
    quotients = [
        places / product(shape[n + 1 :]) if n + 1 < len(shape) else places for n in range(len(shape))
    ]
    return [pointwise("rem", x, shape[n]) if n else x for n, x in enumerate(quotients)]


def note_rows(indices: Tensor, selection: Selection, shape: Shape) -> None:
    """Notes that `indices` is the NonZero of a mask of this shape, if its runs are whole rows."""
    for axis in range(1, len(shape) + 1):
        if product(shape[axis:]) == selection.run:
            rows = PickedRows(shape, unravelled(selection.places, shape[:axis]))
            note(indices.builder, (PickedRows, indices.value), rows)
            return


def rows_named_by(tuples: Tensor, x: Tensor) -> PickedRows | None:
    """The rows of `x` that index tuples name, if those are the transposed NonZero of a mask that fits `x`."""
    builder, node = tuples.builder, tuples.value.producer
    if node is None or node.op != p.Transpose.name:
        return None
    rows: PickedRows | None = noted(builder, (PickedRows, builder.origin(node.operands[0])))
    try:
        return rows if rows and x.guards.same_shape(x.shape[: len(rows.shape)], rows.shape) else None
    except UndecidedError:
        return None


def _repeated(builder: Builder, value: Value) -> tuple[Value, Dim]:
    """The value whose elements are true or false as those of `value` are, once each is repeated so often."""
    run: Dim = 1
    while node := (value := builder.origin(value)).producer:
        if node.op == p.Broadcast.name:
            small = node.operands[0].shape
            kept = max((n + 1 for n, size in enumerate(small) if size != 1), default=0)
            if small[:kept] != value.shape[:kept] or not builder.guards.has_hint(product(value.shape[kept:])):
                break
            run *= product(value.shape[kept:])
        elif node.op != p.Reshape.name and not (
            node.op == p.Cast.name and DType.BOOL in (value.dtype, node.operands[0].dtype)
        ):
            break
        value = node.operands[0]
    return value, run
