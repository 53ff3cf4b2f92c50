"""Copies the operand of a product into squares that the matrix unit can load."""

from __future__ import annotations

import math
from dataclasses import replace

from recurro.engines.cpu.contraction.matrix.products import MatrixProduct
from recurro.engines.cpu.contraction.matrix.splitting import terms_of
from recurro.engines.cpu.contraction.matrix.squares import Squares
from recurro.engines.cpu.contraction.matrix.tiling import MatrixTiling
from recurro.engines.cpu.contraction.tiles import operand_load
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.map_schedule import schedule_map
from recurro.engines.cpu.kernel.maps import write_map
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.llvm.indexes import quotient
from recurro.engines.cpu.llvm.writer import Index
from recurro.engines.cpu.machine.instruction_sets import ROW_BYTES
from recurro.ir.dims import Dim, Symbol, bounds, stride_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Map, Product, Store
from recurro.lower.offsets import flat, is_multiple, points, unravel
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
        self._frame, self._kernel, self._side, self._rows = frame, kernel, tiling.lanes, rows
        self._term, self._product = kernel.products[n], tiling.products[n]
        self.depth = Depth(self._term, self._product, tiling.lanes)
        lines, dtype = bounds(self.depth.squares)[1], self._product.instruction.operand
        # An odd number of lines spreads the rows over all the sets of the cache.
        pitch = (lines * self._product.operand_terms | 1) * ROW_BYTES
        self._term_bytes = lines * ROW_BYTES
        self._squares = Squares(frame.own(rows * pitch), pitch, ROW_BYTES, self._term_bytes)
        self._buffer = Buffer(dtype, rows * pitch // dtype.itemsize)
        frame.bind(self._buffer, self._squares.start)

    def strip(self, first_row: Index) -> Squares:
        """The squares of some rows, which are counted within the block."""
        return self._squares.moved(first_row * self._squares.pitch)

    def copy(self, place: Point, first_row: Index, count: Index) -> None:
        """Copies so many rows of the member of the batch at `place`."""
        frame, depth, last, term = self._frame, self.depth, self.depth.last, self._term
        if not depth.is_even:
            self._clear_endings(count)
        rows, there = self._bound_rows(first_row, count)
        for axis, value in place.indices.items():
            frame.bind(member := Symbol(f"staged_{axis.name}", 0, axis.high), value)
            there[axis] = member.dim
        zero, step = number(0, term.operand.dtype), self._product.layout.depth
        operand = Rewriter(there)(choose(term.valid, term.operand, zero))
        if is_multiple(extent(last), step):
            self._write(rows, last, last.dim, operand)
            return
        # The last step has moved back, as it has in the weights.
        whole, place_in_step = new_axis("whole", depth.run - step), new_axis("place", step)
        if extent(whole) != 0:
            self._write(rows, whole, whole.dim, Rewriter({last: whole.dim})(operand))
        k = extent(last) - step + place_in_step.dim
        moved = choose([k - extent(whole)], Rewriter({last: k})(operand), zero)
        self._write(rows, place_in_step, extent(whole) + place_in_step.dim, moved)

    def _clear_endings(self, count: Index) -> None:
        code = self._frame.code
        with code.loop(0, count) as each:
            ending = self.strip(each.index).after(self._frame.index(self.depth.squares - 1))
            for term in range(self._product.operand_terms):
                code.store(code.constant(0, DType.U32, self._side), ending.moved(term * ending.term).start)

    def _bound_rows(self, first_row: Index, count: Index) -> tuple[tuple[Symbol, ...], dict[Symbol, Dim]]:
        """Axes that run over a block's rows, and the kernel's row axes in terms of them.

        Rows that are neighbours in memory get an axis of their own, so that a map can transpose them.
        """
        code, axes, size = self._frame.code, self._kernel.rows, 1
        finest, is_run = extent(axes[-1]), stride_of(operand_load(self._term).offset, axes[-1]) == 1
        if is_run and len(axes) > 1 and isinstance(finest, int):
            size = math.gcd(finest, self._side)
        most = self._rows // size
        first, runs = Symbol("first_staged", 0), Symbol("staged_runs", 1, most, most)
        self._frame.bind(first, quotient(code, first_row, size))
        self._frame.bind(runs, quotient(code, count, size))
        run = new_axis("staged_run", count // size if isinstance(count, int) else runs.dim)
        row = new_axis("staged_row", size)
        *coarser, last = unravel(first.dim + position(run), [*map(extent, axes[:-1]), finest // size])
        return (run, row), dict(zip(axes, (*coarser, last * size + position(row)), strict=True))

    def _write(self, rows: tuple[Symbol, ...], along: Symbol, place: Dim, value: Scalar) -> None:
        product, depth, size = self._product, self.depth, self._buffer.dtype.itemsize
        offset = flat(rows) * (self._squares.pitch // size) + flat(depth.taps) * depth.run + place
        terms = terms_of(value, product.operand_terms) if product.is_split else [value]
        stores = (Store(self._buffer, offset + n * self._term_bytes // size, x) for n, x in enumerate(terms))
        copying = without_divisions(Map((*moving(*rows, *depth.taps), along), tuple(stores)))
        write_map(self._frame, replace(schedule_map(copying, self._frame.target), shared=None))
