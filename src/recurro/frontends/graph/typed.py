"""Writes a source graph node by node, and expands each at once so that its results' types are known."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from recurro.errors import UnsupportedError
from recurro.ir.dims import MAX_DIMS, Dim
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import IRGraph, Node, Origin, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ops.builder import Tensor
from recurro.ops.expansion import expand_node
from recurro.ops.items import Item
from recurro.ops.scaled import CompositeBuilder


class TypedGraph:
    """A source graph under construction, which knows the type of each of its values."""

    def __init__(self, guards: Guards) -> None:
        self.guards = guards
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.in_region = False
        self._builder = CompositeBuilder(guards)
        self._items: dict[Value, Item] = {}
        #: The steps of an unrolled loop take their types from the first node of the same form.
        self._expanded: dict[Hashable, Node] = {}

    def type(self, value: Value) -> TensorType:
        item = self._items[value]
        if not isinstance(item, Tensor):
            raise UnsupportedError(f"the value {value.name!r} is not a tensor")
        return item.type

    def input(self, type: TensorType, name: str = "") -> Value:
        value = Value(name=name)
        self.inputs.append(value)
        self._items[value] = self._builder.input(type)
        return value

    def phantom(self, type: TensorType) -> Value:
        """A value that has a type and no source. A graph that uses one cannot run."""
        value = Value()
        self._items[value] = self._builder.input(type)
        return value

    def known_input(self, type: TensorType, name: str, element: Dim) -> Value:
        """A scalar input that holds a size."""
        value = self.input(type, name)
        self._items[value] = self._builder.constant(element, type.dtype)
        return value

    def add(self, node: Node) -> tuple[Value, ...]:
        form = self._form(node)
        if (earlier := self._expanded.get(form)) is not None:
            self._items.update(zip(node.outputs, map(self._items.__getitem__, earlier.outputs), strict=True))
        else:
            expand_node(self._builder, node, self._items)
            if form is not None:
                self._expanded[form] = node
        self.nodes.append(node)
        return node.outputs

    def helper(self, op: str, *operands: Value | None, **attributes: Any) -> Value:
        """Adds a node that the graph's author did not write, and gives its result."""
        return self.add(Node(op, operands, (Value(),), attributes))[0]

    def constant(self, array: Array) -> Value:
        return self.helper("constant", value=array)

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if self.type(value).dtype is dtype else self.helper("cast", value, to=dtype)

    @contextmanager
    def region(self) -> Iterator[None]:
        """Opens a subgraph, to which `inputs` and `nodes` belong until the block ends."""
        outer = (self.inputs, self.nodes, self.in_region)
        self.inputs, self.nodes, self.in_region = [], [], True
        try:
            with self._builder.region(hoists=True):
                yield
        finally:
            self.inputs, self.nodes, self.in_region = outer

    def closed(self, outputs: Sequence[Value]) -> tuple[IRGraph, list[Value]]:
        """The open subgraph, and the values from around it that its last inputs stand for."""
        return IRGraph(tuple(self.inputs), tuple(self.nodes), tuple(outputs)).closed()

    def _form(self, node: Node) -> Hashable | None:
        """All that the types of its results follow from, if that is quickly said."""
        if self.in_region or node.regions or any(isinstance(x, np.ndarray) for x in node.attributes.values()):
            return None
        operands = [x and _type_if_data(self._items[x]) for x in node.inputs]
        return node.op, repr(node.attributes), len(node.outputs), *operands


def _type_if_data(item: Item) -> Hashable:
    """The builder may follow the elements of any other item, which then goes by its identity."""
    if not isinstance(item, Tensor) or not item.dtype.is_float or item.scope is None:
        return item
    return item if isinstance(size := item.type.size, int) and size <= MAX_DIMS else item.type


def authored(
    op: str, title: str, name: str, operands: Sequence[Value | None], results: int, **rest: Any
) -> Node:
    """A node that `explain` lists, and a placement may name."""
    outputs = tuple(Value() for _ in range(results))
    return Node(op, tuple(operands), outputs, name=name, origin=Origin(title), **rest)
