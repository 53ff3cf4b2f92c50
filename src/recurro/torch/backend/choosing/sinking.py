"""Moves into a loop the pointwise work that blows small tensors up for its steps to take apart.

Code that is written for eager torch computes `exp(A * dt)` for all steps at once, since each call costs time.
In a scan that is a pass through memory which the steps can do without.
"""

from __future__ import annotations

import operator

import torch

from recurro.ir.graph import Node, Value
from recurro.torch.backend.reading.flow import (
    Call,
    CallFlow,
    OperandAt,
    call_of,
    element_count,
    is_ordinary,
    node_for,
    shape_of,
)
from recurro.torch.backend.reading.layouts import ALL, place_of
from recurro.torch.backend.reading.writes import InPlaceWrites

_NAMES = "add sub mul div truediv neg exp expm1 sigmoid tanh float"
_POINTWISE = {
    *_NAMES.split(),
    *(getattr(x, name, None) for x in (torch, operator) for name in _NAMES.split()),
}
#: A tensor is blown up if it is so many times as large as each of its operands.
_GROWTH = 4


def sink(flow: CallFlow, writes: InPlaceWrites) -> list[Node]:
    """Rewrites the flow, and gives the nodes that now do such work for one step each."""
    sunk: list[Node] = []
    for node in [x for x in reversed(flow.nodes) if _blows_up(flow, writes, x)]:
        users = [x for x in flow.nodes if node.outputs[0] in x.inputs]
        parts = [y for x in users for y in x.outputs]
        entries = {y: entry for y in parts if (entry := _entry_of(flow, y))}
        if not 2 < len(entries) == len(parts) or len({axis for axis, _ in entries.values()}) > 1:
            continue
        made = {
            x: [y for part in x.outputs for y in _for_one(flow, node, part, *entries[part])] for x in users
        }
        sunk += [x for nodes in made.values() for x in nodes if x.outputs[0] in entries]
        flow.nodes = [y for x in flow.nodes if x is not node for y in made.get(x, [x])]
    return sunk


def _blows_up(flow: CallFlow, writes: InPlaceWrites, node: Node | None, depth: int = 4) -> bool:
    """Whether it does, or is pointwise work on what does."""
    if node is None or not depth or call_of(node).target not in _POINTWISE or len(node.outputs) != 1:
        return False
    tensors = [x for x in (*node.outputs, *node.operands) if flow.is_tensor(x)]
    if not tensors[1:] or any(x in writes.memories or not is_ordinary(flow.examples[x]) for x in tensors):
        return False
    result, *sizes = (element_count(flow.examples[x]) for x in tensors)
    large = [x for x, size in zip(tensors[1:], sizes, strict=True) if size * _GROWTH > result]
    return all(_blows_up(flow, writes, x.producer, depth - 1) for x in large)


def _entry_of(flow: CallFlow, value: Value) -> tuple[int, int] | None:
    """The axis and the index, if the value is one entry of a tensor."""
    place = place_of(flow, value)
    picked = [(axis, x) for axis, x in enumerate(place.key) if x != ALL] if place else []
    return picked[0] if len(picked) == 1 and type(picked[0][1]) is int else None


def _for_one(flow: CallFlow, node: Node, entry: Value, axis: int, index: int) -> list[Node]:
    """Nodes that compute one entry of the node's result from entries of its operands."""
    call, nodes, operands = call_of(node), list[Node](), list[Value]()
    rank = flow.examples[node.outputs[0]].ndim
    for value in node.operands:
        shape = shape_of(flow.examples[value]) if flow.is_tensor(value) else ()
        if (own := axis - rank + len(shape)) >= 0:
            where = (*[ALL] * own, 0 if shape[own] == 1 else index)
            take = Call("call_function", operator.getitem, (OperandAt(0), where), {}, call.mode, call.stack)
            nodes.append(node_for(take, [value], [value := flow.entry_like(value, own)]))
        operands.append(value)
    return [*nodes, node_for(call, operands, [entry])]
