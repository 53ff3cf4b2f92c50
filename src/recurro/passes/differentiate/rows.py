"""Follows one axis of a scan's state through its body, to find where each value has its rows."""

from collections.abc import Iterable, Mapping

from recurro.ir.dims import Expr, Symbol, product, symbols_of
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ops import primitives as p


def follow_axis(nodes: Iterable[Node], start: Mapping[Value, int]) -> dict[Value, int | None]:
    """The axis of each value that is computed from those in `start`. It is None where rows may have met."""
    axes: dict[Value, int | None] = dict(start)
    for node in nodes:
        known = [(n, axes[x]) for n, x in enumerate(node.operands) if x in axes]
        found = {None if axis is None else axis_of_result(node, n, axis) for n, axis in known}
        if found:
            axes.update(dict.fromkeys(node.outputs, found.pop() if len(found) == 1 else None))
    return axes


def keeps_apart(graph: IRGraph, rows: Symbol) -> bool:
    """Whether each of so many rows would get the same results if it were the only one.

    That is so if no op sees their number or their positions, and each keeps them along one axis. The carries
    and yields of a scan must have them first.
    """

    def axis_of(value: Value) -> int | None:
        """It is -1 if the rows size anything but one whole axis."""
        axes = [n for n, dim in enumerate(value.shape) if rows in symbols_of(dim)]
        return None if not axes else axes[0] if [value.shape[n] for n in axes] == [rows.dim] else -1

    def keeps(node: Node) -> bool:
        op, given = p.primitive_of(node), list(map(axis_of, node.operands))
        if isinstance(op, p.Scan):
            (body,) = node.regions
            moving = (*body.inputs[: op.carries + op.sequences], *body.outputs)
            return all(axis_of(x) == 0 for x in moving) and keeps_apart(body, rows)
        numbers = (x for name, x in node.attributes.items() if name != "shape")
        dims = (dim for x in numbers for dim in (x if isinstance(x, tuple) else (x,)))
        if node.regions or any(isinstance(x, Expr) and rows in symbols_of(x) for x in dims):
            return False
        found = {axis_of_result(node, n, axis) for n, axis in enumerate(given) if axis is not None}
        axis = axis_of(node.outputs[0])
        return found == {axis} - {None} or (not found and isinstance(op, p.Broadcast))

    return all(axis_of(x) != -1 for x in graph.values()) and all(map(keeps, graph.nodes))


def axis_of_result(node: Node, operand: int, axis: int) -> int | None:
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
        case p.Inverse():
            kept = axis < len(shape) - 2
        case p.Sort():
            kept = axis < len(shape) - 1
        case _:
            kept = not node.regions and not isinstance(op, p.Scatter | p.ConvGradient)
    return axis if kept and result[axis] == shape[axis] else None
