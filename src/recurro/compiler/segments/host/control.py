"""Segments that drive an If, a Loop, a Scan or a SequenceMap from the host, and run compiled regions.

They are used where shapes change from pass to pass or with the branch, or where a region has to be cut.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from recurro.compiler.segments.host.roomy_loop import RoomyLoop
from recurro.compiler.segments.segment import HostSegment, ModelCall, PlacedKernel, Segment
from recurro.compiler.transfers import is_sequence, on_host
from recurro.errors import InputError, ModelError
from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph
from recurro.ops.composite import describe

#: Stands for an input that a body does not read.
_UNREAD = np.array(False)


class HostDriven(HostSegment):
    """A segment of one control-flow node, whose regions are segments that the host calls."""

    def __init__(self, graph: IRGraph, engine: str, compiled: Callable[[IRGraph], Segment]) -> None:
        super().__init__(graph, engine, "host", "driven from the host")
        self._regions = [compiled(body) for body in self._bodies()]

    def run(self, inputs: Sequence[Any], call: ModelCall) -> list[Any]:
        given = iter(inputs)
        operands = [None if value is None else next(given) for value in self._node.inputs]
        own = len(operands) - self._node.captures
        results = self._drive(operands[:own], operands[own:], call)
        if len(results) < len(self.graph.outputs):
            raise self._malformed(f"expected at most {len(results)} outputs, got {len(self.graph.outputs)}")
        return results[: len(self.graph.outputs)]

    def kernels(self) -> Iterator[PlacedKernel]:
        yield self._kernel
        for region in self._regions:
            yield from region.kernels()

    def _bodies(self) -> Sequence[IRGraph]:
        return self._node.regions

    def _drive(self, operands: list[Any], captured: list[Any], call: ModelCall) -> list[Any]:
        raise NotImplementedError

    def _call(self, number: int, inputs: Sequence[Any], call: ModelCall) -> list[Any]:
        region = self._regions[number]
        if len(inputs) != len(region.graph.inputs):
            raise self._malformed(
                f"its subgraph has {len(region.graph.inputs)} inputs, and gets {len(inputs)}"
            )
        return region.run(inputs, call)

    def _scalar(self, value: Any, what: str, call: ModelCall) -> Any:
        array = on_host(value, call.stream)
        if not isinstance(array, np.ndarray) or array.size != 1 or array.dtype.kind not in "bi":
            raise self._malformed(f"expected one bool or integer as its {what}")
        return array.item()

    def _length(self, sequences: Sequence[Any]) -> int:
        if len(lengths := sorted(set(map(len, sequences)))) != 1:
            raise InputError(f"{describe(self._node)}: expected sequences of one length, got {lengths}")
        return lengths[0]

    def _stack(self, steps: Sequence[Any], call: ModelCall) -> Array:
        arrays = [on_host(step, call.stream) for step in steps]
        if len(shapes := {array.shape for array in arrays}) > 1:
            found = " and ".join(str(list(shape)) for shape in sorted(shapes)[:2])
            raise InputError(f"{describe(self._node)}: expected one shape for a scan output, got {found}")
        return np.stack(arrays)

    def _malformed(self, fault: str) -> ModelError:
        return ModelError(f"{describe(self._node)}: {fault}")


class HostIf(HostDriven):
    def _drive(self, operands: list[Any], captured: list[Any], call: ModelCall) -> list[Any]:
        return self._call(0 if self._scalar(operands[0], "condition", call) else 1, captured, call)


class HostLoop(HostDriven):
    """Drives a Loop. If its body only appends to a sequence, it is made to give just the new element.

    It does so only for calls that `whole` cannot run.
    """

    whole: RoomyLoop | None = None

    def run(self, inputs: Sequence[Any], call: ModelCall) -> list[Any]:
        results = self.whole.run(inputs, call) if self.whole else None
        return super().run(inputs, call) if results is None else results

    def kernels(self) -> Iterator[PlacedKernel]:
        return self.whole.latest.kernels() if self.whole and self.whole.latest else super().kernels()

    def _bodies(self) -> Sequence[IRGraph]:
        from recurro.ops.composites.control.carries import appended_to_sequences

        (body,) = self._node.regions
        self._appended = appended_to_sequences(body, max(len(self._node.inputs) - self._node.captures - 2, 0))
        outputs = (self._appended.get(n, y) for n, y in enumerate(body.outputs, -1))
        return [replace(body, outputs=tuple(outputs))]

    def _drive(self, operands: list[Any], captured: list[Any], call: ModelCall) -> list[Any]:
        limit, condition, *carries = operands + [None] * (2 - len(operands))
        trips = count() if limit is None else range(self._scalar(limit, "trip count", call))
        going = condition is None or bool(self._scalar(condition, "condition", call))
        if not all(is_sequence(carries[n]) for n in self._appended):
            raise self._malformed("its body inserts into a carry that is no sequence")
        sequences, yielded = {n: list(carries[n]) for n in self._appended}, []

        def one_pass(trip: int) -> list[Any]:
            passed = (_UNREAD if n in sequences else x for n, x in enumerate(carries))
            return self._call(0, [np.array(trip), np.array(True), *passed, *captured], call)

        for trip in trips:
            if not going:
                break
            following, *results = one_pass(trip)
            going = bool(self._scalar(following, "condition", call))
            carries, yields = results[: len(carries)], results[len(carries) :]
            yielded.append(yields)
            for n, sequence in sequences.items():
                self._append(sequence, on_host(carries[n], call.stream))
        finals = [sequences.get(n, x) for n, x in enumerate(carries)]
        if yielded or len(self.graph.outputs) <= len(carries):
            return [*finals, *(self._stack(steps, call) for steps in zip(*yielded, strict=True))]
        # Only the body can say what types its scan outputs have.
        return [*finals, *(np.empty((0, *y.shape), y.dtype) for y in one_pass(0)[1 + len(carries) :])]

    def _append(self, sequence: list[Array], element: Any) -> None:
        if not isinstance(element, np.ndarray) or (sequence and sequence[0].dtype != element.dtype):
            raise self._malformed("its body inserts something other than a tensor of the sequence's dtype")
        sequence.append(element)


class HostScan(HostDriven):
    def _drive(self, operands: list[Any], captured: list[Any], call: ModelCall) -> list[Any]:
        split = len(operands) - self._node.attributes["num_scan_inputs"]
        carries, sequences = operands[:split], []
        for n, operand in enumerate(operands[split:]):
            x = on_host(operand, call.stream)
            axis, direction = self._layout("input", n, x.ndim)
            sequences.append(np.moveaxis(x, axis, 0)[::direction])
        length, yielded = self._length(sequences), []
        for time in range(length):
            elements = (np.array(x[time], order="C") for x in sequences)
            results = self._call(0, [*carries, *elements, *captured], call)
            carries = results[:split]
            yielded.append(results[split:])
        if not yielded:
            blank = (np.zeros(x.shape[1:], x.dtype) for x in sequences)
            yielded.append(self._call(0, [*carries, *blank, *captured], call)[split:])
        stacks = []
        for n, steps in enumerate(zip(*yielded, strict=True)):
            stack = self._stack(steps, call)[:length]
            axis, direction = self._layout("output", n, stack.ndim)
            stacks.append(np.ascontiguousarray(np.moveaxis(stack[::direction], 0, axis)))
        return [*carries, *stacks]

    def _layout(self, side: str, number: int, rank: int) -> tuple[int, int]:
        """The time axis of a scan input or output, and the step along it."""
        axes, directions = (self._node.attributes.get(f"scan_{side}_{key}") for key in ("axes", "directions"))
        if any(given and number >= len(given) for given in (axes, directions)):
            raise self._malformed(f"expected an axis and a direction for each scan {side}")
        axis = axes[number] if axes else 0
        if not -rank <= axis < rank:
            raise self._malformed(f"axis {axis} of scan {side} {number} is out of range for rank {rank}")
        return axis, -1 if directions and directions[number] else 1


class HostMap(HostDriven):
    def _drive(self, operands: list[Any], captured: list[Any], call: ModelCall) -> list[Any]:
        if not is_sequence(operands[0]):
            raise self._malformed("expected a sequence as its first input")
        rows = [
            self._call(0, [*(x[n] if is_sequence(x) else x for x in operands), *captured], call)
            for n in range(self._length([x for x in operands if is_sequence(x)]))
        ]
        if any(y is None or is_sequence(y) for row in rows for y in row):
            raise self._malformed("its body gives something other than a tensor")
        count = len(self._node.regions[0].outputs)
        return [[on_host(row[n], call.stream) for row in rows] for n in range(count)]


HOST_DRIVEN: Mapping[str, type[HostDriven]] = {
    "if": HostIf,
    "loop": HostLoop,
    "scan": HostScan,
    "sequence_map": HostMap,
}
