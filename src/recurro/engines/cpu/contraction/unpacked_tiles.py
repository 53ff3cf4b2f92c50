"""Writes the products of one register tile whose weights are read where they lie."""

import itertools
from collections.abc import Mapping, Sequence

from recurro.engines.cpu.contraction.tiles import looked_up
from recurro.engines.cpu.contraction.waiting import WaitingSums
from recurro.engines.cpu.contraction.weights.matrices import address_of_weight, each_address
from recurro.engines.cpu.contraction.weights.unpacked import Unpacked
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.kernel.scalars import ScalarEmitter
from recurro.engines.cpu.llvm.shuffles import lane_totals
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product
from recurro.lower.offsets import nominal, step_along
from recurro.lower.scalar import Load, extent

#: More streams than this, a power of two apart, push each other out of L1.
_MOST_UNITS = 4


class UnpackedProduct:
    """Writes one product of a tile. `vectors` are the tile's vectors of units in its first row."""

    def __init__(
        self,
        frame: Frame,
        term: Product,
        way: Unpacked,
        rows: Sequence[Point],
        vectors: Sequence[Point],
    ) -> None:
        self._frame, self._code, self._scalars = frame, frame.code, ScalarEmitter(frame)
        self._term, self._way, self._unit, self._lanes = term, way, way.matrix.unit, vectors[0].lanes
        #: The steps of the depth that one instruction takes in each lane.
        self._span = 2 if way.pairs else 1
        self._operand, self._rows = looked_up(frame, term, rows)
        self._matrix, self._load = way.matrix, way.matrix.load
        firsts = (Point(x.indices).bind(dict.fromkeys(term.axes, 0)) for x in vectors)
        #: The address of the first weight of each column: a vector of units of one sum.
        self._columns = [
            address_of_weight(frame, weight, x) for x in firsts for weight in term.weights.values()
        ]

    def dots(self, dtype: DType) -> list[LlvmValue]:
        """The products with a matrix that lies along its depth, row by row."""
        found = WaitingSums.on_stack(self._code, dtype, self._lanes, len(self._rows) * len(self._columns))
        self._dots(found.start, dtype)
        return found.taken()

    def lines(self, dtype: DType, taps: Mapping[Symbol, Index], first: Index, end: Index) -> list[LlvmValue]:
        """The products with some lines of a matrix that lies along its units, row by row."""
        zeros = [self._code.constant(0, dtype, self._lanes)] * (len(self._rows) * len(self._columns))
        with self._code.loop(first, end, self._span, zeros, nonempty=True) as each:
            each.values = self._line({**taps, self._term.axes[-1]: each.index}, each.values)
        return each.values

    def _line(self, at: Mapping[Symbol, Index], sums: Sequence[LlvmValue]) -> list[LlvmValue]:
        """Adds the products with one line of the weights, or with a pair of lines."""
        code, way, axis = self._code, self._way, self._term.axes[-1]
        ahead = self._load.offset + way.lines * step_along(self._load.offset, axis)
        lines = [
            Point({**at, axis: at[axis] + n}).along(self._unit, 0, self._lanes) for n in range(self._span)
        ]
        for start, line in itertools.product(self._columns if way.prefetched else (), lines):
            code.prefetch(self._scalars.accesses.address(start, self._load.buffer.dtype, ahead, line))
        columns = [
            self._matrix.values(self._frame, start, [line.bind({}) for line in lines])
            for start in self._columns
        ]
        rows = [row.bind(at) for row in self._rows]
        if way.pairs is None:
            return self._multiplied(self._scalars.values(self._operand, rows), [x for (x,) in columns], sums)
        bits = [[code.reinterpret(x, DType.U32) for x in pair] for pair in columns]
        operands = [way.pairs.left(self._address(self._operand, row), self._lanes)[0] for row in rows]
        return self._multiplied(operands, [low >> 16 | high for low, high in bits], sums)

    def _dots(self, stack: LlvmValue, dtype: DType) -> None:
        """Stores the sums of each row with a few units at a time, whose vectors run along the depth."""
        code, lanes, height, count = self._code, self._lanes, len(self._rows), len(self._columns)
        width = min(lanes, _MOST_UNITS)
        while width > 1 and height * width + min(height, width) + 1 > self._frame.target.registers:
            width //= 2
        with each_address(self._columns) as (column, start), code.loop(0, lanes, width) as units:
            totals = lane_totals(self._partial_dots(start, units.index, width, dtype))
            for n in range(height):
                which, lane = divmod(n * width, lanes)
                part = code.shuffle(totals[which], totals[which], range(lane, lane + width))
                code.store(part, code.at(stack, column * lanes + units.index + n * count * lanes, dtype))

    def _partial_dots(self, start: LlvmValue, first: Index, width: int, dtype: DType) -> list[LlvmValue]:
        """For each row and each of `width` units from `first`, a vector whose lanes add up to the sum."""
        code, lanes, (axis,), matrix = self._code, self._lanes, self._term.axes, self._load.buffer
        depth, address = nominal(extent(axis)), self._scalars.accesses.address
        start = address(start, matrix.dtype, self._load.offset, Point({self._unit: first, axis: 0}))
        following = self._load.offset + width * step_along(self._load.offset, self._unit)

        def step(k: Index, sums: Sequence[LlvmValue]) -> list[LlvmValue]:
            units = [Point({self._unit: n}).along(axis, k, lanes) for n in range(width)]
            for unit in units if self._way.prefetched else ():
                code.prefetch(address(start, matrix.dtype, following, unit))
            rows = [x.along(axis, k, lanes) for x in self._rows]
            if self._way.pairs is None:
                return self._multiplied(
                    self._scalars.values(self._operand, rows),
                    self._matrix.values(self._frame, start, units),
                    sums,
                )
            self._frame.bind(matrix, start)
            operands, weights = (
                [code.load(self._address(load, x), DType.U32, lanes, aligned=False) for x in points]
                for load, points in ((self._operand, rows), (self._load, units))
            )
            return self._multiplied(operands, weights, sums)

        zeros, run = [code.constant(0, dtype, lanes)] * (len(self._rows) * width), lanes * self._span
        with code.loop(0, depth - run + 1, run, zeros) as each:
            each.values = step(each.index, each.values)
        if not (rest := depth % run):
            return each.values
        # The last vector steps back to stay within the row, and its first lanes are left out.
        repeated, last = code.first_lanes(lanes - rest // self._span, lanes), step(depth - run, each.values)
        return [code.select(repeated, old, new) for old, new in zip(each.values, last, strict=True)]

    def _multiplied(
        self, operands: Sequence[LlvmValue], weights: Sequence[LlvmValue], sums: Sequence[LlvmValue]
    ) -> list[LlvmValue]:
        pairs, terms = self._way.pairs, zip(itertools.product(operands, weights), sums, strict=True)
        return [
            pairs.add((x,), w, total) if pairs else self._code.fma(x, w, total) for (x, w), total in terms
        ]

    def _address(self, load: Load, point: Point) -> LlvmValue:
        return self._scalars.accesses.address(
            self._frame.pointer(load.buffer), load.buffer.dtype, load.offset, point
        )
