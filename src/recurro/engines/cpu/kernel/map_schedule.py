"""Chooses how a map is run: the axis of its vectors, the shape of its tile, and what threads share."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from recurro.engines.cpu.kernel.accesses import SHUFFLED_STRIDE, interleavings
from recurro.engines.cpu.kernel.costs import VectorCosts, outside_folds, weight
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dims import Dim, Symbol, ceil_divide, stride_of, symbols_of
from recurro.lower.kernels import Map, Store, loaded
from recurro.lower.offsets import calls_on, nominal, points
from recurro.lower.rewrite.axes import indices_of, moved
from recurro.lower.scalar import Apply, Convert, Fold, Let, Load, Scalar, extent, new_axis, walk

#: An axis with this many passes can be shared out evenly enough.
_ENOUGH_PASSES = 16
#: A map that costs less than this is not worth the time to compile a larger body.
_SMALL = 256
#: The copies of a body in one tile have at most this weight.
_TILE_WEIGHT = 256
_SQUARE_SIDES = (8, 4)


@dataclass(frozen=True)
class MapSchedule:
    """A map's schedule is the order of its loops, and the tile that one pass takes.

    Loops nest in the order of the axes of `kernel`, which may differ from those of the map given. A tile is
    `width` vectors of `lanes` along `vector`, at each of `height` values of `row`. Threads share out the
    passes of the loop over `shared`.
    """

    kernel: Map
    vector: Symbol | None = None
    lanes: int = 1
    width: int = 1
    row: Symbol | None = None
    height: int = 1
    #: The loads and stores that run along `row`, and go through a transposition of the square tile.
    transposed: tuple[Load | Store, ...] = ()
    shared: Symbol | None = None
    #: In instructions, for each point.
    cost: float = 0
    #: Whether the last tile along `vector` also takes what is left over, in place of a tile that steps back.
    widens_last: bool = False

    @property
    def repeats_points(self) -> bool:
        """Whether a tile may do points again that an earlier one has stored."""
        if self.row is not None and extent(self.row) % self.height != 0:
            return True
        return self.vector is not None and not self.widens_last and self._left_over != 0

    def without_repeats(self) -> MapSchedule:
        """The schedule with a wider last tile, if the sizes allow that."""
        can_widen = self.vector is not None and isinstance(extent(self.vector), int) and not self.transposed
        return replace(self, widens_last=can_widen and self._left_over != 0)

    @property
    def _left_over(self) -> Dim:
        assert self.vector is not None
        return extent(self.vector) % (self.lanes * self.width)

    def cycles(self, target: Target) -> Dim:
        """An estimate of one thread's time, or 0 where an axis's extent depends on another axis."""
        count = points(self.kernel.axes)
        if not symbols_of(count).isdisjoint(self.kernel.axes):
            return 0
        return count * math.ceil(16 * self.cost / target.costs.instructions_per_cycle) // 16

    @property
    def likely_cost(self) -> float:
        return self.cost * nominal(points(self.kernel.axes))

    def passes(self, axis: Symbol) -> Dim:
        step = self.lanes * self.width if axis == self.vector else self.height if axis == self.row else 1
        return ceil_divide(extent(axis), step)

    def __str__(self) -> str:
        shape = " x ".join(str(extent(axis)) for axis in self.kernel.axes) or "1"
        if self.vector is None:
            return f"{shape}, {'in order' if self.kernel.ordered else 'one at a time'}"
        tile = f"{self.height} x {self.width} vectors of {self.lanes}{' transposed' * bool(self.transposed)}"
        return f"{shape}, {tile} along axis {self.kernel.axes.index(self.vector)}"


def schedule_map(kernel: Map, target: Target) -> MapSchedule:
    costs = VectorCosts(kernel.scalars, target)
    if kernel.ordered:
        if not _puts_whole_rows(kernel):
            return MapSchedule(kernel)
        last = kernel.axes[-1]
        rows = MapSchedule(kernel, last, min(costs.most, nominal(extent(last))))
        if kernel.stores[0].buffer in loaded(kernel):
            rows = rows.without_repeats()
        return min((costed(x, costs) for x in (MapSchedule(kernel), rows)), key=lambda x: x.likely_cost)
    options = (option for form in _forms(kernel, costs.most) for option in _options(form, costs))
    schedule = min(options, key=lambda option: option.likely_cost)
    if schedule.vector is not None and not schedule.transposed:
        schedule = _tiled(schedule, schedule.vector, target)
    # A size known only at run time may well be small, so a fixed one that is large enough comes first.
    passes = {axis: schedule.passes(axis) for axis in schedule.kernel.axes}
    worth = {
        a: min(n, _ENOUGH_PASSES) if isinstance(n, int) else _ENOUGH_PASSES - 1 for a, n in passes.items()
    }
    return replace(schedule, shared=max(worth, key=worth.__getitem__, default=None))


def _puts_whole_rows(kernel: Map) -> bool:
    """Whether an ordered map overwrites or updates runs of neighbours along its last axis, which vectors can
    do. An update must not repeat a point, so it needs a run of a fixed length."""
    if len(kernel.stores) != 1 or not kernel.axes:
        return False
    (store,), last = kernel.stores, kernel.axes[-1]
    is_run = stride_of(store.offset, last) == 1 and all(
        last not in index.symbols for _, index in store.indices
    )
    reloads = {x.offset for x in walk(kernel.scalars) if isinstance(x, Load) and x.buffer is store.buffer}
    is_update = reloads == {store.offset} and isinstance(extent(last), int)
    return is_run and nominal(extent(last)) > 1 and (is_update or not reloads)


def _forms(kernel: Map, most: int) -> Iterator[Map]:
    """The map, and others that do the same and may suit vectors better."""
    yield kernel
    if not kernel.axes or not isinstance(size := extent(kernel.axes[-1]), int):
        return
    *outer, last = kernel.axes
    if any(isinstance(x, Fold) and last in symbols_of(points(x.axes)) for x in walk(kernel.scalars)):
        return
    # A division often has one quotient for a whole vector.
    if size % most == 0 and size > most and calls_on(indices_of(kernel), [last]):
        vector, lane = new_axis(f"{last.name}v", size // most), new_axis(f"{last.name}l", most)
        yield moved(kernel, (*outer, vector, lane), {last: vector.dim * most + lane.dim})
    # Short rows, such as complex numbers, become a store for each of their elements.
    if outer and size <= SHUFFLED_STRIDE and size * weight(kernel.scalars) <= _TILE_WEIGHT:
        stores = (store for n in range(size) for store in moved(kernel, outer, {last: n}).stores)
        yield replace(kernel, axes=tuple(outer), stores=tuple(stores))


def _options(kernel: Map, costs: VectorCosts) -> Iterator[MapSchedule]:
    """The schedules to choose from. Among those that cost the same, the first is the best."""
    free = [
        a
        for a in reversed(kernel.axes)
        if nominal(extent(a)) > 1 and a not in symbols_of(points(kernel.axes))
    ]
    for vector in free:
        lanes = min(costs.most, nominal(extent(vector)))
        yield (plain := costed(MapSchedule(kernel, vector, lanes), costs))
        for row in free if plain.likely_cost > _SMALL and math.isfinite(plain.cost) else ():
            fitting = (side for side in _SQUARE_SIDES if side <= min(lanes, nominal(extent(row))))
            side, transposed = next(fitting, 0), tuple(_transposable(kernel, vector, row))
            if (
                side
                and transposed
                and side * weight(kernel.scalars) <= _TILE_WEIGHT
                and _can_tile(kernel, row)
            ):
                yield costed(MapSchedule(kernel, vector, side, 1, row, side, transposed), costs)
    yield costed(MapSchedule(kernel), costs)


def _transposable(kernel: Map, vector: Symbol, row: Symbol) -> Iterator[Load | Store]:
    stores = [store for store in kernel.stores if not store.indices]
    pending = [store.value for store in stores]
    unconditional = dict.fromkeys(pending)
    while pending:
        if isinstance(x := pending.pop(), Apply | Convert):
            pending += (fresh := [child for child in x.children if child not in unconditional])
            unconditional |= dict.fromkeys(fresh)
    accesses: list[Load | Store] = [*(x for x in unconditional if isinstance(x, Load)), *stores]
    return (
        x for x in accesses if stride_of(x.offset, row) == 1 and stride_of(x.offset, vector) not in (0, 1)
    )


def costed(schedule: MapSchedule, costs: VectorCosts) -> MapSchedule:
    """The schedule with its cost filled in."""
    kernel, axis, lanes = schedule.kernel, schedule.vector, schedule.lanes
    roots, shuffled = [_with_indices(store) for store in kernel.stores], costs.machine.transposed_vector
    cost = 1 + costs.vector(roots, axis, lanes)
    for first, *others in interleavings(kernel.stores, axis):
        indirect = frozenset(symbol for symbol, index in first.indices if axis in index.symbols)
        cost += (
            shuffled * len(others)
            if others
            else costs.access(first.offset, axis, lanes, indirect, store=True)
        )
    for x in schedule.transposed:
        cost += shuffled - costs.access(x.offset, axis, lanes, frozenset(), isinstance(x, Store))
    if axis is None:
        return replace(schedule, cost=cost)
    size = nominal(extent(axis))
    once = [x for x in outside_folds(roots) if isinstance(x, Fold) and axis not in x.symbols]
    return replace(schedule, cost=(cost * math.ceil(size / lanes) + costs.vector(once, None, 1)) / size)


def _with_indices(store: Store) -> Scalar:
    value = store.value
    for symbol, index in reversed(store.indices):
        value = Let(symbol, index, value)
    return value


def _tiled(schedule: MapSchedule, vector: Symbol, target: Target) -> MapSchedule:
    """The schedule with a larger tile, which gives folds several chains and lets rows share loads.

    It also spreads the cost of the loop.
    """
    kernel = schedule.kernel
    if schedule.likely_cost <= _SMALL:
        return schedule
    folds = [x for x in outside_folds(kernel.scalars) if isinstance(x, Fold) and vector in x.symbols]
    size, copies = extent(vector), _TILE_WEIGHT // (1 + weight(kernel.scalars))
    if not folds:
        return replace(schedule, width=even_share(size, schedule.lanes, 2 if copies >= 32 else 1))
    sums = max(1, min(target.registers // 2 // len(folds), copies, 8))
    loads = [x for x in walk(folds) if isinstance(x, Load)]
    if not isinstance(size, int) and any(stride_of(x.offset, vector) is None for x in loads):
        return schedule  # Gathers gain nothing from a tile, and their copies are slow to compile.
    for row in reversed(kernel.axes):
        reuses = any(row not in x.symbols for x in loads) or nominal(size) <= 2 * schedule.lanes
        if row != vector and reuses and all(row in x.symbols for x in folds) and _can_tile(kernel, row):
            # Two vectors of eight fill a cache line.
            width = even_share(size, schedule.lanes, min(sums, math.ceil(16 / schedule.lanes)))
            return replace(schedule, width=width, row=row, height=even_share(extent(row), 1, sums // width))
    return replace(
        schedule, width=even_share(size, schedule.lanes, sums if isinstance(size, int) else min(sums, 4))
    )


def _can_tile(kernel: Map, row: Symbol) -> bool:
    """Whether a tile may span several values of `row`. They must all go through the same loops."""
    inner = [*kernel.axes, *(axis for x in walk(kernel.scalars) if isinstance(x, Fold) for axis in x.axes)]
    return nominal(extent(row)) > 1 and all(symbols_of(axis.high).isdisjoint([row]) for axis in inner)


def even_share(size: Dim, unit: int, most: int) -> int:
    """The fewest units in a pass that need no more passes over `size` than `most` would."""
    if not isinstance(size, int):
        return most
    count = math.ceil(size / unit)
    return math.ceil(count / math.ceil(count / most))
