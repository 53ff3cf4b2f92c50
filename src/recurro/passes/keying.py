"""Gives a source graph one more input, a key, and brings each random node a key that is derived from it.

A key is derived once for each loop around the node, by the trip's number, and then by the node's own number.
So no two draws of a call are alike, and since every one depends on an input, none is folded.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from recurro.ir.dtype import Array
from recurro.ir.graph import IRGraph, Node, Value, add_node
from recurro.ops import composites as _registers_the_builders  # noqa: F401
from recurro.ops.composite import COMPOSITES


def random_nodes(graph: IRGraph, known_false: Collection[Value] = ()) -> Iterator[Node]:
    """Those that may draw, and the nodes around them. A Dropout that is never in training mode does not."""
    random = {op for op in {node.op for node in graph.walk()} & COMPOSITES.keys() if COMPOSITES[op].is_random}
    if not random:
        return
    off = set(known_false)
    for node in graph.pruned().nodes:
        if (node.op == "constant" and _is_false(node.attributes["value"])) or (
            node.op in ("identity", "cast") and node.operands[0] in off
        ):
            off.update(node.outputs)
        elif node.regions:
            inside = [
                inner
                for region in node.regions
                for inner in random_nodes(region, [x for x, y in _captured(node, region) if y in off])
            ]
            yield from [*inside, node] if inside else ()
        elif node.op == "dropout":
            yield from (node for mode in node.inputs[2:] if mode is not None and mode not in off)
        elif node.op in random:
            yield node


def keyed(graph: IRGraph, name: str) -> IRGraph:
    """A copy whose last input is the key. A random node, or one around it, captures its key last."""
    return _Keying(set(random_nodes(graph))).graph(graph, Value(name=name))


class _Keying:
    def __init__(self, random: Collection[Node]) -> None:
        self._random = random
        #: Nodes are numbered among those of the same seed, so others have no say in a seed's sequence.
        self._seen = Counter[float | None]()

    def graph(
        self, graph: IRGraph, key: Value | None, trip: int | None = None, *, is_new: bool = False
    ) -> IRGraph:
        """`trip` is the position of the input that numbers the trips, which is added if it `is_new`."""
        values = {x: Value(name=x.name) for x in graph.inputs}
        inputs, nodes = [*values.values(), *([key] if key else [])], list[Node]()
        if trip is not None:
            inputs[trip:trip] = [Value()] * is_new
            key = add_node(nodes, "derived_key", key, inputs[trip])
        for node in graph.nodes:
            operands = [x and values[x] for x in node.inputs]
            values.update((y, Value(name=y.name)) for y in node.outputs)
            own = replace(node, inputs=tuple(operands), outputs=tuple(values[y] for y in node.outputs))
            if node not in self._random:
                own.regions = tuple(self.graph(region, None) for region in node.regions)
            elif node.regions:
                self._through_regions(own, key, nodes)
            else:
                self._seen[seed := node.attributes.get("seed")] += 1
                number = add_node(nodes, "constant", value=np.array(self._seen[seed]))
                own.inputs, own.captures = (*operands, add_node(nodes, "derived_key", key, number)), 1
            nodes.append(own)
        return IRGraph(tuple(inputs), tuple(nodes), tuple(values[y] for y in graph.outputs))

    def _through_regions(self, node: Node, key: Value | None, nodes: list[Node]) -> None:
        """A Loop's body has its trip already. Any other body gets it from one more sequence."""
        operands, trip = list(node.inputs), 0 if node.op == "loop" else None
        if is_new := node.op not in ("if", "loop"):
            own = len(operands) - node.captures
            trip = max(len(node.regions[0].inputs) - node.captures, 0)
            along, axes, node.attributes = _with_one_more_sequence(node, own)
            operands.insert(own, add_node(nodes, "step_numbers", operands[along], axes=axes))
        node.regions = tuple(self.graph(region, Value(), trip, is_new=is_new) for region in node.regions)
        node.inputs, node.captures = (*operands, key), node.captures + 1


def _with_one_more_sequence(node: Node, own: int) -> tuple[int, tuple[int, ...], Mapping[str, Any]]:
    """An operand that the node goes along, the axes along which it does, and its new attributes."""
    if node.op == "sequence_map":
        return 0, (), node.attributes
    given = node.attributes
    changed = {name: given[name] + 1 for name in ("num_scan_inputs", "sequences") if name in given}
    for name in ("scan_input_axes", "scan_input_directions", "directions"):
        if given.get(name):
            changed[name] = (*given[name], 0)
    axes = (0, 1) if node.op == "batched_scan" else given.get("scan_input_axes", ())[-1:] or (0,)
    return own - 1, axes, {**given, **changed}


def _is_false(array: Array) -> bool:
    return array.size == 1 and array.item() == 0


def _captured(node: Node, region: IRGraph) -> Iterator[tuple[Value, Value | None]]:
    """Each input of the region that stands for an outer value, with that value."""
    return zip(region.inputs[::-1][: node.captures], node.inputs[::-1], strict=False)
