"""Chooses how a map is run: which axes merge, which is the vector, and which the threads share out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from recurro.engines.cpu.costs import access_cost, outside_folds, typical, vector_cost
from recurro.engines.cpu.target import Target
from recurro.ir.dims import Dim, Symbol, ceil_divide, product, stride_of, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map
from recurro.lower.scalar import Check, Choose, Fold, Let, Load, Position, Rewriter, extent, new_axis, walk

#: About how many of the instructions that `costs` counts run in a cycle.
_INSTRUCTIONS_PER_CYCLE = 2
#: An axis with this many passes can be shared out evenly enough.
_ENOUGH_PASSES = 16


@dataclass(frozen=True)
class MapSchedule:
    """`kernel` has the axes after merging, and they nest in its order. A pass of the loop over `vector` takes
    `unroll` vectors of `lanes`. Threads share out the passes of the loop over `shared`."""

    kernel: Map
    vector: Symbol | None = None
    lanes: int = 1
    unroll: int = 1
    shared: Symbol | None = None
    cycles: Dim = 0

    def passes(self, axis: Symbol) -> Dim:
        return ceil_divide(extent(axis), self.lanes * self.unroll) if axis == self.vector else extent(axis)

    def __str__(self) -> str:
        shape = " x ".join(str(extent(axis)) for axis in self.kernel.axes) or "1"
        if self.vector is None:
            return f"{shape}, {'in order' if self.kernel.ordered else 'one at a time'}"
        return f"{shape}, {self.unroll} x {self.lanes} lanes along axis {self.kernel.axes.index(self.vector)}"


def schedule_map(kernel: Map, target: Target) -> MapSchedule:
    if kernel.ordered:
        return MapSchedule(kernel)
    kernel = _merged(kernel)
    floats = [x.dtype for x in walk(kernel.scalars) if x.dtype.is_float]
    most = target.lanes(DType.F64 if DType.F64 in floats and DType.F32 not in floats else DType.F32)
    costs = {axis: _cost_per_point(kernel, axis, most) for axis in (*reversed(kernel.axes), None)}
    vector = min(costs, key=costs.__getitem__)
    schedule = MapSchedule(kernel, cycles=_cycles(kernel, costs[vector]))
    if vector is not None:
        lanes = min(most, typical(extent(vector)))
        schedule = replace(schedule, vector=vector, lanes=lanes, unroll=_unroll(kernel, vector, lanes))
    # A size known only at run time may well be small, so a fixed one that is large enough comes first.
    passes = {axis: schedule.passes(axis) for axis in kernel.axes}
    worth = {
        a: min(n, _ENOUGH_PASSES) if isinstance(n, int) else _ENOUGH_PASSES - 1 for a, n in passes.items()
    }
    return replace(schedule, shared=max(worth, key=worth.__getitem__, default=None))


def _merged(kernel: Map) -> Map:
    """Neighbouring axes become one where every index steps through them as through one."""
    for n in reversed(range(len(kernel.axes) - 1)):
        outer, inner = kernel.axes[n : n + 2]
        if all(_contiguous(dim, outer, inner) for dim in _indexes(kernel)):
            joint = new_axis(inner.name, extent(outer) * extent(inner))
            rewrite = Rewriter({outer: 0, inner: joint.dim})
            stores = tuple(store.rewritten(rewrite) for store in kernel.stores)
            kernel = replace(kernel, axes=(*kernel.axes[:n], joint, *kernel.axes[n + 2 :]), stores=stores)
    return kernel


def _contiguous(dim: Dim, outer: Symbol, inner: Symbol) -> bool:
    if symbols_of(dim).isdisjoint((outer, inner)):
        return True
    fine = stride_of(dim, inner)
    return (
        fine is not None and outer not in symbols_of(fine) and stride_of(dim, outer) == fine * extent(inner)
    )


def _indexes(kernel: Map) -> Iterator[Dim]:
    yield from (store.offset for store in kernel.stores)
    # An axis in a bound is squared, so that it never passes for contiguous: merging does not rewrite bounds.
    yield from (axis.high * axis.high for axis in kernel.axes)
    for x in walk(kernel.scalars):
        match x:
            case Load(_, index) | Position(index):
                yield index
            case Choose(conditions):
                yield from conditions
            case Check(_, low, high):
                yield from (low, high)
            case Fold(_, axes):
                yield from (axis.high * axis.high for axis in axes)


def _cost_per_point(kernel: Map, axis: Symbol | None, most: int) -> float:
    size = 1 if axis is None else typical(extent(axis))
    if axis is not None and (size < 2 or any(axis in symbols_of(other.high) for other in kernel.axes)):
        return math.inf
    lanes, roots, varying = min(size, most), [], frozenset([axis] if axis else [])
    stores = 0.0
    for store in kernel.stores:
        value = store.value
        for symbol, index in reversed(store.indices):
            value = Let(symbol, index, value)
        roots.append(value)
        moved = {symbol for symbol, index in store.indices if index.symbols & varying}
        stores += access_cost(store.offset, varying | moved, axis, lanes, store=True)
    cost = (1 + stores + vector_cost(roots, axis, lanes, most)) * math.ceil(size / most) / size
    if axis is not None:
        once = [x for x in outside_folds(roots) if isinstance(x, Fold) and axis not in x.symbols]
        cost += vector_cost(once, None, 1, most) / size
    return cost


def _unroll(kernel: Map, vector: Symbol, lanes: int) -> int:
    """Unrolling gives a fold several chains, and spreads the cost of a loop over more of a cheap body."""
    size = extent(vector)
    varying = [x for x in outside_folds(kernel.scalars) if vector in x.symbols]
    if any(isinstance(x, Fold) for x in varying):
        most = 4 if len(walk(varying)) <= 24 else 2
    else:
        most = 2 if len(varying) <= 4 and product(map(typical, map(extent, kernel.axes))) >= 1024 else 1  # type: ignore[operator]
    if not isinstance(size, int):
        return most
    vectors = math.ceil(size / lanes)
    return math.ceil(vectors / math.ceil(vectors / most))


def _cycles(kernel: Map, cost_per_point: float) -> Dim:
    points = product(map(extent, kernel.axes))
    if any(axis in symbols_of(points) for axis in kernel.axes):
        return 0
    return points * math.ceil(16 * cost_per_point / _INSTRUCTIONS_PER_CYCLE) // 16
