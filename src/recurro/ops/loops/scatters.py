"""Takes stores such as `y[t] = h` out of a scan, where each step would copy all of y.

The scan yields what it stored instead, and one scatter after it puts all of that in place.
"""

from collections.abc import Sequence
from dataclasses import replace

from recurro.ir.dims import Dim
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ops import primitives as p
from recurro.ops.array import move_axis
from recurro.ops.builder import Builder, Tensor
from recurro.ops.control import close_scan


def close_scan_with_stores(
    builder: Builder,
    body: IRGraph,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    captures: Sequence[Tensor],
    steps: Dim,
) -> tuple[list[Tensor], list[Tensor]]:
    """As `close_scan`."""
    count = len(carries)
    stores = {n: store for n in range(count) if (store := _store(body, n, count)) is not None}
    kept = [n for n in range(count) if n not in stores]

    def emit(states: Sequence[int], yields: Sequence[Value]) -> tuple[list[Tensor], list[Tensor]]:
        graph = IRGraph((), body.nodes, (*(body.outputs[n] for n in states), *yields)).pruned()
        used = graph.used()
        fed = dict(zip(body.inputs[count:], [*sequences, *captures], strict=True))
        moving = [value for value in body.inputs[count : count + len(sequences)] if value in used]
        fixed = [value for value in body.inputs[count + len(sequences) :] if value in used]
        graph = replace(graph, inputs=(*(body.inputs[n] for n in states), *moving, *fixed)).copied()
        first = [carries[n] for n in states]
        return close_scan(builder, graph, first, [fed[x] for x in moving], [fed[x] for x in fixed], steps)

    states, stacks = emit(kept, [*(store.operands[1] for store in stores.values()), *body.outputs[count:]])
    finals = dict(zip(kept, states, strict=True))
    for (n, store), updates in zip(stores.items(), stacks, strict=False):
        op = p.Scatter(**store.attributes)
        _, indices = emit([], store.operands[2:])
        finals[n] = builder.emit(op, carries[n], move_axis(updates, 0, op.axis), *indices)
    return [finals[n] for n in range(count)], stacks[len(stores) :]


def _store(body: IRGraph, carry: int, carries: int) -> Node | None:
    """The scatter that is all the body does with a carry, if no carry decides where it writes."""
    before, after = body.inputs[carry], body.outputs[carry]
    node = after.producer
    if node is None or node.op != p.Scatter.name or node.operands[0] is not before:
        return None
    users, uses = body.users(), [*node.operands, *body.outputs]
    if users[before] != [node] or users[after] or uses.count(before) > 1 or uses.count(after) > 1:
        return None
    read = IRGraph((), body.nodes, node.operands[2:]).pruned().used()
    return node if read.isdisjoint(body.inputs[:carries]) else None
