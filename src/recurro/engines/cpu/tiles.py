"""Writes the innermost loops of a contraction: the products of one register tile."""

from collections.abc import Sequence

from recurro.engines.cpu.accesses import Accesses
from recurro.engines.cpu.conversions import convert, stored_as, widen
from recurro.engines.cpu.frame import Frame
from recurro.engines.cpu.points import Point
from recurro.engines.cpu.scalars import ScalarEmitter
from recurro.engines.cpu.writer import Index, Value
from recurro.ir.dims import Symbol, provably_nonnegative, stride_of
from recurro.lower.kernels import Map, Product, Store
from recurro.lower.offsets import points
from recurro.lower.scalar import Buffer, Let, Load, extent, new_axis
from recurro.lower.views import number

#: A pass of the innermost loop has about this many multiply-adds.
_UNROLLED = 32


def zeros_for(frame: Frame, term: Product) -> Buffer | None:
    """What a row reads in place of its operand where that lies in the padding."""
    if not term.valid:
        return None
    assert isinstance(term.operand, Load)
    depth, dtype = term.axes[-1], term.operand.buffer.dtype
    element = new_axis("element", (stride_of(term.operand.offset, depth) or 0) * depth.high + 1)
    return frame.packed(
        Map((element,), (Store(Buffer(dtype, extent(element)), element.dim, number(0, dtype)),))
    )


class ProductWriter:
    """Adds one product to the sums of a tile, which are listed row by row in the order of the panel."""

    def __init__(self, frame: Frame, term: Product, zeros: Buffer | None, chains: int) -> None:
        self._frame, self._code, self._accesses = frame, frame.code, Accesses(frame)
        self._term, self._zeros, self._chains = term, zeros, chains
        #: An operand's row may be looked up, as it is when a recurrence has put its rows in order.
        self._lookups: list[Let] = []
        operand = term.operand
        while isinstance(operand, Let):
            self._lookups.append(operand)
            operand = operand.body
        assert isinstance(operand, Load)
        self._operand = operand

    def add(self, rows: Sequence[Point], panel: Value, sums: list[Value]) -> list[Value]:
        for let in self._lookups:
            found = ScalarEmitter(self._frame).values(let.index, rows)
            rows = [row.bind({let.symbol: index}) for row, index in zip(rows, found, strict=True)]
        extra = [self._code.constant(0, x.dtype, x.lanes) for x in sums] * (self._chains - 1)
        totals = self._taps(self._term.axes, rows, panel, [*sums, *extra])
        while len(totals) > len(sums):
            half = len(totals) // 2
            totals = [a + b for a, b in zip(totals[:half], totals[half:], strict=True)]
        return totals

    def _taps(
        self, axes: Sequence[Symbol], rows: Sequence[Point], panel: Value, sums: list[Value]
    ) -> list[Value]:
        axis, *inner = axes
        if not inner:
            return self._depth(axis, rows, panel, sums)
        code, count = self._code, self._accesses.index(extent(axis), rows[0])
        stride = self._accesses.index(points(inner), rows[0]) * self._columns(rows, sums) * sums[0].lanes
        with code.loop(0, count, 1, sums, provably_nonnegative(axis.high)) as tap:
            weights = code.at(panel, tap.index * stride, sums[0].dtype)
            tap.values = self._taps(inner, [row.bind({axis: tap.index}) for row in rows], weights, tap.values)
        return tap.values

    def _depth(self, axis: Symbol, rows: Sequence[Point], panel: Value, sums: list[Value]) -> list[Value]:
        code, size = self._code, self._accesses.index(extent(axis), rows[0])
        starts = [self._start(row.bind({axis: 0})) for row in rows] if self._zeros else None
        unroll = max(self._chains, 1 << max(_UNROLLED * self._chains // len(sums) - 1, 0).bit_length())
        unroll = min(unroll, 8)
        whole = size - size % unroll if isinstance(size, int) else size & -unroll
        each_chain = len(sums) // self._chains

        def steps(first: Index, count: int, totals: list[Value]) -> list[Value]:
            totals = list(totals)
            for n in range(count):
                chain = slice(n % self._chains * each_chain, (n % self._chains + 1) * each_chain)
                totals[chain] = self._step(axis, first + n, rows, starts, panel, totals[chain])
            return totals

        if whole != 0:
            with code.loop(0, whole, unroll, sums) as each:
                each.values = steps(each.index, unroll, each.values)
            sums = each.values
        if isinstance(size, int):
            return steps(whole, size % unroll, sums)
        with code.loop(whole, size, 1, sums) as each:
            each.values = steps(each.index, 1, each.values)
        return each.values

    def _step(
        self,
        axis: Symbol,
        k: Index,
        rows: Sequence[Point],
        starts: Sequence[Value] | None,
        panel: Value,
        sums: list[Value],
    ) -> list[Value]:
        """One column of operands times one row of the panel. The shorter of the two stays in registers."""
        code, dtype, lanes, columns = self._code, sums[0].dtype, sums[0].lanes, len(sums) // len(rows)
        stored, operands, weights = self._operand.buffer.dtype, dict[int, Value](), dict[int, Value]()
        line = self._accesses.address(panel, dtype, axis.dim * columns * lanes, Point().bind({axis: k}))
        pairs = [(row, column) for row in range(len(rows)) for column in range(columns)]
        for row, column in sorted(pairs, key=lambda pair: pair[::-1]) if len(rows) < columns else pairs:
            if row not in operands:
                pointer, offset = self._frame.pointer(self._operand.buffer), self._operand.offset
                if starts is not None:
                    pointer, offset = starts[row], axis.dim * (stride_of(offset, axis) or 0)
                raw = code.load(
                    self._accesses.address(pointer, stored, offset, rows[row].bind({axis: k})),
                    stored_as(stored),
                )
                operands[row] = code.splat(convert(widen(raw, stored), dtype), lanes)
            if column not in weights:
                weights[column] = code.load(code.at(line, column * lanes, dtype), dtype, lanes)
            sums[row * columns + column] = code.fma(
                operands[row], weights[column], sums[row * columns + column]
            )
        return sums

    def _start(self, row: Point) -> Value:
        """The address of a row's first operand, or of zeros."""
        assert self._zeros is not None
        code, buffer = self._code, self._operand.buffer
        signs = code.constant(0)
        for condition in self._term.valid:
            signs = signs | self._accesses.index(condition, row)
        inside = self._accesses.address(self._frame.pointer(buffer), buffer.dtype, self._operand.offset, row)
        return code.select(signs >= 0, inside, self._frame.pointer(self._zeros))

    def _columns(self, rows: Sequence[Point], sums: Sequence[Value]) -> int:
        return len(sums) // len(rows) // self._chains
