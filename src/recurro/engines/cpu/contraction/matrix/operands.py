"""Copies the operand of a product into squares that the matrix unit can load."""

from __future__ import annotations

from dataclasses import replace

from recurro.engines.cpu.contraction.matrix.products import MatrixProduct
from recurro.engines.cpu.contraction.matrix.splitting import terms_of
from recurro.engines.cpu.contraction.matrix.squares import Squares
from recurro.engines.cpu.contraction.matrix.tiling import MatrixTiling
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.map_schedule import schedule_map
from recurro.engines.cpu.kernel.maps import write_map
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.llvm.writer import Index
from recurro.engines.cpu.machine.instruction_sets import ROW_BYTES
from recurro.ir.dims import Dim, Symbol, bounds
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Map, Product, Store
from recurro.lower.offsets import flat, is_multiple, locate, points
from recurro.lower.rewrite.axes import without_divisions
from recurro.lower.scalar import Buffer, Rewriter, Scalar, choose, extent, moving, new_axis, position
from recurro.lower.views import number


class Depth:
    """The summed axes of a product, laid end to end as its panels have them."""

    def __init__(self, term: Product, product: MatrixProduct, side: int) -> None:
        *self.taps, self.last = term.axes
        self.run, self.squares = product.run(term), product.squares(term)
        self.elements = points(self.taps) * self.run
        self.square = side * product.instruction.depth
        self.is_even = is_multiple(self.elements, self.square)


class StagedOperand:
    """A thread's copy of the operand, for a block of up to so many `rows`.

    It has zeros for the padding, and wherever the weights are met twice or not at all. The rows after the
    block's last hold anything.
    """

    def __init__(self, frame: Frame, kernel: Contraction, tiling: MatrixTiling, n: int, rows: int) -> None:
        self._frame, self._kernel, self._side = frame, kernel, tiling.lanes
        self._term, self._product = kernel.products[n], tiling.products[n]
        self.depth = Depth(self._term, self._product, tiling.lanes)
        lines, dtype = bounds(self.depth.squares)[1], self._product.instruction.operand
        # An odd number of lines spreads the rows over all the sets of the cache.
        pitch = (lines * self._product.operand_terms | 1) * ROW_BYTES
        self._term_bytes = lines * ROW_BYTES
        self._squares = Squares(frame.own(rows * pitch), pitch, ROW_BYTES, self._term_bytes)
        self._buffer = Buffer(dtype, rows * pitch // dtype.itemsize)
        self._first, self._count = Symbol("first_staged", 0), Symbol("staged_rows", 1, rows, rows)
        frame.bind(self._buffer, self._squares.start)

    def strip(self, first_row: Index) -> Squares:
        """The squares of some rows, which are counted within the block."""
        return self._squares.moved(first_row * self._squares.pitch)

    def copy(self, place: Point, first_row: Index, count: Index) -> None:
        frame, code, depth, last = self._frame, self._frame.code, self.depth, self.depth.last
        members = {axis: Symbol(f"staged_{axis.name}", 0, axis.high) for axis in place.indices}
        for symbol, value in zip(members.values(), place.indices.values(), strict=True):
            frame.bind(symbol, value)
        frame.bind(self._first, first_row)
        frame.bind(self._count, count)
        if not depth.is_even:
            with code.loop(0, count) as each:
                ending = self.strip(each.index).after(frame.index(depth.squares - 1))
                for term in range(self._product.operand_terms):
                    code.store(
                        code.constant(0, DType.U32, self._side), ending.moved(term * ending.term).start
                    )
        first = 0 if isinstance(first_row, int) and first_row == 0 else self._first.dim
        row = new_axis("staged_row", count if isinstance(count, int) else self._count.dim)
        there = {axis: x.dim for axis, x in members.items()} | locate(
            first + position(row), self._kernel.rows
        )
        operand = Rewriter(there)(
            choose(self._term.valid, self._term.operand, number(0, self._term.operand.dtype))
        )
        step = self._product.layout.depth
        if is_multiple(extent(last), step):
            self._write(row, last, last.dim, operand)
            return
        # The last step has moved back, as it has in the weights.
        whole, place_in_step = new_axis("whole", depth.run - step), new_axis("place", step)
        if extent(whole) != 0:
            self._write(row, whole, whole.dim, Rewriter({last: whole.dim})(operand))
        k = extent(last) - step + place_in_step.dim
        moved = choose([k - extent(whole)], Rewriter({last: k})(operand), number(0, operand.dtype))
        self._write(row, place_in_step, extent(whole) + place_in_step.dim, moved)

    def _write(self, row: Symbol, along: Symbol, place: Dim, value: Scalar) -> None:
        product, depth, size = self._product, self.depth, self._buffer.dtype.itemsize
        offset = position(row) * (self._squares.pitch // size) + flat(depth.taps) * depth.run + place
        terms = terms_of(value, product.operand_terms) if product.is_split else [value]
        stores = (Store(self._buffer, offset + n * self._term_bytes // size, x) for n, x in enumerate(terms))
        copying = without_divisions(Map((*moving(row, *depth.taps), along), tuple(stores)))
        write_map(self._frame, replace(schedule_map(copying, self._frame.target), shared=None))
