"""Finds the images of a graph: the values [N, C, *space] that its convolutions read and give.

Convolutions keep their channels last in memory. Loops and saved values follow them, so that no step copies an
image from one layout to another.
"""

from collections import defaultdict

from recurro.ir.graph import IRGraph, Value
from recurro.ops import primitives as p

#: Each axis of their results has the meaning that it has in their operands.
_KEEPING_AXES = frozenset(op.name for op in (p.Pointwise, p.Cast, p.Slice, p.Concat, p.Pad))


def images_of(graph: IRGraph) -> frozenset[Value]:
    """They include all that is tied to a convolution's operand or result by ops that move no axis."""
    pending = [x for n in graph.nodes if n.op == p.Conv.name for x in (n.operands[0], *n.outputs)]
    tied: defaultdict[Value, list[Value]] = defaultdict(list)
    for node in graph.nodes if pending else ():
        for operand in node.operands if node.op in _KEEPING_AXES else ():
            tied[operand] += node.outputs
            tied[node.outputs[0]].append(operand)
    found: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += tied[value]
    return frozenset(found)


def channels_last(rank: int) -> tuple[int, ...]:
    """The axes of an image of this rank, from the coarsest stride to the finest."""
    return (0, *range(2, rank), 1)
