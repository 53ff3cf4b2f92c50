"""Expands source nodes into the primitives of a builder."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from recurro.errors import ModelError, RecurroError, UnsupportedError
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ops import composites as _registers_the_builders  # noqa: F401
from recurro.ops.builder import Builder, Tensor
from recurro.ops.composite import COMPOSITES, DEFINED, FOREIGN, describe
from recurro.ops.items import Item, Subgraph, type_of
from recurro.ops.limits import check_constant
from recurro.ops.loops.room import keeping_checks


def expand_node(builder: Builder, node: Node, items: dict[Value, Item]) -> None:
    """`items` holds its operands, and gets its results. An error names the node."""
    operands = [None if value is None else items[value] for value in node.inputs]
    with working_on(builder, node):
        if node.op == FOREIGN:
            raise UnsupportedError(node.attributes["reason"])
        if node.op == DEFINED:
            assert node.origin is not None
            body = node.origin.body(list(map(type_of, operands)))
            results = _expand_graph(builder, body, [x for x in operands if x is not None])
            if len(named := [value for value in node.outputs if value.name]) != len(results):
                raise ModelError(f"expected {len(results)} outputs, got {len(named)}")
            items.update(zip(named, results, strict=True))
            return
        own = len(operands) - node.captures
        captured = tuple(x for x in operands[own:] if x is not None)
        regions = [
            Subgraph(graph, captured, functools.partial(_expand_graph, builder)) for graph in node.regions
        ]
        spec = COMPOSITES[node.op]
        key = next((x for x in captured if isinstance(x, Tensor)), None) if spec.is_random else None
        results = spec.expand(builder, operands[:own], node.attributes, len(node.outputs), regions, key)
        if all(x is None or (isinstance(x, Tensor) and x.scope is None) for x in operands):
            for result in (x for x in results if isinstance(x, Tensor)):
                check_constant(result.type)
        items.update(zip(node.outputs, results, strict=True))


def _expand_graph(builder: Builder, graph: IRGraph, inputs: Sequence[Item]) -> list[Item]:
    if len(inputs) != len(graph.inputs):
        extra = len(graph.inputs) - len(inputs)
        raise ModelError(f"its subgraph has {abs(extra)} inputs too {'many' if extra > 0 else 'few'}")
    items = dict(zip(graph.inputs, inputs, strict=True))

    def expand() -> list[Item]:
        for node in graph.pruned().nodes:
            expand_node(builder, node, items)
        return [items[value] for value in graph.outputs]

    return keeping_checks(builder, expand)


@contextmanager
def working_on(builder: Builder, node: Node) -> Iterator[None]:
    """What is built meanwhile does the node's work, and an error names it."""
    outer = builder.sources
    builder.sources = node.sources or outer
    try:
        yield
    except RecurroError as error:
        error.args = (f"{describe(node)}: {error}",)
        error.at(node, *error.nodes)
        raise
    finally:
        builder.sources = outer
