"""Finds the weights of a product as squares that the matrix unit can load.

A **line** is a row of such a square: one word of the depth for each unit of a vector, as in the panels of a
dotted multiplier.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from recurro.engines.cpu.contraction.matrix.operands import Depth
from recurro.engines.cpu.contraction.matrix.splitting import paired_terms, terms_of
from recurro.engines.cpu.contraction.matrix.squares import Squares
from recurro.engines.cpu.contraction.matrix.tiling import MatrixTiling
from recurro.engines.cpu.contraction.weights.tile_weights import TileWeights
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.engines.cpu.machine.instruction_sets import ROW_BYTES
from recurro.ir.dims import bounds
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction

#: Some squares of the depth, and their run in each column.
Span: TypeAlias = tuple[Index, list[Squares]]


class WeightSquares:
    """The weights of product number `n`, which its multiplier has `packed`."""

    def __init__(
        self, frame: Frame, kernel: Contraction, tiling: MatrixTiling, n: int, packed: TileWeights
    ) -> None:
        self._frame, self._code, self._side = frame, frame.code, tiling.lanes
        self._product, term = tiling.products[n], kernel.products[n]
        self._depth, terms = Depth(term, self._product, tiling.lanes), self._product.weight_terms
        if self._product.is_split and not self._product.is_split_in_use:
            parts = (part for weight in term.weights.values() for part in terms_of(weight, terms))
            split = replace(term, weights=dict(enumerate(parts)))
            packed = TileWeights(frame, kernel, split, tiling, self._product.layout, None)
        self.packed = packed
        if self._product.is_split_in_use or not self._depth.is_even:
            square, count = (
                self._side * ROW_BYTES,
                bounds(self._depth.squares)[1] if self._product.is_split_in_use else 1,
            )
            room = Squares(
                frame.own(tiling.group * count * terms * square), ROW_BYTES, terms * square, square
            )
            self._rooms = [room.after(column * count) for column in range(tiling.group)]

    def spans(self, place: Point, panel: Index, group: range) -> list[Span]:
        """The whole depth of a group of a panel's columns. Past its end are zeros, since even a product with
        zero would spread a NaN."""
        depth, starts, index = self._depth, self.packed.columns(place, panel), self._frame.index
        if self._product.is_split_in_use:
            return [(index(depth.squares), self._split([starts[x] for x in group]))]
        terms, lines = self._product.weight_terms, index(depth.elements // self._product.layout.depth)
        columns = [
            Squares(starts[x * terms], ROW_BYTES, self._side * ROW_BYTES, lines * ROW_BYTES) for x in group
        ]
        if depth.is_even:
            return [(index(depth.squares), columns)]
        whole = index(depth.squares - 1)
        return [
            (whole, columns),
            (1, self._endings([x.after(whole) for x in columns], lines - whole * self._side)),
        ]

    def _endings(self, columns: Sequence[Squares], lines: Index) -> list[Squares]:
        """Copies the first `lines` of each column's square."""
        code = self._code
        with code.loop(0, self._side) as each:
            for column, room in zip(columns, self._rooms, strict=False):
                for term in range(self._product.weight_terms):
                    source, target = (
                        x.moved(term * x.term + each.index * ROW_BYTES).start for x in (column, room)
                    )
                    code.store(
                        code.load(source, DType.U32, self._side, code.value(each.index) < lines), target
                    )
        return self._rooms[: len(columns)]

    def _split(self, columns: Sequence[LlvmValue]) -> list[Squares]:
        code, depth, side, layout = self._code, self._depth, self._side, self._product.layout

        def vector(column: LlvmValue, k: Index) -> LlvmValue:
            address = code.at(column, k * side, layout.weights)
            if not depth.is_even:
                address = code.select(
                    code.value(k) < self._frame.index(depth.elements), address, code.zeros()
                )
            return layout.right(address, side)

        with code.loop(0, self._frame.index(depth.squares)) as square, code.loop(0, side) as line:
            k = 2 * (square.index * side + line.index)
            for column, room in zip(columns, self._rooms, strict=False):
                terms = paired_terms(vector(column, k), vector(column, k + 1), self._product.weight_terms)
                for n, term in enumerate(terms):
                    code.store(
                        term, room.after(square.index).moved(n * room.term + line.index * ROW_BYTES).start
                    )
        return self._rooms[: len(columns)]
