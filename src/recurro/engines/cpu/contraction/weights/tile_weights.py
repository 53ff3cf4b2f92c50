"""Finds the packed weights that a tile reads for one product, whether they lie in panels or in strips."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from recurro.engines.cpu.contraction.multipliers import Multiplier, is_shared
from recurro.engines.cpu.contraction.schedule import Tiling
from recurro.engines.cpu.contraction.tiles import WeightReader
from recurro.engines.cpu.contraction.weights.panels import (
    Panels,
    Repacking,
    cases_of,
    panels_of,
    weight_batch,
)
from recurro.engines.cpu.contraction.weights.repacking import PanelPacker
from recurro.engines.cpu.contraction.weights.strips import strips_of
from recurro.engines.cpu.contraction.weights.unpacked import Unpacked
from recurro.engines.cpu.kernel.accesses import Accesses
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.llvm.indexes import lesser, quotient
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.lower.kernels import Contraction, Product
from recurro.lower.offsets import flat, nominal
from recurro.lower.precompute import is_constant
from recurro.lower.scalar import extent
from recurro.runtime.abi import LINE


class _SinglePanel(NamedTuple):
    """A thread's room for the one panel that it is working on."""

    way: Unpacked
    packer: PanelPacker
    room: LlvmValue


class TileWeights:
    """The weights of one product. Making it packs them, in the calls in which `unpacked` does not apply."""

    def __init__(
        self,
        frame: Frame,
        kernel: Contraction,
        term: Product,
        tiling: Tiling,
        multiplier: Multiplier,
        unpacked: Unpacked | None,
    ) -> None:
        self._frame, self._accesses = frame, Accesses(frame)
        self._tiling, self._multiplier, self.dtype = tiling, multiplier, multiplier.weights
        axes = (*weight_batch(kernel, term), *term.axes, kernel.unit)
        if is_shared(term) and is_constant(term.weights.values(), axes):
            found, selecting = strips_of(kernel, term, tiling, multiplier), cases_of(kernel.batch, term)[0]
            self._width = tiling.width
        else:
            found, selecting = [[panels_of(kernel, term, tiling, multiplier)]], {}
            self._width = 1
        self._vectors = -(-nominal(extent(kernel.unit)) // tiling.lanes)
        self._columns = tiling.width * len(term.weights)
        self._case = flat(list(selecting))
        self._single = None
        if unpacked and (packing := (panels := found[0][0]).packing):
            if unpacked.by_panels:
                assert isinstance(packing, Repacking)
                room = frame.own(-(-nominal(panels.size) * self.dtype.itemsize // LINE) * LINE)
                self._single = _SinglePanel(unpacked, PanelPacker(frame, packing), room)
            found = [[replace(panels, packing=None if unpacked.is_certain else unpacked.otherwise(packing))]]
        self._sums = [[self._packed(x) for x in cases] for cases in found]

    def prepare(self, place: Point, panel: Index) -> None:
        """Packs a panel, if that is left until its tiles come."""
        if single := self._single:
            with self._frame.code.when(single.way.applies(self._frame)):
                there = place.bind({self._sums[0][0].panel: panel})
                single.packer.write(there, single.room, 0, single.packer.steps)

    def starts(self, place: Point, panel: Index) -> list[LlvmValue]:
        """The address of a panel, or that of the strip of each of its columns.

        Vectors past the last one repeat it."""
        code, width, single = self._frame.code, self._width, self._single
        if single and single.way.is_certain:
            return [single.room]
        firsts = [self._start(cases, place, panel * width) for cases in self._sums]
        if single:
            return [code.select(single.way.applies(self._frame), single.room, firsts[0])]
        starts, count, pitch = list(firsts), self._vectors, nominal(self._sums[0][0].pitch)
        for n in range(1, width):
            inside = count % width == 0 or n < count % width
            step = n if inside else lesser(code, count - 1 - panel * width, n)
            starts += [code.at(first, step * pitch, self.dtype) for first in firsts]
        return starts

    def columns(self, place: Point, panel: Index) -> list[LlvmValue]:
        """For a tiling that goes `by_columns`, the address of each column."""
        starts, size = self.starts(place, panel), self._sums[0][0].size
        if len(starts) == self._columns:
            return starts
        pitch = self._frame.index(size // self._columns)
        return [self._frame.code.at(starts[0], n * pitch, self.dtype) for n in range(self._columns)]

    def reader(self, place: Point, panel: Index, tile: Index) -> WeightReader:
        """For a tile that takes the whole depth. It prefetches a part of the next panel."""
        panels = self._sums[0][0]
        size = panels.size if self._width == 1 else panels.pitch * self._width
        length, pitch = map(self._frame.index, (size, panels.pitch * self._width))
        starts = self.starts(place, panel)
        if single := self._single:
            return self._single_reader(single, place.bind({panels.panel: panel + 1}), starts, tile)
        return self.prefetching(starts, starts[: len(self._sums)], length, pitch, tile)

    def prefetching(
        self, starts: Sequence[LlvmValue], runs: Sequence[LlvmValue], size: Index, pitch: Index, tile: Index
    ) -> WeightReader:
        """A block's tiles read `size` weights from each of `runs`, and each prefetches a share of as many,
        `pitch` further on."""
        code, share = self._frame.code, self._tiling.prefetched
        if not share:
            return WeightReader(starts, self._multiplier)
        ahead = pitch + (tile & (share - 1)) * quotient(code, size, share)
        return WeightReader(starts, self._multiplier, [code.at(x, ahead, self.dtype) for x in runs], share)

    def _single_reader(
        self, single: _SinglePanel, following: Point, starts: Sequence[LlvmValue], tile: Index
    ) -> WeightReader:
        """It prefetches what the `following` panel will be packed from, if that lies in long runs."""
        code, way, panels = self._frame.code, single.way, self._sums[0][0]
        share, stored = self._tiling.prefetched, way.matrix.load.buffer.dtype
        if not share or (way.is_certain and not way.matrix.along_depth):
            return WeightReader(starts, self._multiplier)
        sources = single.packer.starts(following, 0) if way.matrix.along_depth else starts
        length = nominal(panels.size) // len(sources)
        part, ahead = (tile & (share - 1)) * (length // share), []
        for n, source in enumerate(sources):
            packed = code.at(starts[0], nominal(panels.pitch) + n * length + part, self.dtype)
            ahead.append(code.select(way.applies(self._frame), code.at(source, part, stored), packed))
        share = max(1, share * self.dtype.itemsize // stored.itemsize)
        return WeightReader(starts, self._multiplier, ahead, share)

    def _packed(self, panels: Panels) -> Panels:
        if panels.packing is None:
            return panels
        return replace(panels, buffer=self._frame.packed(panels.packing))

    def _start(self, cases: Sequence[Panels], place: Point, panel: Index) -> LlvmValue:
        code, address = self._frame.code, self._accesses.address
        start, *others = (
            address(self._frame.pointer(x.buffer), self.dtype, x.start, place.bind({x.panel: panel}))
            for x in cases
        )
        for n, other in enumerate(others, 1):
            start = code.select(code.value(self._accesses.index(self._case, place)).equals(n), other, start)
        return start
