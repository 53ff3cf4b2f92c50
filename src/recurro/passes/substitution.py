"""Copies a graph of primitives with some of its symbols replaced."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from recurro.ir.dims import Dim, Symbol, map_dims, substitute
from recurro.ir.graph import IRGraph, TensorType, Value


def with_dims(graph: IRGraph, dims: Mapping[Symbol, Dim]) -> IRGraph:
    changed = partial(map_dims, partial(substitute, values=dims))
    defined = (*graph.inputs, *(value for node in graph.nodes for value in node.outputs))
    values = {x: Value(TensorType(x.dtype, changed(x.shape)), x.name) for x in defined}
    nodes = (
        replace(
            node,
            inputs=tuple(values[x] for x in node.operands),
            outputs=tuple(values[x] for x in node.outputs),
            attributes={key: changed(item) for key, item in node.attributes.items()},
            regions=tuple(with_dims(region, dims) for region in node.regions),
        )
        for node in graph.nodes
    )
    return IRGraph(
        tuple(values[x] for x in graph.inputs), tuple(nodes), tuple(values[x] for x in graph.outputs)
    )
