"""Keeps the sums of a tile in memory, where they take no registers."""

from collections.abc import Sequence
from typing import Self

from recurro.engines.cpu.contraction.schedule import Tiling
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.llvm.writer import Index, LlvmValue, Writer
from recurro.ir.dtype import DType
from recurro.runtime.abi import LINE


class WaitingSums:
    """So many vectors, side by side from `start`."""

    def __init__(self, start: LlvmValue, dtype: DType, lanes: int, count: int) -> None:
        self.start, self._code, self._dtype, self._lanes = start, start.code, dtype, lanes
        self._cells = [start.code.at(start, n * lanes, dtype) for n in range(count)]

    @classmethod
    def on_stack(cls, code: Writer, dtype: DType, lanes: int, count: int) -> Self:
        return cls(code.stack(dtype, count * lanes), dtype, lanes, count)

    @classmethod
    def holding(cls, sums: Sequence[LlvmValue]) -> Self:
        waiting = cls.on_stack(sums[0].code, sums[0].dtype, sums[0].lanes, len(sums))
        waiting.put(sums)
        return waiting

    def put(self, sums: Sequence[LlvmValue]) -> None:
        for value, cell in zip(sums, self._cells, strict=True):
            self._code.store(value, cell)

    def add(self, addends: Sequence[LlvmValue]) -> None:
        for value, cell in zip(addends, self._cells, strict=True):
            self._code.store(self._code.load(cell, self._dtype, self._lanes) + value, cell)

    def taken(self) -> list[LlvmValue]:
        return [self._code.load(cell, self._dtype, self._lanes) for cell in self._cells]


class WaitingTiles:
    """A thread's room for so many `tiles`, with so many `sums` for each of their vectors."""

    def __init__(self, frame: Frame, tiling: Tiling, dtype: DType, sums: int, tiles: int) -> None:
        self._code, self._dtype, self._lanes = frame.code, dtype, tiling.lanes
        self._columns = tiling.width * sums
        self._pitch = -(-tiling.height * self._columns * tiling.lanes * dtype.itemsize // LINE) * LINE
        self._room = frame.own(tiles * self._pitch)

    def of(self, tile: Index, height: int) -> WaitingSums:
        """The sums of a tile, row by row."""
        start = self._code.at(self._room, tile * self._pitch)
        return WaitingSums(start, self._dtype, self._lanes, height * self._columns)
