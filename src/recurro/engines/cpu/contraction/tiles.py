"""Writes the innermost loops of a contraction: the products of one register tile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from recurro.engines.cpu.contraction.multipliers import Magnitudes, Multiplier
from recurro.engines.cpu.contraction.waiting import WaitingSums
from recurro.engines.cpu.kernel.accesses import Accesses
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.kernel.scalars import ScalarEmitter
from recurro.engines.cpu.llvm.indexes import lesser
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.ir.dims import (
    Dim,
    Symbol,
    bounds,
    ceil_divide,
    power_of_two,
    provably_nonnegative,
    stride_of,
    symbols_of,
)
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Product, Store
from recurro.lower.offsets import nominal, points, step_along
from recurro.lower.scalar import Buffer, Let, Load, extent, new_axis, walk
from recurro.lower.views import number
from recurro.runtime.abi import LINE

#: A pass of the innermost loop has about this many multiply-adds, and at least two steps.
_UNROLLED = 32
#: Rounding error grows with the length of a running sum, so a sum of more steps than `_LONGEST` is made of
#: parts, each started from zero, of about `PART` steps.
_LONGEST, PART = 640, 256
_PAGE = 4096

#: For each row of a tile, the pointer that its operands are found from, and its point.
_Operands: TypeAlias = Sequence[tuple[LlvmValue, Point]]
#: Adds the steps from a start to a stop to the sums.
_Span: TypeAlias = Callable[[Index, Index, list[LlvmValue]], list[LlvmValue]]


@dataclass(frozen=True)
class WeightReader:
    """Where and how a tile reads its weights: from one panel, or from a strip for each of its columns.

    As it goes it prefetches from each of `ahead`: in all, one `share` as many bytes as it reads.
    """

    weights: Sequence[LlvmValue]
    multiplier: Multiplier
    ahead: Sequence[LlvmValue] = ()
    share: int = 1
    #: Where `expand_rows` has put the tile's operands, if the multiplier needs that.
    expanded: LlvmValue | None = None
    #: The bytes from one step's weights to the next's, if they do not lie end to end.
    pitch: int | None = None
    #: Writes more work into each pass of the innermost loop, given its first step and how many it has.
    beside: Callable[[Index, int], None] = lambda first, count: None


def zeros_for(frame: Frame, term: Product) -> Buffer | None:
    """What a row reads in place of its operand where that lies in the padding."""
    if not term.valid:
        return None
    assert isinstance(term.operand, Load)
    depth, dtype = term.axes[-1], term.operand.buffer.dtype
    element = new_axis("element", _stride(term.operand, depth) * depth.high + 1)
    store = Store(Buffer(dtype, extent(element)), element.dim, number(0, dtype))
    return frame.packed(Map((element,), (store,)))


def expand_rows(
    frame: Frame, term: Product, multiplier: Magnitudes, rows: Sequence[Point], into: LlvmValue, lanes: int
) -> None:
    """Puts the operands of a tile's rows in the form that the multiplier reads."""
    operand, rows = looked_up(frame, term, rows)
    for n, row in enumerate(rows):
        first = row.bind({term.axes[-1]: 0})
        source = Accesses(frame).address(frame.pointer(operand.buffer), DType.I8, operand.offset, first)
        multiplier.expand(source, frame.code.at(into, n * multiplier.row_bytes), lanes)


def looked_up(frame: Frame, term: Product, rows: Sequence[Point]) -> tuple[Load, Sequence[Point]]:
    """The operand's load, and the rows with its indices bound. A recurrence that sorts rows needs those."""
    operand = term.operand
    while isinstance(operand, Let):
        found = ScalarEmitter(frame).values(operand.index, rows)
        rows = [row.bind({operand.symbol: index}) for row, index in zip(rows, found, strict=True)]
        operand = operand.body
    assert isinstance(operand, Load)
    return operand, rows


def operand_load(term: Product) -> Load:
    (load,) = [x for x in walk([term.operand]) if isinstance(x, Load)][-1:]
    return load


def _stride(operand: Load, last_axis: Symbol) -> Dim:
    stride = stride_of(operand.offset, last_axis)
    assert stride is not None
    return stride


def _lies_in_panels(term: Product, operand: Load) -> bool:
    """Whether each row of the operand is in short runs, with those of the other rows between them.

    The processor's own prefetcher does not foresee such reads.
    """
    *taps, axis = term.axes
    others = symbols_of(operand.offset).difference(term.axes)
    return (
        bool(taps)
        and not term.valid
        and stride_of(operand.offset, axis) == 1
        and step_along(operand.offset, taps[-1]) * operand.buffer.dtype.itemsize >= _PAGE
        and any(stride_of(operand.offset, row) == extent(axis) for row in others)
    )


def _parted_axis(axes: Sequence[Symbol], chains: int) -> Symbol | None:
    """The axis along which a long sum is cut: the innermost that, with those inside it, is long enough."""
    if bounds(points(axes))[1] <= _LONGEST * chains:
        return None
    long = (axis for n, axis in reversed(list(enumerate(axes))) if bounds(points(axes[n:]))[1] > 2 * PART)
    return next(long)


class TileProduct:
    """Adds one product to the sums of a tile, which are listed row by row in the order of the panel.

    Successive steps go to `chains` copies of the sums in turn.
    """

    def __init__(
        self,
        frame: Frame,
        term: Product,
        rows: Sequence[Point],
        stream: WeightReader,
        sums: Sequence[LlvmValue],
        chains: int,
        zeros: Buffer | None,
    ) -> None:
        self._frame, self._code, self._accesses = frame, frame.code, Accesses(frame)
        self._term, self._stream, self._chains, self._zeros = term, stream, chains, zeros
        self._operand, self._rows = looked_up(frame, term, rows)
        self._dtype, self._lanes, self._count = sums[0].dtype, sums[0].lanes, len(sums)
        self._multiplier = multiplier = stream.multiplier
        #: The bytes that one step reads for a vector, and from one panel or strip.
        self._column = self._lanes * multiplier.depth * multiplier.weights.itemsize
        self._line = self._count // len(rows) // len(stream.weights) * self._column
        sums = list(map(multiplier.opened, sums))
        self._sums = [
            *sums,
            *[self._code.constant(0, self._dtype, sums[0].lanes)] * (len(sums) * (chains - 1)),
        ]
        self._done, self._lies_in_panels = 0, _lies_in_panels(term, self._operand)
        self._parted = _parted_axis(term.axes, chains) if self._dtype.is_float else None

    def finish(self, companion: "TileProduct | None" = None) -> list[LlvmValue]:
        """The sums. Most of a `companion`, whose weights are in a nearer cache, is done in the same loop.

        With one, both products have a single axis of fixed extent.
        """
        if companion is not None:
            self._alongside(companion)
        totals = self._taps(self._term.axes, self._rows, self._stream, self._sums)
        while len(totals) > self._count:
            half = len(totals) // 2
            totals = [a + b for a, b in zip(totals[:half], totals[half:], strict=True)]
        return list(map(self._multiplier.closed, totals))

    def piece(self, first: Index, count: Index) -> list[LlvmValue]:
        """The sums over a short span of the first axis. The stream starts where that does."""
        code, operand, rows, (axis, *inner) = self._code, self._operand, self._rows, self._term.axes
        self._parted = None
        if inner:
            steps = self._accesses.index(points(inner), rows[0])
            with code.loop(0, count, 1, self._sums, nonempty=True) as tap:
                at_tap = [row.bind({axis: first + tap.index}) for row in rows]
                stream = self._advanced(self._stream, tap.index * steps)
                tap.values = self._taps(inner, at_tap, stream, tap.values)
            return tap.values
        skipped = first * self._accesses.index(_stride(operand, axis), rows[0])
        operands = [(code.at(x, skipped, operand.buffer.dtype), row) for x, row in self._operands(rows)]
        return self._depth(count, operands, self._stream, self._sums)

    def _alongside(self, other: "TileProduct") -> None:
        ours, theirs = (extent(x._term.axes[0]) for x in (self, other))
        assert isinstance(ours, int) and isinstance(theirs, int)
        passes = max(1, min(ours // (2 * self._chains), theirs // other._chains))
        counts = {self: ours // passes, other: theirs // passes}
        order = sorted(
            ((n / count, n, x) for x, count in counts.items() for n in range(count)), key=lambda step: step[0]
        )
        with self._code.loop(0, passes, 1, [*self._sums, *other._sums]) as each:
            sums = {self: each.values[: len(self._sums)], other: each.values[len(self._sums) :]}
            for _, n, x in order:
                x._step(each.index * counts[x] + n, n, x._operands(x._rows), x._stream.weights, sums[x])
            each.values = [*sums[self], *sums[other]]
        self._sums, other._sums = each.values[: len(self._sums)], each.values[len(self._sums) :]
        for x, count in counts.items():
            x._done = passes * count

    def _taps(
        self, axes: Sequence[Symbol], rows: Sequence[Point], stream: WeightReader, sums: list[LlvmValue]
    ) -> list[LlvmValue]:
        code, (axis, *inner) = self._code, axes
        count = self._accesses.index(extent(axis), rows[0])
        if not inner:
            operands = self._operands(rows)
            if self._multiplier.depth == 1:
                return self._depth(count, operands, stream, sums)
            assert isinstance(count, int)
            return self._grouped_depth(count, operands, stream, sums)
        lines = points(inner[:-1]) * ceil_divide(extent(inner[-1]), self._multiplier.depth)
        steps = self._accesses.index(lines, rows[0])

        def span(start: Index, stop: Index, sums: list[LlvmValue]) -> list[LlvmValue]:
            with code.loop(start, stop, 1, sums, provably_nonnegative(axis.high)) as tap:
                at_tap = [row.bind({axis: tap.index}) for row in rows]
                tap.values = self._taps(inner, at_tap, self._advanced(stream, tap.index * steps), tap.values)
            return tap.values

        return self._in_parts(axis, 0, count, max(1, PART // nominal(points(inner))), span, sums)

    def _in_parts(
        self, axis: Symbol, start: Index, stop: Index, length: int, span: _Span, sums: list[LlvmValue]
    ) -> list[LlvmValue]:
        """The totals wait on the stack, where they take no register from the parts."""
        code, dtype, lanes = self._code, self._dtype, sums[0].lanes
        if axis is not self._parted:
            return span(start, stop, sums)
        totals = WaitingSums.holding(sums)
        with code.loop(start, stop, length) as part:
            zeros = [code.constant(0, dtype, lanes)] * len(sums)
            totals.add(span(part.index, lesser(code, part.index + length, stop), zeros))
        return totals.taken()

    def _grouped_depth(
        self, count: int, operands: _Operands, stream: WeightReader, sums: list[LlvmValue]
    ) -> list[LlvmValue]:
        """Each step takes several of `count` elements. A last step that would pass the end moves back."""
        multiplier, columns = self._multiplier, self._count // len(operands)
        if isinstance(multiplier, Magnitudes):
            lacks = [multiplier.shortfall(row) for row, _ in operands]
            sums = [total + lacks[n // columns] for n, total in enumerate(sums)]
            return self._depth(-(-count // multiplier.depth), operands, stream, sums)
        steps, rest = divmod(count, multiplier.depth)
        sums = self._depth(steps, operands, stream, list(sums))
        if rest:
            self._step(steps, steps, operands, stream.weights, sums, back=multiplier.depth - rest)
        return sums

    def _depth(
        self, size: Index, operands: _Operands, stream: WeightReader, sums: list[LlvmValue]
    ) -> list[LlvmValue]:
        code, first = self._code, self._done
        unroll = min(8, max(2, self._chains, power_of_two(_UNROLLED // self._count)))
        end = size - (size - first) % unroll if isinstance(size, int) else size & -unroll

        def span(start: Index, stop: Index, sums: list[LlvmValue]) -> list[LlvmValue]:
            with code.loop(start, stop, unroll, sums) as each:
                for ahead in self._advanced(stream, each.index).ahead:
                    for offset in range(0, self._prefetched(unroll), LINE):
                        code.prefetch(code.at(ahead, offset))
                stream.beside(each.index * self._multiplier.depth, unroll * self._multiplier.depth)
                if self._lies_in_panels:
                    self._prefetch_rows(operands, each.index, unroll)
                for n in range(unroll):
                    self._step(each.index + n, n, operands, stream.weights, each.values)
            return each.values

        if isinstance(end, LlvmValue) or end > first:
            sums = self._in_parts(self._term.axes[-1], first, end, PART * self._chains, span, sums)
        if isinstance(size, int) and isinstance(end, int):
            for k in range(end, size):
                self._step(k, k, operands, stream.weights, sums)
            return sums
        with code.loop(end, size, 1, sums) as each:
            self._step(each.index, 0, operands, stream.weights, each.values)
        return each.values

    def _prefetch_rows(self, operands: _Operands, k: Index, steps: int) -> None:
        """Asks for as much of the next tile's operands as these steps read of this one's."""
        code, size, run = (
            self._code,
            self._operand.buffer.dtype.itemsize,
            nominal(extent(self._term.axes[-1])),
        )
        pace = len(operands) * self._multiplier.depth * size
        following = code.at(self._element(operands[0], 0), k * pace + len(operands) * run * size)
        for offset in range(0, steps * pace, LINE):
            code.prefetch(code.at(following, offset))

    def _step(
        self,
        k: Index,
        turn: int,
        operands: _Operands,
        panels: Sequence[LlvmValue],
        sums: list[LlvmValue],
        back: int = 0,
    ) -> None:
        """Adds a column of operands times line `k` of the panel. The shorter one stays in registers."""
        code, multiplier, axis = self._code, self._multiplier, self._term.axes[-1]
        at = Point().bind({axis: k})
        down = axis.dim * (self._stream.pitch or self._line)
        lines = [self._accesses.address(panel, DType.U8, down, at) for panel in panels]
        columns = self._count // len(operands)
        left: dict[int, tuple[LlvmValue, ...]] = {}
        right: dict[int, LlvmValue] = {}
        pairs = [(row, column) for row in range(len(operands)) for column in range(columns)]
        by_column = len(operands) < columns and not multiplier.reloads
        for row, column in sorted(pairs, key=lambda pair: pair[::-1]) if by_column else pairs:
            if row not in left:
                left[row] = multiplier.left(self._element(operands[row], k, back), self._lanes)
                left[row] = multiplier.without_first(left[row], back) if back else left[row]
            if column not in right or multiplier.reloads:
                line, offset = divmod(column * self._column, self._line)
                right[column] = multiplier.right(code.at(lines[line], offset), self._lanes)
            n = turn % self._chains * self._count + row * columns + column
            sums[n] = multiplier.add(left[row], right[column], sums[n])

    def _element(self, operand: tuple[LlvmValue, Point], k: Index, back: int = 0) -> LlvmValue:
        """The address of the first element that step `k` takes in a row."""
        (pointer, point), axis, offset = operand, self._term.axes[-1], self._operand.offset
        offset = (
            axis.dim * _stride(self._operand, axis)
            if self._zeros or self._stream.expanded is not None
            else offset
        )
        offset += axis.dim * (self._multiplier.depth - 1) - back
        return self._accesses.address(pointer, self._operand.buffer.dtype, offset, point.bind({axis: k}))

    def _operands(self, rows: Sequence[Point]) -> _Operands:
        """In the padding, a row's pointer is to zeros."""
        code, buffer = self._code, self._operand.buffer
        if isinstance(self._multiplier, Magnitudes):
            assert self._stream.expanded is not None
            size = self._multiplier.row_bytes
            return [(code.at(self._stream.expanded, n * size), row) for n, row in enumerate(rows)]
        if self._zeros is None:
            return [(self._frame.pointer(buffer), row) for row in rows]
        found = []
        for row in (row.bind({self._term.axes[-1]: 0}) for row in rows):
            signs = code.constant(0)
            for condition in self._term.valid:
                signs = signs | self._accesses.index(condition, row)
            inside = self._accesses.address(
                self._frame.pointer(buffer), buffer.dtype, self._operand.offset, row
            )
            found.append((code.select(signs >= 0, inside, self._frame.pointer(self._zeros)), row))
        return found

    def _advanced(self, stream: WeightReader, steps: Index) -> WeightReader:
        ahead = [self._code.at(x, steps * self._prefetched(1)) for x in stream.ahead]
        weights = [self._code.at(x, steps * self._line) for x in stream.weights]
        return replace(stream, weights=weights, ahead=ahead)

    def _prefetched(self, steps: int) -> int:
        """The bytes that so many steps prefetch from each place."""
        stream = self._stream
        return steps * self._line * len(stream.weights) // (len(stream.ahead) * stream.share)
