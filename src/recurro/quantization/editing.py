"""Walks and edits the graphs of an ONNX model."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from recurro.frontends.onnx.functions import domain_of
from recurro.frontends.onnx.names import Names
from recurro.frontends.onnx.structure import captured_names, defined_names, subgraphs

CONTROL = ("If", "Loop", "Scan")

#: Where a graph is: for each node on the way, its position and the number of its subgraph. A node's place is
#: that of its graph, and then its own position.
Place: TypeAlias = tuple[int, ...]


def op_of(node: onnx.NodeProto) -> str:
    """Empty unless it is one of ONNX's own."""
    return "" if domain_of(node.domain) else node.op_type


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)


def carry_offsets(loop: onnx.NodeProto) -> tuple[int, int]:
    """Where the carries of a Loop or a Scan start among its inputs, and among its body's outputs.

    A Loop's inputs start with the trip count and the condition, and its body's outputs with the latter."""
    return (2, 1) if op_of(loop) == "Loop" else (0, 0)


def graphs_of(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Itself, and then all that are inside it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs_of(inner)


def graph_at(graph: onnx.GraphProto, place: Place) -> onnx.GraphProto:
    for position, number in zip(place[::2], place[1::2], strict=True):
        graph = list(subgraphs(graph.node[position]))[number]
    return graph


def common_graph(nodes: Sequence[Place]) -> Place:
    """The innermost graph that they are all inside."""
    place = nodes[0][:-1]
    while any(node[: len(place)] != place for node in nodes):
        place = place[:-2]
    return place


def replace_all(field: Any, messages: Iterable[Any]) -> None:
    """Sets a repeated field, whose own elements may be among the `messages`."""
    kept = list(messages)
    del field[:]
    field.extend(kept)


def keep_only(field: Any, kept: Sequence[bool]) -> None:
    for position in reversed(range(len(kept))):
        if not kept[position]:
            del field[position]


def prune(graph: onnx.GraphProto) -> None:
    """Removes the nodes and stored tensors that no output needs. The nodes are in order."""
    needed, kept = {y.name for y in graph.output}, []
    for node in reversed(graph.node):
        kept.append(not needed.isdisjoint(filter(None, node.output)))
        if kept[-1]:
            for inner in subgraphs(node):
                prune(inner)
            needed.update(node.input, captured_names(node))
    keep_only(graph.node, kept[::-1])
    unused = {x.name for x in graph.initializer} - needed
    for field in (graph.initializer, graph.input):
        keep_only(field, [x.name not in unused for x in field])
    keep_only(graph.sparse_initializer, [x.values.name in needed for x in graph.sparse_initializer])
    keep_only(graph.value_info, [x.name in needed for x in graph.value_info])


class Editor:
    """Adds values to a copy of a model, under names that it does not have yet.

    The nodes that it makes wait in `pending`, until they are taken for a place in some graph.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = copy.deepcopy(model)
        self.name = Names(itertools.chain(*map(defined_names, graphs_of(model.graph))), first=2).fresh
        self._pending: list[onnx.NodeProto] = []

    def stored(self, stem: str, array: Any, graph: onnx.GraphProto | None = None) -> str:
        """In the main graph, unless another is given."""
        name, tensors = self.name(stem), (graph or self.model.graph).initializer
        tensors.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def node(self, op: str, inputs: Sequence[str], stem: str, **attributes: Any) -> str:
        """The name of its one result."""
        name = self.name(stem)
        self.keep(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def keep(self, node: onnx.NodeProto) -> None:
        self._pending.append(node)

    def take(self) -> list[onnx.NodeProto]:
        nodes, self._pending = self._pending, []
        return nodes


def declaration(name: str, dtype: Any, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
