"""Decides whether recurrences form a stack, whose layers can run together, each behind those below it."""

from collections.abc import Iterator, Sequence

from recurro.ir.dims import Dim, provably_nonnegative, stride_of, substitute, symbols_of
from recurro.lower.kernels import Recurrence
from recurro.lower.scalar import Load, extent, walk


def can_follow(layer: Recurrence, stack: Sequence[Recurrence]) -> bool:
    """Whether each step of `layer` may run once the layers of `stack` have taken that step, and no more.

    Where one layer loads a buffer that another stores to, both must run the same way, and each step must keep
    to the elements of its own time.
    """
    for below in stack:
        strides = [*_shared_strides(below, layer), *_shared_strides(layer, below)]
        if (
            extent(layer.time) != extent(below.time)
            or (layer.packing or below.packing)
            or (strides and len({*below.reverse, *layer.reverse}) > 1)
            or any(stored is None or stored != loaded for stored, loaded in strides)
        ):
            return False
    return True


def _shared_strides(writer: Recurrence, reader: Recurrence) -> Iterator[tuple[Dim | None, Dim | None]]:
    """The strides of time in each store of `writer`, and each load of `reader` from the same buffer."""
    loads = [x for x in walk(reader.scalars) if isinstance(x, Load)]
    for store in writer.stores:
        for load in (load for load in loads if load.buffer is store.buffer):
            yield _time_stride(writer, store.offset), _time_stride(reader, load.offset)


def _time_stride(kernel: Recurrence, offset: Dim) -> Dim | None:
    """The stride of time, if time is a digit of the offset, so that each element belongs to one time.

    Only the row may be a coarser digit, as it is where the batch comes first.
    """
    stride = stride_of(offset, kernel.time)
    if stride is None or stride == 0 or kernel.row in symbols_of(stride):
        return None
    rest = offset - stride * kernel.time.dim
    if stride_of(offset, kernel.row) == stride * extent(kernel.time):
        rest = substitute(rest, {kernel.row: 0})
    return stride if provably_nonnegative(rest) and provably_nonnegative(stride - 1 - rest) else None
