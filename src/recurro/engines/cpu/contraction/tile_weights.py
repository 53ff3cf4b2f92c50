"""Finds the packed weights that a tile reads for one product, whether they lie in panels or in strips."""

from collections.abc import Sequence
from dataclasses import replace

from recurro.engines.cpu.contraction.multipliers import Multiplier, is_shared
from recurro.engines.cpu.contraction.panels import Panels, cases_of, panels_of, weight_batch
from recurro.engines.cpu.contraction.schedule import Tiling
from recurro.engines.cpu.contraction.strips import strips_of
from recurro.engines.cpu.contraction.tiles import WeightReader
from recurro.engines.cpu.contraction.unpacked import Unpacked
from recurro.engines.cpu.contraction.words import in_words
from recurro.engines.cpu.kernel.accesses import Accesses
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.llvm.indexes import lesser, quotient
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.lower.kernels import Contraction, Product
from recurro.lower.offsets import flat, nominal
from recurro.lower.precompute import is_constant
from recurro.lower.scalar import extent


class TileWeights:
    """The weights of one product. Making it packs them, in the calls that do not read them `unpacked`."""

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
        self._case = flat(list(selecting))
        if unpacked:
            found = [[replace(x, packing=x.packing and unpacked.otherwise(x.packing)) for x in found[0]]]
        self._sums = [[self._packed(x) for x in cases] for cases in found]

    def starts(self, place: Point, panel: Index) -> list[LlvmValue]:
        """The address of a panel, or that of the strip of each of its columns.

        Vectors past the last one repeat it."""
        code, width = self._frame.code, self._width
        firsts = [self._start(cases, place, panel * width) for cases in self._sums]
        starts, count, pitch = list(firsts), self._vectors, nominal(self._sums[0][0].pitch)
        for n in range(1, width):
            inside = count % width == 0 or n < count % width
            step = n if inside else lesser(code, count - 1 - panel * width, n)
            starts += [code.at(first, step * pitch, self.dtype) for first in firsts]
        return starts

    def reader(self, place: Point, panel: Index, tile: Index) -> WeightReader:
        """For a tile that takes the whole depth. It prefetches a part of the next panel."""
        panels = self._sums[0][0]
        size = panels.size if self._width == 1 else panels.pitch * self._width
        length, pitch = map(self._frame.index, (size, panels.pitch * self._width))
        starts = self.starts(place, panel)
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

    def _packed(self, panels: Panels) -> Panels:
        if panels.packing is None:
            return panels
        return replace(panels, buffer=self._frame.packed(in_words(panels.packing, self._frame.is_steady)))

    def _start(self, cases: Sequence[Panels], place: Point, panel: Index) -> LlvmValue:
        code, address = self._frame.code, self._accesses.address
        start, *others = (
            address(self._frame.pointer(x.buffer), self.dtype, x.start, place.bind({x.panel: panel}))
            for x in cases
        )
        for n, other in enumerate(others, 1):
            start = code.select(code.value(self._accesses.index(self._case, place)).equals(n), other, start)
        return start
