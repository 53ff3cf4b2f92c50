"""Gives a pool's code on a GPU the rows that a push reads and writes."""

from typing import Any

import numpy as np

from recurro.api.streaming.slots import Slots
from recurro.compiler.transfers import copied
from recurro.ir.dtype import Array

#: The same streams read and write two sets of rows by turns, after a first push from the initial row.
_KEPT = 8

#: The rows that a push writes, and on the GPU those that it reads and writes.
_Rows = tuple[Array, tuple[Any, Any]]


class GpuRows:
    """Copies of the rows of recent pushes, for those of up to `free_count` streams or of just `count`."""

    def __init__(self, books: Slots, gpu: int, free_count: int, count: int) -> None:
        self._books, self._gpu, self._free_count, self._count = books, gpu, free_count, count
        self._recent: list[tuple[Array, bytes, _Rows]] = []

    def find(self, slots: Array) -> _Rows | None:
        """The rows of a push, or None for a number of streams that is to be rounded up."""
        if len(slots) > self._free_count and len(slots) != self._count:
            return None
        key = (read := self._books.rows.take(slots)).tobytes()
        for known_slots, known, found in self._recent:
            # New streams all read the initial row, so the rows do not tell the slots.
            if known == key and (known_slots is slots or np.array_equal(known_slots, slots)):
                return found
        written = self._books.spare_rows(slots, read)
        both = copied(np.array([read, written]), self._gpu, None)
        found = written, (both.row(0), both.row(1))
        self._recent = [(slots, key, found), *self._recent[: _KEPT - 1]]
        return found
