"""Where in a kernel's axes an expression is evaluated: one point, or a vector of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from recurro.engines.cpu.writer import Index, Value
from recurro.ir.dims import Symbol
from recurro.lower.scalar import Scalar, Slot


@dataclass(frozen=True, eq=False)
class Point:
    """Start from `Point()`, and use `bind` and `along`. Sizes and loop counters need no binding."""

    #: The value of each axis. For the vector's own axis it is the first lane's.
    indices: Mapping[Symbol, Index] = field(default_factory=dict)
    #: The lanes take consecutive values of this axis.
    axis: Symbol | None = None
    lanes: int = 1
    #: The lanes that lie within the axis, if not all do. The first always does.
    tail: Value | None = None
    #: Whether the `Choose`s around the expression chose it, as a scalar or for each lane.
    chosen: Value | None = None
    #: For each slot, the address of unit 0 in this group and row. Slots hold `dtype.computed_as`.
    slots: Mapping[Slot, Value] = field(default_factory=dict)
    #: The values worked out here so far. A caller puts those of `Sum`s in it.
    known: dict[Scalar, Value] = field(default_factory=dict)

    def bind(self, indices: Mapping[Symbol, Index]) -> Point:
        """A point with these axes set as well, which keeps the known values that still hold."""
        stale = self.indices.keys() & indices.keys()
        known = {x: v for x, v in self.known.items() if stale.isdisjoint(x.symbols)} if stale else self.known
        return replace(self, indices={**self.indices, **indices}, known=dict(known))

    def along(self, axis: Symbol, start: Index, lanes: int, tail: Value | None = None) -> Point:
        """A vector of points, with `axis` from `start` on. It may have any number of lanes up to 32."""
        return replace(self.bind({axis: start}), axis=axis if lanes > 1 else None, lanes=lanes, tail=tail)

    def with_slots(self, slots: Mapping[Slot, Value]) -> Point:
        return replace(self, slots={**self.slots, **slots}, known=dict(self.known))

    def varying(self, symbols: frozenset[Symbol]) -> list[Symbol]:
        """Those of `symbols` that differ from lane to lane."""
        if self.lanes == 1:
            return []
        return [s for s in symbols if s == self.axis or getattr(self.indices.get(s), "lanes", 1) > 1]
