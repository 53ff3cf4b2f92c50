"""Keeps the memory of a model's states for its next calls, once the caller has dropped their arrays.

When many arrays are freed at once, the C library hands their pages back to the system. The next call then
takes a fault for each page, which costs several times as much as updating the states does.
"""

import weakref
from collections import deque

import numpy as np

from recurro.ir.dtype import Array
from recurro.runtime.weights import aligned_bytes

#: A caller that feeds a state back holds one array while the next is filled.
_KEPT = 2
#: A larger block is too much to keep from the rest of the process.
_MOST_BYTES = 32 << 20


class OutputMemory:
    """The blocks of memory that one output has had lately. Threads may share it."""

    def __init__(self) -> None:
        self._blocks = deque[tuple[memoryview, weakref.ref[Array]]](maxlen=_KEPT)

    def take(self, size: int) -> Array:
        """An array of so many bytes, whose memory no living array has."""
        block = self._unused(size) or aligned_bytes(size).data
        # NumPy lets every view hold on to this array, since what that is based on is no array.
        array = np.frombuffer(block, np.uint8)
        if size <= _MOST_BYTES:
            self._blocks.append((block, weakref.ref(array)))
        return array

    def _unused(self, size: int) -> memoryview | None:
        for _ in range(_KEPT):
            try:
                block, user = entry = self._blocks.popleft()
            except IndexError:
                break
            if user() is not None:
                self._blocks.append(entry)
            elif block.nbytes == size:
                return block
        return None
