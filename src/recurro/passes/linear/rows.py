"""Finds where the values of a scan's body have the rows that its lengths apply to."""

from recurro.ir.dims import Dim, Shape, product
from recurro.ir.graph import IRGraph, Value
from recurro.ops import primitives as p
from recurro.ops.array import transpose
from recurro.ops.builder import Tensor, reshape
from recurro.passes.differentiate.rows import runs_in_result
from recurro.passes.linear.analysis.expressions import Obstacle

_MIXED = "its rows have lengths, and its step does not keep them apart"


class RowPlaces:
    """A reshape may join the rows with other axes. So their place is the number of runs of rows in a value.

    It raises an `Obstacle` if the rows meet, since a row that has ended would then still count.
    """

    def __init__(self, op: p.Scan, body: IRGraph, rows: Shape) -> None:
        self._rows, self._count = rows, product(rows)
        moving = body.inputs[: op.carries + op.sequences]
        self._runs: dict[Value, Dim] = {x: 1 for x in moving if x.shape[: len(rows)] == rows}
        for node in body.nodes if self._count != 1 else ():
            own = ((n, self._runs[x]) for n, x in enumerate(node.operands) if x in self._runs)
            found = {runs_in_result(node, n, runs, self._count) for n, runs in own}
            if None in found or len(found) > 1:
                raise Obstacle(_MIXED)
            self._runs.update((y, runs) for y in node.outputs for runs in found if runs is not None)
        if any(self._runs.get(y, 1) != 1 for y in body.outputs):
            raise Obstacle(_MIXED)

    def rows_first(self, value: Value, x: Tensor) -> Tensor:
        """Lays out a value of the body as a scan with lengths must yield it."""
        runs, rest = self._around(value)
        return reshape(transpose(reshape(x, (runs, self._count, rest)), (1, 0, 2)), (*self._rows, runs, rest))

    def restored(self, value: Value, stack: Tensor) -> Tensor:
        """Undoes that in the stack of those yields."""
        (runs, rest), steps = self._around(value), stack.shape[0]
        turned = transpose(reshape(stack, (steps, self._count, runs, rest)), (0, 2, 1, 3))
        return reshape(turned, (steps, *value.shape))

    def has(self, value: Value) -> bool:
        return self._count == 1 or value in self._runs

    def _around(self, value: Value) -> tuple[Dim, Dim]:
        runs = self._runs.get(value, 1)
        return runs, product(value.shape) // (runs * self._count)
