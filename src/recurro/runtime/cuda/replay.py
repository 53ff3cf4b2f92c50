"""A whole call on NumPy arrays, recorded as one CUDA graph, so that it costs the host one launch."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from recurro.ir.dtype import DType
from recurro.runtime.alignment import aligned_offsets
from recurro.runtime.cuda.driver.device import Device
from recurro.runtime.cuda.faults import FaultRecord

ALIGNMENT = 256

Layout = tuple[DType, tuple[int, ...]]


def offsets_of(sizes: Sequence[int]) -> list[int]:
    """Where each array of so many bytes starts when they lie one after another, and where the last ends."""
    return aligned_offsets(sizes, ALIGNMENT)


class Replay:
    """A recorded call with memory of its own, which so serves one thread at a time.

    `enqueue` takes the addresses of the inputs and outputs, that of the arena, and a stream. The ports at
    the positions in `resident` stay on the GPU at those addresses, and are not copied.
    """

    def __init__(
        self,
        device: Device,
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
        resident: Mapping[int, int],
        arena_bytes: int,
        faults: FaultRecord,
        enqueue: Callable[[list[int], int, int], None],
    ) -> None:
        layouts = [(x[0], (0,)) if n in resident else x for n, x in enumerate([*inputs, *outputs])]
        *starts, end = offsets = offsets_of([math.prod(shape) * x.itemsize for x, shape in layouts])
        split = offsets[len(inputs)]
        self._device, self._faults, self._stream = device, faults, device.create_stream()
        self._memory, staging = device.reserve(end + arena_bytes), device.pinned(end)
        views = [
            np.ndarray(shape, dtype.numpy, staging, start)
            for (dtype, shape), start in zip(layouts, starts, strict=True)
        ]
        copied = [(n, view) for n, view in enumerate(views) if n not in resident]
        self._inputs = [(n, view) for n, view in copied if n < len(inputs)]
        self._outputs = [(n - len(inputs), view) for n, view in copied if n >= len(inputs)]
        base = self._memory.handle

        def whole_call(stream: int) -> None:
            device.upload(base, staging[:split], stream)
            enqueue([resident.get(n, base + start) for n, start in enumerate(starts)], base + end, stream)
            device.download(staging[split:], base + split, stream)

        self._launch = device.record(whole_call)

    def run(self, inputs: Sequence[Any], out: Sequence[Any], stream: int | None) -> list[Any]:
        """Fills `out`, with new arrays in the place of None. Without a `stream` it uses one of its own."""
        for n, view in self._inputs:
            view[...] = inputs[n]
        self._launch(stream := stream or self._stream.handle)
        self._device.wait(stream)
        self._faults.raise_any()
        results = list(out)
        for n, view in self._outputs:
            if results[n] is None:
                results[n] = view.copy()
            else:
                results[n][...] = view
        return results
