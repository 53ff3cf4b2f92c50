"""Makes the outputs of a call on the GPU. Small ones share an allocation."""

import math
from collections.abc import Sequence
from typing import Any

from recurro.runtime.cuda.driver.device import LEGACY_NUMBER, Device
from recurro.runtime.cuda.memory.allocations import GpuMemory, Lease
from recurro.runtime.cuda.memory.arrays import DeviceArray
from recurro.runtime.cuda.memory.recycling import RECYCLED_BYTES, kind_of
from recurro.runtime.cuda.replay import Layout, offsets_of

#: A call's outputs of up to this size share one allocation, and so live as long as any of them.
_JOINED_BYTES = 32 << 10


class NewOutputs:
    """The allocations for the `missing` ones among outputs that have these layouts."""

    def __init__(self, layouts: Sequence[Layout], missing: Sequence[int]) -> None:
        sizes = {n: math.prod(layouts[n][1]) * layouts[n][0].itemsize for n in missing}
        small = [n for n in missing if sizes[n] <= _JOINED_BYTES]
        #: Each allocation's size, its kind if it can be recycled, and its outputs with their starts.
        self._blocks = []
        for group in filter(None, [small, *([n] for n in missing if n not in small)]):
            *starts, end = offsets_of([sizes[n] for n in group])
            size = end if group[1:] else sizes[group[0]]
            parts = [(n, start, *layouts[n]) for n, start in zip(group, starts, strict=True)]
            self._blocks.append((size, size <= RECYCLED_BYTES and kind_of(size), parts))

    def fill(
        self, outputs: list[Any], device: Device, memory: GpuMemory, stream: int, number: int | None
    ) -> None:
        """Puts new arrays for work on `stream`, which has that number, into their places in the list."""
        for size, kind, parts in self._blocks:
            if kind and number == LEGACY_NUMBER:
                block = memory.recycled(lease := Lease(), kind)
            else:
                block = memory.block(lease := Lease(), size, stream, number)
            for n, start, dtype, shape in parts:
                outputs[n] = DeviceArray(device, block.address + start, dtype, shape, block, lease)
