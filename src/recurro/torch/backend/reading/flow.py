"""A graph of Dynamo's, as nodes that depend on each other only through their operands.

Each node is one call of torch. It knows the modes in which it runs, so it may move to any place that its
operands allow.
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.node import map_aggregate

from recurro.frontends.torch.lines import USER, Line, origins
from recurro.frontends.torch.sketch import hint_of
from recurro.ir.graph import Node, Value

_FRAME = re.compile(r'File "(.*)", line (\d+), in')


class Mode(NamedTuple):
    has_gradients: bool
    #: The arguments of each region of autocast that the graph has entered, outermost first.
    autocasts: tuple[tuple[Any, ...], ...] = ()


@dataclass(frozen=True, slots=True)
class OperandAt:
    """Stands in a call's arguments for the node's operand at this position."""

    position: int

    def __repr__(self) -> str:
        return f"%{self.position}"


@dataclass(frozen=True, eq=False)
class Call:
    """`kind` and `target` are as in an FX node. If it gives a tuple, the node has an output for each part."""

    kind: str
    target: Any
    args: Any
    kwargs: Any
    mode: Mode
    stack: str = ""
    gives_tuple: bool = False
    #: The path of the module that makes the call.
    module: str = ""

    @property
    def name(self) -> str:
        return self.target if isinstance(self.target, str) else getattr(self.target, "__name__", "")

    @property
    def hooks(self) -> bool:
        """Whether it asks for the gradient of its first operand."""
        return "register_hook" in self.name or self.name == "retain_grad"

    @property
    def line(self) -> Line:
        """The innermost one that is the user's."""
        return next(reversed(self.lines), Line("", 0))

    @property
    def lines(self) -> list[Line]:
        frames = [Line(path, int(number)) for path, number in _FRAME.findall(self.stack)]
        return [x for x in frames if origins[x.path] is USER] or frames

    def filled(self, operands: Sequence[Any]) -> tuple[Any, Any]:
        """The arguments and the keywords."""
        args, kwargs = map_aggregate(
            (self.args, self.kwargs), lambda x: operands[x.position] if type(x) is OperandAt else x
        )
        return args, kwargs


def call_of(node: Node) -> Call:
    call: Call = node.attributes["call"]
    return call


def node_for(call: Call, operands: Sequence[Value], outputs: Sequence[Value]) -> Node:
    return Node("torch", tuple(operands), tuple(outputs), {"call": call})


class Token:
    """The example of a value that holds nothing, and only puts its users after its producer."""


class Opaque:
    """The example of a value that is neither a tensor nor a number."""


@dataclass(eq=False)
class CallFlow:
    """Its first nodes are placeholders, and its last is the output. A Python number has no producer."""

    nodes: list[Node] = field(default_factory=list)
    #: For each value a fake tensor, a symbolic or a plain number, `Token`, `Opaque` or None.
    examples: dict[Value, Any] = field(default_factory=dict)
    _entries: dict[tuple[Value, int], torch.Tensor] = field(default_factory=dict)
    _types: dict[Value, Hashable] = field(default_factory=dict)

    def value(self, example: Any) -> Value:
        self.examples[value := Value()] = example
        return value

    def entry_like(self, whole: Value, axis: int) -> Value:
        """A new value that is like an entry of `whole` along the axis."""
        if (whole, axis) not in self._entries:
            self._entries[whole, axis] = self.examples[whole].select(axis, 0)
        return self.value(self._entries[whole, axis])

    def is_tensor(self, value: Value) -> bool:
        return isinstance(self.examples[value], torch.Tensor)

    def type_of(self, value: Value) -> Hashable:
        """Equal for values that can stand for each other in a loop."""
        found: Any
        if (found := self._types.get(value)) is None:
            example = self.examples[value]
            if isinstance(example, torch.Tensor):
                found = shape_of(example), example.dtype, example.device
            elif isinstance(example, torch.SymFloat):
                found = float
            else:
                found = value if isinstance(example, torch.SymInt | torch.SymBool) else type(example)
            self._types[value] = found
        return self._types[value]


def shape_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Ints and expressions, whose comparison makes no guard."""
    return tuple(map(expression_of, tensor.shape))


def element_count(tensor: torch.Tensor) -> int:
    """In the call being compiled. Asking makes no guard."""
    return math.prod(map(hint_of, tensor.shape))


def expression_of(size: Any) -> Any:
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_Integer else expression


def is_ordinary(example: Any) -> bool:
    """Whether it stands for a dense tensor of no subclass, under no transform, whose sizes are known."""
    if type(example) is not FakeTensor or example.layout is not torch.strided:
        return False
    has_sizes = all(isinstance(x, int) or x.node.hint is not None for x in example.shape)
    return has_sizes and not is_functorch_wrapped_tensor(example)


def axis_order(example: torch.Tensor) -> list[int] | None:
    """Its axes as they lie in memory, outermost first, or None if it is row-major."""
    sizes, strides = ([*map(hint_of, x)] for x in (example.shape, example.stride()))
    spread = [n for n in range(example.ndim) if sizes[n] > 1 and strides[n]]
    ranked = iter(sorted(spread, key=lambda n: -strides[n]))
    order = [next(ranked) if n in spread else n for n in range(example.ndim)]
    return None if order == sorted(order) else order
