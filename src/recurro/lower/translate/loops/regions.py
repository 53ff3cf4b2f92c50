"""Translates the primitives `while`, `if` and `sized`, whose regions the data steers."""

from collections.abc import Mapping, Sequence

from recurro.ir.dims import MAX_SIZE
from recurro.ir.graph import IRGraph, Node
from recurro.lower.kernels import Branch, Loop
from recurro.lower.rewrite.finish import finished
from recurro.lower.translate.block import Block
from recurro.lower.translate.loops.bodies import (
    BodyTranslator,
    one_pass,
    start_states,
    states_of,
    updated_states,
)
from recurro.lower.translate.loops.in_place import homes_in
from recurro.lower.translate.loops.sized import with_size
from recurro.lower.views import Region, View
from recurro.ops import primitives as p


def while_loop(
    block: Block,
    op: p.While,
    body: BodyTranslator,
    operands: Sequence[View],
    graph: IRGraph,
    homes: Mapping[int, Region],
) -> list[View]:
    states = states_of(operands[: op.carries], homes)
    invariants = [block.settled(x) for x in operands[op.carries :]]
    inner, updated = block.inner(), updated_states(graph, states)
    results = body(inner, [*(state.current.view for state in states), *invariants], homes_in(graph, updated))
    for n, (state, result) in enumerate(zip(states, results, strict=True)):
        if n not in updated:
            inner.fill(state.following, result)
    steps = one_pass(inner, states, updated)
    start_states(block, states, homes)
    reason = "its number of steps is not known until it runs"
    condition = states[0].current.buffer
    block.steps.append(Loop(block.axis(MAX_SIZE, "t"), condition, steps, "loop", reason, block.sources))
    return [state.current.view for state in states]


def branch(
    block: Block,
    node: Node,
    arms: Sequence[BodyTranslator],
    operands: Sequence[View],
    homes: Mapping[int, Region],
) -> list[View]:
    """Translates an `if` or a `sized`. Each runs one region once, after it has read its first operand."""
    scalar = Region.scratch(operands[0].dtype, ())
    block.fill(scalar, operands[0])
    places = [homes.get(n) or Region.scratch(y.dtype, y.shape) for n, y in enumerate(node.outputs)]
    steps = []
    for arm, graph in zip(arms, node.regions, strict=True):
        inner = block.inner()
        for n, result in enumerate(arm(inner, operands[1:], homes_in(graph, homes))):
            if n not in homes:
                inner.fill(places[n], result)
        steps.append(tuple(finished(inner.steps, [place.buffer for place in places])))
    if node.op == p.Sized.name:
        block.steps.append(with_size(block, node.attributes["symbol"], scalar.buffer, steps[0]))
    else:
        block.steps.append(Branch(scalar.buffer, steps[0], steps[1], block.sources))
    return [place.view for place in places]
