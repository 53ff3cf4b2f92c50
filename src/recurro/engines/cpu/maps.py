"""Writes a map's loops, as its schedule says."""

from collections.abc import Sequence

from recurro.engines.cpu.frame import Frame
from recurro.engines.cpu.indexes import lesser, quotient
from recurro.engines.cpu.map_schedule import MapSchedule, schedule_map
from recurro.engines.cpu.points import Point
from recurro.engines.cpu.scalars import ScalarEmitter
from recurro.engines.cpu.writer import Index
from recurro.ir.dims import Symbol, provably_nonnegative
from recurro.lower.kernels import Map, stored
from recurro.lower.scalar import extent


def emit_map(frame: Frame, kernel: Map) -> str:
    schedule = schedule_map(kernel, frame.target)
    if schedule.shared is not None:
        frame.spread(schedule.passes(schedule.shared), schedule.cycles)
    _MapEmitter(frame, schedule).nest(schedule.kernel.axes, [Point()])
    return str(schedule)


class _MapEmitter:
    def __init__(self, frame: Frame, schedule: MapSchedule) -> None:
        self._frame, self._code, self._schedule, self._kernel = frame, frame.code, schedule, schedule.kernel
        self._scalars = ScalarEmitter(frame, changing=stored(self._kernel))

    def nest(self, axes: Sequence[Symbol], points: list[Point]) -> None:
        if not axes:
            self._scalars.store(self._kernel.stores, points)
            return
        axis, *inner = axes
        if not self._kernel.ordered and all(provably_nonnegative(other.high) for other in axes):
            from_data = [symbol for store in self._kernel.stores for symbol, _ in store.indices]
            self._scalars.hoist(self._kernel.scalars, points, [*axes, *from_data])
        size = self._scalars.accesses.index(extent(axis), points[0])
        if axis == self._schedule.vector:
            self._vectors(axis, size, inner, points[0])
            return
        start, stop = self._range(axis, size)
        with self._code.loop(start, stop, nonempty=stop is size and provably_nonnegative(axis.high)) as each:
            self.nest(inner, [point.bind({axis: each.index}) for point in points])

    def _vectors(self, axis: Symbol, size: Index, inner: Sequence[Symbol], point: Point) -> None:
        """Where the axis does not end on a whole vector, the last ones step back and do some points again.
        That needs no masks, and no second copy of the body unless the axis may be shorter than one vector."""
        code, lanes, unroll = self._code, self._schedule.lanes, self._schedule.unroll
        step = lanes * unroll

        def whole() -> None:
            passes = quotient(code, size + step - 1, step)
            start, stop = self._range(axis, passes)
            last = (passes - 1) * step
            with code.loop(start * step, stop * step, step, nonempty=stop is passes) as each:
                vectors = []
                for n in range(unroll):
                    first = each.index + n * lanes
                    fits = isinstance(last, int) and isinstance(size, int) and last + (n + 1) * lanes <= size
                    vectors.append(
                        point.along(axis, first if fits else lesser(code, first, size - lanes), lanes)
                    )
                self.nest(inner, vectors)

        def short() -> None:
            start, stop = self._range(axis, lesser(code, size, 1))
            with code.when(code.value(start) < stop):
                self.nest(inner, [point.along(axis, 0, lanes, code.first_lanes(size, lanes))])

        if provably_nonnegative(extent(axis) - lanes):
            whole()
        else:
            code.either(code.value(size) >= lanes, whole, short)

    def _range(self, axis: Symbol, passes: Index) -> tuple[Index, Index]:
        return self._frame.share(passes) if axis == self._schedule.shared else (0, passes)
