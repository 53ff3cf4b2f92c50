"""The carries of a Loop that grow in a store, and the room that the host gives those whose end is unknown."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from recurro.errors import NeedsDataError, ShapeError
from recurro.ir.dims import Dim, maximum, provably_nonnegative
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType
from recurro.ops.array import concat, full, move_axis, pad, unsqueeze
from recurro.ops.builder import Builder, Tensor
from recurro.ops.composite import composite
from recurro.ops.composites.control.carries import Appended, LoopCarry, LoopState
from recurro.ops.composites.control.regions import as_tensor
from recurro.ops.items import Item, Subgraph, TensorList
from recurro.ops.lists import committed, put, stored_list
from recurro.ops.measuring import bound, is_measured, measure
from recurro.ops.room import give_room, room_in


@composite("with_room", method=None)
def with_room(room: Tensor, *, body: Subgraph) -> list[Tensor]:
    """Runs a body whose loops may add only so many entries, or make so many trips.

    `room` is empty, and its other dims are those numbers, one for each depth of nesting.
    Each of the body's results becomes two: its elements, padded to the most that there can be, and its shape.
    That starts with 1 for a sequence, whose entries are stacked, and with 0 for a tensor.
    """
    builder, results = room.builder, []
    give_room(builder, room.shape[1:])
    try:
        for item in body():
            is_list = isinstance(item, TensorList)
            x = _stacked(item, builder) if isinstance(item, TensorList) else as_tensor(item)
            results.append(pad(x, [0] * x.rank, [bound(builder, size) - size for size in x.shape]))
            results.append(builder.constant([int(is_list), *x.shape], DType.I64))
    except ShapeError as error:
        raise NeedsDataError(str(error)) from None
    return results


class FirstEntryError(Exception):
    """Abandons a trip, for one in which the type of the entries of an empty sequence is known."""

    def __init__(self, sequence: Untyped, entry: TensorType) -> None:
        self.sequence, self.entry = sequence, entry


class Untyped(TensorList):
    """An empty sequence that can have no store yet. Appending to it tells the loop that made it its type."""

    def extended(self, run: Tensor) -> TensorList:
        if not all(map(run.guards.has_hint, run.shape[1:])):
            raise NeedsDataError("the entries of a sequence change their shape")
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
        if not (first := self.first).runs:
            return ()
        some, builder = first.runs[0], first.runs[0].builder
        if first.store is not None:
            store = committed(first)
        else:
            if self.growth is None:
                more = room_in(builder)
            else:
                more = self.growth * (room_in(builder) if self.trips is None else self.trips)
            shape = (maximum(bound(builder, first.length + more), 1), *some.shape[1:])
            store = put(full(builder, shape, 0, some.dtype), first.runs, 0)
        return self._states(store, first.length)

    def enter(self, trip: Tensor, states: Iterator[Tensor]) -> Item:
        if not self.first.runs:
            return self.first
        store = next(states)
        if self.growth is None:
            return stored_list(store, measure(next(states), 0, store.shape[0]))
        return stored_list(store, self.first.length + self.growth * trip.dim("the trip"))

    def shown(self, given: Item) -> Item:
        assert isinstance(given, TensorList)
        return given if self.axis is None else move_axis(given.runs[0], 0, self.axis)

    def revised(self, given: Item, result: Item) -> LoopCarry:
        assert isinstance(given, TensorList)
        following = self._following(given, result)
        if not given.runs:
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
        if given.store is None:
            raise NeedsDataError("the type of a sequence depends on the data")
        following = self._following(given, result)
        store = put(given.store, following.runs, 0) if following.store is None else committed(following)
        return self._states(store, following.length), ()

    def last(self, trips: Tensor, states: Iterator[Tensor], stacks: Iterator[Tensor]) -> Item:
        return self.shown(self.enter(trips, states))

    def _states(self, store: Tensor, length: Dim) -> list[Tensor]:
        return [store] if self.is_regular else [store, store.builder.constant(length, DType.I64)]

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
    if (
        carry.result is None
        or not isinstance(first, TensorList)
        or len({x.shape[1:] for x in first.runs}) > 1
    ):
        return carry
    return Growing(
        first if first.runs or isinstance(first, Untyped) else Untyped(), carry.result, is_part, trips=trips
    )


def _stacked(sequence: TensorList, builder: Builder) -> Tensor:
    return concat(sequence.runs, 0) if sequence.runs else full(builder, (0,), 0, DType.F32)
