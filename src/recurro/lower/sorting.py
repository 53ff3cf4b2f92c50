"""Writes a sort as a loop of compare-and-exchange passes, so that engines need no kernel for it."""

from recurro.ir.dims import product
from recurro.ir.dtype import DType
from recurro.ir.graph import Graph, TensorType
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.array import iota, where
from recurro.ops.builder import Builder, Tensor, pointwise, reshape
from recurro.ops.control import while_loop


def sorting_network(operand: TensorType, descending: bool) -> Graph:
    """The graph of `Sort`: a bitonic network, in the form whose every comparator points the same way.

    A partner past the end then acts as an element greater than all, so any length works. Ties go by the
    original index, which makes the sort stable.
    """
    builder = Builder(Guards())
    x = builder.input(operand)
    length, shape = x.shape[-1], (product(x.shape[:-1]), x.shape[-1])
    rows = builder.emit(p.Broadcast(shape), reshape(iota(builder, shape[0]), (shape[0], 1)))
    places = builder.emit(p.Broadcast(shape), reshape(iota(builder, length), (1, length)))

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
    *_, origins = while_loop(exchange, [builder.constant(True), one, one, reshape(x, shape), places])
    return builder.finish([reshape(origins, x.shape)])


def _less(a: Tensor, b: Tensor) -> Tensor:
    """NaN is the greatest."""
    if a.dtype is DType.BOOL:
        return pointwise("and", pointwise("not", a), b)
    only_b_is_nan = pointwise("and", pointwise("eq", a, a), pointwise("not", pointwise("eq", b, b)))
    return pointwise("or", a < b, only_b_is_nan)
