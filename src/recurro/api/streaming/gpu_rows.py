"""Gives a pool's code on a GPU the rows that a push reads and writes."""

from typing import Any

import numpy as np

from recurro.compiler.transfers import copied
from recurro.ir.dtype import Array

#: The same streams read and write two sets of rows by turns, after a first push from the initial row.
_KEPT = 8


class GpuRows:
    """Copies of the rows of recent pushes, for those of up to `free_count` streams or of just `count`."""

    def __init__(self, gpu: int, free_count: int, count: int) -> None:
        self._gpu, self._free_count, self._count = gpu, free_count, count
        self._recent: list[tuple[bytes, tuple[Any, Any]]] = []

    def placed(self, read: Array, written: Array) -> tuple[Any, Any] | None:
        """The two lists on the GPU, or None for a number of streams that is to be rounded up."""
        if len(read) > self._free_count and len(read) != self._count:
            return None
        key = written.tobytes() + read.tobytes()
        for known, found in self._recent:
            if known == key:
                return found
        both = copied(np.frombuffer(key, np.int64).reshape(2, -1), self._gpu, None)
        self._recent = [(key, found := (both.row(1), both.row(0))), *self._recent[: _KEPT - 1]]
        return found
