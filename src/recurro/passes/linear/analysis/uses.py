"""Finds which values of a step depend on one carry, and where the rest of the step takes them up."""

from recurro.ir.dims import product
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ops import primitives as p

_ELEMENTWISE = frozenset(op.name for op in (p.Reshape, p.Transpose, p.Cast, p.Pointwise))


def dependents(body: IRGraph, carries: int, position: int) -> tuple[set[Value], set[Value]]:
    """The values that a step computes from one carry, and those from any other carry that needs that one."""
    dependent, later = body.following([body.inputs[position]]), set[Value]()
    others = [
        pair for n, pair in enumerate(zip(body.inputs[:carries], body.outputs, strict=False)) if n != position
    ]
    while fed := [old for old, new in others if old not in later and (new in dependent or new in later)]:
        later |= body.following(fed)
    return dependent, later


def results_of(body: IRGraph, position: int, dependent: set[Value], later: set[Value]) -> list[Value] | None:
    """The small values through which the step's other results need the carry, or None if one is not small.

    Each is a product with the state, and any pointwise work that alone follows it.
    """
    carry, users = body.inputs[position], body.users()
    whole = product(carry.shape)
    large, inside = {carry}, {carry}
    for node in body.nodes:
        is_product = node.op in (p.Matmul.name, p.Reduce.name) and product(node.outputs[0].shape) != whole
        if not large.isdisjoint(node.operands) or _extends(node, inside, dependent, later, users):
            inside.update(node.outputs)
        if not (large.isdisjoint(node.operands) or is_product):
            large.update(node.outputs)
    wanted = [x for n, x in enumerate(body.outputs) if n != position]
    read = (x for node in body.nodes_for(wanted, inside) for x in node.operands)
    results = [x for x in dict.fromkeys((*wanted, *read)) if x in inside]
    return results if large.isdisjoint(results) else None


def _extends(
    node: Node, inside: set[Value], dependent: set[Value], later: set[Value], users: dict[Value, list[Node]]
) -> bool:
    own = [x for x in node.operands if x in dependent]
    is_sole = all(x in inside and len(users[x]) == 1 for x in own)
    return node.op in _ELEMENTWISE and bool(own) and is_sole and later.isdisjoint(node.operands)
