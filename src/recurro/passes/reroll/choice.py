"""Chooses the repeats of a source graph that are better off as scans."""

from collections.abc import Collection

from recurro.ir.graph import IRGraph, Node, Value
from recurro.passes.reroll.labels import PICKING, SourceLabels
from recurro.passes.reroll.layers import in_layers
from recurro.passes.reroll.repeat import Repeat
from recurro.passes.reroll.search import find_repeats
from recurro.passes.rules.narrow import FACTORS

#: With products, a scan of this many steps is as quick as the steps apart, and compiles in half the time.
LEAST_STEPS = 8
#: Without any, fewer steps fuse into one map, which keeps the state in registers.
LEAST_LIGHT_STEPS = 32


def worthwhile_repeats(graph: IRGraph, labels: SourceLabels) -> list[Node | Repeat]:
    """The graph's nodes in a valid order, with each such repeat in place of its own."""
    if not labels.may_repeat(LEAST_STEPS):
        return list(graph.nodes)
    order, stacked = list[Node | Repeat](), set[Value]()
    for found in find_repeats(graph, labels.label, LEAST_STEPS):
        if isinstance(found, Node):
            order.append(found)
        elif _is_worthwhile(found, labels, stacked):
            order += in_layers(found)
            stacked.update(found.outputs)
        else:
            order += (node for step in found.steps for node in step)
    return order


def _is_worthwhile(repeat: Repeat, labels: SourceLabels, stacked: Collection[Value]) -> bool:
    """Light steps cost less than copying their operands together, as the terms of a long sum show."""
    if any(node.op in FACTORS for node in repeat.body.walk()):
        return True

    def lies_apart(x: Value) -> bool:
        return not (x in labels.firsts or x in stacked or (x.producer and x.producer.op in PICKING))

    steps = len(repeat.steps)
    return steps >= LEAST_LIGHT_STEPS and all(2 * sum(map(lies_apart, x)) < steps for x in repeat.sequences)
