"""Follows one axis of a scan's state through its body, to find where each value has its rows."""

from collections.abc import Iterable, Mapping

from recurro.ir.dims import Dim, Expr, Symbol, product, symbols_of
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ops import primitives as p


def follow_axis(nodes: Iterable[Node], start: Mapping[Value, int]) -> dict[Value, int | None]:
    """The axis of each value that is computed from those in `start`. It is None where rows may have met."""
    axes: dict[Value, int | None] = dict(start)
    for node in nodes:
        if node.op == p.CustomGradient.name:
            axes.update((y, axes[x]) for x, y in zip(node.operands, node.outputs, strict=False) if x in axes)
            continue
        known = [(n, axes[x]) for n, x in enumerate(node.operands) if x in axes]
        found = {None if axis is None else axis_of_result(node, n, axis) for n, axis in known}
        if found:
            axes.update(dict.fromkeys(node.outputs, found.pop() if len(found) == 1 else None))
    return axes


def keeps_apart(graph: IRGraph, rows: Symbol) -> bool:
    """Whether each of so many rows would get the same results if it were the only one.

    That is so if no op sees their number or their positions, and each keeps them in one place. The carries
    and yields of a scan must have them first.
    """
    runs: dict[Value, Dim] = {}

    def place(value: Value, found: set[Dim | None]) -> bool:
        """Notes where the value has its rows: where they were `found` to go, or else along a whole axis."""
        axes = [n for n, dim in enumerate(value.shape) if rows in symbols_of(dim)]
        if not found and [value.shape[n] for n in axes] == [rows.dim]:
            found = {product(value.shape[: axes[0]])}
        runs.update((value, x) for x in found if x is not None)
        return None not in found and len(found) == len(axes) <= 1

    def keeps(node: Node) -> bool:
        op = p.primitive_of(node)
        if isinstance(op, p.Scan):
            (body,) = node.regions
            moving = (*body.inputs[: op.carries + op.sequences], *body.outputs)
            is_led = all(x.shape[:1] == (rows.dim,) for x in moving) and keeps_apart(body, rows)
            return is_led and all(place(y, set()) for y in node.outputs)
        if isinstance(op, p.CustomGradient):
            # A region that is not linear must not see a gradient that has been summed over the rows.
            results = list(zip(node.operands, node.outputs, strict=False))
            is_own = op.linear or all(x in runs for x, _ in results)
            placed = (place(y, {runs[x]} if x in runs else set()) for x, y in results)
            return is_own and keeps_apart(node.regions[0], rows) and all(placed)
        numbers = (x for name, x in node.attributes.items() if name != "shape")
        dims = (dim for x in numbers for dim in (x if isinstance(x, tuple) else (x,)))
        if node.regions or any(isinstance(x, Expr) and rows in symbols_of(x) for x in dims):
            return False
        found = {runs_in_result(node, n, runs[x], rows.dim) for n, x in enumerate(node.operands) if x in runs}
        return place(node.outputs[0], found)

    return all(place(x, set()) for x in graph.inputs) and all(map(keeps, graph.nodes))


def runs_in_result(node: Node, operand: int, runs: Dim, rows: Dim) -> Dim | None:
    """Follows rows that a reshape may have joined with other axes. It is None if they may have met.

    Their place in a value is the number of `runs` through all of them that its elements make.
    """
    shape = node.operands[operand].shape
    if node.op == p.Reshape.name:
        return runs
    for axis, size in enumerate(shape):
        within = runs // product(shape[:axis])
        if within * product(shape[:axis]) == runs and size // (within * rows) * within * rows == size:
            moved = axis_of_result(node, operand, axis)
            return None if moved is None else product(node.outputs[0].shape[:moved]) * within
    return None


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
