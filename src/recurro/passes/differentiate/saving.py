"""Chooses what a forward pass saves for the backward pass, which computes the rest again.

It is the cut of the fewest bytes between what is costly to repeat and what the backward pass reads.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator

from recurro.ir.graph import Node, Value
from recurro.ops import primitives as p
from recurro.ops.primitives.pointwise import SCALAR_FUNCTIONS
from recurro.passes.cuts import smallest_cut
from recurro.passes.differentiate.tape import Joint

_COSTLY = frozenset(op.name for op in (p.Matmul, p.Conv, p.Reduce, p.ArgReduce, p.Scatter, p.Sort, p.Philox))


def lost_values(joint: Joint) -> list[Value]:
    """What must not be computed again: the results of sums, draws and loops, and comparisons that may tie."""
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
    joint: Joint,
    lost: Iterable[Value],
    free: Collection[Value],
    cost: Callable[[Value], int],
    work: Callable[[Node], float] = lambda _: 0,
) -> list[Value]:
    """`lost` are the values that cannot be computed again, and `free` those that the backward pass has
    anyway. Repeating any other node costs its `work`."""
    candidates = [x for x in joint.values() if x in joint.forward and x not in free]
    gradients = list(joint.gradients.values())
    read = (x for node in joint.nodes_for(gradients, joint.forward) for x in node.operands)
    repeating = {x: work(x.producer) for x in candidates if x.producer}
    return smallest_cut(candidates, (*gradients, *read), cost, repeating | dict.fromkeys(lost, math.inf))
