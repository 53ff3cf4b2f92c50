"""Chooses how a nest is run: the axis of its vectors, its tile, and the order of its loops."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from recurro.engines.cpu.kernel.costs import VectorCosts, weight
from recurro.engines.cpu.kernel.map_schedule import even_share
from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.recurrence.matrices.nests import is_total, open_loads, with_values
from recurro.ir.dims import Symbol, power_of_two, stride_of, symbols_of
from recurro.lower.kernels import Map, Store
from recurro.lower.offsets import flat, nominal, points, step_along
from recurro.lower.scalar import Buffer, Fold, Load, Scalar, extent

#: The copies of a body in one tile have at most this weight, and are at most so many.
_TILE_WEIGHT, _MOST_COPIES = 128, 8
#: The instructions that it takes to add up the lanes of a vector, among many.
_LANE_TOTAL = 5


@dataclass(frozen=True)
class NestSchedule:
    """A nest's schedule is the order of its loops, which is that of the axes of `kernel`, and its tile.

    A tile has so many `copies` of the body along each axis. Along `vector` each takes `lanes` points.
    """

    kernel: Map
    vector: Symbol | None
    lanes: int
    copies: Mapping[Symbol, int]
    #: The maps that lay out fixed matrices along its vectors, before the first step.
    packings: tuple[Map, ...]
    #: An estimate of its instructions.
    cost: float

    def span(self, axis: Symbol) -> int:
        """The values of an axis that one copy takes."""
        return self.lanes if axis == self.vector else 1

    def stride(self, axis: Symbol) -> int:
        """The values of an axis that one tile takes."""
        return self.span(axis) * self.copies.get(axis, 1)

    def loops(self, axis: Symbol) -> bool:
        return self.stride(axis) < nominal(extent(axis))

    def adds_lanes(self, total: Store) -> bool:
        return self.lanes > 1 and self.vector not in symbols_of(total.offset)


def schedule_nest(nest: Map, target: Target, is_fixed: Callable[[Load], bool]) -> NestSchedule:
    """A load that `is_fixed` gives the same in every step, so it may be packed."""
    options = [_along(nest, axis, target, is_fixed) for axis in reversed(nest.axes)]
    if not options:
        return NestSchedule(nest, None, 1, {}, (), weight(nest.scalars))
    schedule = min(options, key=lambda option: option.cost)
    schedule = replace(schedule, copies=_tile(schedule, target))
    return replace(schedule, kernel=replace(schedule.kernel, axes=_in_order(schedule)))


def _along(nest: Map, vector: Symbol, target: Target, is_fixed: Callable[[Load], bool]) -> NestSchedule:
    packed: dict[Scalar, Scalar] = {}
    packings = []
    for load in (x for x in open_loads(nest) if is_fixed(x)):
        if stride_of(load.offset, vector) not in (0, 1):
            axes = (*(axis for axis in nest.axes if axis in load.symbols and axis != vector), vector)
            store = Store(Buffer(load.dtype, points(axes)), flat(axes), load)
            packings.append(Map(axes, (store,)))
            packed[load] = Load(store.buffer, store.offset)
    nest = with_values(nest, packed)
    costs, size = VectorCosts(nest.scalars, target), nominal(extent(vector))
    lanes = min(costs.most, power_of_two(size))
    terms = [x.value.body if isinstance(x.value, Fold) else x.value for x in nest.stores]
    vectors = nominal(points(nest.axes)) // size * math.ceil(size / lanes)
    cost = vectors * costs.vector(terms, vector, lanes)
    for store in nest.stores:
        each = costs.access(store.offset, vector, lanes, frozenset(), store=True)
        if not is_total(store):
            cost += vectors * each
        else:
            cost += nominal(store.buffer.size) * (
                each / lanes if vector in symbols_of(store.offset) else _LANE_TOTAL
            )
    return NestSchedule(nest, vector, lanes, {}, tuple(packings), cost)


def _tile(schedule: NestSchedule, target: Target) -> dict[Symbol, int]:
    """A product of two matrices gets a tile that fills the registers. Any other nest is only unrolled."""
    nest, vector = schedule.kernel, schedule.vector
    assert vector is not None
    others = [axis for axis in _in_order(schedule) if axis != vector]
    totals = list(filter(is_total, nest.stores))
    loads = [x for x in open_loads(nest) if vector in x.symbols]
    if len(nest.stores) == len(totals) == 1 and not schedule.adds_lanes(totals[0]):
        for row in (axis for axis in reversed(others) if axis in symbols_of(totals[0].offset)):
            if not any(row in x.symbols for x in loads):
                width = even_share(extent(vector), schedule.lanes, target.registers // 8)
                height = even_share(extent(row), 1, min(target.registers * 3 // 4 // width, _MOST_COPIES))
                return {vector: width, row: height}
    most = max(
        1,
        min(
            _TILE_WEIGHT // (1 + weight(nest.scalars)),
            _MOST_COPIES,
            target.registers // 2 // (len(totals) or 1),
        ),
    )
    width = even_share(extent(vector), schedule.lanes, most)
    return {vector: width} | {row: even_share(extent(row), 1, most // width) for row in others[-1:]}


def _in_order(schedule: NestSchedule) -> tuple[Symbol, ...]:
    """The axes that most totals run along come last, so that those stay in registers. Else memory decides."""
    nest = schedule.kernel
    loads = (x.offset for x in open_loads(nest))
    offsets = [*loads, *(store.offset for store in nest.stores)]
    widest = max(offsets, key=lambda offset: len(symbols_of(offset).intersection(nest.axes)))

    def place(axis: Symbol) -> tuple[bool, int, int]:
        summing = sum(axis not in symbols_of(x.offset) for x in nest.stores if is_total(x))
        return schedule.loops(axis), summing, -abs(step_along(widest, axis))

    return tuple(sorted(nest.axes, key=place))
