"""Writes a contraction whose tiles are held in vector registers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from recurro.engines.cpu.contraction.loops import Companion, ContractionWriter, PanelRange, TileBlock
from recurro.engines.cpu.contraction.multipliers import Magnitudes
from recurro.engines.cpu.contraction.prefetching import PrefetchingContraction
from recurro.engines.cpu.contraction.schedule import MOST_TILES, Tiling
from recurro.engines.cpu.contraction.sweeps import Sweep
from recurro.engines.cpu.contraction.tiles import TileProduct, WeightReader, expand_rows, zeros_for
from recurro.engines.cpu.contraction.unpacked_tiles import UnpackedProduct
from recurro.engines.cpu.contraction.waiting import WaitingSums, WaitingTiles
from recurro.engines.cpu.contraction.weights.near import near_pitch, near_reader
from recurro.engines.cpu.contraction.weights.unpacked import Unpacked, Uses, choose_unpacked
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.llvm.indexes import lesser
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.lower.kernels import Contraction
from recurro.lower.offsets import nominal, points
from recurro.lower.scalar import Sum, extent


class VectorWriter(ContractionWriter):
    """It leaves the weights unpacked if their `uses` are known to be too few."""

    def __init__(self, frame: Frame, kernel: Contraction, tiling: Tiling, uses: Uses | None) -> None:
        facts = (tiling, frame.target, uses, frame.is_steady)
        #: The pitch of each product whose weights are near.
        self._near = {
            n: x for n, term in enumerate(kernel.products) if (x := near_pitch(kernel, term, *facts))
        }
        unpacked = [
            None if n in self._near else choose_unpacked(kernel, term, *facts)
            for n, term in enumerate(kernel.products)
        ]
        tiling = replace(tiling, piece=0) if self._near else tiling
        for way in filter(None, unpacked):
            if way.by_panels:
                tiling = replace(tiling, block=MOST_TILES)
            elif way.is_certain:
                tiling = replace(tiling, piece=0)
        super().__init__(frame, kernel, tiling, unpacked, self._near)
        self._zeros = [zeros_for(frame, term) for term in kernel.products]
        self._swept = {
            n: Sweep(frame, kernel, n, tiling, way, self._block_tiles)
            for n, way in enumerate(self._unpacked)
            if way and not way.by_panels and not way.matrix.along_depth
        }
        #: For the products whose operands are expanded, room for a block of rows.
        self._expanded = {
            n: (x, frame.own(self._block_tiles * tiling.height * x.row_bytes))
            for n, x in enumerate(tiling.multipliers)
            if isinstance(x, Magnitudes)
        }

    def _block(self, block: TileBlock, panels: PanelRange, companion: Companion) -> None:
        for tile, first_row, height in self._places.tiles(block.first, block.stop) if self._expanded else ():
            for n, (multiplier, _) in self._expanded.items():
                rows, into = (
                    self._places.rows(block.place, first_row, height),
                    self._room(n, tile - block.first),
                )
                expand_rows(self._frame, self._kernel.products[n], multiplier, rows, into, self._tiling.lanes)
        for sweep in self._swept.values():
            sweep.write(block.place, panels.first, panels.end, block.first, block.stop)
        panels = panels._replace(backwards=None) if self._tiling.prefetched else panels
        with self._code.loop(panels.first, panels.end, nonempty=panels.nonempty) as each:
            panel = panels.at(each.index)
            self._prepare(block, panel)
            if self._tiling.piece:
                self._in_pieces(block.place, panel, block.first, block.stop)
            else:
                for tile, first_row, height in self._places.tiles(block.first, block.stop):
                    with companion(each.index) as other:
                        self._tile(block.place, panel, tile, block.first, first_row, height, other)
            if panels.polls:
                self._frame.poll()

    @contextmanager
    def as_companion(
        self, member: Index, panel: Index, first_row: Index, height: int, chains: int
    ) -> Iterator[TileProduct]:
        """Opens one tile of a kernel that has one product and one sum, and finishes it on leaving."""
        place, (total,) = self._places.at(Point(), self._batch, member), self._sums
        rows = self._places.rows(place, first_row, height)
        vectors = self._vectors(rows, panel)
        stream = self._near_reader(0, rows[0], panel) or WeightReader(
            self._weights[0].starts(place, panel), self._tiling.multipliers[0]
        )
        product = TileProduct(
            self._frame, self._kernel.products[0], rows, stream, self._starts(total, vectors), chains, None
        )
        yield product
        self._finish(vectors, panel, {total: product.finish()})

    def _tile(
        self,
        place: Point,
        panel: Index,
        tile: Index,
        first_tile: Index,
        first_row: Index,
        height: int,
        companion: TileProduct | None,
    ) -> None:
        rows = self._places.rows(place, first_row, height)
        vectors = self._vectors(rows, panel)
        totals = {x: self._starts(x, vectors) for x in self._sums}
        numbered = {x.number: totals[x] for x in self._sums}
        for n, term in enumerate(self._kernel.products):
            cells = [(number, vector) for vector in range(len(vectors)) for number in term.weights]
            sums = [numbered[s][v] for s, v in cells]
            packed = functools.partial(
                self._packed_product, n, place, panel, tile, first_tile, rows, companion
            )
            if (way := None if companion else self._unpacked[n]) is None or way.by_panels:
                results = packed(sums)
            else:
                unpacked = functools.partial(self._unpacked_product, n, way, rows, panel, tile - first_tile)
                results = self._in_either_way(way, unpacked, packed, sums)
            for (number, vector), result in zip(cells, results, strict=True):
                numbered[number][vector] = result
        if self._tiling.direct:
            self._finish(vectors, panel, totals)
        else:
            self._finish_by_rows(place, panel, first_row, height, totals)

    def _in_either_way(
        self,
        way: Unpacked,
        unpacked: Callable[[], list[LlvmValue]],
        packed: Callable[[list[LlvmValue]], list[LlvmValue]],
        sums: list[LlvmValue],
    ) -> list[LlvmValue]:
        """The sums wait on the stack. Were they held across two ways, LLVM would spill them in the loops."""
        waiting = WaitingSums.holding(sums)
        if way.is_certain:
            waiting.add(unpacked())
        else:
            self._code.either(
                way.applies(self._frame),
                lambda: waiting.add(unpacked()),
                lambda: waiting.put(packed(waiting.taken())),
            )
        return waiting.taken()

    def _packed_product(
        self,
        n: int,
        place: Point,
        panel: Index,
        tile: Index,
        first_tile: Index,
        rows: Sequence[Point],
        companion: TileProduct | None,
        sums: list[LlvmValue],
    ) -> list[LlvmValue]:
        term, tiling = self._kernel.products[n], self._tiling
        held, depth = len(rows) * tiling.width * len(self._sums), nominal(points(term.axes))
        chains = 1 if companion else tiling.chains(n, len(sums), held, depth, self._frame.target)
        stream = self._near_reader(n, rows[0], panel) or self._weights[n].reader(place, panel, tile)
        if isinstance(self._kernel, PrefetchingContraction):
            stream = replace(stream, beside=self._kernel.prefetch(self._frame, tiling, place, panel, tile, n))
        if n in self._expanded:
            stream = replace(stream, expanded=self._room(n, tile - first_tile))
        return TileProduct(self._frame, term, rows, stream, sums, chains, self._zeros[n]).finish(companion)

    def _near_reader(self, n: int, row: Point, panel: Index) -> WeightReader | None:
        if n not in self._near:
            return None
        term, multiplier = self._kernel.products[n], self._tiling.multipliers[n]
        return near_reader(self._frame, term, multiplier, self._near[n], self._places.vectors(row, panel))

    def _unpacked_product(
        self, n: int, way: Unpacked, rows: Sequence[Point], panel: Index, tile: Index
    ) -> list[LlvmValue]:
        if n in self._swept:
            return self._swept[n].sums(panel, tile, len(rows)).taken()
        vectors = self._places.vectors(rows[0], panel)
        return UnpackedProduct(self._frame, self._kernel.products[n], way, rows, vectors).dots(
            self._sums[0].dtype
        )

    def _in_pieces(self, place: Point, panel: Index, first_tile: Index, stop: Index | None) -> None:
        """Takes a block's tiles through a panel a piece at a time, while their sums wait in memory."""
        code, tiling, places, (term,) = self._code, self._tiling, self._places, self._kernel.products
        sums = sorted(self._sums, key=lambda x: list(term.weights).index(x.number))
        count = len(sums)
        waiting = WaitingTiles(self._frame, tiling, sums[0].dtype, count, self._block_tiles)
        for tile, first_row, height in places.tiles(first_tile, stop):
            vectors = self._vectors(places.rows(place, first_row, height), panel)
            columns = zip(*(self._starts(total, vectors) for total in sums), strict=True)
            waiting.of(tile - first_tile, height).put([x for column in columns for x in column])
        pieces = functools.partial(self._add_pieces, place, panel, first_tile, stop, waiting)
        if (way := self._unpacked[0]) is None or way.by_panels:
            pieces()
        else:

            def unpacked() -> None:
                for tile, first_row, height in places.tiles(first_tile, stop):
                    rows = places.rows(place, first_row, height)
                    waiting.of(tile - first_tile, height).add(
                        self._unpacked_product(0, way, rows, panel, tile - first_tile)
                    )

            code.either(way.applies(self._frame), unpacked, pieces)
        for tile, first_row, height in places.tiles(first_tile, stop):
            found = waiting.of(tile - first_tile, height).taken()
            totals = {total: found[n::count] for n, total in enumerate(sums)}
            if tiling.direct:
                self._finish(self._vectors(places.rows(place, first_row, height), panel), panel, totals)
            else:
                self._finish_by_rows(place, panel, first_row, height, totals)

    def _add_pieces(
        self, place: Point, panel: Index, first_tile: Index, stop: Index | None, waiting: WaitingTiles
    ) -> None:
        code, tiling, places, (term,) = self._code, self._tiling, self._places, self._kernel.products
        dtype, lanes, count = self._sums[0].dtype, tiling.lanes, len(self._sums)
        depth, weights = extent(term.axes[0]), self._weights[0]
        whole = weights.starts(place, panel)
        end, stride = (
            self._frame.index(depth),
            self._frame.index(points(term.axes[1:])) * (tiling.width * count * lanes // len(whole)),
        )
        with code.loop(0, end, tiling.piece) as each:
            starts, size = (
                [code.at(x, each.index * stride, weights.dtype) for x in whole],
                tiling.piece * stride,
            )
            steps = (
                tiling.piece if depth % tiling.piece == 0 else lesser(code, tiling.piece, end - each.index)
            )
            for tile, first_row, height in places.tiles(first_tile, stop):
                rows = places.rows(place, first_row, height)
                stream = weights.prefetching(starts, starts, size, size, tile)
                zeros = [code.constant(0, dtype, lanes)] * (height * tiling.width * count)
                found = TileProduct(self._frame, term, rows, stream, zeros, 1, None).piece(each.index, steps)
                waiting.of(tile - first_tile, height).add(found)

    def _room(self, product: int, tile: Index) -> LlvmValue:
        """The address of the expanded rows of a tile, which is counted within its block."""
        multiplier, start = self._expanded[product]
        return self._code.at(start, tile * (self._tiling.height * multiplier.row_bytes))

    def _finish_by_rows(
        self, place: Point, panel: Index, first_row: Index, height: int, totals: dict[Sum, list[LlvmValue]]
    ) -> None:
        code, lanes, rows = self._code, self._tiling.lanes, self._places.row_count
        line = self._tiling.width * lanes
        spilled = {x: WaitingSums.holding(values).start for x, values in totals.items()}
        count = height if isinstance(rows, int) else lesser(code, rows - first_row, height)
        with code.loop(0, count, nonempty=True) as each:
            row = self._places.at(place, self._kernel.rows, first_row + each.index)
            starts = {x: code.at(start, each.index * line, x.dtype) for x, start in spilled.items()}
            reloaded = {
                x: WaitingSums(start, x.dtype, lanes, self._tiling.width).taken()
                for x, start in starts.items()
            }
            self._finish(self._places.vectors(row, panel), panel, reloaded)
