"""Moves the random nodes of a source graph out of its scans, so that each draws for all steps at once.

The numbers then reach the body as one more sequence. So the cycle does not wait for the generator, and a scan
that draws is fused, chunked and packed just as one that does not.
"""

from dataclasses import replace

from recurro.ir.graph import IRGraph, Node, Value, add_node
from recurro.ops.descriptors import SCAN

#: The random ops that draw a number for each element of their one operand.
SHAPED_DRAWS = ("random_uniform_like", "random_normal_like", "bernoulli")


def drawn_ahead(graph: IRGraph) -> IRGraph:
    """A copy. A node stays in its scan unless its operand is a value that the scan captures."""
    graph, nodes = graph.copied(), list[Node]()
    for node in graph.nodes:
        nodes.append(_without_draws(node, nodes) if node.op == SCAN else node)
    return IRGraph(graph.inputs, tuple(nodes), graph.outputs)


def _without_draws(scan: Node, before: list[Node]) -> Node:
    """Appends to `before` what the scan is to get as its last sequences."""
    (body,), own = scan.regions, len(scan.inputs) - scan.captures
    end = len(body.inputs) - scan.captures
    outer = dict(zip(body.inputs[end:], scan.inputs[own:], strict=True))
    draws = [x for x in body.nodes if x.op in SHAPED_DRAWS and x.inputs[0] in outer]
    if not draws:
        return scan
    steps, stacks = add_node(before, "shape", scan.inputs[own - 1], start=0, end=1), list[Value]()
    for draw in draws:
        like = outer[draw.operands[0]]
        shape = add_node(before, "concat", steps, add_node(before, "shape", like, start=0), axis=0)
        stacks.append(Value())
        before.append(replace(draw, inputs=(add_node(before, "expand", like, shape),), outputs=(stacks[-1],)))
    inputs = (*body.inputs[:end], *(x.outputs[0] for x in draws), *body.inputs[end:])
    return replace(
        scan,
        inputs=(*scan.inputs[:own], *stacks, *scan.inputs[own:]),
        attributes={**scan.attributes, "sequences": scan.attributes["sequences"] + len(draws)},
        regions=(IRGraph(inputs, tuple(x for x in body.nodes if x not in draws), body.outputs).copied(),),
    )
