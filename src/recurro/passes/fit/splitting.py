"""Splits a `ChunkScan` into more items, along axes that its body keeps apart."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from recurro.ir.dims import Dim, ceil_divide, product
from recurro.ir.graph import IRGraph, Value
from recurro.ops import primitives as p
from recurro.ops.array import transpose
from recurro.ops.builder import Tensor, broadcast_to, reshape
from recurro.passes.fit.axes import Axis, Cuts, axes_through, one_piece, piece_shape
from recurro.passes.rules.rounding import likely_size

#: Matrix units are filled by multiples of so many rows, and of so many columns.
_ROWS, _COLUMNS = 64, 16
#: The widest copies move so many columns. Those of a piece are to be as wide as those of the whole.
_ALIGNMENT = 8


def ways_to_split(op: p.ChunkScan, body: IRGraph) -> Iterator[Cuts]:
    """First none, and then ever more pieces, each time with less for a piece to compute."""
    yield []
    steps = [*op.split(body.inputs)[1], *op.split_results(body.outputs)[1]]
    apart = (axis for axis, mixed in axes_through(body, op.carries) if not mixed)
    axes = [axis for axis in apart if all(axis.get(x) != 0 for x in steps)]

    def counts(axis: Axis) -> list[int]:
        """For each number of squares that a piece could fill, the fewest pieces."""
        value, place = next(iter(axis.items()))
        is_row = any(axis.get(x, len(x.shape)) < len(x.shape) - 1 for x in body.inputs[: op.carries])
        if not isinstance(size := value.shape[place], int):
            return [1]
        least, step = (_ROWS, _ROWS) if is_row else (_COLUMNS, math.gcd(size, _ALIGNMENT))
        pieces = [size, *(n for n in range(step, size, step) if n >= least and size % n == 0)]
        return [size // n for n in {ceil_divide(n, least): n for n in sorted(pieces)}.values()]

    ways = (list(zip(axes, each, strict=True)) for each in itertools.product(*map(counts, axes)))
    works = [(pieces_of(cuts), _elements(body, cuts), cuts) for cuts in ways]
    (_, least_work, _), *others = sorted(works, key=lambda x: x[:2])
    for _, alike in itertools.groupby(others, key=lambda x: x[0]):
        _, work, cuts = next(alike)
        if work < least_work:
            least_work = work
            yield [(axis, count) for axis, count in cuts if count > 1]


def _elements(body: IRGraph, cuts: Cuts) -> int:
    return sum(likely_size(product(piece_shape(x, cuts))) for x in body.values())


def pieces_of(cuts: Cuts) -> int:
    return math.prod(count for _, count in cuts)


def split(op: p.ChunkScan, body: IRGraph, operands: Sequence[Tensor], cuts: Cuts) -> list[Tensor]:
    """Its results, from one whose last axes of items are the pieces of `cuts`."""
    counts = [count for _, count in cuts]
    sequences, yields = (range(op.carries, op.carries + n) for n in (op.sequences, op.yields))
    given = [
        _Pieces(op, value, cuts, is_carry=n < op.carries, has_steps=n in sequences).of(x)
        for n, (value, x) in enumerate(zip(body.inputs, operands, strict=True))
    ]
    results = operands[0].builder.emit_many(
        replace(op, items=(*op.items, *counts)), given, [one_piece(body, cuts)]
    )
    return [
        _Pieces(op, value, cuts, is_carry=n < op.carries, has_steps=n in yields).joined(y)
        for n, (value, y) in enumerate(zip(body.outputs, results, strict=True))
    ]


class _Pieces:
    """Converts an operand or a result between [*lead, *whole] and [*lead, *pieces, *piece].

    Along an axis that its value in the body lacks, all pieces are alike.
    """

    def __init__(self, op: p.ChunkScan, value: Value, cuts: Cuts, *, is_carry: bool, has_steps: bool) -> None:
        lead = (*(() if is_carry else (op.steps if has_steps else op.chunks,)), *op.items)
        piece = piece_shape(value, cuts)[has_steps:]
        self._whole = (*lead, *value.shape[has_steps:])
        self._all = (*lead, *(count for _, count in cuts), *piece)
        self._distinct: list[Dim] = [*lead, *(count if value in axis else 1 for axis, count in cuts), *piece]
        cut = (axis.get(value, has_steps) - has_steps for axis, _ in cuts)
        places = [*(-1 for _ in lead), *cut, *range(len(piece))]
        #: The order of axes that puts the pieces of each axis just before it.
        self._order = sorted(range(len(places)), key=places.__getitem__)

    def of(self, x: Tensor) -> Tensor:
        x = reshape(x, [self._distinct[n] for n in self._order])
        return broadcast_to(transpose(x, map(self._order.index, range(x.rank))), self._all)

    def joined(self, y: Tensor) -> Tensor:
        if (shape := tuple(self._distinct)) != y.shape:
            y = y.builder.emit(p.Slice((0,) * y.rank, shape, (1,) * y.rank), y)
        return reshape(transpose(y, self._order), self._whole)
