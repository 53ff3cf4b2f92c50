"""Connects a repeat's `RolledLoop` with the graph around it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from recurro.frontends.torch.functions import is_differentiable
from recurro.frontends.torch.lines import Line
from recurro.frontends.torch.sketch import hint_of
from recurro.ir.graph import Value
from recurro.passes.reroll.repeat import Repeat
from recurro.torch.backend.looping.body import StepBody
from recurro.torch.backend.looping.hooks import refuse_hooks
from recurro.torch.backend.looping.loop import BodyInput, Output, Role, RolledLoop
from recurro.torch.backend.looping.recording import STEPS, Input
from recurro.torch.backend.reading.flow import CallFlow, Token, call_of, expression_of
from recurro.torch.backend.reading.layouts import Layout
from recurro.torch.backend.reading.writes import InPlaceWrites
from recurro.torch.backend.writing.printing import Printer

#: Gives the values of all steps as one tensor, and how they lie in it.
Joiner = Callable[[Sequence[Value]], tuple[fx.Node, Layout]]


class Site:
    """The call of one loop. Its results are asked for later, as the graph comes to need them."""

    def __init__(
        self,
        repeat: Repeat,
        flow: CallFlow,
        writes: InPlaceWrites,
        printer: Printer,
        single: Callable[[Value], Any],
        joined: Joiner,
    ) -> None:
        self.repeat, self._flow, self._writes, self._printer = repeat, flow, writes, printer
        self._device = device = _device_of(flow, [x for node in repeat.steps[-1] for x in node.outputs])
        self.loop = RolledLoop(
            StepBody(repeat, flow, writes, device), len(repeat.steps), device, line_of(repeat)
        )
        printer.switch(printer.mode._replace(has_gradients=self.loop.body.has_gradients))
        self._arguments: dict[Hashable, Any] = {}
        self._shapes: list[Sequence[int]] = []
        self.loop.bindings = [
            *(self._whole(Role.CARRY, x[0], single) for x in repeat.carries),
            *(self._sequence(x, single, joined) for x in repeat.sequences),
            *(self._whole(Role.SHARED, x, single) for x in repeat.shared),
        ]
        if not any(STEPS in x.names for x in self.loop.inputs):
            self._numbers([0] * len(repeat.steps))
        self._call = printer.call(self.loop.__call__, *self._arguments.values())
        #: What follows the call comes before this, in the loop's own mode.
        self._end = printer.view(tuple)
        self._outputs: dict[Hashable, fx.Node] = {}

    def record(self) -> None:
        if self.loop.outputs:
            self.loop.record(self._shapes)
        else:
            self._printer.graph.erase_node(self._call)

    def stack(self, result: int, layout: Layout) -> tuple[fx.Node, bool]:
        """A result of all steps, and whether nobody has had it before."""
        key, examples = (result, layout), [self._flow.examples[x] for x in self.repeat.results[result]]
        if is_new := key not in self._outputs:
            with self._printer.graph.inserting_before(self._end):
                node = self._output(Output(len(self.repeat.carries) + result, layout), examples)
                self._outputs[key] = (
                    node if layout.width is None else self._printer.call(Layout.merged, layout, node)
                )
        return self._outputs[key], is_new

    def entry(self, result: int, step: int) -> fx.Node:
        """A result of one step."""
        column, carries, printer = self.repeat.results[result], self.repeat.carries, self._printer
        example = self._flow.examples[value := column[step]]
        with printer.graph.inserting_before(self._end):
            if step == len(column) - 1:
                ends = [x[-1] for x in carries]
                position = ends.index(value) if value in ends else len(carries) + result
                return printer.like(self._output(Output(position, None), [example]), example)
            if result not in self._outputs:
                stack = self._output(
                    Output(len(carries) + result, Layout()), [self._flow.examples[column[-1]]]
                )
                self._outputs[result] = printer.call(entries_of, stack)
            return printer.like(printer.call(operator.getitem, self._outputs[result], step), example)

    def watch(
        self, returned: Sequence[Value], single: Callable[[Value], Any], stacked: Container[Value]
    ) -> None:
        """`returned` are the graph's outputs, on which the caller may put hooks. `stacked` reach the graph
        in a stack too."""
        repeat, examples, given = self.repeat, self._flow.examples, set(returned)
        inner = {x for step in repeat.steps for node in step for x in node.operands}
        own = [x for x in repeat.outputs if x in given and examples[x].requires_grad]
        last = {x[-1] for x in repeat.results}
        if states := [(single(x), x in last) for x in own if x in inner or x in stacked]:
            self._printer.call(refuse_hooks, self._call, states, str(self.loop.line))

    def _output(self, output: Output, examples: Sequence[torch.Tensor]) -> fx.Node:
        printer = self._printer
        node = printer.call(operator.getitem, self._call, len(self.loop.outputs))
        self.loop.outputs.append(output)
        may_have_gradient = is_differentiable(examples[0])
        if self.loop.body.has_gradients and may_have_gradient and not any(x.requires_grad for x in examples):
            node = printer.call(torch.detach, node)
        return node if examples[0].device == self._device else printer.call(moved, node, examples[0].device)

    def _whole(self, role: Role, value: Value, single: Callable[[Value], Any]) -> BodyInput:
        example = self._flow.examples[value]
        if isinstance(example, torch.Tensor):
            return BodyInput(role, self._tensor(value, single(value), [value], example.shape))
        if isinstance(example, torch.SymInt):
            return BodyInput(role, self._input(value, single(value), [example], None))
        if isinstance(example, torch.SymFloat):
            node = self._printer.call(number_on, single(value), self._device)
            return BodyInput(role, self._input(value, node, [], torch.float64), number=float)
        return BodyInput(Role.CONSTANT, None if example is Token else example)

    def _sequence(self, values: Sequence[Value], single: Callable[[Value], Any], joined: Joiner) -> BodyInput:
        examples = [self._flow.examples[x] for x in values]
        if examples[0] is Token:
            return BodyInput(Role.CONSTANT, None)
        if any(isinstance(x, torch.SymFloat) for x in examples):
            node = self._printer.call(numbers_on, list(map(single, values)), self._device)
            return BodyInput(Role.SEQUENCE, self._input(node, node, [STEPS], torch.float64), number=float)
        if not isinstance(examples[0], torch.Tensor):
            return BodyInput(Role.SEQUENCE, self._numbers(examples), number=type(examples[0]))
        node, layout = joined(values)
        if layout.width is not None:
            node = self._printer.call(Layout.parted, layout, node)
        shape = [*examples[0].shape[: layout.axis], STEPS, *examples[0].shape[layout.axis :]]
        return BodyInput(Role.SEQUENCE, self._tensor((node, layout), node, values, shape), layout)

    def _numbers(self, numbers: Sequence[float]) -> int:
        dtype = torch.int64 if type(numbers[0]) is int else torch.float64
        node = self._printer.call(_Table(numbers, dtype, self._device).tensor)
        return self._input(node, node, [STEPS], dtype)

    def _tensor(self, key: Hashable, node: Any, values: Sequence[Value], shape: Sequence[Any]) -> int:
        example = self._flow.examples[values[0]]
        if key not in self._arguments and example.device != self._device:
            node = self._printer.call(moved, node, self._device)
        elif key not in self._arguments and any(map(self._writes.is_overwritten, values)):
            node = self._printer.call(torch.clone, node)  # The backward pass needs it as it is now.
        return self._input(key, node, shape, example.dtype)

    def _input(self, key: Hashable, node: Any, shape: Sequence[Any], dtype: torch.dtype | None) -> int:
        if key not in self._arguments:
            self._arguments[key] = node
            sizes = [x if x is STEPS else expression_of(x) for x in shape]
            self.loop.inputs.append(Input(tuple(None if type(x) is int else x for x in sizes), dtype))
            self._shapes.append([self.loop.steps if x is STEPS else hint_of(x) for x in shape])
        return list(self._arguments).index(key)


class _Table:
    """Numbers whose tensor is made once, in a call, where tensors are real."""

    def __init__(self, numbers: Sequence[float], dtype: torch.dtype, device: torch.device) -> None:
        self._make = functools.partial(torch.tensor, numbers, dtype=dtype, device=device)
        self._tensor: torch.Tensor | None = None

    def tensor(self) -> torch.Tensor:
        if self._tensor is None:
            with torch.inference_mode(False):
                self._tensor = self._make()
        return self._tensor


def line_of(repeat: Repeat) -> Line:
    """The first line of the loop's body, in the innermost function that holds all of it."""
    stacks = [lines for node in repeat.steps[-1] if (lines := call_of(node).lines)]
    for level in map(list[Line], zip(*stacks, strict=False)):
        if len(set(level)) > 1:
            return min(level, key=lambda x: (x.path != level[0].path, x.number))
    return min(stacks, key=len)[-1] if stacks else Line("", 0)


def _device_of(flow: CallFlow, values: Sequence[Value]) -> torch.device:
    """A loop on a GPU may also compute with numbers on the host."""
    devices = [flow.examples[x].device for x in values if flow.is_tensor(x)]
    return next((x for x in devices if x.type != "cpu"), torch.device("cpu"))


def moved(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from the host would wait for the GPU, unlike a fill."""
    if type(x) is torch.Tensor and x.is_cpu and not x.ndim and not x.requires_grad:
        return torch.full((), x.item(), dtype=x.dtype, device=device)
    return x.to(device)


def number_on(number: float, device: torch.device) -> torch.Tensor:
    return torch.full((), number, dtype=torch.float64, device=device)


def numbers_on(numbers: Sequence[float], device: torch.device) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.float64, device=device)


def entries_of(stack: torch.Tensor) -> Any:
    """As `unbind`, but each may be written to, as the tensors of separate steps may."""
    if stack.ndim == 1 or not stack.shape[1]:
        return torch.unbind_copy(stack)
    return stack.flatten(0, 1).unsafe_split(stack.shape[1])
