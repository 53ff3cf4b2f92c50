"""The place along a kernel's axes at which an expression is evaluated: one point, or a vector of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.ir.dims import Symbol
from recurro.lower.scalar import Scalar, Sum, walk


@dataclass(eq=False, slots=True)
class Point:
    """A point gives values to a kernel's axes. With `lanes`, it is a run of neighbours along one axis.

    Start from `Point()`, and use `bind` and `along`. Sizes and loop counters need no binding.
    """

    #: The value of each axis. For the vector's own axis it is the first lane's.
    indices: Mapping[Symbol, Index] = field(default_factory=dict)
    #: The lanes take consecutive values of this axis.
    axis: Symbol | None = None
    lanes: int = 1
    #: The lanes that lie within the axis, if not all do. The first always does.
    tail: LlvmValue | None = None
    #: Whether the `Choose`s around the expression chose it, as a scalar or for each lane.
    chosen: LlvmValue | None = None
    #: The values worked out here so far. A caller puts those of `Sum`s in it.
    known: dict[Scalar, LlvmValue] = field(default_factory=dict)

    def bind(self, indices: Mapping[Symbol, Index]) -> Point:
        """A point with these axes set as well, which keeps the known values that still hold."""
        stale = self.indices.keys() & indices.keys()
        known = {x: value for x, value in self.known.items() if stale.isdisjoint(x.symbols)}
        return Point({**self.indices, **indices}, self.axis, self.lanes, self.tail, self.chosen, known)

    def along(self, axis: Symbol, start: Index, lanes: int, tail: LlvmValue | None = None) -> Point:
        """A vector of points, with `axis` from `start` on. It may have any number of lanes up to 32."""
        point = self.bind({axis: start})
        point.axis, point.lanes, point.tail = axis if lanes > 1 else None, lanes, tail
        return point

    def from_lane(self, first: int) -> Point:
        """This whole vector, without the lanes before `first`."""
        assert self.axis is not None and self.tail is None
        indices = {
            axis: lanes_from(x, first) if isinstance(x, LlvmValue) else x for axis, x in self.indices.items()
        }
        return Point(indices).along(self.axis, self.indices[self.axis] + first, self.lanes - first)

    def varying(self, symbols: frozenset[Symbol]) -> list[Symbol]:
        """Those of `symbols` that differ from lane to lane."""
        if self.lanes == 1:
            return []
        return [s for s in symbols if s == self.axis or getattr(self.indices.get(s), "lanes", 1) > 1]

    def varies(self, scalar: Scalar) -> bool:
        return self.lanes > 1 and (
            bool(self.varying(scalar.symbols)) or any(isinstance(x, Sum) for x in walk([scalar]))
        )


def lanes_from(x: LlvmValue, first: int) -> LlvmValue:
    """The lanes of `x` from `first` on. A scalar stands for every lane, and so stays as it is."""
    return x if x.lanes == 1 else x.code.shuffle(x, x, range(first, x.lanes))
