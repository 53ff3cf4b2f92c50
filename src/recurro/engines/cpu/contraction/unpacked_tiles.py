"""Writes the products of one register tile whose weights are read where they lie."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from recurro.engines.cpu.contraction.tiles import PART, looked_up
from recurro.engines.cpu.contraction.unpacked import Unpacked
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.kernel.scalars import ScalarEmitter
from recurro.engines.cpu.llvm.indexes import lesser
from recurro.engines.cpu.llvm.shuffles import lane_totals
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product
from recurro.lower.offsets import nominal, step_along
from recurro.lower.scalar import Choose, Convert, Load, Scalar, extent, walk

#: No processor's own prefetcher follows long strides across pages, so lines are asked for this far ahead.
_STEPS_AHEAD = 48
#: More streams than this, a power of two apart, push each other out of L1.
_MOST_UNITS = 4


class UnpackedProduct:
    """Adds one product to the sums of a tile. `vectors` are the tile's vectors of units in its first row."""

    def __init__(
        self,
        frame: Frame,
        term: Product,
        way: Unpacked,
        rows: Sequence[Point],
        vectors: Sequence[Point],
        unit: Symbol,
    ) -> None:
        self._frame, self._code, self._scalars = frame, frame.code, ScalarEmitter(frame)
        self._term, self._way, self._unit, self._lanes = term, way, unit, vectors[0].lanes
        #: The steps of the depth that one instruction takes in each lane.
        self._span = 2 if way.pairs else 1
        self._operand, self._rows = looked_up(frame, term, rows)
        (self._load,) = (x for x in walk([way.form]) if isinstance(x, Load))
        firsts = (Point(x.indices).bind(dict.fromkeys(term.axes, 0)) for x in vectors)
        #: The address of the first weight of each column: a vector of units of one sum.
        self._columns = [self._start(weight, x) for x in firsts for weight in term.weights.values()]

    def added_to(self, sums: Sequence[LlvmValue]) -> list[LlvmValue]:
        """The sums are listed row by row, and wait on the stack meanwhile."""
        code, dtype, lanes = self._code, sums[0].dtype, self._lanes
        stack = code.stack(dtype, len(sums) * lanes)
        cells = [code.at(stack, n * lanes, dtype) for n in range(len(sums))]
        if self._way.along_depth:
            self._dots(stack, dtype)
            return [total + code.load(cell, dtype, lanes) for total, cell in zip(sums, cells, strict=True)]
        for total, cell in zip(sums, cells, strict=True):
            code.store(total, cell)
        self._lines(cells, dtype)
        return [code.load(cell, dtype, lanes) for cell in cells]

    def _lines(self, cells: Sequence[LlvmValue], dtype: DType) -> None:
        """Adds to the cells as a packed tile does, a part of the depth at a time."""
        code, lanes, (*outer, axis) = self._code, self._lanes, self._term.axes
        depth = nominal(extent(axis))
        with ExitStack() as loops:
            at = {x: loops.enter_context(code.loop(0, nominal(extent(x)))).index for x in outer}
            first = loops.enter_context(code.loop(0, depth, PART)).index
            zeros = [code.constant(0, dtype, lanes)] * len(cells)
            with code.loop(
                first, lesser(code, first + PART, depth), self._span, zeros, nonempty=True
            ) as each:
                each.values = self._line(at | {axis: each.index}, each.values)
            for x, cell in zip(each.values, cells, strict=True):
                code.store(code.load(cell, dtype, lanes) + x, cell)

    def _line(self, at: Mapping[Symbol, Index], sums: Sequence[LlvmValue]) -> list[LlvmValue]:
        """Adds the products with one line of the weights, or with a pair of lines."""
        code, way, axis = self._code, self._way, self._term.axes[-1]
        ahead = self._load.offset + _STEPS_AHEAD * step_along(self._load.offset, axis)
        lines = [
            Point({**at, axis: at[axis] + n}).along(self._unit, 0, self._lanes) for n in range(self._span)
        ]
        for start, line in itertools.product(self._columns if way.prefetched else (), lines):
            code.prefetch(self._scalars.accesses.address(start, way.matrix.dtype, ahead, line))
        columns = [self._weights(start, [line.bind({}) for line in lines]) for start in self._columns]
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
        table = code.stack(DType.I64, count, 8)
        for n, start in enumerate(self._columns):
            code.store(start, code.at(table, n, DType.I64))
        with code.loop(0, count) as column, code.loop(0, lanes, width) as units:
            start = code.load(code.at(table, column.index, DType.I64), None)
            totals = lane_totals(self._partial_dots(start, units.index, width, dtype))
            for n in range(height):
                which, lane = divmod(n * width, lanes)
                part = code.shuffle(totals[which], totals[which], range(lane, lane + width))
                code.store(
                    part, code.at(stack, column.index * lanes + units.index + n * count * lanes, dtype)
                )

    def _partial_dots(self, start: LlvmValue, first: Index, width: int, dtype: DType) -> list[LlvmValue]:
        """For each row and each of `width` units from `first`, a vector whose lanes add up to the sum."""
        code, lanes, (axis,), matrix = self._code, self._lanes, self._term.axes, self._way.matrix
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
                    self._scalars.values(self._operand, rows), self._weights(start, units), sums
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

    def _weights(self, start: LlvmValue, points: Sequence[Point]) -> list[LlvmValue]:
        self._frame.bind(self._way.matrix, start)
        return self._scalars.values(self._way.form, points)

    def _start(self, weight: Scalar, point: Point) -> LlvmValue:
        if isinstance(weight, Convert):
            return self._start(weight.operand, point)
        if isinstance(weight, Load):
            return self._address(weight, point)
        assert isinstance(weight, Choose)
        inside, outside = (self._start(side, point) for side in (weight.inside, weight.outside))
        holds = self._scalars.accesses.all_nonnegative(weight.conditions, point)
        return self._code.select(
            holds if isinstance(holds, LlvmValue) else self._code.flag(holds), inside, outside
        )
