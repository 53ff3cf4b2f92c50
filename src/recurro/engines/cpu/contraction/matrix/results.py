"""Knows where the results of a contraction on the matrix unit lie, so that tiles need not wait for them."""

from collections.abc import Mapping, Sequence

from recurro.engines.cpu.contraction.matrix.squares import Squares
from recurro.engines.cpu.contraction.matrix.tiling import MatrixTiling
from recurro.engines.cpu.kernel.accesses import Accesses
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.ir.dims import stride_of, symbols_of
from recurro.lower.kernels import Contraction, Store, sums_of
from recurro.lower.offsets import nominal, strides
from recurro.lower.scalar import Buffer, Fold, Let, Load, extent, walk
from recurro.lower.views import number


class Results:
    """The stores of a kernel. If they are the bare sums, tiles whose rows all exist do them directly."""

    def __init__(self, frame: Frame, kernel: Contraction, tiling: MatrixTiling) -> None:
        self._frame, self._code, self._kernel, self._tiling = frame, frame.code, kernel, tiling
        self._sums = sums_of(kernel.scalars)
        self._pitch = self._direct_pitch()

    def need_epilogue(self, rows: Index) -> LlvmValue:
        """Whether the sums of a block of so many rows wait for the epilogue."""
        if self._pitch is None:
            return self._code.flag(True)
        if isinstance(rows, int):
            return self._code.flag(rows % self._tiling.lanes != 0)
        return (rows & self._tiling.lanes - 1).differs(0)

    def homes(
        self, waiting: Mapping[int, Squares], vectors: Sequence[Point], rows: Index
    ) -> tuple[list[LlvmValue], Index]:
        """Where a tile of such a block stores each column, and the pitch of its rows.

        `waiting` has the room for each, by its place among a row's sums. `vectors` are in the first row.
        """
        code, (pitch,) = self._code, {x.pitch for x in waiting.values()}
        if self._pitch is None:
            return [x.start for x in waiting.values()], pitch
        stores, waits, starts = {x.value: x for x in self._kernel.stores}, self.need_epilogue(rows), []
        for place, room in waiting.items():
            vector, n = divmod(place, len(self._sums))
            starts.append(
                code.select(waits, room.start, self._address(stores[self._sums[n]], vectors[vector]))
            )
        return starts, code.select(waits, pitch, self._pitch)

    def prefetch(self, vectors: Sequence[Point], panels: Index) -> None:
        """Asks for the lines that the epilogue will load and store so many `panels` on, in large buffers.

        Each row's are far from the next row's, so the processor would not foresee them.
        """
        code, stores = self._code, self._kernel.stores
        scalars = walk(x for store in stores for x in store.scalars)
        inner = {x.symbol for x in scalars if isinstance(x, Let)}
        inner |= {axis for x in scalars if isinstance(x, Fold) for axis in x.axes}
        inner |= {symbol for store in stores for symbol, _ in store.indices}
        accesses: list[Load | Store] = [*(x for x in scalars if isinstance(x, Load)), *stores]
        for x in accesses:
            is_run = stride_of(x.offset, self._kernel.unit) == 1 and inner.isdisjoint(symbols_of(x.offset))
            for vector in vectors if is_run and self._is_far(x.buffer) else ():
                ahead = panels * (self._tiling.width * self._tiling.lanes)
                code.prefetch(code.at(self._address(x, vector), ahead, x.buffer.dtype))

    def _direct_pitch(self) -> int | None:
        """The bytes between rows, if tiles can store them. They must be cached, and no vector step back."""
        kernel, stores, sums = self._kernel, self._kernel.stores, self._sums
        is_bare = (
            len(stores) == len(sums)
            and {x.value for x in stores} == set(sums)
            and all(x.start is number(0, x.dtype) for x in sums)
            and all(
                x.buffer.dtype is x.value.dtype and not (x.indices or self._is_far(x.buffer)) for x in stores
            )
        )
        is_whole = len(kernel.products) == 1 and extent(kernel.unit) % self._tiling.lanes == 0
        match [*{tuple(strides(x.offset, (*kernel.rows, kernel.unit)) or ()) for x in stores}]:
            case [(int(step), 1)] if is_bare and is_whole and not self._tiling.is_split:
                return step * sums[0].dtype.itemsize
        return None

    def _is_far(self, buffer: Buffer) -> bool:
        return nominal(buffer.size) * buffer.dtype.itemsize > self._frame.target.l2_bytes // 3

    def _address(self, access: Load | Store, point: Point) -> LlvmValue:
        pointer = self._frame.pointer(access.buffer)
        return Accesses(self._frame).address(pointer, access.buffer.dtype, access.offset, point)
