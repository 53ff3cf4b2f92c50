"""Finds the carries that a loop can update where they lie.

Copying one in every pass would make a loop that fills an array quadratic. Such a carry goes from the body's
input to its output through scatters alone, which may be inside branches and further loops.
"""

from collections.abc import Container, Mapping, Sequence

from recurro.ir.graph import IRGraph, Node, Value
from recurro.lower.views import Region
from recurro.ops import primitives as p


def updated_in_place(body: IRGraph, carries: int) -> list[int]:
    """The positions of the carries that only scatters change."""
    return [n for n in range(carries) if _is_updated(body, n)]


def homes_in(graph: IRGraph, places: Mapping[int, Region]) -> dict[Value, Region]:
    """The place of each update that leads to one of these outputs, which are given by position."""
    return {value: region for n, region in places.items() for value in _trace(graph.outputs[n])[1]}


def with_updates_last(nodes: Sequence[Node], homes: Container[Value]) -> list[Node]:
    """Puts each update after the nodes that do not need it, which then need no copy of the old value."""
    ordered: list[Node] = []
    while nodes:
        late, waiting = set[Value](), []
        for node in nodes:
            if any(y in homes for y in node.outputs) or not late.isdisjoint(node.operands):
                late.update(node.outputs)
                waiting.append(node)
            else:
                ordered.append(node)
        ordered, nodes = ordered + waiting[:1], waiting[1:]
    return ordered


def replaced_operand(node: Node, result: int) -> int | None:
    """The position of the operand whose memory can become that result of the node, if there is one."""
    if node.op == p.Scatter.name:
        return 0
    if node.op in (p.If.name, p.Sized.name):
        firsts = [(region, _trace(region.outputs[result])[0]) for region in node.regions]
        found = {region.inputs.index(x) + 1 if x in region.inputs else None for region, x in firsts}
        return found.pop() if len(found) == 1 else None
    if node.op in (p.Scan.name, p.While.name) and not node.attributes.get("masked"):
        return (
            result if result < node.attributes["carries"] and _is_updated(node.regions[0], result) else None
        )
    return None


def _is_updated(body: IRGraph, carry: int) -> bool:
    first, updates = _trace(body.outputs[carry])
    return first is body.inputs[carry] and bool(updates)


def _trace(value: Value) -> tuple[Value, list[Value]]:
    """Goes back through the updates that give `value`. Gives the value that they start from, and them."""
    updates = []
    while (node := value.producer) and (
        position := replaced_operand(node, node.outputs.index(value))
    ) is not None:
        updates.append(value)
        value = node.operands[position]
    return value, updates
