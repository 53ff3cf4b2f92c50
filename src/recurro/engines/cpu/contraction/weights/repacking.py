"""Writes the packing of a matrix that arrives at run time, in whole vectors: all its panels, or just one.

A plain map would gather the weights that it has to pair, or to move back from the end of an odd depth.
"""

from collections.abc import Sequence
from contextlib import ExitStack

from recurro.engines.cpu.contraction.weights.matrices import address_of_weight, each_address
from recurro.engines.cpu.contraction.weights.panels import Repacking
from recurro.engines.cpu.kernel.accesses import Accesses
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.llvm.conversions import narrow
from recurro.engines.cpu.llvm.indexes import lesser
from recurro.engines.cpu.llvm.shuffles import transpose
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.ir.dtype import DType
from recurro.lower.offsets import flat, locate, nominal, points
from recurro.lower.scalar import extent, new_axis

#: Where weights lie along the units, so many steps go through all panels, and so are read in long runs.
_STEPS_AT_ONCE = 16
_CYCLES_PER_VECTOR = 8


def emit_repacking(frame: Frame, kernel: Repacking) -> str:
    code, accesses, packer, store = frame.code, Accesses(frame), PanelPacker(frame, kernel), kernel.stores[0]
    which = new_axis("which", points(kernel.outer))
    frame.spread(extent(which), points(kernel.axes[:-1]) * len(kernel.stores) * _CYCLES_PER_VECTOR)
    first, end = frame.share(frame.index(extent(which)))
    count = packer.steps if kernel.matrix.along_depth else _STEPS_AT_ONCE
    with code.loop(0, packer.steps, count) as steps, code.loop(first, end) as each:
        there = Point({which: each.index})
        place = Point({x: accesses.index(n, there) for x, n in locate(which.dim, kernel.outer).items()})
        into = accesses.address(
            frame.pointer(store.buffer), store.buffer.dtype, store.offset, packer.at(place)
        )
        packer.write(place, into, steps.index, lesser(code, steps.index + count, packer.steps))
    return "in whole vectors"


class PanelPacker:
    """Packs panels. A column is one vector of units of one sum, and a step has a vector for each column."""

    def __init__(self, frame: Frame, kernel: Repacking) -> None:
        self._frame, self._code, self._kernel, self._matrix = frame, frame.code, kernel, kernel.matrix
        *_, step, self._vector, lane = kernel.axes
        self._lanes, self._span, self._dtype = (
            nominal(extent(lane)),
            kernel.span,
            kernel.stores[0].buffer.dtype,
        )
        self._weights = [store.value for store in kernel.stores[:: self._span]]
        self.steps, self._depth = nominal(extent(step)), nominal(extent(self._matrix.summed[-1]))

    def at(self, place: Point) -> Point:
        """The first point of the panel at `place`."""
        return place.bind(dict.fromkeys(self._kernel.axes[len(self._kernel.outer) :], 0))

    def starts(self, place: Point, vector: int) -> list[LlvmValue]:
        """For each sum, where the weights of one of a panel's vectors begin in the matrix."""
        corner = self.at(place).bind({self._vector: vector})
        return [address_of_weight(self._frame, weight, corner) for weight in self._weights]

    def write(self, place: Point, into: LlvmValue, first: Index, end: Index) -> None:
        """Packs some steps of the panel at `place`. A matrix that lies along its depth goes whole."""
        starts = [x for n in range(nominal(extent(self._vector))) for x in self.starts(place, n)]
        if self._matrix.along_depth:
            self._squares(starts, into)
        else:
            self._lines(starts, into, first, end)

    def _squares(self, starts: Sequence[LlvmValue], into: LlvmValue) -> None:
        code, lanes, span, whole = self._code, self._lanes, self._span, self._depth // self._span

        def square(start: LlvmValue, k: Index) -> list[LlvmValue]:
            runs = [
                Point({self._matrix.unit: n}).along(self._matrix.summed[0], k, lanes * span)
                for n in range(lanes)
            ]
            raws = [narrow(x, self._dtype) for x in self._matrix.values(self._frame, start, runs)]
            return transpose([code.regroup(x, DType.U32) for x in raws] if span > 1 else raws)

        with each_address(starts) as (column, start):
            with code.loop(0, whole, lanes) as each:
                step = lesser(code, each.index, whole - lanes)
                for n, vector in enumerate(square(start, step * span)):
                    code.store(vector, self._cell(into, step + n, column))
            if whole < self.steps:
                last = square(start, self._depth - lanes * span)[-1]
                code.store(last & 0xFFFF0000, self._cell(into, whole, column))

    def _lines(self, starts: Sequence[LlvmValue], into: LlvmValue, first: Index, end: Index) -> None:
        code, span, (*taps, axis) = self._code, self._span, self._matrix.summed
        with ExitStack() as loops:
            at = Point({x: loops.enter_context(code.loop(0, nominal(extent(x)))).index for x in taps})
            step = loops.enter_context(code.loop(first, end, nonempty=True)).index
            k = lesser(code, step * span, self._depth - span) if self._depth % span else step * span
            line = Accesses(self._frame).index(flat(taps), at) * self.steps + step
            for column, start in enumerate(starts):
                rows = [at.bind({axis: k + n}).along(self._matrix.unit, 0, self._lanes) for n in range(span)]
                vector, *second = (
                    narrow(x, self._dtype) for x in self._matrix.values(self._frame, start, rows)
                )
                for high in second:
                    low = code.select(code.value(k).equals(step * span), code.cast(vector, DType.U32), 0)
                    vector = low | code.cast(high, DType.U32) << 16
                code.store(vector, self._cell(into, line, column))

    def _cell(self, panel: LlvmValue, step: Index, column: Index) -> LlvmValue:
        down, across = map(nominal, self._kernel.pitches)
        return self._code.at(panel, step * down + column * across, self._dtype)
