"""Finds the axes along which a graph keeps its values apart, and cuts the graph to a piece of such axes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from recurro.ir.dims import Shape
from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ops import primitives as p
from recurro.ops.primitives.sources import without_repeats
from recurro.passes.differentiate.rows import axis_of_result

#: One axis that runs through a graph and its regions: where each value has it.
Axis: TypeAlias = Mapping[Value, int]
#: Some axes, each with the number of pieces that it is cut in.
Cuts: TypeAlias = Sequence[tuple[Axis, int]]
#: An axis of one value.
_Place: TypeAlias = tuple[Value, int]
#: Two places that are one axis, or a place and a value that mixes its elements or sees their positions.
_Link: TypeAlias = tuple[_Place, _Place | Value]


def axes_through(graph: IRGraph, carries: int = 0) -> list[tuple[Axis, set[Value]]]:
    """The axes of its outputs that no value has twice, each with the values that mix its elements.

    The first outputs are the next values of so many `carries` among its inputs.
    """
    same, mixed = defaultdict[_Place, set[_Place]](set), defaultdict[_Place, set[Value]](set)
    carried = zip(graph.inputs[:carries], graph.outputs, strict=False)
    for place, other in (*(x for node in graph.walk() for x in _links(node)), *_same(carried)):
        if isinstance(other, Value):
            mixed[place].add(other)
        else:
            same[place].add(other)
            same[other].add(place)
    found: list[tuple[Axis, set[Value]]] = []
    seen: set[_Place] = set()
    for start in (place for y in graph.outputs for place in _places(y) if place not in seen):
        joined, pending = {start}, [start]
        while pending:
            pending += (fresh := same[pending.pop()] - joined)
            joined |= fresh
        seen |= joined
        if len(axis := dict(joined)) == len(joined):
            found.append((axis, {x for place in joined for x in mixed[place]}))
    return found


def piece_shape(value: Value, cuts: Cuts) -> Shape:
    counts = {axis[value]: count for axis, count in cuts if value in axis}
    return tuple(size // counts.get(n, 1) for n, size in enumerate(value.shape))


def one_piece(graph: IRGraph, cuts: Cuts) -> IRGraph:
    """A copy of the graph that works on one piece of each of these axes."""
    values = {x: Value(TensorType(x.dtype, piece_shape(x, cuts))) for x in graph.values()}

    def copied(node: Node) -> Node:
        inputs, outputs = (tuple(values[x] for x in xs) for xs in (node.operands, node.outputs))
        attributes, regions = dict(node.attributes), tuple(one_piece(x, cuts) for x in node.regions)
        if "shape" in attributes:
            attributes["shape"] = outputs[0].shape
        elif node.op == p.Scan.name:
            attributes["yields"] = tuple(y.shape[1:] for y in outputs[attributes["carries"] :])
        elif node.op == p.Constant.name:
            attributes["value"] = attributes["value"][(*map(slice, outputs[0].shape), ...)]
        return replace(node, inputs=inputs, outputs=outputs, attributes=attributes, regions=regions)

    nodes = tuple(map(copied, graph.nodes))
    return IRGraph(tuple(values[x] for x in graph.inputs), nodes, tuple(values[x] for x in graph.outputs))


def _places(value: Value) -> list[_Place]:
    return [(value, n) for n, size in enumerate(value.shape) if size != 1]


def _same(pairs: Iterable[tuple[Value, Value]]) -> Iterator[_Link]:
    """Links the last axes of the values in each pair. The first of a pair may have an axis of steps too."""
    for outer, inner in pairs:
        extra = len(outer.shape) - len(inner.shape)
        yield from (((x, n), (inner, n - extra) if n >= extra else outer) for x, n in _places(outer))


def _links(node: Node) -> Iterator[_Link]:
    op = p.primitive_of(node)
    if isinstance(op, p.Scan) and not op.masked and len(op.reverse) == 1:
        (body,) = node.regions
        outside = (*node.operands, *node.outputs, *node.outputs[: op.carries])
        inside = (*body.inputs, *body.outputs, *body.inputs[: op.carries])
        yield from _same(zip(outside, inside, strict=True))
        return
    if isinstance(op, p.Matmul) and node.operands[0].shape[-1] != 1:
        left, right = node.operands
        yield (left, len(left.shape) - 1), (right, len(right.shape) - 2)
    reached = set()
    for position, operand in enumerate(node.operands):
        for place in _places(operand):
            reached.add(axis := axis_of_result(node, position, place[1]))
            yield place, node.outputs[0] if axis is None else (node.outputs[0], axis)
    for value, axis in (place for y in node.outputs for place in _places(y) if place[1] not in reached):
        is_repeated = isinstance(op, p.Constant) and without_repeats(op.value).shape[axis] == 1
        if not (is_repeated or isinstance(op, p.Broadcast)):
            yield (value, axis), value
