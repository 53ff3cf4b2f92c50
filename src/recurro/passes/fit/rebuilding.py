"""Copies a graph with something else in the place of each `ChunkScan`."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.builder import Builder, Tensor

#: Builds the results of a `ChunkScan` from its body and its operands.
Replacement: TypeAlias = Callable[[p.ChunkScan, IRGraph, Sequence[Tensor]], Sequence[Tensor]]


def with_chunk_scans(graph: IRGraph, guards: Guards, replacement: Replacement) -> IRGraph:
    values, nodes = {x: Value(x.type, x.name) for x in graph.inputs}, list[Node]()
    for node in graph.nodes:
        if isinstance(op := p.primitive_of(node), p.ChunkScan):
            builder = Builder(guards)
            builder.sources = node.sources
            operands = [builder.input(TensorType(x.dtype, x.shape)) for x in node.operands]
            part = builder.finish(replacement(op, _unshared(node.regions[0]), operands))
            values |= zip(part.inputs, [values[x] for x in node.operands], strict=True)
            nodes += [x.copied(values) for x in part.nodes]
            values |= zip(node.outputs, [values[y] for y in part.outputs], strict=True)
        else:
            nodes.append(node.copied(values))
            nodes[-1].regions = tuple(with_chunk_scans(x, guards, replacement) for x in node.regions)
    return IRGraph(
        tuple(values[x] for x in graph.inputs), tuple(nodes), tuple(values[x] for x in graph.outputs)
    )


def _unshared(body: IRGraph) -> IRGraph:
    """Gives each user its own broadcasts and constants. A shared one would tie axes that have one size."""
    nodes: list[Node] = []
    values = {x: Value(x.type, x.name) for x in body.inputs}
    for node in body.nodes:
        for producer in dict.fromkeys(x.producer for x in node.operands):
            if producer is not None and producer.op in (p.Broadcast.name, p.Constant.name):
                nodes.append(producer.copied(values))
        nodes.append(node.copied(values))
    inputs, outputs = (tuple(values[x] for x in xs) for xs in (body.inputs, body.outputs))
    return IRGraph(inputs, tuple(IRGraph(inputs, tuple(nodes), outputs).nodes_for(outputs, ())), outputs)
