"""The carries of a Loop that grow in a store."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from recurro.errors import NeedsDataError
from recurro.ir.dims import Dim, maximum, provably_nonnegative
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ops.array import full, move_axis, unsqueeze
from recurro.ops.builder import Builder, Tensor
from recurro.ops.composites.control.carries import Appended, LoopCarry, LoopState
from recurro.ops.composites.control.regions import as_tensor
from recurro.ops.composites.control.uneven import as_uneven, empty_uneven
from recurro.ops.items import Item, TensorList
from recurro.ops.loops.lists import UnequalEntryError, committed, put, stored_list
from recurro.ops.loops.room import room_in
from recurro.ops.measuring import bound, is_measured, measure


class FirstEntryError(Exception):
    """Abandons a trip, for one in which the type of the entries of an empty sequence is known."""

    def __init__(self, sequence: Untyped, entry: TensorType) -> None:
        self.sequence, self.entry = sequence, entry

    def typed(self, builder: Builder) -> TensorList:
        """The empty sequence that takes such entries."""
        shape = self.entry.shape
        match [axis for axis, size in enumerate(shape) if not builder.guards.has_hint(size)]:
            case []:
                return TensorList((full(builder, (0, *shape), 0, self.entry.dtype),))
            case [axis]:
                return empty_uneven(builder, self.entry, axis)
        raise NeedsDataError("the entries of a sequence differ along several axes")


class Untyped(TensorList):
    """An empty sequence that can have no store yet. Appending to it tells the loop that made it its type."""

    def extended(self, run: Tensor) -> TensorList:
        raise FirstEntryError(self, TensorType(run.dtype, run.shape[1:]))


@dataclass(frozen=True)
class Growing(LoopCarry):
    """A sequence in a store. With an `axis`, it stands for a tensor, and holds its slices along that.

    The body's `result` is the next sequence, or if it `is_part`, what to append. If every trip adds `growth`
    entries, the length follows from the trip. With None it is a state.
    """

    first: TensorList
    is_part: bool = False
    axis: int | None = None
    growth: Dim | None = 1
    #: The number of trips, if that is known before they start.
    trips: Dim | None = None

    @property
    def is_regular(self) -> bool:
        return self.growth is not None

    def start(self) -> Sequence[Tensor]:
        return [
            x for part in self.first.parts if part.runs for x in self._states(self._store_for(part), part)
        ]

    def enter(self, trip: Tensor, states: Iterator[Tensor]) -> Item:
        def entered(first: TensorList) -> TensorList:
            store = next(states)
            if self.growth is None:
                return stored_list(store, measure(next(states), 0, store.shape[0]))
            return stored_list(store, first.length + self.growth * trip.dim("the trip"))

        return self.first.with_parts(*(entered(part) if part.runs else part for part in self.first.parts))

    def starting_from(self, first: TensorList) -> Growing:
        """The carry for another first sequence. The length of an uneven one's parts is a state."""
        return replace(self, first=first, growth=self.growth if first.uneven_axis is None else None)

    def admitting(self, found: UnequalEntryError) -> Growing:
        """The carry that also takes such an entry, if it may have been appended to a store of this one's."""
        first = self.first
        if self.axis is not None or first.uneven_axis is not None or first.store is not None:
            return self
        is_like = any(TensorType(x.dtype, x.shape[1:]) == found.entry for x in first.runs)
        return self.starting_from(as_uneven(first, found.axis)) if is_like else self

    def shown(self, given: Item) -> Item:
        assert isinstance(given, TensorList)
        return given if self.axis is None else move_axis(given.runs[0], 0, self.axis)

    def revised(self, given: Item, result: Item) -> LoopCarry:
        assert isinstance(given, TensorList)
        following = self._following(given, result)
        if not given.parts[0].runs:
            for run in following.runs:
                given.extended(run)
            return self
        if self.growth is None:
            return self
        growth, builder = following.length - given.length, given.runs[0].builder
        if following.store is None:
            return LoopState(self.first, self.result) if growth == 0 else replace(self, growth=None)
        is_even = not is_measured(builder, growth) and provably_nonnegative(growth)
        return self if growth == self.growth else replace(self, growth=growth if is_even else None)

    def leave(self, given: Item, result: Item) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        assert isinstance(given, TensorList)
        following, states = self._following(given, result), list[Tensor]()
        if following.uneven_axis != given.uneven_axis:
            raise NeedsDataError("a sequence is replaced by one of other entries")
        for old, new in zip(given.parts, following.parts, strict=True):
            if old.store is None:
                raise NeedsDataError("the type of a sequence depends on the data")
            states += self._states(put(old.store, new.runs, 0) if new.store is None else committed(new), new)
        return states, ()

    def last(self, trips: Tensor, states: Iterator[Tensor], stacks: Iterator[Tensor]) -> Item:
        return self.shown(self.enter(trips, states))

    def _store_for(self, first: TensorList) -> Tensor:
        if first.store is not None:
            return committed(first)
        some, builder = first.runs[0], first.runs[0].builder
        if self.growth is None:
            more = room_in(builder)
        else:
            more = self.growth * (room_in(builder) if self.trips is None else self.trips)
        shape = (maximum(bound(builder, first.length + more), 1), *some.shape[1:])
        return put(full(builder, shape, 0, some.dtype), first.runs, 0)

    def _states(self, store: Tensor, held: TensorList) -> list[Tensor]:
        return [store] if self.is_regular else [store, store.builder.constant(held.length, DType.I64)]

    def _following(self, given: TensorList, result: Item) -> TensorList:
        if self.is_part:
            part = as_tensor(result)
            return given.extended(unsqueeze(part, 0) if self.axis is None else move_axis(part, self.axis, 0))
        if not isinstance(result, TensorList):
            raise NeedsDataError("a sequence becomes something else")
        return result


def growing(carry: LoopCarry, trips: Dim | None) -> LoopCarry:
    """The carry that keeps in a store what this one keeps, if that may grow."""
    carry = (isinstance(carry, LoopState) and carry.appended) or carry
    first, is_part = carry.first, isinstance(carry, Appended)
    if isinstance(carry, Appended) and isinstance(first, Tensor):
        return Growing(
            TensorList((move_axis(first, carry.axis, 0),)), carry.result, True, carry.axis, trips=trips
        )
    if carry.result is None or not isinstance(first, TensorList):
        return carry
    if not first.parts[0].runs:
        first = first if isinstance(first, Untyped) else Untyped()
    return Growing(first, carry.result, is_part, trips=trips).starting_from(first)
