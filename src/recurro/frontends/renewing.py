"""Translates again the ONNX nodes of a saved graph whose ops have gained a builder since it was saved."""

from dataclasses import replace

from recurro.ir.graph import IRGraph, Node
from recurro.ir.source import Source
from recurro.ops.composite import COMPOSITES, DEFINED, FOREIGN


def renewed(source: Source) -> Source:
    if not any(map(_is_stale, source.graph.walk())):
        return source
    graph = _renewed(source.graph)
    graph.number_sources()
    return replace(source, graph=graph)


def _is_stale(node: Node) -> bool:
    if node.op not in (DEFINED, FOREIGN) or node.origin is None:
        return False
    return any(spec.onnx == node.origin.op for spec in COMPOSITES.values())


def _renewed(graph: IRGraph) -> IRGraph:
    from recurro.frontends.onnx.graphs import translated_again

    nodes: list[Node] = []
    for node in graph.nodes:
        if _is_stale(node):
            nodes += translated_again(node)
        else:
            nodes.append(replace(node, regions=tuple(map(_renewed, node.regions))))
    return replace(graph, nodes=tuple(nodes))
