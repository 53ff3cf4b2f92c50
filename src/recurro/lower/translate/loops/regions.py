"""Translates the primitives `while`, `if` and `sized`, whose regions the data steers."""

from collections.abc import Mapping, Sequence

from recurro.ir.dims import MAX_SIZE
from recurro.ir.graph import IRGraph, Node, Value
from recurro.lower.kernels import Branch, Loop
from recurro.lower.offsets import Index
from recurro.lower.rewrite.finish import finished
from recurro.lower.scalar import Load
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
    uses: Mapping[Value, int],
) -> list[View]:
    """Translates an `if` or a `sized`. Each runs one region once, after it has read its first operand.

    `uses` counts the users of each value around it.
    """
    scalar = Region.scratch(operands[0].dtype, ())
    block.fill(scalar, operands[0])
    kept = {n: _memory_of(block, operands[m]) for n, m in _passed_on(node, uses).items()}
    places = [
        homes.get(n) or kept.get(n) or Region.scratch(y.dtype, y.shape) for n, y in enumerate(node.outputs)
    ]
    steps = []
    for arm, graph in zip(arms, node.regions, strict=True):
        inner = block.inner()
        for n, result in enumerate(arm(inner, operands[1:], homes_in(graph, homes))):
            if n not in homes and not (n in kept and graph is node.regions[0]):
                inner.fill(places[n], result)
        steps.append(tuple(finished(inner.steps, [place.buffer for place in places])))
    if node.op == p.Sized.name:
        block.steps.append(with_size(block, node.attributes["symbol"], scalar.buffer, steps[0]))
    else:
        block.steps.append(Branch(scalar.buffer, steps[0], steps[1], block.sources))
    return [place.view for place in places]


def _passed_on(node: Node, uses: Mapping[Value, int]) -> dict[int, int]:
    """The results that an `if` takes as they are from a chunked scan, unless its second arm makes them anew.

    Each comes with the position of that operand, whose memory nothing else reads.
    """
    if node.op != p.If.name:
        return {}
    (then, otherwise), found = node.regions, {}
    for n, result in enumerate(then.outputs):
        if result in then.inputs and then.outputs.count(result) == 1:
            value = node.operands[1 + (m := then.inputs.index(result))]
            while uses[value] == 1 and value.producer and _only_moves(value.producer):
                value = value.producer.operands[0]
            is_own = uses[value] == 1 and value.producer and value.producer.op == p.ChunkScan.name
            if is_own and otherwise.inputs[m] not in otherwise.used():
                found[n] = 1 + m
    return found


def _only_moves(node: Node) -> bool:
    is_flip = node.op == p.Slice.name and node.outputs[0].shape == node.operands[0].shape
    return is_flip or node.op in (p.Reshape.name, p.Transpose.name)


def _memory_of(block: Block, view: View) -> Region:
    def load(index: Index) -> Load:
        found = view.at(index)
        assert isinstance(found, Load)
        return found

    return Region(load(block.index(view.shape)).buffer, view.shape, lambda index: load(index).offset)
