"""Takes ragged tensors into the recurrent nodes and out of the graph, and follows their lengths between."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from recurro.errors import ModelError
from recurro.frontends.graph.boundary import Longest, Terminal
from recurro.frontends.graph.checks import label
from recurro.frontends.graph.ragged import (
    BATCH_FIRST,
    TIME_FIRST,
    Axes,
    ragged_order,
    sequence_results,
    sequence_slots,
)
from recurro.frontends.graph.sizes import Sizes
from recurro.frontends.graph.typed import TypedGraph, authored
from recurro.ir.dims import Dim, Shape
from recurro.ir.dtype import DType
from recurro.ir.graph import TensorType, Value
from recurro.ops.descriptors import Descriptor, DescriptorNode


@dataclass(frozen=True)
class Packed:
    """A ragged input, and the value that holds its steps."""

    terminal: Terminal
    value: Value
    axes: Axes


@dataclass(frozen=True)
class Lengths:
    """What is known of a dense tensor that stems from a ragged one. `steps` is that one's packed form."""

    value: Value
    steps: Value
    batch: Dim
    longest: Dim
    axes: Axes
    #: Whether the batch and the time are one axis for now, in the order that `axes` gives.
    merged: bool = False

    def found_in(self, shape: Shape, *, same_rank: bool) -> "Lengths | None":
        """Itself, with the axes that the batch and the time have in a tensor computed from its own."""
        leading = BATCH_FIRST if self.axes[0] < self.axes[1] else TIME_FIRST
        for axes in (self.axes, leading)[:: 1 if same_rank else -1]:
            if len(shape) > max(axes) and (shape[axes[0]], shape[axes[1]]) == (self.batch, self.longest):
                return replace(self, axes=axes, merged=False)
        return replace(self, axes=leading, merged=True) if shape[:1] == (self.batch * self.longest,) else None


class RaggedFlow:
    """Follows ragged tensors through a translation, whose growing table of values is `values`."""

    def __init__(self, graph: TypedGraph, sizes: Sizes, values: Mapping[Descriptor, Value]) -> None:
        self._graph, self._sizes, self._values = graph, sizes, values
        self.packed: dict[Descriptor, Packed] = {}
        self.lengths: dict[Descriptor, Lengths] = {}
        #: The inputs that it has added.
        self.longest: dict[Value, Longest] = {}
        #: For each tensor that a node takes as lengths, its number of steps in the trial.
        self.steps: dict[Descriptor, int] = {}
        #: Why the graph cannot run.
        self.refusals: list[str] = []

    def enter(self, node: DescriptorNode, operands: list[Value | None]) -> Lengths | None:
        """Gives a recurrent node its ragged operands in their dense form, and the lengths of their rows."""
        places, slot, axes = sequence_slots(node) or (range(0), 0, BATCH_FIRST)
        found: Lengths | None = None
        for n, x in enumerate(node.inputs):
            if x is None or x not in self.packed:
                continue
            if n in places and self.packed[x].axes == axes and not self._graph.in_region:
                operands[n], found = self._unpack(self.packed[x], operands[slot], node.name)
                operands[slot] = found.value
            else:
                rule = "only the sequences of an outermost rnn, lstm, gru or scan may be, in one layout"
                self.refusals.append(f"{label(node)} cannot run on {x}, which is ragged: {rule}")
        for inherited in (self.of(node.inputs[n]) for n in places):
            if found is None and inherited is not None and inherited.axes == axes:
                found = replace(inherited, value=operands[slot] or inherited.value)
                operands[slot] = found.value
        if places and (given := node.inputs[slot]) and (first := operands[places[0]]):
            for steps in self._graph.type(first).shape[axes[1] :][:1]:
                self.steps[given] = self._sizes.guards.hint(steps)
        return found

    def leave(self, node: DescriptorNode, lengths: Lengths | None) -> None:
        """Passes an operand's lengths on to those results that keep its batch and its time."""
        if sequence_slots(node):
            results, axes = sequence_results(node)
            self.lengths.update((y, replace(lengths, axes=axes)) for y in results if lengths)
        elif x := next((x for x in node.inputs if x in self.lengths), None):
            lengths, rank = self.lengths[x], len(self._graph.type(self._values[x]).shape)
            if node.op == "transpose" and not lengths.merged:
                order = [n % rank for n in node.attributes.perm or reversed(range(rank))]
                lengths = replace(lengths, axes=(order.index(lengths.axes[0]), order.index(lengths.axes[1])))
            for y in node.outputs:
                shape = self._graph.type(self._values[y]).shape
                if kept := lengths.found_in(shape, same_rank=len(shape) == rank):
                    self.lengths[y] = kept

    def of(self, tensor: Descriptor | None) -> Lengths | None:
        """The lengths of a tensor that has an axis for the batch and one for the time."""
        lengths = None if tensor is None else self.lengths.get(tensor)
        return None if lengths is None or lengths.merged else lengths

    def pack(self, terminal: Terminal, before: Value | None) -> Value:
        """Packs a ragged output over the buffer's contents `before`, or into as many steps as came in."""
        graph, tensor = self._graph, terminal.tensor
        dense, lengths = self._values[tensor], self.lengths[tensor]
        assert terminal.given is not None
        rows = graph.helper("transpose", dense, perm=ragged_order(len(graph.type(dense).shape), lengths.axes))
        operands = (rows, self._offsets(tensor, lengths.batch), lengths.value, before or lengths.steps)
        attributes = {"pitch": terminal.given[0], "what": str(tensor), "keep": before is not None}
        return graph.add(
            authored("ragged_pack", "pack", f"pack_{tensor.uid}", operands, 1, attributes=attributes)
        )[0]

    def _unpack(self, packed: Packed, given: Value | None, user: str) -> tuple[Value, Lengths]:
        graph, terminal, tensor = self._graph, packed.terminal, packed.terminal.tensor
        assert terminal.given is not None
        batch, longest = self._sizes.shape(terminal.extents)
        operands = (packed.value, self._offsets(tensor, batch), self._longest(terminal, longest), given)
        attributes, name = {"pitch": terminal.given[0], "what": str(tensor)}, f"{user}/unpack_{tensor.uid}"
        rows, lengths = graph.add(
            authored("ragged_unpack", "unpack", name, operands, 2, attributes=attributes)
        )
        rows = graph.helper("transpose", rows, perm=ragged_order(len(terminal.dims) + 1, packed.axes))
        return rows, Lengths(lengths, packed.value, batch, longest, packed.axes)

    def _offsets(self, tensor: Descriptor, batch: Dim) -> Value:
        offsets = tensor.ragged_offsets
        assert offsets is not None
        if self._graph.type(self._values[offsets]).shape[0] != batch + 1:
            expected = f"expected {self._sizes.shown([batch + 1])[0]} offsets, one more than its batch"
            raise ModelError(f"{tensor}: {expected}, but {offsets} has dims {offsets.dims}")
        return self._values[offsets]

    def _longest(self, terminal: Terminal, size: Dim) -> Value:
        """The longest row's length. A named one is read off a dense input, or becomes an input of its own."""
        graph, name = self._graph, terminal.extents[1]
        if isinstance(name, int):
            return graph.constant(np.array(name, np.int64))
        for value in graph.inputs:
            if size in (shape := graph.type(value).shape):
                return graph.helper("shape", value, start=shape.index(size), end=shape.index(size) + 1)
        known = (value for value, port in self.longest.items() if port.name == name)
        value = next(known, None) or graph.known_input(TensorType(DType.I64, ()), name, size)
        self.longest[value] = Longest(name, (*self.longest.get(value, Longest(name, ())).of, terminal))
        return value
