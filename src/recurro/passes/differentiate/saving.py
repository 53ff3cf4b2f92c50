"""Chooses what a forward pass saves for the backward pass, which computes the rest again.

It is the cut of the fewest bytes between what is costly to repeat and what the backward pass reads. Of equal
cuts it is the last, which leaves the least to repeat.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator

from recurro.ir.graph import Node, Value
from recurro.ops import primitives as p
from recurro.ops.primitives.pointwise import SCALAR_FUNCTIONS
from recurro.passes.differentiate.tape import Joint

_COSTLY = frozenset(op.name for op in (p.Matmul, p.Conv, p.Reduce, p.ArgReduce, p.Scatter, p.Sort))
_SOURCE, _SINK = "source", "sink"


def lost_values(joint: Joint) -> list[Value]:
    """What must not be computed again: the results of sums and loops, and comparisons that may tie."""
    nodes = [*(node for node in joint.nodes if node.op in _COSTLY or node.regions), *_ties(joint)]
    return [value for node in nodes for value in node.outputs if value in joint.forward]


def _ties(joint: Joint) -> Iterator[Node]:
    """An element often meets itself, as in `x >= x.topk(k)`. If one side were saved and the other computed
    again, and rounded in another way, the backward pass would use another mask than the forward pass did."""
    picked: set[Value] = set()
    for node in joint.nodes:
        match p.primitive_of(node):
            case p.Reduce("min" | "max") | p.ArgReduce() | p.Sort():
                picked.update(node.outputs)
            case _ if picked.isdisjoint(node.operands) or node.op in _COSTLY:
                pass
            case p.Pointwise(name) if SCALAR_FUNCTIONS[name].compares and node.operands[0].dtype.is_float:
                yield node
            case _:
                picked.update(node.outputs)


def saved_values(
    joint: Joint, lost: Iterable[Value], free: Collection[Value], cost: Callable[[Value], int]
) -> list[Value]:
    """`lost` are the values that cannot be computed again, and `free` those that the backward pass has
    anyway."""
    room: defaultdict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def connect(start: Hashable, end: Hashable, capacity: float = math.inf) -> None:
        room[start][end] = capacity
        room[end].setdefault(start, 0)

    candidates = [x for x in joint.values() if x in joint.forward and x not in free]
    for value in candidates:
        connect((value, "made"), (value, "had"), cost(value))
        for operand in value.producer.operands if value.producer else ():
            connect((operand, "had"), (value, "made"))
    for value in lost:
        connect(_SOURCE, (value, "made"))
    gradients = list(joint.gradients.values())
    for value in (
        *gradients,
        *(x for node in joint.nodes_for(gradients, joint.forward) for x in node.operands),
    ):
        connect((value, "had"), _SINK)

    while _SOURCE in (toward := _ways_to_sink(room)):
        path: list[tuple[Hashable, Hashable]] = [(_SOURCE, toward[_SOURCE])]
        while (here := path[-1][1]) != _SINK:
            path.append((here, toward[here]))
        flow = min(room[start][end] for start, end in path)
        for start, end in path:
            room[start][end] -= flow
            room[end][start] += flow
    return [x for x in candidates if (x, "had") in toward and (x, "made") not in toward]


def _ways_to_sink(room: dict[Hashable, dict[Hashable, float]]) -> dict[Hashable, Hashable]:
    """For each place from which more could flow to the sink, the next place on the shortest way."""
    toward: dict[Hashable, Hashable] = {_SINK: _SINK}
    queue: list[Hashable] = [_SINK]
    for end in queue:
        for start in room[end]:
            if start not in toward and room[start][end] > 0:
                toward[start] = end
                queue.append(start)
    return toward
