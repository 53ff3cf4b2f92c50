"""Writes the loops of one nest, as its schedule says."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from recurro.engines.cpu.kernel.folds import combine
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.kernel.scalars import ScalarEmitter
from recurro.engines.cpu.llvm.functions import apply
from recurro.engines.cpu.llvm.shuffles import lane_totals
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.engines.cpu.recurrence.matrices.nests import is_total, open_loads
from recurro.engines.cpu.recurrence.matrices.streams import StepStream
from recurro.engines.cpu.recurrence.matrices.tiling import NestSchedule
from recurro.ir.dims import Dim, Symbol, symbols_of
from recurro.lower.kernels import Store
from recurro.lower.offsets import nominal
from recurro.lower.scalar import Apply, Buffer, Fold, extent, new_axis
from recurro.ops.primitives.reductions import identity
from recurro.runtime.abi import LINE

#: The additions in flight that keep the multipliers busy.
_CHAINS = 8


class _Copy(NamedTuple):
    """One copy of the body in a tile, with its number along each axis."""

    point: Point
    place: Mapping[Symbol, int]

    def along(self, symbols: frozenset[Symbol]) -> tuple[int, ...]:
        return tuple(n for axis, n in self.place.items() if axis in symbols)


#: The sums in registers: for each total and each of its elements in the tile, one for each chain.
_Sums: TypeAlias = dict[tuple[Store, tuple[int, ...], int], LlvmValue]


class NestWriter:
    """Writes one nest. A total stays in registers over the innermost loops that it runs along.

    A total that runs along the vectors first keeps their lanes apart, and adds them up many at a time.
    """

    def __init__(self, frame: Frame, schedule: NestSchedule, streams: Sequence[StepStream]) -> None:
        self._streams = streams
        self._frame, self._code, self._schedule = frame, frame.code, schedule
        self._scalars, self._axes = ScalarEmitter(frame, fused=True), schedule.kernel.axes
        stores, lanes = schedule.kernel.stores, schedule.lanes
        self._stores = [store for store in stores if not is_total(store)]
        self._totals = {store: store.value for store in stores if isinstance(store.value, Fold)}
        self._loads = open_loads(schedule.kernel)
        self._lane = new_axis("lane", lanes)
        self._by_lane = {
            x: Buffer(x.buffer.dtype, x.buffer.size * lanes) for x in self._totals if schedule.adds_lanes(x)
        }

    def write(self) -> None:
        frame = self._frame
        for buffer in self._by_lane.values():
            frame.changing.add(buffer)
            frame.bind(buffer, frame.private(buffer.dtype, buffer.size))
        for buffer, first, burst in (stream for stream in self._streams if stream.burst):
            pointer = self._scalars.accesses.address(frame.pointer(buffer), buffer.dtype, first, Point())
            with self._code.loop(0, burst * buffer.dtype.itemsize, LINE) as line:
                self._code.prefetch(self._code.at(pointer, line.index))
        self._level(0, [_Copy(Point(), {})], {}, {})
        for total in self._by_lane:
            self._add_lanes(total)

    def _level(self, depth: int, tile: list[_Copy], starts: Mapping[Symbol, Index], sums: _Sums) -> _Sums:
        """Writes the loops from `depth` on, within a tile that begins at `starts`. It gives new `sums`."""
        self._load_shared(depth, tile)
        own = [total for total in self._totals if self._depth_of(total) == depth]
        for total in own:
            sums = sums | self._first_sums(total, tile, starts)
        if depth == len(self._axes):
            sums = self._body(tile, sums)
        else:
            axis = self._axes[depth]
            for start, stop, size in _runs(nominal(extent(axis)), self._schedule.stride(axis)):
                with self._code.loop(start, stop, size, list(sums.values())) as each:
                    inner, now = (
                        list(self._copies(tile, axis, each.index, size)),
                        {**starts, axis: each.index},
                    )
                    found = self._level(depth + 1, inner, now, dict(zip(sums, each.values, strict=True)))
                    each.values = list(found.values())
                sums = dict(zip(sums, each.values, strict=True))
        for total in own:
            self._store_sums(total, tile, sums)
        return {key: value for key, value in sums.items() if key[0] not in own}

    def _copies(self, tile: Sequence[_Copy], axis: Symbol, first: Index, size: int) -> Iterator[_Copy]:
        span = self._schedule.span(axis)
        for point, place in tile:
            for n, start in enumerate(range(0, size, span)):
                tail = self._code.first_lanes(size - start, span) if size - start < span else None
                is_vector, index = axis == self._schedule.vector, first + start
                new = point.along(axis, index, span, tail) if is_vector else point.bind({axis: index})
                yield _Copy(new, {**place, axis: n})

    def _load_shared(self, depth: int, tile: Sequence[_Copy]) -> None:
        """Loads what the loops from `depth` on do not change, once for all the copies that use an element."""
        for load in (x for x in self._loads if x.symbols.isdisjoint(self._axes[depth:])):
            values: dict[tuple[int, ...], LlvmValue] = {}
            for copy in tile:
                if (key := copy.along(load.symbols)) not in values:
                    (values[key],) = self._scalars.values(load, [copy.point])
                copy.point.known[load] = values[key]

    def _body(self, tile: Sequence[_Copy], sums: _Sums) -> _Sums:
        scalars, points, sums = self._scalars, [copy.point for copy in tile], dict(sums)
        for buffer, offset, _ in (stream for stream in self._streams if not stream.burst):
            for point in points[:: max(1, LINE // (self._schedule.lanes * buffer.dtype.itemsize))]:
                self._code.prefetch(
                    scalars.accesses.address(self._frame.pointer(buffer), buffer.dtype, offset, point)
                )
        for total, fold in self._totals.items():
            for factor in fold.body.operands if isinstance(fold.body, Apply) else ():
                scalars.values(factor, points)
            chains, seen = 1 + max(key[2] for key in sums if key[0] == total), Counter[tuple[int, ...]]()
            for copy in tile:
                element = copy.along(symbols_of(total.offset))
                key, tail = (total, element, seen[element] % chains), copy.point.tail
                seen[element] += 1
                (new,) = combine(scalars.values, fold.function, [sums[key]], fold.body, [copy.point])
                if tail is not None and total in self._by_lane:
                    new = self._code.select(tail, new, sums[key])
                sums[key] = new
        scalars.store(self._stores, points)
        return sums

    def _depth_of(self, total: Store) -> int:
        """The first of the innermost loops along which it sums."""
        return max(
            (n + 1 for n, axis in enumerate(self._axes) if axis in symbols_of(total.offset)), default=0
        )

    def _first_sums(self, total: Store, tile: Sequence[_Copy], starts: Mapping[Symbol, Index]) -> _Sums:
        """A total's sums before its innermost loops. They go on from memory if an outer loop adds too."""
        code, schedule, fold = self._code, self._schedule, self._totals[total]
        summed = [axis for axis in self._axes if axis not in symbols_of(total.offset)]
        empty = code.constant(identity(fold.function, fold.dtype), fold.dtype, schedule.lanes)
        done = sum(starts.get(axis, 0) for axis in summed)
        elements, chains = self._elements(total, tile), 1
        if any(schedule.loops(axis) for axis in summed if axis not in starts):
            copies = max(schedule.copies.get(axis, 1) for axis in summed)
            chains = min(copies, -(-_CHAINS // (len(elements) * len(self._totals))))
        sums: _Sums = {(total, element, n): empty for element in elements for n in range(chains)}
        for element, place in elements.items() if isinstance(done, LlvmValue) or done else ():
            earlier = self._scalars.accesses.load(*place, None)
            sums[total, element, 0] = code.select(code.value(done).equals(0), empty, earlier)
        return sums

    def _store_sums(self, total: Store, tile: Sequence[_Copy], sums: _Sums) -> None:
        for element, place in self._elements(total, tile).items():
            chains = [value for key, value in sums.items() if key[:2] == (total, element)]
            while len(chains) > 1:
                chains = [*chains[2:], apply(self._totals[total].function, *chains[:2])]
            self._scalars.accesses.store(chains, *place)

    def _elements(
        self, total: Store, tile: Sequence[_Copy]
    ) -> dict[tuple[int, ...], tuple[Buffer, Dim, Point]]:
        """Where each of a total's vectors in the tile is kept."""
        points = {copy.along(symbols_of(total.offset)): copy.point for copy in tile}
        if (buffer := self._by_lane.get(total)) is None:
            return {key: (total.buffer, total.offset, point) for key, point in points.items()}
        lanes = self._schedule.lanes
        offset = total.offset * lanes + self._lane.dim
        return {
            key: (buffer, offset, Point(x.indices).along(self._lane, 0, lanes)) for key, x in points.items()
        }

    def _add_lanes(self, total: Store) -> None:
        code, accesses, lanes, lane = self._code, self._scalars.accesses, self._schedule.lanes, self._lane
        for start, stop, count in _runs(nominal(total.buffer.size), lanes):
            with code.loop(start, stop, count) as each:
                runs = (Point().along(lane, (each.index + n) * lanes, lanes) for n in range(count))
                vectors = [accesses.load(self._by_lane[total], lane.dim, x, None) for x in runs]
                found = lane_totals(vectors, self._totals[total].function)
                tail = code.first_lanes(count, lanes) if count < lanes else None
                accesses.store(found, total.buffer, lane.dim, Point().along(lane, each.index, lanes, tail))


def _runs(size: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """The start, stop and step of a loop over the whole strides in `size`, and of one over the rest."""
    whole = size - size % stride
    return (run for run in ((0, whole, stride), (whole, size, size - whole)) if run[0] < run[1])
