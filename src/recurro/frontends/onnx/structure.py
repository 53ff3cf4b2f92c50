"""Checks how a graph's nodes connect, and puts them in order."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import onnx

from recurro.errors import ModelError

#: Subgraphs and function calls may nest this deep.
MAX_NESTING = 32
#: Protobuf looks up an enum's member slowly.
_GRAPH = onnx.AttributeProto.GRAPH


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute[:] if attribute.type == _GRAPH]


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(f"subgraphs and functions nest deeper than the limit of {MAX_NESTING}")


def has_loop(nodes: Iterable[onnx.NodeProto], depth: int = 0) -> bool:
    """Whether one of the nodes, or of those in their subgraphs, is a Loop."""
    check_nesting(depth)
    return any(
        node.op_type == "Loop" or any(has_loop(graph.node, depth + 1) for graph in subgraphs(node))
        for node in nodes
        if node.attribute or node.op_type == "Loop"
    )


def defined_names(graph: onnx.GraphProto) -> set[str]:
    """The values that a graph itself gives: its inputs, its stored tensors and its nodes' results."""
    names = {value.name for value in (*graph.input, *graph.initializer)}
    names.update(sparse.values.name for sparse in graph.sparse_initializer)
    return names.union(*(node.output for node in graph.node))


def captured_names(node: onnx.NodeProto, depth: int = 0) -> list[str]:
    """The values that a node's subgraphs use from outside it."""
    found: dict[str, None] = {}
    for graph in subgraphs(node):
        check_nesting(depth + 1)
        own = {"", *defined_names(graph)}
        used = [name for inner in graph.node for name in (*inner.input, *captured_names(inner, depth + 1))]
        found.update((name, None) for name in (*used, *(y.name for y in graph.output)) if name not in own)
    return list(found)


def in_order(nodes: Sequence[onnx.NodeProto], is_defined: Callable[[str], bool]) -> list[onnx.NodeProto]:
    """The nodes in the file's order, but each after those whose results it uses."""
    nodes, producers = list(nodes), dict[str, int]()
    for position, node in enumerate(nodes):
        for name in filter(None, node.output[:]):
            if name in producers:
                raise ModelError(f"the value {name!r} is defined twice")
            producers[name] = position
    users, waiting, is_sorted = defaultdict(list), [0] * len(nodes), True
    for position, node in enumerate(nodes):
        for name in filter(None, node.input[:] + captured_names(node) if node.attribute else node.input[:]):
            if (producer := producers.get(name)) is not None:
                users[producer].append(position)
                waiting[position] += 1
                is_sorted &= producer < position
            elif not is_defined(name):
                raise ModelError(f"{label(node)} uses the value {name!r}, which nothing defines")
    if is_sorted:
        return nodes
    ready, order = [position for position, count in enumerate(waiting) if not count], []
    while ready:
        position = heapq.heappop(ready)
        order.append(nodes[position])
        for user in users[position]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, user)
    if len(order) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting, strict=True) if count)
        raise ModelError(f"the graph has a cycle: {label(stuck)} waits for a value that depends on itself")
    return order


def label(node: onnx.NodeProto) -> str:
    if node.name or not node.output:
        return f"{node.op_type} node {node.name!r}"
    return f"{node.op_type} node that gives {max(node.output, key=bool)!r}"
