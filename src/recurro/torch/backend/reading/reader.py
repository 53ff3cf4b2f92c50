"""Reads an FX graph of Dynamo's into a `CallFlow`."""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from recurro.frontends.torch.sketch import SYMBOLIC
from recurro.ir.graph import Value
from recurro.torch.backend.reading.first_steps import fill_of, starts_of_sums
from recurro.torch.backend.reading.flow import (
    Call,
    CallFlow,
    Mode,
    Opaque,
    OperandAt,
    expression_of,
    node_for,
)
from recurro.torch.backend.reading.functions import GraphFunction, applies_function
from recurro.torch.backend.reading.layer_steps import layer_step, step_outputs
from recurro.torch.backend.reading.numbers import may_change


def read_flow(module: fx.GraphModule) -> CallFlow:
    reader = _Reader(module)
    for node in module.graph.nodes:
        reader.read(node)
    return reader.flow


class _Reader:
    def __init__(self, module: fx.GraphModule) -> None:
        self.flow, self._module = CallFlow(), module
        self._mode = Mode(torch.is_grad_enabled())
        #: What stands for each node: a value, a tuple of them, or a constant.
        self._found: dict[fx.Node, Any] = {}
        #: One value for each number, and for each expression of symbols.
        self._numbers: dict[Any, Value] = {}
        self._sums = dict(starts_of_sums(module.graph))
        self._functions: dict[str, GraphFunction] = {}

    def read(self, node: fx.Node) -> None:
        target, example = node.target, node.meta.get("example_value")
        if target is torch._C._set_grad_enabled:
            self._mode = self._mode._replace(has_gradients=bool(node.args[0]))
        elif target is torch.amp._enter_autocast:
            self._mode = self._mode._replace(autocasts=(*self._mode.autocasts, tuple(node.args)))
        elif target is torch.amp._exit_autocast:
            self._mode = self._mode._replace(autocasts=self._mode.autocasts[:-1])
        elif node.op == "get_attr" and node.users and all(map(applies_function, node.users)):
            self._found[node] = getattr(self._module, str(target))
        elif target is operator.getitem and type(whole := self._found.get(node.args[0])) is tuple:
            self._found[node] = whole[node.args[1]] if node.users else None
        elif node.op != "placeholder" and (known := self._known(example)) is not None:
            self._found[node] = known
        else:
            self._add(node, example)

    def _known(self, example: Any) -> Any:
        """What stands for a number or a shape, if it needs no node of its own."""
        if type(example) is torch.Size:
            sizes = [size if type(size) is int else self._known(size) for size in example]
            return None if None in sizes else tuple(sizes)
        if (kind := SYMBOLIC.get(type(example))) is None:
            return None
        expression = example.node.expr
        return self._numbers.get(expression) if expression.free_symbols else kind(expression)

    def _add(self, node: fx.Node, example: Any) -> None:
        target, args, kwargs = node.target, node.args, node.kwargs
        if applies_function(node):
            function = GraphFunction(self._found[args[0]], self._found[args[1]], **kwargs)
            target, args, kwargs = self._functions.setdefault(function.text, function), args[2:], {}
        elif count := step_outputs(node):  # The op also gives what it saves, which differs in a first step.
            target, args, example = layer_step, args[:2], example[:count]
        elif (fill := fill_of(node)) is not None and (full := self._full(node, fill)):
            self._found[node] = full
            return
        elif node in self._sums and (full := self._full(node, args[0])):
            target, args = self._sums[node], (full, args[1])
        operands: list[Value] = []
        if isinstance(example, torch.Tensor):
            args = tuple([self._freed(node, n, x) for n, x in enumerate(args)])
            kwargs = {name: self._freed(node, name, x) for name, x in kwargs.items()}

        def slotted(part: Any) -> Any:
            found = self._found[part] if isinstance(part, fx.Node) else part
            if type(found) is Value:
                operands.append(found)
                return OperandAt(len(operands) - 1)
            return tuple(map(slotted, found)) if type(found) is tuple else found

        gives_tuple = (
            isinstance(example, tuple | list)
            and node.op != "placeholder"
            and all(x is None or isinstance(x, torch.Tensor) for x in example)
            and all(x.target is operator.getitem and type(x.args[1]) is int for x in node.users)
        )
        outputs = tuple(map(self.flow.value, example if gives_tuple else [_understood(example)]))
        stack, modules = node.meta.get("stack_trace") or "", node.meta.get("nn_module_stack") or {}
        module = str(next(reversed(modules.values()), [""])[0])
        arguments = map_aggregate((args, kwargs), slotted)
        call = Call(node.op, target, *arguments, self._mode, stack, gives_tuple, module)  # type: ignore[call-arg]
        self.flow.nodes.append(node_for(call, operands, outputs))
        self._found[node] = outputs if gives_tuple else outputs[0]
        if type(example) in SYMBOLIC:
            if not example.node.expr.free_symbols:
                self._found[node] = SYMBOLIC[type(example)](example.node.expr)
            self._numbers.setdefault(expression_of(example), outputs[0])

    def _freed(self, node: fx.Node, place: int | str, part: Any) -> Any:
        """A number becomes an operand where it may change from step to step."""
        if type(part) not in (int, float) or not may_change(
            node.op, node.target, place, part, list(node.kwargs)
        ):
            return part
        if (name := repr(part)) not in self._numbers:
            self._numbers[name] = self.flow.value(part)
        return self._numbers[name]

    def _full(self, node: fx.Node, fill: Any) -> Value | None:
        """Adds a `torch.full` like the node's result, if the graph has its sizes."""
        example = node.meta["example_value"]
        if (shape := self._known(example.shape)) is None:
            return None
        operands = [x for x in shape if type(x) is Value]
        sizes = [OperandAt(operands.index(x)) if type(x) is Value else x for x in shape]
        named = {"dtype": example.dtype, "device": example.device}
        call = Call(
            "call_function", torch.full, (sizes, fill), named, self._mode, node.meta.get("stack_trace") or ""
        )
        made = self.flow.value(example)
        self.flow.nodes.append(node_for(call, operands, [made]))
        return made


def _understood(example: Any) -> Any:
    is_understood = example is None or isinstance(example, torch.Tensor) or type(example) in SYMBOLIC
    return example if is_understood else Opaque
