"""Classifies a Loop's carries by how its body changes them, since exporters carry much that is not state."""

from __future__ import annotations

from collections import Counter as Tally
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from recurro.errors import ModelError, NeedsDataError
from recurro.ir.dims import Dim
from recurro.ir.graph import IRGraph, TensorType, Value
from recurro.ops.array import cast, concat, join, split
from recurro.ops.builder import Tensor
from recurro.ops.composites.control.regions import as_tensor
from recurro.ops.items import Item, Subgraph, TensorList
from recurro.ops.loops.lists import last_entries
from recurro.ops.loops.room import room_in
from recurro.ops.loops.varying import VaryingAxis, extents_of, padded, unpadded, varying_axes
from recurro.ops.measuring import can_measure

#: A loop that reads only this many of the last entries of its sequence can keep them as states.
_LONGEST_TAIL = 8


@dataclass(frozen=True)
class LoopCarry:
    """How a loop holds one value from trip to trip. This base holds nothing, since the value never changes.

    `result` is the value of the body that the next trip needs, if any.
    """

    first: Item
    result: Value | None = None

    def start(self) -> Sequence[Tensor]:
        """The states that it keeps, as the first trip gets them."""
        return ()

    def enter(self, trip: Tensor, states: Iterator[Tensor]) -> Item:
        """Its value in that trip. It takes its own from `states`."""
        return self.first

    def shown(self, given: Item) -> Item:
        """What the body gets, in a trip in which the carry is `given`."""
        return given

    def revised(self, given: Item, result: Item) -> LoopCarry:
        """The carry that suits a body which makes `result` from `given`. That is this one, if it does."""
        return self

    def leave(self, given: Item, result: Item) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Its next states, and what it yields."""
        return (), ()

    def last(self, trips: Tensor, states: Iterator[Tensor], stacks: Iterator[Tensor]) -> Item:
        """Its value after the loop. It takes its own from the last `states` and the `stacks` of yields."""
        return self.enter(trips, states)


@dataclass(frozen=True)
class Counter(LoopCarry):
    """An integer carry that grows by `stride` with each trip."""

    stride: int = 0

    def enter(self, trip: Tensor, states: Iterator[Tensor]) -> Item:
        assert isinstance(self.first, Tensor)
        return self.first + cast(trip * self.stride, self.first.dtype)


@dataclass(frozen=True)
class Appended(LoopCarry):
    """A carry to which the body only appends `result`: to a sequence, or along `axis` of a tensor.

    The body does not read it, and is given the first value as a placeholder.
    """

    axis: int = 0

    def leave(self, given: Item, result: Item) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return (), [as_tensor(result)]

    def last(self, trips: Tensor, states: Iterator[Tensor], stacks: Iterator[Tensor]) -> Item:
        if isinstance(self.first, TensorList):
            return self.first.extended(next(stacks))
        if not isinstance(self.first, Tensor):
            raise ModelError("it appends to an optional that holds nothing")
        return concat([self.first, join(next(stacks), self.axis)], self.axis)


@dataclass(frozen=True)
class LoopState(LoopCarry):
    """A carry that is true state. A sequence is carried as its runs, so it has to keep their shapes.

    If it is a tensor that the body reads and also appends to, `appended` says how.
    """

    appended: Appended | None = None

    def start(self) -> Sequence[Tensor]:
        return self.leave(self.first, self.first)[0]

    def enter(self, trip: Tensor, states: Iterator[Tensor]) -> Item:
        if isinstance(self.first, TensorList):
            return TensorList(tuple(islice(states, len(self.first.runs))))
        return next(states)

    def revised(self, given: Item, result: Item) -> LoopCarry:
        if isinstance(given, Tensor) and isinstance(result, Tensor) and not self.appended:
            axes = varying_axes(given.builder, extents_of(given), extents_of(result))
            return Varying(self.first, self.result, axes) if axes else self
        added = _added_runs(given, result)
        return Tail(self.first, self.result, TensorList(added).length) if added else self

    def leave(self, given: Item, result: Item) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        match self.first, result:
            case Tensor(), Tensor() as tensor:
                return [tensor], ()
            case TensorList(first), TensorList(runs) if len(runs) == len(first):
                return runs, ()
            case TensorList(first), TensorList((whole,)) if first:
                return split(whole, [run.shape[0] for run in first], 0), ()
        raise NeedsDataError("a sequence or an optional changes from trip to trip")


@dataclass(frozen=True)
class Varying(LoopCarry):
    """A tensor whose size along some `axes` is measured, as when finished rows are dropped."""

    axes: tuple[VaryingAxis, ...] = ()

    def start(self) -> Sequence[Tensor]:
        first = as_tensor(self.first)
        if not can_measure(first.builder):
            room_in(first.builder)  # Only then will the host cut the last value to its size.
        return padded(first, self.axes, object())

    def enter(self, trip: Tensor, states: Iterator[Tensor]) -> Item:
        return unpadded(states, self.axes, trip)

    def leave(self, given: Item, result: Item) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return padded(as_tensor(result), self.axes, Varying), ()


@dataclass(frozen=True)
class Tail(LoopCarry):
    """A sequence to which every trip appends `growth` entries, and of which the body reads only the last few.

    Those are states, and what is appended is yielded, so the loop is as plain a scan as any. In place of the
    earlier entries the body gets a tensor that nothing computes. `reads_earlier` tells if that was used.
    """

    growth: Dim = 1

    def start(self) -> Sequence[Tensor]:
        assert isinstance(self.first, TensorList)
        if not (last := last_entries(self.first, _LONGEST_TAIL)[1]):
            raise NeedsDataError("a sequence that it reads starts empty")
        return list(takewhile(lambda x: x.shape == last[-1].shape, reversed(last)))[::-1]

    def enter(self, trip: Tensor, states: Iterator[Tensor]) -> Item:
        assert isinstance(self.first, TensorList)
        last, builder = tuple(islice(states, len(self.start()))), trip.builder
        if trip.known is None or not builder.guards.has_hint(self.growth):
            raise NeedsDataError("the length of a sequence that it reads depends on the data")
        length = self.first.length - len(last) + self.growth * trip.dim("the trip")
        earlier = Value(TensorType(last[0].dtype, (length, *last[0].shape[1:])))
        return TensorList((Tensor(builder, earlier, builder.scopes[0]), *last))

    def leave(self, given: Item, result: Item) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        assert isinstance(given, TensorList)
        added, depth = _added_runs(given, result), len(given.runs) - 1
        if not added or TensorList(added).length != self.growth:
            raise NeedsDataError("a sequence that it reads does not grow evenly")
        return last_entries(TensorList((*given.runs[1:], *added)), depth)[1], [concat(added, 0)]

    def last(self, trips: Tensor, states: Iterator[Tensor], stacks: Iterator[Tensor]) -> Item:
        assert isinstance(self.first, TensorList)
        list(islice(states, len(self.start())))
        return self.first.extended(join(next(stacks), 0))


def reads_earlier(given: Item, results: Sequence[Tensor]) -> bool:
    """Whether a trip's results need the earlier entries of a `Tail`, for which it was `given` this."""
    assert isinstance(given, TensorList)
    return any(given.runs[0].value in x.builder.lineage(x) for x in results)


def _added_runs(given: Item, result: Item) -> tuple[Tensor, ...]:
    """The runs that were appended to the sequence `given`, if `result` is that with some more."""
    if isinstance(given, TensorList) and isinstance(result, TensorList):
        return result.runs[len(given.runs) :] if result.runs[: len(given.runs)] == given.runs else ()
    return ()


def classify(body: Subgraph, initial: Sequence[Item]) -> list[LoopCarry]:
    """Gives the kind of each carry of a loop with this body."""
    graph = body.graph.pruned()
    captured = dict(zip(graph.inputs[body.arity :], body.captured, strict=True))
    uses = _uses(graph)

    def integer(value: Value) -> int | None:
        if value.producer is not None and value.producer.op == "constant":
            array = value.producer.attributes["value"]
        else:
            array = item.known if isinstance(item := captured.get(value), Tensor) else None
        return int(array) if array is not None and array.ndim == 0 and array.dtype.kind == "i" else None

    def kind(first: Item, before: Value, after: Value) -> LoopCarry:
        if after is before:
            return LoopCarry(first)
        node = after.producer
        operands = [] if node is None else [_origin(value) for value in node.operands]
        if node is None or len(operands) != 2 or before not in operands:
            return LoopState(first, after)
        other = operands[operands[0] is before]
        is_count = isinstance(first, Tensor) and first.dtype.is_integer and first.type.size == 1
        if is_count and (stride := integer(other)) is not None:
            assert isinstance(first, Tensor)
            if node.op == "add" or (node.op == "sub" and operands[0] is before):
                return Counter(first, stride=stride if node.op == "add" else -stride)
        is_list = isinstance(first, TensorList)
        if operands[0] is not before or node.op != ("sequence_insert" if is_list else "concat"):
            return LoopState(first, after)
        appended = Appended(first, other, node.attributes.get("axis", 0))
        if uses[before] == uses[after] == 1:
            return appended
        return LoopState(first, after, None if is_list else appended)

    return list(map(kind, initial, graph.inputs[2:], map(_origin, graph.outputs[1:])))


def appended_to_sequences(body: IRGraph, carries: int) -> dict[int, Value]:
    """Finds, by position, what a loop's body appends to each carried sequence that it does not
    otherwise use.
    """
    uses, found = _uses(body.pruned()), {}
    for n, (before, after) in enumerate(
        zip(body.inputs[2 : 2 + carries], map(_origin, body.outputs[1:]), strict=False)
    ):
        node = after.producer
        if node is None or node.op != "sequence_insert" or len(node.operands) != 2:
            continue
        if _origin(node.operands[0]) is before and uses[before] == uses[after] == 1:
            found[n] = node.operands[1]
    return found


def _uses(graph: IRGraph) -> Tally[Value]:
    readers = [node.operands for node in graph.nodes if node.op != "identity"]
    return Tally(_origin(value) for values in (*readers, graph.outputs) for value in values)


def _origin(value: Value) -> Value:
    while value.producer is not None and value.producer.op == "identity":
        value = value.producer.operands[0]
    return value
