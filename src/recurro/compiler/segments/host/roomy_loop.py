"""Runs in one native call a Loop that gives sequences, or outputs whose length the data decides.

The loop is compiled with room for so many entries, and the host cuts its results to the size that they
reached. If it runs out of room it starts again with several times as much, so both time and memory follow the
trips that are really made.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from recurro.compiler.segments.engine_segment import EngineSegment
from recurro.compiler.segments.host.entries import Entries, JoinedEntries, joined, stacked
from recurro.compiler.segments.segment import ModelCall, Segment
from recurro.compiler.transfers import DTYPE_NAMES, is_sequence, on_host
from recurro.compiler.variants.refusal import TurnedAwayError
from recurro.errors import ModelError, OutOfRangeError
from recurro.ir.graph import IRGraph, Node, Value, add_node
from recurro.ops.composites.control.with_room import Form
from recurro.ops.loops.room import ASSUMPTION, OUTGROWN, ROOMS
from recurro.runtime.executable import CHECKED_STREAM, CheckedStream

#: The shape of the first input: the size of each room, as symbols from the first call on.
ROOM_SHAPE = (0, *ROOMS)
_FIRST_ROOM, _GROWTH = 16, 4
#: In each call that uses little of it, the room shrinks by one part in so many.
_DECAY = 8

#: The `Form` of each input of a loop.
_Forms = tuple[int, ...]


class RoomyLoop:
    """One Loop node. `compiled` makes the segment of a graph, and `refusals` has those that failed."""

    def __init__(
        self,
        loop: Node,
        compiled: Callable[[IRGraph], EngineSegment],
        refusals: dict[Segment, TurnedAwayError],
    ) -> None:
        self._loop, self._compiled, self._refusals = loop, compiled, refusals
        self._segments: dict[_Forms, EngineSegment] = {}
        self._rooms = [_FIRST_ROOM for _ in ROOMS]
        #: The segment that ran the latest call, if one did.
        self.latest: EngineSegment | None = None

    def run(self, inputs: Sequence[Any], call: ModelCall) -> list[Any] | None:
        """Gives the loop's results, or None if no engine can take it whole in this call."""
        self.latest = None
        try:
            passed = list(map(_as_tensors, inputs))
        except ValueError:
            return None
        forms, operands = tuple(int(form) for form, _ in passed), [x for _, own in passed for x in own]
        if forms not in self._segments:
            self._segments.setdefault(forms, self._compiled(self._with_room(forms)))
        segment = self._segments[forms]
        if segment in self._refusals or any(x is None or x.dtype.name not in DTYPE_NAMES for x in operands):
            return None
        if segment.engine == "cuda":  # It would raise its faults only in a later call.
            call = call._replace(stream=CheckedStream(call.stream) if call.stream else CHECKED_STREAM)
        else:
            operands = [on_host(x, call.stream) for x in operands]
        rooms = list(self._rooms)
        while True:
            try:
                results = segment.run([np.empty((0, *rooms), np.bool_), *operands], call)
                shapes = [on_host(x, call.stream).tolist() for x in results[1::3]]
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
        return list(map(partial(_cut, call), results[::3], shapes, results[2::3]))

    def _with_room(self, forms: _Forms) -> IRGraph:
        """The graph that takes the room, and the tensors of each input."""
        loop, nodes, tensors, values = self._loop, list[Node](), list[Value](), {}
        inputs = [Value(name="room for its loop")]

        def fed(outer: Value) -> Value:
            inputs.append(outer)
            tensors.append(Value(name=outer.name))
            return tensors[-1]

        for value, form in zip(loop.operands, forms, strict=True):
            own = Value(name=value.name)
            if form == Form.TENSOR:
                # What is known of a tensor's sizes is found by its value.
                values[value] = fed(own if value in inputs else value)
            elif form == Form.EMPTY:
                values[value] = add_node(nodes, "sequence_empty")
            elif form == Form.STACKED:
                values[value] = add_node(nodes, "split_to_sequence", fed(own), keepdims=False)
            else:
                bounds = Value(name=f"bounds of {value.name}")
                values[value] = add_node(nodes, "uneven_list", fed(own), fed(bounds), axis=form)
        nodes.append(loop.copied(values))
        body = IRGraph(tuple(tensors), tuple(nodes), tuple(values[y] for y in loop.outputs))
        outputs = tuple(Value(name=f"{n} {forms}") for n in range(3 * len(loop.outputs)))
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


def _as_tensors(x: Any) -> tuple[int, list[Any]]:
    """The `Form` of an input, and the tensors in which it passes. Raises a ValueError if it has none."""
    if not is_sequence(x):
        return Form.TENSOR, [x]
    if not len(x):
        return Form.EMPTY, []
    uneven = joined(x)
    return (Form.STACKED, [stacked(x)]) if uneven is None else (uneven.axis, [uneven.slices, uneven.bounds])


def _is_roomy(room: int, results: Sequence[Any], shapes: Sequence[Sequence[int]]) -> bool:
    """Whether some results were padded, and all of those far more than they needed."""
    pairs = zip(results[::3], shapes, strict=True)
    used = [size for x, (_, _, *own) in pairs for size, most in zip(own, x.shape, strict=True) if size < most]
    bounds = (count for _, count, *_ in shapes if count)
    return max([*used, *bounds], default=room) * _GROWTH < room


def _cut(call: ModelCall, padded: Any, sizes: Sequence[int], bounds: Any) -> Any:
    form, count, *shape = sizes
    if form == Form.TENSOR and tuple(shape) == padded.shape:
        return padded
    x = np.require(on_host(padded, call.stream)[tuple(map(slice, shape))], requirements="C")
    if form == Form.TENSOR:
        return x
    if form == Form.STACKED:
        return Entries([], len(x), x)
    return JoinedEntries(x, on_host(bounds, call.stream)[:count], form)
