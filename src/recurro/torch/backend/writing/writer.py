"""Writes a flow as an FX graph again, with a call in place of each repeat.

What the steps took from one tensor reaches the loop as that tensor. What the graph made of their results with
`stack`, `cat` or `out[t] = y` comes from the loop in one piece.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from recurro.ir.graph import Node, Value
from recurro.passes.reroll.repeat import Repeat
from recurro.torch.backend.reading.flow import CallFlow, OperandAt, Token, call_of, shape_of
from recurro.torch.backend.reading.functions import GraphFunction
from recurro.torch.backend.reading.layouts import Indexing, Layout, joined, place_of, takes_all
from recurro.torch.backend.reading.writes import InPlaceWrites, Memory, set_item
from recurro.torch.backend.writing.printing import Printer
from recurro.torch.backend.writing.sites import Site

_FACTORIES = (torch.zeros, torch.ones, torch.empty, torch.full)
_JOINING = {torch.stack: False, torch.cat: True, torch.concat: True, torch.concatenate: True}


class _Entry(NamedTuple):
    """A result of one step of a loop."""

    site: Site
    result: int
    step: int


class _Run(NamedTuple):
    """Values that come from neighbouring steps of one loop, or if there is no `first`, from none."""

    values: list[Value]
    first: _Entry | None = None
    is_reversed: bool = False


class FlowWriter:
    """Making one writes the graph. Its `sites` have still to be recorded."""

    def __init__(self, flow: CallFlow, writes: InPlaceWrites, order: Sequence[Node | Repeat]) -> None:
        self._flow, self._writes = flow, writes
        self.printer, self.sites = Printer(), list[Site]()
        self._nodes: dict[Value, Any] = {}
        self._entries: dict[Value, _Entry] = {}
        self._uses = Counter(x for item in order for x in item.inputs)
        #: For each state of some memory, the position of the last that reads it.
        self._last_reads = {
            (writes.memories[x], writes.ages[x]): n
            for n, item in enumerate(order)
            for x in item.inputs
            if x in writes.memories
        }
        #: The results that have come from their loop in a stack.
        self._stacked: set[Value] = set()
        #: The memory whose writes have gone to copies.
        self._copied: set[Memory] = set()
        #: Assignments to one tensor that wait to be done together, each to the result of the one before.
        self._waiting: dict[Value, list[Node]] = {}
        for position, item in enumerate(order):
            if isinstance(item, Repeat):
                self._repeat(item)
            else:
                self._node(item, position)

    def _single(self, value: Value) -> Any:
        if value in self._waiting:
            self._assign(self._waiting.pop(value))
        if value not in self._nodes:
            entry = self._entries.get(value)
            self._nodes[value] = entry.site.entry(*entry[1:]) if entry else self._flow.examples[value]
        return self._nodes[value]

    def _repeat(self, repeat: Repeat) -> None:
        site = Site(repeat, self._flow, self._writes, self.printer, self._single, self._sequence)
        self.sites.append(site)
        for result, column in enumerate(repeat.results):
            self._entries.update((x, _Entry(site, result, step)) for step, x in enumerate(column))
        targets = (self._writes.simple_target(node) for step in repeat.steps for node in step)
        self._copied.update(self._writes.memories[x] for x in targets if x)

    def _node(self, node: Node, position: int) -> None:
        call, printer, target = call_of(node), self.printer, self._writes.simple_target(node)
        if call.kind == "output":
            self._write_back()
            for site in self.sites:
                site.watch(node.operands, self._single, self._stacked)
        memory = target and self._writes.memories[target]
        is_needed = bool(target and memory and self._last_reads[memory, self._writes.ages[target]] > position)
        if target and call.target is set_item and not is_needed and self._can_wait(node):
            self._waiting[node.outputs[0]] = [*self._waiting.pop(target, ()), node]
        elif call.target in _JOINING and not self._uses[node.outputs[0]] and node not in self._writes.targets:
            return
        elif call.target in _JOINING and (joined := self._joined(node)) is not None:
            self._nodes[node.outputs[0]] = joined
        else:
            operands = [None if self._flow.examples[x] is Token else self._single(x) for x in node.operands]
            if target and memory and is_needed:
                printer.switch(call.mode._replace(has_gradients=True))
                operands[node.inputs.index(target)] = printer.call(torch.clone, self._single(target))
                self._copied.add(memory)
            self._print(node, operands)

    def _print(self, node: Node, operands: Sequence[Any]) -> None:
        call, printer = call_of(node), self.printer
        is_view = bool(node.outputs) and place_of(self._flow, node.outputs[0]) is not None
        if call.kind != "placeholder":
            printer.switch(call.mode)
        target = call.target.apply if isinstance(call.target, GraphFunction) else call.target
        made = printer.node(
            call.kind, target, *call.filled(operands), is_optional=is_view or call.target in _FACTORIES
        )
        for n, value in enumerate(node.outputs):
            if self._flow.examples[value] is not Token:
                self._nodes[value] = printer.view(operator.getitem, made, n) if call.gives_tuple else made

    def _write_back(self) -> None:
        """The caller sees the writes to its own tensors."""
        for memory in self._writes.simple:
            if memory.is_given:
                first, last = self._single(memory.versions[0]), self._single(memory.versions[-1])
                if memory in self._copied:
                    self.printer.switch(call_of(memory.writers[-1]).mode)
                    self._nodes[memory.versions[-1]] = self.printer.call(set_item, first, ..., last)

    def _sequence(self, values: Sequence[Value]) -> tuple[fx.Node, Layout]:
        places = [place_of(self._flow, x) for x in values]
        if places[0] and all(x and x.whole is places[0].whole for x in places) and (found := joined(places)):
            index, layout = found
            whole = self._single(places[0].whole)
            is_all = takes_all(index, shape_of(self._flow.examples[places[0].whole]))
            return whole if is_all else self.printer.call(operator.getitem, whole, index), layout
        runs = list(self._runs(values))
        if len(runs) == 1 and runs[0].is_reversed:
            return self._pieces(list(self._runs(values[::-1])), Layout()), Layout(is_reversed=True)
        return self._pieces(runs, Layout()), Layout()

    def _joined(self, node: Node) -> fx.Node | None:
        """What a `stack` or a `cat` gives, if any of its parts come from a loop."""
        call, example = call_of(node), self._flow.examples[node.outputs[0]]
        named = dict(zip(("tensors", "dim"), call.args, strict=False)) | call.kwargs
        parts, axis = named.pop("tensors"), named.pop("dim", named.pop("axis", 0))
        if named or not isinstance(parts, tuple | list) or type(axis) is not int:
            return None
        values, axis = [node.operands[x.position] for x in parts], axis % example.ndim
        runs, shapes = list(self._runs(values)), {shape_of(self._flow.examples[x]) for x in values}
        shape = shapes.pop()
        if (
            not any(run.first for run in runs)
            or shapes
            or (_JOINING[call.target] and type(shape[axis]) is not int)
        ):
            return None
        self.printer.switch(call.mode)
        layout = Layout(axis, shape[axis] if _JOINING[call.target] else None)
        whole = self._pieces(runs, layout, is_written=node.outputs[0] in self._writes.memories)
        if not call.mode.has_gradients:
            whole = self.printer.call(torch.detach, whole)
        return self.printer.like(whole, example)

    def _runs(self, values: Sequence[Value]) -> Iterator[_Run]:
        start, others = 0, list[Value]()
        while start < len(values):
            count, direction = self._run_at(values, start)
            if count < 2:
                others.append(values[start])
            else:
                yield from [_Run(others)] if others else []
                others = []
                yield _Run(list(values[start : start + count]), self._entries[values[start]], direction < 0)
            start += count
        yield from [_Run(others)] if others else []

    def _run_at(self, values: Sequence[Value], start: int) -> tuple[int, int]:
        """How many from there on come from neighbouring steps, and in which direction."""
        first = self._entries.get(values[start])
        for direction in (1, -1) if first else ():
            assert first is not None
            count = 1
            while start + count < len(values) and self._entries.get(values[start + count]) == first._replace(
                step=first.step + count * direction
            ):
                count += 1
            if count > 1:
                return count, direction
        return 1, 0

    def _pieces(self, runs: Sequence[_Run], layout: Layout, *, is_written: bool = False) -> fx.Node:
        """A row-major tensor of its own, in which the runs' values lie one after another."""
        printer, pieces, is_own, mode = self.printer, list[fx.Node](), True, self.printer.mode
        for values, first, is_reversed in runs:
            if first is None:
                parts = list(map(self._single, values))
                printer.switch(mode)
                pieces.append(
                    printer.call(torch.stack if layout.width is None else torch.cat, parts, layout.axis)
                )
                continue
            self._stacked.update(values)
            piece, is_own = first.site.stack(first.result, layout._replace(is_reversed=is_reversed))
            steps, width = len(first.site.repeat.steps), 1 if layout.width is None else layout.width
            if len(values) < steps:
                start = steps - 1 - first.step if is_reversed else first.step
                piece, is_own = (
                    printer.call(torch.narrow, piece, layout.axis, start * width, len(values) * width),
                    False,
                )
            pieces.append(piece)
        return (
            pieces[0]
            if len(pieces) == 1 and is_own and not is_written
            else printer.call(torch.cat, pieces, layout.axis)
        )

    def _can_wait(self, node: Node) -> bool:
        """Whether it assigns a step's result to a fixed place."""
        target, call = node.operands[0], call_of(node)
        is_fixed = (
            len(node.inputs) == 2 and call.args[2] == OperandAt(1) and node.operands[1] in self._entries
        )
        is_alone = target not in self._waiting or self._uses[target] == 1
        return is_fixed and is_alone and node.operands[1] not in self._writes.memories

    def _assign(self, nodes: Sequence[Node]) -> None:
        mode, done = self.printer.mode, 0
        for run in self._runs([x.operands[1] for x in nodes]):
            own = nodes[done : (done := done + len(run.values))]
            if not (run.first and self._assign_together(own, run)):
                for node in own:
                    self._print(node, list(map(self._single, node.operands)))
        self.printer.switch(mode)

    def _assign_together(self, nodes: Sequence[Node], run: _Run) -> bool:
        whole, calls = nodes[0].operands[0], list(map(call_of, nodes))
        shape = shape_of(self._flow.examples[whole])
        found = joined([Indexing.of(whole, x.args[1], shape) for x in calls])
        if found is None or len({x.mode for x in calls}) > 1:
            return False
        self.printer.switch(calls[0].mode)
        result, (index, layout) = nodes[-1].outputs[0], found
        if self._is_blank(whole) and takes_all(index, shape) and self._fits(run.values[0], whole, layout):
            runs = list(self._runs(run.values[::-1])) if layout.is_reversed else [run]
            is_written = self._writes.is_overwritten(result) or not calls[0].mode.has_gradients
            made = self._pieces(runs, layout._replace(is_reversed=False), is_written=is_written)
            self._nodes[result] = self.printer.like(made, self._flow.examples[whole])
            return True
        tensor, stack = self._single(whole), self._pieces([run], Layout())
        self._nodes[result] = self.printer.call(assigned, tensor, index, layout, stack)
        return True

    def _is_blank(self, value: Value) -> bool:
        """Whether it has just been made, from no other tensor."""
        return value.producer is not None and call_of(value.producer).target in _FACTORIES

    def _fits(self, entry: Value, whole: Value, layout: Layout) -> bool:
        """Whether assigning the entry to its place neither converts nor broadcasts it."""
        part, tensor = self._flow.examples[entry], self._flow.examples[whole]
        shape = list(shape_of(tensor))
        shape[layout.axis : layout.axis + 1] = [] if layout.width is None else [layout.width]
        return (part.dtype, part.device, list(shape_of(part))) == (tensor.dtype, tensor.device, shape)


def assigned(tensor: torch.Tensor, index: Any, layout: Layout, stack: torch.Tensor) -> torch.Tensor:
    """Assigns each entry of the stack to its step's place. An entry may broadcast, as in any assignment."""
    places = layout.parted(tensor[index]).movedim(layout.axis, 0)
    entry = ((1,) * places.ndim + stack.shape[1:])[len(stack.shape) :]
    places.copy_((stack.flip(0) if layout.is_reversed else stack).reshape(len(stack), *entry))
    return tensor
