"""Runs in one native call a Loop that gives sequences, or outputs whose length the data decides.

The loop is compiled with room for so many entries, and the host cuts its results to the size that they
reached. If it runs out of room it starts again with several times as much, so both time and memory follow the
trips that are really made.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recurro.compiler.segments.engine_segment import EngineSegment
from recurro.compiler.segments.entries import Entries, stacked
from recurro.compiler.segments.segment import ModelCall, Segment
from recurro.compiler.transfers import DTYPE_NAMES, is_sequence, on_host
from recurro.compiler.variants.refusal import TurnedAwayError
from recurro.errors import ModelError, OutOfRangeError
from recurro.ir.graph import IRGraph, Node, Value, add_node
from recurro.ops.room import ASSUMPTION, OUTGROWN, ROOMS

#: The shape of the first input: the room at each depth of nesting, as symbols from the first call on.
ROOM_SHAPE = (0, *ROOMS)
_FIRST_ROOM, _GROWTH = 16, 4
#: In each call that uses little of it, the room shrinks by one part in so many.
_DECAY = 8

#: For each input of a loop: None if it is a tensor, and else whether it is a sequence that has entries.
_Kinds = tuple[bool | None, ...]


class RoomyLoop:
    """One Loop node. `compiled` makes the segment of a graph, and `refusals` has those that failed."""

    def __init__(
        self,
        loop: Node,
        compiled: Callable[[IRGraph], EngineSegment],
        refusals: dict[Segment, TurnedAwayError],
    ) -> None:
        self._loop, self._compiled, self._refusals = loop, compiled, refusals
        self._segments: dict[_Kinds, EngineSegment] = {}
        self._rooms = [_FIRST_ROOM for _ in ROOMS]
        #: The segment that ran the latest call, if one did.
        self.latest: EngineSegment | None = None

    def run(self, inputs: Sequence[Any], call: ModelCall) -> list[Any] | None:
        """Gives the loop's results, or None if no engine can take it whole in this call."""
        kinds = tuple(bool(len(x)) if is_sequence(x) else None for x in inputs)
        if kinds not in self._segments:
            self._segments.setdefault(kinds, self._compiled(self._with_room(kinds)))
        segment, self.latest = self._segments[kinds], None
        if segment in self._refusals or (operands := _as_tensors(inputs, segment.engine, call)) is None:
            return None
        rooms = list(self._rooms)
        while True:
            try:
                results = segment.run([np.empty((0, *rooms), np.bool_), *operands], call)
                shapes = [on_host(x, call.stream).tolist() for x in results[1::2]]
                break
            except (TurnedAwayError, ModelError) as refusal:
                # Whether a fault of the model matters depends on the trips that are made.
                reasons = refusal.reasons if isinstance(refusal, TurnedAwayError) else {}
                self._refusals[segment] = TurnedAwayError(reasons)  # It has no traceback.
                return None
            except OutOfRangeError as fault:
                if fault.what == ASSUMPTION:
                    return None
                if fault.what not in OUTGROWN:
                    raise
                for n in OUTGROWN[fault.what]:
                    rooms[n] *= _GROWTH
        if rooms[0] > _FIRST_ROOM and _is_roomy(rooms[0], results, shapes):
            rooms[0] -= rooms[0] // _DECAY
        self._rooms, self.latest = rooms, segment
        return [
            _cut(x, bool(kind), shape, call) for x, (kind, *shape) in zip(results[::2], shapes, strict=True)
        ]

    def _with_room(self, kinds: _Kinds) -> IRGraph:
        """The graph that takes the room, and a tensor for each input that is no empty sequence."""
        loop, nodes, tensors, values = self._loop, list[Node](), [], {}
        inputs = [Value(name="room for its loop")]
        for value, kind in zip(loop.operands, kinds, strict=True):
            if kind is False:
                values[value] = add_node(nodes, "sequence_empty")
                continue
            # What is known of a tensor's sizes is found by its value.
            inputs.append(Value(name=value.name) if kind or value in inputs else value)
            tensors.append(x := Value(name=value.name))
            values[value] = add_node(nodes, "split_to_sequence", x, keepdims=False) if kind else x
        nodes.append(loop.copied(values))
        body = IRGraph(tuple(tensors), tuple(nodes), tuple(values[y] for y in loop.outputs))
        outputs = tuple(Value(name=f"{n} {kinds}") for n in range(2 * len(loop.outputs)))
        around = replace(
            loop,
            op="with_room",
            inputs=tuple(inputs),
            outputs=outputs,
            attributes={},
            regions=(body,),
            captures=len(tensors),
        )
        return IRGraph(tuple(inputs), (around,), outputs)


def _as_tensors(inputs: Sequence[Any], engine: str, call: ModelCall) -> list[Any] | None:
    """The inputs with each sequence stacked and empty ones left out, or None if no engine can hold them."""
    try:
        tensors = [stacked(x) if is_sequence(x) else x for x in inputs if not is_sequence(x) or len(x)]
    except ValueError:
        return None
    if any(x is None or x.dtype.name not in DTYPE_NAMES for x in tensors):
        return None
    return tensors if engine == "cuda" else [on_host(x, call.stream) for x in tensors]


def _is_roomy(room: int, results: Sequence[Any], shapes: Sequence[Sequence[int]]) -> bool:
    """Whether some results were padded, and all of those far more than they needed."""
    pairs = zip(results[::2], shapes, strict=True)
    used = [size for x, (_, *own) in pairs for size, most in zip(own, x.shape, strict=True) if size < most]
    return max(used, default=room) * _GROWTH < room


def _cut(padded: Any, is_list: bool, shape: Sequence[int], call: ModelCall) -> Any:
    if not is_list and tuple(shape) == padded.shape:
        return padded
    x = np.require(on_host(padded, call.stream)[tuple(map(slice, shape))], requirements="C")
    return Entries([], len(x), x) if is_list else x
