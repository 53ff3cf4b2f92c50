"""Keeps a contraction from storing a vector's lanes to lines that all share a few sets of the cache.

A convolution's result in its channels-first order is stored so, if the image's size is a power of two. Each
store would then miss. So the contraction stores whole vectors, and a map transposes them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from recurro.ir.dims import stride_of
from recurro.lower.arena import CROWDING
from recurro.lower.kernels import Contraction, Map, Step, Store
from recurro.lower.offsets import flat, nominal, points
from recurro.lower.rewrite.axes import coalesced
from recurro.lower.scalar import Buffer, Load, extent

#: The lines that the sets of L1 hold, of those that lie a multiple of `CROWDING` bytes apart.
_HELD = 12


def without_crowded_stores(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield from _uncrowded(step) if isinstance(step, Contraction) else [step]


def _uncrowded(kernel: Contraction) -> list[Step]:
    axes, stores, copies = (*kernel.batch, *kernel.rows, kernel.unit), [], list[Step]()
    for store in kernel.stores:
        if _is_crowded(kernel, store):
            plain = Load(Buffer(store.buffer.dtype, points(axes)), flat(axes))
            copies.append(coalesced(Map(axes, (replace(store, value=plain),), kernel.sources)))
            store = Store(plain.buffer, plain.offset, store.value)
        stores.append(store)
    return [replace(kernel, stores=tuple(stores)), *copies] if copies else [kernel]


def _is_crowded(kernel: Contraction, store: Store) -> bool:
    stride = stride_of(store.offset, kernel.unit)
    return (
        stride not in (None, 0)
        and stride * store.buffer.dtype.itemsize % CROWDING == 0
        and nominal(extent(kernel.unit)) > _HELD
        and not store.indices
        and any(stride_of(store.offset, axis) == 1 for axis in kernel.rows)
    )
