"""Classifies a Loop's carries by how its body changes them, since exporters carry much that is not state."""

from collections import Counter as Tally
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

from recurro.errors import ModelError, NeedsDataError
from recurro.ir.graph import IRGraph, Value
from recurro.ops.array import cast, concat, join, split
from recurro.ops.builder import Tensor
from recurro.ops.items import Item, Subgraph, TensorList


@dataclass(frozen=True)
class LoopState:
    """A carry that is true state. A sequence is carried as its runs, so it has to keep their shapes."""

    first: Item

    def tensors(self, item: Item) -> Sequence[Tensor]:
        match self.first, item:
            case Tensor(), Tensor() as tensor:
                return [tensor]
            case TensorList(first), TensorList(runs) if len(runs) == len(first):
                return runs
            case TensorList(first), TensorList((whole,)) if first:
                return split(whole, [run.shape[0] for run in first], 0)
        raise NeedsDataError("a sequence or an optional changes from trip to trip")

    def take(self, tensors: Iterator[Tensor]) -> Item:
        if isinstance(self.first, TensorList):
            return TensorList(tuple(islice(tensors, len(self.first.runs))))
        return next(tensors)


@dataclass(frozen=True)
class Invariant:
    """A carry that the body passes on unchanged."""

    first: Item

    def at(self, trip: Tensor) -> Item:
        return self.first


@dataclass(frozen=True)
class Counter:
    """An integer carry that grows by `stride` with each trip."""

    first: Tensor
    stride: int

    def at(self, trip: Tensor) -> Item:
        return self.first + cast(trip * self.stride, self.first.dtype)


@dataclass(frozen=True)
class Appended:
    """A carry to which the body only appends `part`: to a sequence, or along `axis` of a tensor."""

    first: Item
    part: Value
    axis: int

    def at(self, trip: Tensor) -> Item:
        """Gives a placeholder, since the body does not read this carry."""
        return self.first

    def extended(self, parts: Tensor) -> Item:
        if isinstance(self.first, TensorList):
            return TensorList((*self.first.runs, parts))
        if not isinstance(self.first, Tensor):
            raise ModelError("it appends to an optional that holds nothing")
        return concat([self.first, join(parts, self.axis)], self.axis)


Carry: TypeAlias = LoopState | Invariant | Counter | Appended


def classify(body: Subgraph, initial: Sequence[Item]) -> list[Carry]:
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

    def kind(first: Item, before: Value, after: Value) -> Carry:
        if after is before:
            return Invariant(first)
        node = after.producer
        operands = [] if node is None else [_origin(value) for value in node.operands]
        if node is None or len(operands) != 2 or before not in operands:
            return LoopState(first)
        other = operands[operands[0] is before]
        is_count = isinstance(first, Tensor) and first.dtype.is_integer and first.type.size == 1
        if is_count and (stride := integer(other)) is not None:
            assert isinstance(first, Tensor)
            if node.op == "add" or (node.op == "sub" and operands[0] is before):
                return Counter(first, stride if node.op == "add" else -stride)
        only_grows = operands[0] is before and uses[before] == uses[after] == 1
        if only_grows and node.op == ("sequence_insert" if isinstance(first, TensorList) else "concat"):
            return Appended(first, other, node.attributes.get("axis", 0))
        return LoopState(first)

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
