"""Multiplies by a matrix that lies along its units, a few lines at a time, without packing it.

A tile that took the whole depth would read a few bytes of every page. So all the tiles of a block take some
lines in turn, while their sums wait in memory.
"""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial

from recurro.engines.cpu.contraction.schedule import Tiling
from recurro.engines.cpu.contraction.tile_places import TilePlaces
from recurro.engines.cpu.contraction.unpacked_tiles import UnpackedProduct
from recurro.engines.cpu.contraction.waiting import WaitingSums, WaitingTiles
from recurro.engines.cpu.contraction.weights.unpacked import Unpacked
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.llvm.indexes import lesser
from recurro.engines.cpu.llvm.writer import Index
from recurro.lower.kernels import Contraction, sums_of
from recurro.lower.offsets import nominal
from recurro.lower.scalar import extent


class Sweep:
    """Product number `n` of a kernel, for a block of up to so many `tiles` of rows."""

    def __init__(
        self, frame: Frame, kernel: Contraction, n: int, tiling: Tiling, way: Unpacked, tiles: int
    ) -> None:
        self._frame, self._code, self._places = frame, frame.code, TilePlaces(frame, kernel, tiling)
        self._term, self._way, self._dtype = kernel.products[n], way, sums_of(kernel.scalars)[0].dtype
        self._tiles = min(tiles, -(-way.most // min((tiling.height, *tiling.shorter))))
        count = nominal(tiling.panels(extent(kernel.unit))) * self._tiles
        self._waiting = WaitingTiles(frame, tiling, self._dtype, len(self._term.weights), count)

    def write(
        self, place: Point, first_panel: Index, end_panel: Index, first: Index, stop: Index | None
    ) -> None:
        """Works out the sums of the tiles from `first` to `stop`, in the calls in which the way applies."""
        code, places, (*outer, axis) = self._code, self._places, self._term.axes
        depth = nominal(extent(axis))
        with code.when(self._way.applies(self._frame)), ExitStack() as loops:
            taps = {x: loops.enter_context(code.loop(0, nominal(extent(x)))).index for x in outer}
            line = loops.enter_context(code.loop(0, depth, self._way.lines)).index
            panel = loops.enter_context(code.loop(first_panel, end_panel)).index
            is_later = code.value(sum(taps.values(), line)).differs(0)
            for tile, first_row, height in places.tiles(first, stop):
                rows = places.rows(place, first_row, height)
                product = UnpackedProduct(
                    self._frame, self._term, self._way, rows, places.vectors(rows[0], panel)
                )
                found = product.lines(self._dtype, taps, line, lesser(code, line + self._way.lines, depth))
                sums = self.sums(panel, tile - first, height)
                code.either(is_later, partial(sums.add, found), partial(sums.put, found))

    def sums(self, panel: Index, tile: Index, height: int) -> WaitingSums:
        """Those of a tile, which is counted within its block, row by row."""
        return self._waiting.of(panel * self._tiles + tile, height)
