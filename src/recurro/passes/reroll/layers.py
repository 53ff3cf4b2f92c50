"""Takes apart a loop that runs several layers, one above the other.

A scan of its own keeps a layer's weights in the cache, and lets an engine multiply its input for all steps at
once.
"""

from collections.abc import Collection, Sequence

from recurro.ir.graph import IRGraph, Node, Value
from recurro.passes.reroll.repeat import Repeat
from recurro.passes.rules.narrow import FACTORS


def in_layers(repeat: Repeat) -> list[Repeat]:
    """Repeats that do the same work in turn. A layer is a cycle of carries that has a product on it."""
    body, count = repeat.body, len(repeat.carries)
    cycles = [_needed_carries(body, count, n) for n in range(count)]
    layers = [own for n, own in enumerate(cycles) if _multiplies(body, n, own)]
    lowest = min(layers, key=len, default=set())
    if all(own <= lowest for own in layers):
        return [repeat]
    nodes = set(body.nodes_for(body.outputs[n] for n in lowest))
    results = set(repeat.outputs)
    upper = _part(repeat, set(body.nodes) - nodes, [n for n in range(count) if n not in lowest], results)
    return [_part(repeat, nodes, sorted(lowest), results.union(upper.inputs)), *in_layers(upper)]


def _needed_carries(body: IRGraph, count: int, carry: int) -> set[int]:
    """The carry, and those that it follows from in any number of steps."""
    found = {carry}
    while True:
        outputs = tuple(body.outputs[n] for n in found)
        used = IRGraph((), body.nodes, outputs).pruned().used()
        if (more := {n for n in range(count) if body.inputs[n] in used}) <= found:
            return found
        found |= more


def _multiplies(body: IRGraph, carry: int, needed: Collection[int]) -> bool:
    """Whether a product lies on a way from the carry to one that it needs."""
    reached = body.following([body.inputs[carry]])
    nodes = body.nodes_for(body.outputs[n] for n in needed)
    return any(node.op in FACTORS and not reached.isdisjoint(node.operands) for node in nodes)


def _part(repeat: Repeat, nodes: Collection[Node], carries: Sequence[int], needed: set[Value]) -> Repeat:
    """The repeat of some of the body's nodes and carries. What they read from the others is a sequence."""
    body = repeat.body
    columns = dict(zip(body.inputs, [*(x[:-1] for x in repeat.carries), *repeat.sequences], strict=False))
    shared = dict(zip(body.inputs[len(columns) :], repeat.shared, strict=True))
    for position, node in enumerate(body.nodes):
        made = zip(*(step[position].outputs for step in repeat.steps), strict=True)
        columns.update(zip(node.outputs, map(list, made), strict=True))
    positions = [n for n, node in enumerate(body.nodes) if node in nodes]
    states, following = ([side[n] for n in carries] for side in (body.inputs, body.outputs))
    own = IRGraph(tuple(states), tuple(body.nodes[n] for n in positions), tuple(following))
    read = own.used().difference(own.values())
    moving, fixed = ([x for x in values if x in read] for values in (columns, shared))
    results = [x for node in own.nodes for x in node.outputs if not needed.isdisjoint(columns[x])]
    return Repeat(
        IRGraph((*states, *moving, *fixed), own.nodes, (*following, *results)),
        [tuple(step[n] for n in positions) for step in repeat.steps],
        [repeat.carries[n] for n in carries],
        [columns[x] for x in moving],
        [shared[x] for x in fixed],
        [columns[x] for x in results],
    )
