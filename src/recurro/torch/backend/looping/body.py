"""One step of a loop, which can run on a recorder's fake tensors or on real ones."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from recurro.errors import UnsupportedError
from recurro.frontends.torch.recorder import active
from recurro.frontends.torch.script import autocast_of, autocast_to
from recurro.ir.graph import IRGraph, Value
from recurro.passes.reroll.repeat import Repeat
from recurro.torch.backend.reading.flow import Call, CallFlow, call_of
from recurro.torch.backend.reading.functions import GraphFunction
from recurro.torch.backend.reading.numbers import performed
from recurro.torch.backend.reading.writes import InPlaceWrites


class Refusal(Exception):
    """A step cannot be recorded. `position` is that of the node at fault, if one is."""

    def __init__(self, reason: str, position: int | None = None) -> None:
        super().__init__(reason)
        self.position = position


class _Instruction(NamedTuple):
    call: Call
    operands: tuple[Value, ...]
    outputs: tuple[Value, ...]
    #: The dtype that torch gives each output, or None for one that is no tensor.
    dtypes: tuple[torch.dtype | None, ...]
    #: The position of the operand that it writes to, and of which it gets a copy.
    copied: int | None
    autocast: torch.dtype | None


class StepBody:
    """It holds on to none of Dynamo's examples."""

    def __init__(self, repeat: Repeat, flow: CallFlow, writes: InPlaceWrites, device: torch.device) -> None:
        self._graph: IRGraph = repeat.body
        self._device, self._instructions = device.type, list[_Instruction]()
        for node, last in zip(repeat.body.nodes, repeat.steps[-1], strict=True):
            call, target = call_of(node), writes.simple_target(last)
            dtypes = tuple(flow.examples[x].dtype if flow.is_tensor(x) else None for x in last.outputs)
            copied = None if target is None else last.inputs.index(target)
            autocast = _autocast_in(call, device.type)
            self._instructions.append(
                _Instruction(call, node.operands, node.outputs, dtypes, copied, autocast)
            )
        self.has_gradients = any(x.call.mode.has_gradients for x in self._instructions)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Takes and gives what the repeat's body does."""
        values, recorder = dict(zip(self._graph.inputs, inputs, strict=True)), active.recorder
        for position, each in enumerate(self._instructions):
            try:
                with contextlib.ExitStack() as stack:
                    self._enter_modes(stack, each, "cpu" if recorder else self._device)
                    if recorder:
                        stack.enter_context(recorder.at(each.call.line))
                    results = _performed(each, [values[x] for x in each.operands])
            except Exception as error:
                if not recorder:
                    raise
                raise Refusal(_reason(error, each.call), position) from error
            values.update(zip(each.outputs, results, strict=True))
        return [values[x] for x in self._graph.outputs]

    def _enter_modes(self, stack: contextlib.ExitStack, each: _Instruction, device: str) -> None:
        if self.has_gradients and not each.call.mode.has_gradients:
            stack.enter_context(torch.no_grad())
        if each.autocast != autocast_of(device):
            stack.enter_context(autocast_to(device, each.autocast))


def _performed(each: _Instruction, operands: list[Any]) -> list[Any]:
    if each.copied is not None:
        with torch.enable_grad():  # A write under `no_grad` keeps the tensor's place in autograd.
            operands[each.copied] = operands[each.copied].clone()
    call, (args, kwargs) = each.call, each.call.filled(operands)
    is_function = isinstance(call.target, GraphFunction)  # It hands its numbers on to the calls in it.
    result = call.target.apply(*args) if is_function else performed(call.kind, call.target, args, kwargs)
    results = [*result] if each.call.gives_tuple else [result]
    results += [None] * (len(each.dtypes) - len(results))
    # Autocast has other rules on the CPU, where fake tensors lie.
    return [
        y if dtype is None or y.dtype is dtype else y.to(dtype)
        for y, dtype in zip(results, each.dtypes, strict=True)
    ]


def _autocast_in(call: Call, device: str) -> torch.dtype | None:
    """Dynamo calls a back end in the modes in which the graph begins."""
    dtype, default = autocast_of(device), torch.get_autocast_dtype(device)
    for kind, own, is_enabled, *_ in call.mode.autocasts:
        if kind == device:
            default = own or default
            dtype = default if is_enabled else None
    return dtype


def reason_of(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _reason(error: Exception, call: Call) -> str:
    text = reason_of(error)
    is_located = isinstance(error, UnsupportedError) and text.startswith("cannot trace")
    return text if is_located else f"cannot trace {call.name} at {call.line}: {text}"
