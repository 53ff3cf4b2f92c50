"""Lays out a scratch matrix in the order of the panels of the split-K products that it feeds.

The kernel that makes the matrix then packs it too. So a backward pass never copies its gates' gradients.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from recurro.engines.cpu.contraction.rewrite.split_k import PartialProduct
from recurro.ir.dims import Dim, stride_of
from recurro.lower.kernels import (
    Contraction,
    Loop,
    Map,
    Product,
    Recurrence,
    Step,
    all_steps,
    loaded,
    relocated,
    stored,
)
from recurro.lower.offsets import calls_on
from recurro.lower.rewrite.axes import indices_of, without_divisions
from recurro.lower.scalar import Buffer, Load, Rewriter, extent, new_axis, walk


def in_panel_order(steps: Sequence[Step]) -> list[Step]:
    result, matrices, users = list(steps), dict(_matrices(steps)), defaultdict[Buffer, list[int]](list)
    for n, step in enumerate(steps if matrices else ()):
        for buffer in dict.fromkeys((*loaded(step), *stored(step))):
            users[buffer].append(n)
    for buffer, sizes in matrices.items():
        moved = {n: x for n in users[buffer] if (x := _Order(buffer, *sizes).applied(result[n]))}
        for n, step in moved.items() if len(moved) == len(users[buffer]) else ():
            result[n] = step
    return result


def _matrices(steps: Sequence[Step]) -> Iterator[tuple[Buffer, tuple[int, int]]]:
    """The matrices that could be reordered, each with the length of its rows and the width of a panel."""
    for partial in (step for step in all_steps(steps) if isinstance(step, PartialProduct)):
        (term,), width = partial.products, extent(partial.unit)
        (weight,) = term.weights.values()
        if isinstance(weight, Load) and weight.buffer.role == "scratch":
            columns = stride_of(weight.offset, term.axes[-1])
            assert isinstance(width, int)
            if (
                isinstance(columns, int)
                and columns > width
                and columns % width == 0 == weight.buffer.size % columns
            ):
                yield weight.buffer, (columns, width)


class _Order:
    """Rewrites the steps that touch one matrix, so that it lies panel by panel."""

    def __init__(self, buffer: Buffer, columns: int, width: int) -> None:
        self._buffer, self._columns, self._width = buffer, columns, width

    def applied(self, step: Step) -> Step | None:
        """The step for the new order, or None if that would leave it without whole vectors."""
        if self._buffer not in (*loaded(step), *stored(step)):
            return step
        match step:
            case Loop():
                inner = [self.applied(x) for x in step.steps]
                return None if None in inner else replace(step, steps=tuple(filter(None, inner)))
            case Map(ordered=False):
                return self._map(step)
            case Contraction():
                return self._contraction(step)
            case Recurrence():
                return self._recurrence(step)
        return None

    def _map(self, kernel: Map) -> Map | None:
        moved = without_divisions(relocated(kernel, self._place))
        return None if calls_on(indices_of(moved), moved.axes[-1:]) else moved

    def _contraction(self, kernel: Contraction) -> Contraction | None:
        if self._buffer in stored(kernel):
            return None
        kernel = relocated(replace(kernel, products=tuple(map(self._split, kernel.products))), self._place)
        axes = (kernel.unit, *(axis for term in kernel.products for axis in term.axes))
        offsets = (x.offset for x in walk(kernel.scalars) if isinstance(x, Load) and x.buffer is self._buffer)
        return None if calls_on(offsets, axes) else kernel

    def _split(self, term: Product) -> Product:
        """A product along the matrix's rows takes them a panel at a time."""
        *taps, depth = term.axes
        is_ours = isinstance(term.operand, Load) and term.operand.buffer is self._buffer
        if not is_ours or extent(depth) % self._width != 0 or extent(depth) == self._width:
            return term
        panel, k = (
            new_axis(f"{depth.name}a", extent(depth) // self._width),
            new_axis(f"{depth.name}b", self._width),
        )
        split = term.rewritten(Rewriter({depth: panel.dim * self._width + k.dim}))
        return replace(split, axes=(*taps, panel, k))

    def _recurrence(self, kernel: Recurrence) -> Recurrence | None:
        """A stage without products becomes a map, whose units can be split."""
        stages = (x for x in kernel.stages if any(store.buffer is self._buffer for store in x.stores))
        if self._buffer in loaded(kernel) or any(
            x.products or not self._map(Map((x.unit,), x.stores)) for x in stages
        ):
            return None
        return relocated(kernel, self._place)

    def _place(self, buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        if buffer is not self._buffer:
            return buffer, offset
        row, column = offset // self._columns, offset % self._columns
        rows = buffer.size // self._columns
        return buffer, (column // self._width * rows + row) * self._width + column % self._width
