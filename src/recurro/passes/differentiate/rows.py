"""Follows one axis of a scan's state through its body, to find where each value has its rows."""

from collections.abc import Iterable, Mapping

from recurro.ir.dims import product
from recurro.ir.graph import Node, Value
from recurro.ops import primitives as p


def follow_axis(nodes: Iterable[Node], start: Mapping[Value, int]) -> dict[Value, int | None]:
    """The axis of each value that is computed from those in `start`. It is None where rows may have met."""
    axes: dict[Value, int | None] = dict(start)
    for node in nodes:
        known = [(n, axes[x]) for n, x in enumerate(node.operands) if x in axes]
        found = {None if axis is None else _axis_of_result(node, n, axis) for n, axis in known}
        if found:
            axes.update(dict.fromkeys(node.outputs, found.pop() if len(found) == 1 else None))
    return axes


def _axis_of_result(node: Node, operand: int, axis: int) -> int | None:
    shape, result = node.operands[operand].shape, node.outputs[0].shape
    match op := p.primitive_of(node):
        case p.Transpose(order):
            return order.index(axis)
        case p.Reshape():
            before, size = product(shape[:axis]), shape[axis]
            return next(
                (n for n, dim in enumerate(result) if (product(result[:n]), dim) == (before, size)), None
            )
        case p.Gather() if operand:
            return op.axis + axis
        case p.Gather():
            kept = axis < op.axis
        case p.Matmul():
            kept = axis != len(shape) - 1 - operand
        case p.Conv():
            kept = (operand, axis) == (0, 0)
        case p.Slice():
            kept = op.steps[axis] == 1
        case p.Window():
            kept = axis < len(shape) - len(op.sizes)
        case p.Sort():
            kept = axis < len(shape) - 1
        case _:
            kept = not node.regions and not isinstance(op, p.Scatter | p.ConvGradient)
    return axis if kept and result[axis] == shape[axis] else None
