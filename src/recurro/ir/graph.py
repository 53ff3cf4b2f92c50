"""Values, nodes and graphs.

A source graph holds composites, and its values have no types yet. Specialising it gives a typed graph of
primitives. Both are made of the classes here.

A graph owns its nodes, and a node its values. A value refers to its producer only weakly, so a graph has no
reference cycle and no long chain: it is freed, weights and all, as soon as it is dropped.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from recurro.errors import UnsupportedError
from recurro.ir.dims import Dim, Shape, product
from recurro.ir.dtype import DType


@dataclass(slots=True, unsafe_hash=True)
class TensorType:
    """It is never changed. A frozen class would take several times as long to make."""

    dtype: DType
    shape: Shape

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(eq=False, slots=True, weakref_slot=True)
class Value:
    """A tensor, defined once. `name` is the model's own, for messages only."""

    type: TensorType | None = None
    name: str = ""
    _producer: weakref.ref[Node] | None = field(default=None, init=False, repr=False)

    @property
    def producer(self) -> Node | None:
        """The node that defines it, or None for an input. Whoever asks must hold that node's graph."""
        if self._producer is None:
            return None
        node = self._producer()
        assert node is not None, "the value has outlived its graph"
        return node

    @property
    def dtype(self) -> DType:
        assert self.type is not None
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        assert self.type is not None
        return self.type.shape


#: The type of a tensor, the types found in a sequence, or None for what is absent.
ItemType: TypeAlias = TensorType | list[TensorType] | None


@dataclass(frozen=True, eq=False)
class Origin:
    """What a front end made a source node from. `op` is the op's name there.

    An ONNX node has its `serialized` form. `names` says which of that form's values each input of the source
    node is, if any, and `functions` are the model's own, serialized too, which its subgraphs may call.
    """

    op: str
    serialized: bytes = b""
    opsets: Mapping[str, int] = field(default_factory=dict)
    names: tuple[str | None, ...] = ()
    functions: tuple[bytes, ...] = ()

    def body(self, types: Sequence[ItemType]) -> IRGraph:
        """The source graph that defines an op without a spec, for inputs of these types.

        Raises an UnsupportedError, with the reason, if there is none.
        """
        raise UnsupportedError(f"nothing defines the op {self.op}")


@dataclass(eq=False)
class Node:
    """One use of an op. Only a source node may lack an operand, which is then None.

    `sources` numbers the source nodes that it does the work of, in the order of `IRGraph.walk`. The last
    `captures` inputs of a source node are values that its regions use, and are the last inputs of each.
    A random node captures its key.
    """

    op: str
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    regions: tuple[IRGraph, ...] = ()
    name: str = ""
    sources: frozenset[int] = frozenset()
    captures: int = 0
    origin: Origin | None = None

    def __post_init__(self) -> None:
        for output in self.outputs:
            output._producer = weakref.ref(self)

    @property
    def operands(self) -> tuple[Value, ...]:
        """The inputs that are present."""
        return tuple(filter(None, self.inputs))

    def copied(self, values: dict[Value, Value]) -> Node:
        """A copy with new outputs and regions. `values` has the copies of its operands, and gets its own."""
        values.update((x, Value(x.type, x.name)) for x in self.outputs)
        inputs, outputs = tuple(x and values[x] for x in self.inputs), tuple(values[x] for x in self.outputs)
        return replace(self, inputs=inputs, outputs=outputs, regions=tuple(x.copied() for x in self.regions))

    def __repr__(self) -> str:
        return f"<{self.op} node {self.name!r}>"


@dataclass(eq=False)
class IRGraph:
    """Nodes in an order that defines each value before its uses. A graph is closed: what a region needs
    from outside comes in through its inputs."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    def walk(self) -> Iterator[Node]:
        """Every node, each followed by those of its regions."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()

    def number_sources(self) -> None:
        """Makes each node its own source."""
        for number, node in enumerate(self.walk()):
            node.sources = frozenset([number])

    def initializers(self) -> dict[str, Node]:
        """A source graph's stored tensors. A constant from a function's body may share a name with one."""
        return {x.outputs[0].name: x for x in self.nodes if x.op == "constant" and x.origin is None}

    def users(self) -> dict[Value, list[Node]]:
        """The nodes of this graph that read each value, each node once."""
        users: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            for value in node.inputs:
                if value and not ((readers := users[value]) and readers[-1] is node):
                    readers.append(node)
            for value in node.outputs:
                users[value] = []
        return users

    def used(self) -> set[Value]:
        """The values that a node of this graph reads, or that it returns."""
        return {*self.outputs, *(value for node in self.nodes for value in node.operands)}

    def values(self) -> list[Value]:
        """The values that this graph defines, in order: its inputs, then the results of its nodes."""
        return [*self.inputs, *(value for node in self.nodes for value in node.outputs)]

    def following(self, roots: Iterable[Value]) -> set[Value]:
        """The `roots`, and all the values of this graph that are computed from them."""
        reached = set(roots)
        for node in self.nodes:
            if not reached.isdisjoint(node.operands):
                reached.update(node.outputs)
        return reached

    def nodes_for(self, wanted: Iterable[Value], given: Container[Value] = ()) -> list[Node]:
        """The nodes that compute `wanted` from `given` and the inputs, in order."""
        needed, kept = {x for x in wanted if x not in given}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(
                    [x for x in node.operands if x not in given] if given else filter(None, node.inputs)
                )
                kept.append(node)
        return kept[::-1]

    def pruned(self) -> IRGraph:
        """The graph without the nodes that no output needs."""
        nodes = self.nodes_for(self.outputs)
        return self if len(nodes) == len(self.nodes) else IRGraph(self.inputs, tuple(nodes), self.outputs)

    def copied(self) -> IRGraph:
        """A copy that shares no node or value with this graph."""
        values = {x: Value(x.type, x.name) for x in self.inputs}
        nodes = tuple(node.copied(values) for node in self.nodes)
        return IRGraph(tuple(values[x] for x in self.inputs), nodes, tuple(values[x] for x in self.outputs))

    def closed(self) -> tuple[IRGraph, list[Value]]:
        """A copy of a region that still uses values from around it, and those values, which it captures.

        The copy's last inputs stand for them.
        """
        own, used = set(self.values()), (*(x for node in self.nodes for x in node.operands), *self.outputs)
        captured = [x for x in dict.fromkeys(used) if x not in own]
        return IRGraph((*self.inputs, *captured), self.nodes, self.outputs).copied(), captured


def add_node(nodes: list[Node], op: str, /, *operands: Value | None, **attributes: Any) -> Value:
    """Appends a source node with one result, and gives that."""
    nodes.append(Node(op, operands, (Value(),), attributes))
    return nodes[-1].outputs[0]
