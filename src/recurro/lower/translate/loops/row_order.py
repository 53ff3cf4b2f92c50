"""Lays out the values of a scan's body with their rows first, as the step form needs.

A cell whose memory lies as [length, batch, hidden] computes its scores in that order too. But the buffers
that only the body uses can lie in any order, and each kernel can take its axes in any order.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from recurro.ir.dims import Dim, Symbol, provably_nonnegative, stride_of
from recurro.lower.kernels import Map, relocated
from recurro.lower.scalar import Buffer, Load, extent, walk


def with_rows_first(
    kernels: Sequence[Map], rows: Dim, states: Collection[Buffer], fixed: Collection[Buffer]
) -> list[Map]:
    """Follows the axis of `rows` from the `states`, which it leads, and puts it first in each kernel.

    It is also put first in the buffers that they store to, but for the `fixed` ones.
    """
    strides = {state: state.size // rows for state in states}
    turned = []
    for kernel in kernels:
        if (row := _row_axis(kernel, rows, strides)) is not None:
            for store in (store for store in kernel.stores if store.buffer not in fixed):
                stride = stride_of(store.offset, row)
                if stride is None:
                    continue
                if provably_nonnegative(stride - 1) and store.buffer.size % (stride * rows) == 0:
                    strides.setdefault(store.buffer, stride)
            kernel = replace(kernel, axes=(row, *(axis for axis in kernel.axes if axis != row)))
        turned.append(kernel)

    def place(buffer: Buffer, offset: Dim) -> tuple[Buffer, Dim]:
        if buffer in fixed or (stride := strides.get(buffer)) is None:
            return buffer, offset
        line, outer = offset // stride, offset // (stride * rows)
        return buffer, (line - outer * rows) * (buffer.size // rows) + (outer - line) * stride + offset

    return [relocated(kernel, place) for kernel in turned]


def _row_axis(kernel: Map, rows: Dim, strides: Mapping[Buffer, Dim]) -> Symbol | None:
    """The axis along which the kernel goes from row to row, in a buffer whose rows have a known stride."""
    loads = [x for x in walk(kernel.scalars) if isinstance(x, Load) and x.buffer in strides]
    axes = (axis for axis in kernel.axes if extent(axis) == rows)
    return next((a for a in axes if any(stride_of(x.offset, a) == strides[x.buffer] for x in loads)), None)
