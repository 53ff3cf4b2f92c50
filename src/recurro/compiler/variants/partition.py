"""Cuts a source graph into pieces that run one after another, each in one place."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from recurro.ir.graph import IRGraph, Node, Value

#: Besides an engine, a node's place may be the fallback, or the host, which has our own code for it.
FALLBACK, HOST = "fallback", "host"


@dataclass(frozen=True)
class Piece:
    """A part of a source graph that runs in one place, made of the original's own nodes and values.

    In the fallback or on the host it has one node, whose operands are its inputs.
    """

    place: str
    graph: IRGraph


def is_stored(node: Node) -> bool:
    return node.op == "constant"


def partition(graph: IRGraph, default: str, places: Mapping[Node, str]) -> list[Piece]:
    """Cuts a graph by its nodes' places. A node joins the first piece of its place that has its operands."""
    stages: list[tuple[str, list[Node]]] = []
    ready: dict[Value, int] = {}
    for node in graph.nodes:
        place = places.get(node, default)
        first = max((ready.get(value, 0) for value in node.operands), default=0)
        candidates = () if place in (FALLBACK, HOST) else range(first, len(stages))
        index = next((n for n in candidates if stages[n][0] == place), len(stages))
        if not is_stored(node):
            if index == len(stages):
                stages.append((place, []))
            stages[index][1].append(node)
            ready.update(dict.fromkeys(node.outputs, index))
    return _pieces(graph, stages, fixed_values(n for n in graph.nodes if places.get(n, default) == default))


def cut_before(graph: IRGraph, place: str, node: Node) -> list[Piece]:
    """Cuts a graph in two, just before `node`. It stays whole if nothing before depends on an input."""
    position = graph.nodes.index(node)
    halves = (graph.nodes[:position], graph.nodes[position:])
    stages = [(place, [n for n in half if not is_stored(n)]) for half in halves]
    return _pieces(graph, stages, fixed_values(graph.nodes))


def reads_only_inputs(graph: IRGraph, node: Node) -> bool:
    """Whether each operand is an input of the graph, or the same in every call."""
    fixed, inputs = fixed_values(graph.nodes), set(graph.inputs)
    return all(value in inputs or value in fixed for value in node.operands)


def fixed_values(nodes: Iterable[Node]) -> dict[Value, Node]:
    """The values that depend on no input, each with its node."""
    fixed: dict[Value, Node] = {}
    for node in nodes:
        if all(value in fixed for value in node.operands):
            fixed.update(dict.fromkeys(node.outputs, node))
    return fixed


def with_constants_inside(node: Node, fixed: Mapping[Value, Node]) -> Node:
    """A copy of a node whose regions compute for themselves the `fixed` values that it captures.

    Those that are weights then stay constants, though the host calls the regions.
    """
    own = len(node.inputs) - node.captures
    captured, regions = [x for x in node.inputs[own:] if x], []
    for region in node.regions:
        places = dict(zip(region.inputs[len(region.inputs) - len(captured) :], captured, strict=False))
        given = {x: outer for x, outer in places.items() if outer in fixed}
        values = {x: given.get(x) or Value(name=x.name) for x in region.inputs}
        inputs = tuple(values[x] for x in region.inputs if x not in given)
        nodes = (*_computing(given.values(), fixed), *(inner.copied(values) for inner in region.nodes))
        regions.append(IRGraph(inputs, nodes, tuple(values[y] for y in region.outputs)))
    kept = [x for x in captured if x not in fixed]
    outputs = tuple(Value(name=y.name) for y in node.outputs)
    return replace(
        node, inputs=(*node.inputs[:own], *kept), outputs=outputs, regions=tuple(regions), captures=len(kept)
    )


def _computing(values: Iterable[Value], fixed: Mapping[Value, Node]) -> list[Node]:
    """The nodes that compute some fixed values, in order."""
    needed = _with_ancestors([fixed[x] for x in values], fixed)
    return [node for node in dict.fromkeys(fixed.values()) if node in needed]


def _pieces(
    graph: IRGraph, stages: Sequence[tuple[str, list[Node]]], fixed: Mapping[Value, Node]
) -> list[Piece]:
    """Closes each stage into a graph. An engine's piece repeats the fixed work, so weights stay constants."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    wanted, pieces = set(graph.outputs), []
    for place, nodes in reversed(stages):
        outputs = tuple(value for node in nodes for value in node.outputs if value in wanted)
        if not outputs:
            continue
        if place in (FALLBACK, HOST):
            piece = IRGraph(nodes[0].operands, tuple(nodes), nodes[0].outputs)
        else:
            own = IRGraph(
                (), tuple(sorted(_with_ancestors(nodes, fixed), key=order.__getitem__)), outputs
            ).pruned()
            made = {value for node in own.nodes for value in node.outputs}
            inputs = dict.fromkeys(
                value for node in own.nodes for value in node.operands if value not in made
            )
            piece = IRGraph(tuple(inputs), own.nodes, outputs)
        wanted.update(piece.inputs)
        pieces.append(Piece(place, piece))
    return pieces[::-1]


def _with_ancestors(nodes: Sequence[Node], fixed: Mapping[Value, Node]) -> set[Node]:
    found, pending = set(nodes), list(nodes)
    while pending:
        for value in pending.pop().operands:
            if value in fixed and fixed[value] not in found:
                found.add(fixed[value])
                pending.append(fixed[value])
    return found
