"""Takes stores such as `y[t] = h` out of a scan, where each step would copy all of y.

The scan yields what it stored instead, and one scatter after it puts all of that in place. Where the steps
fill one slab after another, their stack is itself that part of y, and a step that reads the latest slab back
gets it from a carry.
"""

from collections.abc import Sequence
from dataclasses import replace

from recurro.ir.dims import Dim, provably_nonnegative
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ops import primitives as p
from recurro.ops.array import concat, flip, move_axis, narrow
from recurro.ops.builder import Builder, Tensor, reshape
from recurro.ops.control import close_scan
from recurro.ops.loops.slabs import Slab, SlabFinder
from recurro.ops.primitives.views import replaced


def close_scan_with_stores(
    builder: Builder,
    body: IRGraph,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    captures: Sequence[Tensor],
    steps: Dim,
) -> tuple[list[Tensor], list[Tensor]]:
    """As `close_scan`."""
    given = len(carries)
    fed = dict(zip(body.inputs[given:], [*sequences, *captures], strict=True))
    moving, fixed = body.inputs[given : given + len(sequences)], body.inputs[given + len(sequences) :]
    finder = SlabFinder({x: fed[x].value for x in moving}, {x: fed[x].value for x in fixed}, steps)
    slabs = {n: _slab_stored(body, n, finder, steps) for n in range(given)}
    for n, slab in slabs.items():
        if slab:
            body, carries = _with_reads_forwarded(body, carries, n, slab, finder)
    count = len(carries)
    stores = {n: store for n in range(given) if (store := _store(body, n, count)) is not None}
    kept = [n for n in range(count) if n not in stores]

    def emit(states: Sequence[int], yields: Sequence[Value]) -> tuple[list[Tensor], list[Tensor]]:
        graph = IRGraph((), body.nodes, (*(body.outputs[n] for n in states), *yields)).pruned()
        used = graph.used()
        read, shared = ([value for value in values if value in used] for values in (moving, fixed))
        graph = replace(graph, inputs=(*(body.inputs[n] for n in states), *read, *shared)).copied()
        first = [carries[n] for n in states]
        return close_scan(builder, graph, first, [fed[x] for x in read], [fed[x] for x in shared], steps)

    states, stacks = emit(kept, [*(store.operands[1] for store in stores.values()), *body.outputs[count:]])
    finals = dict(zip(kept, states, strict=True))
    for (n, store), updates in zip(stores.items(), stacks, strict=False):
        if slab := slabs[n]:
            finals[n] = _filled(carries[n], slab, updates)
        else:
            op = p.Scatter(**store.attributes)
            _, indices = emit([], store.operands[2:])
            finals[n] = builder.emit(op, carries[n], move_axis(updates, 0, op.axis), *indices)
    return [finals[n] for n in range(given)], stacks[len(stores) :]


def _scatter(body: IRGraph, carry: int) -> Node | None:
    """The scatter into a carry that gives its next value."""
    node = body.outputs[carry].producer
    return node if node and node.op == p.Scatter.name and node.operands[0] is body.inputs[carry] else None


def _store(body: IRGraph, carry: int, carries: int) -> Node | None:
    """The scatter that is all the body does with a carry, if no carry decides where it writes."""
    before, after = body.inputs[carry], body.outputs[carry]
    if (node := _scatter(body, carry)) is None:
        return None
    users, uses = body.users(), [*node.operands, *body.outputs]
    if users[before] != [node] or users[after] or uses.count(before) > 1 or uses.count(after) > 1:
        return None
    read = IRGraph((), body.nodes, node.operands[2:]).pruned().used()
    return node if read.isdisjoint(body.inputs[:carries]) else None


def _slab_stored(body: IRGraph, carry: int, finder: SlabFinder, steps: Dim) -> Slab | None:
    """The slab of a carry that each step sets, if it lies next to the last step's."""
    node = _scatter(body, carry)
    slab = finder.slab(node) if node and node.attributes["combine"] == "set" else None
    if slab is None or slab.stride not in (1, -1) or not provably_nonnegative(steps - 1):
        return None
    ends = (slab.first, slab.first + slab.stride * (steps - 1))
    return slab if all(_is_inside(end, body.inputs[carry].shape[slab.axis]) for end in ends) else None


def _with_reads_forwarded(
    body: IRGraph, carries: Sequence[Tensor], carry: int, slab: Slab, finder: SlabFinder
) -> tuple[IRGraph, Sequence[Tensor]]:
    """The body and the first carries, with no gather of what this step or the one before has stored."""
    store, count, whole = _scatter(body, carry), len(carries), carries[carry]
    assert store is not None
    updates, previous = store.operands[1], slab._replace(first=slab.first - slab.stride)
    latest, stored = Value(updates.type), {(store.outputs[0], slab): updates}
    if _is_inside(previous.first, whole.shape[slab.axis]):
        stored[store.operands[0], previous] = latest
    nodes = list(body.nodes)
    for n, node in enumerate(nodes):
        read = finder.slab(node) if node.op == p.Gather.name else None
        if read and (value := stored.get((node.operands[0], read))):
            op = p.Reshape(node.outputs[0].shape)
            nodes[n] = replace(node, op=op.name, inputs=(value,), attributes=op.attributes)
    body = replace(body, nodes=tuple(nodes))
    if latest not in body.used():
        return body, carries
    inputs = (*body.inputs[:count], latest, *body.inputs[count:])
    outputs = (*body.outputs[:count], updates, *body.outputs[count:])
    first = reshape(narrow(whole, slab.axis, previous.first, 1), updates.shape)
    return IRGraph(inputs, body.nodes, outputs), [*carries, first]


def _filled(x: Tensor, slab: Slab, updates: Tensor) -> Tensor:
    """`x` with the slabs of all steps in their places."""
    axis, steps = slab.axis, updates.shape[0]
    rows = reshape(updates, (steps, *x.shape[:axis], *x.shape[axis + 1 :]))
    start = slab.first if slab.stride == 1 else slab.first - steps + 1
    parts = [move_axis(rows if slab.stride == 1 else flip(rows, 0), 0, axis)]
    for place, first, size in ((0, 0, start), (2, start + steps, x.shape[axis] - start - steps)):
        if size != 0:
            op = p.Slice(replaced((0,) * x.rank, axis, first), replaced(x.shape, axis, size), (1,) * x.rank)
            parts.insert(place, x.builder.emit(op, x))
    return concat(parts, axis)


def _is_inside(place: Dim, size: Dim) -> bool:
    return provably_nonnegative(place) and provably_nonnegative(size - 1 - place)
