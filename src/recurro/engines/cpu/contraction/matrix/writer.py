"""Writes a contraction whose products are done by the matrix unit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from recurro.engines.cpu.contraction.loops import Companion, ContractionWriter, PanelRange, TileBlock
from recurro.engines.cpu.contraction.matrix.operands import StagedOperand
from recurro.engines.cpu.contraction.matrix.results import Results
from recurro.engines.cpu.contraction.matrix.splitting import SCALE
from recurro.engines.cpu.contraction.matrix.squares import Squares, SquareSums
from recurro.engines.cpu.contraction.matrix.tiling import MatrixTiling
from recurro.engines.cpu.contraction.matrix.weights import WeightSquares
from recurro.engines.cpu.contraction.tiles import TileProduct, WeightReader, zeros_for
from recurro.engines.cpu.contraction.weights.unpacked import Uses, choose_unpacked
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.llvm.indexes import lesser, quotient
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.engines.cpu.machine.instruction_sets import ROW_BYTES
from recurro.ir.dims import bounds
from recurro.lower.kernels import Contraction
from recurro.lower.offsets import nominal, points

#: The rows of a tile in vector registers.
_FEW_ROWS = 4


class MatrixWriter(ContractionWriter):
    """It copies the operands of a block, once for all its panels. The block's sums with a few panels then
    wait in memory, row by row, until the epilogue takes them."""

    _tiling: MatrixTiling

    def __init__(self, frame: Frame, kernel: Contraction, tiling: MatrixTiling, uses: Uses | None) -> None:
        ways = [
            choose_unpacked(kernel, term, tiling, frame.target, uses, frame.is_steady, in_place=False)
            for term in kernel.products
        ]
        super().__init__(frame, kernel, tiling, ways)
        frame.uses_matrix_unit = True
        rows, self._side, self._dtype = self._block_tiles * tiling.height, tiling.lanes, self._sums[0].dtype
        self._operands = [StagedOperand(frame, kernel, tiling, n, rows) for n in self._weights]
        self._squares = [WeightSquares(frame, kernel, tiling, n, x) for n, x in self._weights.items()]
        self._zeros = [zeros_for(frame, term) for term in kernel.products if tiling.least_rows]
        # A row that is done again needs its panel, of which there may be only the last.
        self._run = 1 if tiling.is_split and any(ways) else tiling.run
        self._columns = tiling.width * len(self._sums)
        pitch = self._columns * (len(ways) if tiling.is_split else 1) * ROW_BYTES
        self._results = Results(frame, kernel, tiling)
        self._room = Squares(frame.own(self._run * rows * pitch), pitch, self._side * pitch)

    def _block(self, block: TileBlock, panels: PanelRange, companion: Companion) -> None:
        code, run, least = self._code, self._run, self._tiling.least_rows
        is_sure = bounds(points(self._kernel.rows))[0] >= least
        enough = code.flag(True) if is_sure else code.value(self._places.row_count) >= least
        with code.when(enough):
            for operand in self._operands:
                operand.copy(block.place, *self._rows_of(block))

        def turns(first: Index) -> Iterator[tuple[Index, Squares]]:
            """Yields each turn of a run inside a loop, with the place of its sums."""
            with code.loop(0, lesser(code, run, panels.end - first) if run > 1 else 1, nonempty=True) as each:
                strips = self._block_tiles * self._tiling.height // self._side
                yield first + each.index, self._room.after(each.index * strips)

        with code.loop(panels.first, panels.end, run, nonempty=panels.nonempty) as start:
            for turn, sums in turns(start.index):
                self._prepare(block, panels.at(turn))
                with code.when(enough):
                    self._products(block, panels.at(turn), panels.at(turn + 1), sums)
                if enough.number is None:
                    with code.when(~enough):
                        self._few_rows(block, panels.at(turn), sums)
            with code.when(self._results.need_epilogue(self._rows_of(block)[1])):
                for turn, sums in turns(start.index):
                    if self._tiling.is_split:
                        with code.when(enough):
                            self._settle(block, panels.at(turn), sums)
                    self._finish_rows(block, panels.at(turn), panels.at(turn + run), sums)
            if panels.polls:
                self._frame.poll()

    def _rows_of(self, block: TileBlock) -> tuple[Index, Index]:
        """The first row of a block, and how many it has."""
        height, stop = self._tiling.height, block.first + 1 if block.stop is None else block.stop
        first = block.first * height
        return first, lesser(self._code, stop * height, self._places.row_count) - first

    def _places_of(self, n: int, *, apart: bool = False) -> list[int]:
        """For each column of a product's panel, the place of its vector among a row's sums.

        Split products are summed `apart`, or the small terms of one would be rounded to the size of another.
        """
        numbers, own = [x.number for x in self._sums], self._kernel.products[n].weights
        first = apart * n * self._columns
        return [first + v * len(numbers) + numbers.index(x) for v in range(self._tiling.width) for x in own]

    def _products(self, block: TileBlock, panel: Index, following: Index, sums: Squares) -> None:
        """All the block's tiles take a group of columns before any takes the next."""
        code, tiling, begun = self._code, self._tiling, set[int]()
        for n, (operand, weights) in enumerate(zip(self._operands, self._squares, strict=True)):
            product, places = tiling.products[n], self._places_of(n, apart=tiling.is_split)
            for first in range(0, len(places), tiling.group):
                group = range(first, min(first + tiling.group, len(places)))
                spans = weights.spans(block.place, panel, group)
                for row, strips in self._tiles(block):
                    tile = SquareSums(code, product, strips, len(group))
                    cells = {
                        x: sums.moved(row * sums.pitch + x * ROW_BYTES) for x in places[first : group.stop]
                    }
                    tile.begin([cell if x in begun else None for x, cell in cells.items()])
                    rows = [operand.strip(row + x * self._side) for x in range(strips)]
                    (count, columns), *endings = spans
                    prefetch = self._prefetching(n, block, following - 1, group, row)
                    # The small products come first, so that they are not rounded to the size of the large.
                    for pairs in filter(None, (product.corrections, [(0, 0)])):
                        tile.add(rows, columns, count, pairs, prefetch)
                        for more, last in endings:
                            tile.add([x.after(count) for x in rows], last, more, pairs)
                        prefetch = None
                    first_row, height = self._rows_of(block)
                    corner = self._places.at(block.place, self._kernel.rows, first_row + row)
                    tile.store(*self._results.homes(cells, self._places.vectors(corner, panel), height))
            begun.update(places)

    def _tiles(self, block: TileBlock) -> Iterator[tuple[Index, int]]:
        """Yields a tile's first row within the block and its number of strips, inside loops that take all."""
        code, side, height, count = self._code, self._side, self._tiling.height, self._rows_of(block)[1]
        if height == side:
            yield 0, 1
            return
        tall = quotient(code, count + side - 1, height) * height
        with code.loop(0, tall, height) as each:
            yield each.index, 2
        if not (isinstance(rows := self._places.row_count, int) and (rows - 1) % height >= side):
            with code.when(code.value(count) > tall):
                yield tall, 1

    def _prefetching(
        self, n: int, block: TileBlock, panel: Index, group: range, row: Index
    ) -> Callable[[Index], None] | None:
        """What a tile does beside each square of a group: it asks for its share of the next panel."""
        code, depth, product = self._code, self._operands[n].depth, self._tiling.products[n]
        reader = self._squares[n].packed.reader(block.place, panel, quotient(code, row, self._tiling.height))

        def prefetch(square: Index) -> None:
            for ahead in reader.ahead:
                part = self._side * depth.square * product.weight_bytes // (len(reader.ahead) * reader.share)
                done = (self._frame.index(depth.squares) * group.start + square * len(group)) * part
                for offset in range(0, len(group) * part, ROW_BYTES):
                    code.prefetch(code.at(ahead, done + offset))

        return prefetch

    def _few_rows(self, block: TileBlock, panel: Index, sums: Squares) -> None:
        code, count = self._code, self._rows_of(block)[1]
        done = code.value(count) & -_FEW_ROWS if self._tiling.least_rows > _FEW_ROWS else 0
        if isinstance(done, LlvmValue):
            with code.loop(0, done, _FEW_ROWS) as each:
                self._in_vectors(block, panel, sums, each.index, _FEW_ROWS)
        with code.loop(done, count) as each:
            self._in_vectors(block, panel, sums, each.index, 1)

    def _settle(self, block: TileBlock, panel: Index, sums: Squares) -> None:
        """Joins the sums of split products, and unscales them. A row that is not finite is done again."""
        code, parts = self._code, defaultdict[int, list[LlvmValue]](list)
        with code.loop(0, self._rows_of(block)[1], nonempty=True) as each:
            for place in (x for n in self._weights for x in self._places_of(n, apart=True)):
                part = code.load(_cell(sums, each.index, place), self._dtype, self._side)
                parts[place % self._columns].append(part)
            found = [sum(others, first) * SCALE**-2 for first, *others in parts.values()]
            for value, place in zip(found, parts, strict=True):
                code.store(value, _cell(sums, each.index, place))
            total = sum(found[1:], found[0])
            with code.when(code.any((total - total).differs(0))):
                self._in_vectors(block, panel, sums, each.index, 1)

    def _in_vectors(self, block: TileBlock, panel: Index, sums: Squares, row: Index, height: int) -> None:
        code, frame, tiling, first = self._code, self._frame, self._tiling, self._rows_of(block)[0] + row
        rows = [self._places.at(block.place, self._kernel.rows, first + x) for x in range(height)]
        zero, totals = code.constant(0, self._dtype, self._side), dict[tuple[int, int], LlvmValue]()
        for n, term in enumerate(self._kernel.products):
            cells = [(x, place) for x in range(height) for place in self._places_of(n)]
            reader = WeightReader(self._weights[n].columns(block.place, panel), tiling.multipliers[n])
            chains = tiling.chains(
                n, len(cells), height * self._columns, nominal(points(term.axes)), frame.target
            )
            starts = [totals.get(cell, zero) for cell in cells]
            found = TileProduct(frame, term, rows, reader, starts, chains, self._zeros[n]).finish()
            totals |= zip(cells, found, strict=True)
        for (x, place), total in totals.items():
            code.store(total, _cell(sums, row + x, place))

    def _finish_rows(self, block: TileBlock, panel: Index, later: Index, sums: Squares) -> None:
        """A few rows go together, to hide the epilogue's latency. Past the last row they repeat it."""
        code, tiling, (first, count) = self._code, self._tiling, self._rows_of(block)
        together, rows = tiling.interleaved // tiling.width, self._places.row_count
        together = min(1 << together.bit_length() - 1, bounds(points(self._kernel.rows))[1])
        with code.loop(0, count, together, nonempty=True) as each:
            numbers = [each.index + x for x in range(together)]
            if not (isinstance(rows, int) and rows % together == 0):
                numbers[1:] = [lesser(code, x, count - 1) for x in numbers[1:]]
            points_of_rows = [self._places.at(block.place, self._kernel.rows, first + x) for x in numbers]
            vectors, totals = self._vectors(points_of_rows, panel), {}
            self._results.prefetch(vectors, later - panel)
            for n, total in enumerate(self._sums):
                cells = (
                    _cell(sums, x, place)
                    for x in numbers
                    for place in range(n, self._columns, len(self._sums))
                )
                found, starts = (
                    [code.load(x, self._dtype, self._side) for x in cells],
                    self._starts(total, vectors),
                )
                totals[total] = [x if y.number == 0 else x + y for x, y in zip(found, starts, strict=True)]
            self._finish(vectors, panel, totals)


def _cell(sums: Squares, row: Index, place: int) -> LlvmValue:
    return sums.moved(row * sums.pitch + place * ROW_BYTES).start
