"""Writes a map's loops, as its schedule says."""

from collections.abc import Callable, Sequence

from recurro.engines.cpu.kernel.folds import hoist_folds
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.map_schedule import MapSchedule, schedule_map
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.kernel.scalars import ScalarEmitter
from recurro.engines.cpu.llvm.indexes import is_uneven, lesser, quotient
from recurro.engines.cpu.llvm.shuffles import transpose
from recurro.engines.cpu.llvm.writer import Index
from recurro.ir.dims import Symbol, provably_nonnegative
from recurro.lower.kernels import Map, Store, stored
from recurro.lower.scalar import Load, extent


def emit_map(frame: Frame, kernel: Map) -> str:
    """Schedules and writes a map that is a kernel of its own, and describes its schedule."""
    return _emit(frame, schedule_map(kernel, frame.target))


def emit_update(frame: Frame, kernel: Map) -> str:
    """As `emit_map`, for a map that may be given one array both to load from and to store to."""
    return _emit(frame, schedule_map(kernel, frame.target).without_repeats())


def _emit(frame: Frame, schedule: MapSchedule) -> str:
    if schedule.shared is not None:
        frame.spread(schedule.passes(schedule.shared), schedule.cycles(frame.target))
    write_map(frame, schedule)
    return str(schedule)


def write_map(frame: Frame, schedule: MapSchedule, fused: bool = False) -> None:
    """Writes a scheduled map, which may be a part of a larger kernel. `fused` is as for `ScalarEmitter`."""
    frame.changing.update(stored(schedule.kernel))
    _MapEmitter(frame, schedule, fused).nest(schedule.kernel.axes, [Point()])


class _MapEmitter:
    """Writes the nest of loops of one map.

    Where an axis does not end on a whole tile, the last tile steps back and does some points again. That
    needs no masks, and a second copy of the body only if the axis may be too short to step back in.
    """

    def __init__(self, frame: Frame, schedule: MapSchedule, fused: bool) -> None:
        self._frame, self._code, self._schedule, self._kernel = frame, frame.code, schedule, schedule.kernel
        self._scalars = ScalarEmitter(frame, fused)

    def nest(self, axes: Sequence[Symbol], tile: list[Point]) -> None:
        if not axes:
            self._body(tile)
            return
        axis, *inner = axes
        if not self._kernel.ordered and all(provably_nonnegative(other.high) for other in axes):
            from_data = [symbol for store in self._kernel.stores for symbol, _ in store.indices]
            hoist_folds(self._scalars.values, self._kernel.scalars, tile, [*axes, *from_data])
        size = self._scalars.accesses.index(extent(axis), tile[0])
        height = self._schedule.height if axis == self._schedule.row else 1
        if axis == self._schedule.vector and self._schedule.widens_last:
            assert isinstance(size, int)
            self._vectors_once(axis, size, inner, tile)
        elif axis == self._schedule.vector:
            self._by_size(
                axis,
                size,
                self._schedule.lanes,
                lambda: self._vectors(axis, size, inner, tile),
                lambda: self._part_vector(axis, size, inner, tile),
            )
        elif height > 1:
            self._by_size(
                axis,
                size,
                height,
                lambda: self._rows(axis, size, height, inner, tile),
                lambda: self._rows(axis, size, 1, inner, tile),
            )
        else:
            self._rows(axis, size, 1, inner, tile)

    def _by_size(
        self, axis: Symbol, size: Index, least: int, long: Callable[[], None], short: Callable[[], None]
    ) -> None:
        if provably_nonnegative(extent(axis) - least):
            long()
        else:
            self._code.either(self._code.value(size) >= least, long, short)

    def _rows(
        self, axis: Symbol, size: Index, height: int, inner: Sequence[Symbol], tile: list[Point]
    ) -> None:
        code, passes = self._code, quotient(self._code, size + height - 1, height)
        start, stop = self._range(axis, passes, size, height)
        some = stop is passes and (height > 1 or provably_nonnegative(axis.high))
        with code.loop(start * height, stop * height, height, nonempty=some) as each:
            first = each.index if extent(axis) % height == 0 else lesser(code, each.index, size - height)
            self.nest(inner, [point.bind({axis: first + n}) for n in range(height) for point in tile])

    def _vectors(self, axis: Symbol, size: Index, inner: Sequence[Symbol], tile: list[Point]) -> None:
        code, lanes = self._code, self._schedule.lanes
        step = lanes * self._schedule.width
        passes = quotient(code, size + step - 1, step)
        start, stop = self._range(axis, passes, size, step)
        with code.loop(start * step, stop * step, step, nonempty=stop is passes) as each:
            firsts = []
            for n in range(0, step, lanes):
                fits = extent(axis) % step == 0 or (isinstance(size, int) and n + lanes <= size % step)
                firsts.append(each.index + n if fits else lesser(code, each.index + n, size - lanes))
            self.nest(inner, [point.along(axis, first, lanes) for point in tile for first in firsts])

    def _vectors_once(self, axis: Symbol, size: int, inner: Sequence[Symbol], tile: list[Point]) -> None:
        """Vectors overlap only within the last tile, which loads all its points before it stores any."""
        code, lanes = self._code, self._schedule.lanes
        step = lanes * self._schedule.width
        last = max(size // step - 1, 0)
        start, stop = self._range(axis, last + 1, 1, 1)

        def vectors(firsts: Sequence[Index]) -> None:
            self.nest(inner, [point.along(axis, first, lanes) for point in tile for first in firsts])

        if last:
            with code.loop(start * step, lesser(code, stop, last) * step, step) as each:
                vectors([each.index + n for n in range(0, step, lanes)])
        with code.when((code.value(start) <= last) & (code.value(stop) > last)):
            vectors([min(n, size - lanes) for n in range(last * step, size, lanes)])

    def _part_vector(self, axis: Symbol, size: Index, inner: Sequence[Symbol], tile: list[Point]) -> None:
        code, lanes = self._code, self._schedule.lanes
        start, stop = self._range(axis, 1, 1, 1)
        with code.when((code.value(start) < stop) & (code.value(size) > 0)):
            self.nest(inner, [point.along(axis, 0, lanes, code.first_lanes(size, lanes)) for point in tile])

    def _range(self, axis: Symbol, passes: Index, size: Index, step: int) -> tuple[Index, Index]:
        if axis != self._schedule.shared or isinstance(self._frame.threads, int):
            return 0, passes
        return self._frame.share(passes, is_uneven(self._code, size, step))

    def _body(self, tile: list[Point]) -> None:
        scalars, (vector, row, side) = self._scalars, (self._schedule.vector, self._schedule.row, len(tile))
        if not self._schedule.transposed or side == 1 or tile[0].tail is not None:
            scalars.store(self._kernel.stores, tile)
            return
        assert vector is not None and row is not None
        corner = tile[0].indices
        across = [
            tile[0].bind({vector: corner[vector] + n}).along(row, corner[row], side) for n in range(side)
        ]
        for load in (x for x in self._schedule.transposed if isinstance(x, Load)):
            for point, value in zip(tile, transpose(scalars.values(load, across)), strict=True):
                point.known[load] = value
        turned = [x for x in self._schedule.transposed if isinstance(x, Store)]
        scalars.store([store for store in self._kernel.stores if store not in turned], tile)
        for store in turned:
            values = [self._code.splat(value, side) for value in scalars.values(store.value, tile)]
            for point, value in zip(across, transpose(values), strict=True):
                scalars.accesses.store([value], store.buffer, store.offset, point)
