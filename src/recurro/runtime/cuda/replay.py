"""A whole call on NumPy arrays, recorded as one CUDA graph, so that it costs the host one launch."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from recurro.ir.dtype import Array, DType
from recurro.runtime.cuda.device import Device
from recurro.runtime.cuda.faults import FaultRecord

ALIGNMENT = 256

Layout = tuple[DType, tuple[int, ...]]


def offsets_of(sizes: Sequence[int]) -> list[int]:
    """Where each array of so many bytes starts when they lie one after another, and where the last ends."""
    return list(itertools.accumulate([size + -size % ALIGNMENT for size in sizes], initial=0))


class Replay:
    """A recorded call with memory of its own, which so serves one thread at a time.

    `enqueue` takes the addresses of the inputs and outputs, that of the arena, and a stream.
    """

    def __init__(
        self,
        device: Device,
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
        arena_bytes: int,
        faults: FaultRecord,
        enqueue: Callable[[list[int], int, int], None],
    ) -> None:
        layouts = [*inputs, *outputs]
        *starts, end = offsets = offsets_of([math.prod(shape) * x.itemsize for x, shape in layouts])
        split = offsets[len(inputs)]
        self._device, self._faults, self._stream = device, faults, device.create_stream()
        self._memory, staging = device.reserve(end + arena_bytes), device.pinned(end)
        views = [
            np.ndarray(shape, dtype.numpy, staging, start)
            for (dtype, shape), start in zip(layouts, starts, strict=True)
        ]
        self._inputs, self._outputs = views[: len(inputs)], views[len(inputs) :]
        base = self._memory.handle

        def whole_call(stream: int) -> None:
            device.upload(base, staging[:split], stream)
            enqueue([base + start for start in starts], base + end, stream)
            device.download(staging[split:], base + split, stream)

        self._launch = device.record(whole_call)

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """The outputs, which the next run overwrites."""
        for view, array in zip(self._inputs, inputs, strict=True):
            view[...] = array
        self._launch(self._stream.handle)
        self._device.wait(self._stream.handle)
        self._faults.raise_any()
        return self._outputs
