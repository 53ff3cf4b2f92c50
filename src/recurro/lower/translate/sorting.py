"""Writes a sort in other primitives, so that engines need no kernel for it."""

from recurro.ir.dims import bounds, product
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, TensorType
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.array import cast, full, iota, reduce, where
from recurro.ops.builder import Builder, Tensor, pointwise, reshape
from recurro.ops.control import while_loop

#: Up to this length, comparing all pairs in vectors is quicker than the network's gathers.
_MOST_COUNTED = 2048


def sort_graph(operand: TensorType, descending: bool) -> IRGraph:
    """Builds a graph that does what `Sort` does. Ties go by the original index, which makes it stable."""
    builder = Builder(Guards())
    x = builder.input(operand)
    length, shape = x.shape[-1], (product(x.shape[:-1]), x.shape[-1])
    rows = builder.emit(p.Broadcast(shape), reshape(iota(builder, shape[0]), (shape[0], 1)))
    places = builder.emit(p.Broadcast(shape), reshape(iota(builder, length), (1, length)))
    keys = cast(x, DType.U8) if x.dtype is DType.BOOL else x
    method = _by_counting if bounds(length)[1] <= _MOST_COUNTED else _by_network
    return builder.finish([reshape(method(reshape(keys, shape), rows, places, descending), x.shape)])


def _by_counting(x: Tensor, rows: Tensor, places: Tensor, descending: bool) -> Tensor:
    """Sorts by comparing all pairs: an element's place is the number of those that come before it."""
    builder, (count, length) = x.builder, x.shape

    def paired(y: Tensor, *, other: bool) -> Tensor:
        shape = (count, length, 1) if other else (count, 1, length)
        return builder.emit(p.Broadcast((count, length, length)), reshape(y, shape))

    numbers = cast(places, DType.I32)
    theirs, ours = (paired(x, other=other) for other in (True, False))
    earlier = paired(numbers, other=True) < paired(numbers, other=False)
    low, high = (ours, theirs) if descending else (theirs, ours)
    # Each comparison has one use, so none is stored.
    at_most = pointwise("or", pointwise("le", low, high), _is_nan(high))
    before = where(
        earlier, at_most, pointwise("not", pointwise("or", pointwise("le", high, low), _is_nan(low)))
    )
    ranks = cast(reduce("add", cast(before, DType.I32), [1], keep=False), DType.I64)
    return builder.emit(p.Scatter(0, "set"), full(builder, x.shape, 0, DType.I64), places, rows, ranks)


def _by_network(x: Tensor, rows: Tensor, places: Tensor, descending: bool) -> Tensor:
    """Sorts by a bitonic network, in the form whose comparators all point the same way.

    A partner past the end then acts as an element greater than all, so any length works.
    """
    builder, shape, length = x.builder, x.shape, x.shape[-1]

    def spread(scalar: Tensor) -> Tensor:
        return builder.emit(p.Broadcast(shape), reshape(scalar, (1, 1)))

    def exchange(carries: list[Tensor]) -> list[Tensor]:
        _, run, distance, keys, origins = carries
        partners = pointwise(
            "xor", places, spread(where(pointwise("eq", distance, run), 2 * run - 1, distance))
        )
        partners = where(partners < length, partners, places)
        their_keys, their_origins = (builder.emit(p.Gather(0), y, rows, partners) for y in (keys, origins))
        low, high = (keys, their_keys) if descending else (their_keys, keys)
        tie_first = pointwise("and", pointwise("not", _less(high, low)), their_origins < origins)
        swap = pointwise("eq", pointwise("or", _less(low, high), tie_first), places < partners)
        merged = pointwise("eq", distance, 1)
        run = where(merged, 2 * run, run)
        distance = where(merged, run, pointwise("shr", distance, 1))
        return [
            run < length,
            run,
            distance,
            where(swap, their_keys, keys),
            where(swap, their_origins, origins),
        ]

    one = builder.constant(1, DType.I64)
    *_, origins = while_loop(exchange, [builder.constant(True), one, one, x, places])
    return origins


def _less(a: Tensor, b: Tensor) -> Tensor:
    """Compares with NaN as the greatest value."""
    return pointwise("or", a < b, pointwise("and", pointwise("eq", a, a), _is_nan(b)))


def _is_nan(x: Tensor) -> Tensor:
    return pointwise("not", pointwise("eq", x, x))
