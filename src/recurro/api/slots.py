"""A pool's books: which stream has which slot, and which rows of the tables hold its state."""

import struct
from contextlib import suppress
from typing import Any

import numpy as np

from recurro.errors import InputError
from recurro.ir.dtype import Array

#: The row of every table that holds the initial state. It is never written, so a new stream needs no copy.
INITIAL_ROW = 0


class Slots:
    """Slot s owns rows 2s + 1 and 2s + 2. A push reads one and writes the other, so one that fails has
    changed nothing. An id is its slot, plus the capacity for each time that the slot was used before."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.row_count = capacity, 2 * capacity + 1
        self.open_count = 0
        #: The row that holds each slot's state, and whether a push is at work on it.
        self.rows, self.busy = np.zeros(capacity, np.int64), np.zeros(capacity, bool)
        self._ids = np.full(capacity, -1, np.int64)
        self._places = np.zeros(capacity, np.int64)
        #: The next id of each slot that has been freed. The last one's rows are the likeliest to be cached.
        self._freed: list[int] = []

    def next_id(self) -> int:
        if self.open_count == self.capacity:
            raise InputError(f"the pool is full: all its {self.capacity} streams are open")
        return self._freed[-1] if self._freed else self.open_count

    def open(self, row: int) -> int:
        id = self.next_id()
        del self._freed[-1:]
        self._ids[id % self.capacity], self.rows[id % self.capacity] = id, row
        self.open_count += 1
        return id

    def close(self, slots: Array) -> None:
        self._freed += (self._ids[slots] + self.capacity).tolist()
        self._ids[slots] = -1
        self.open_count -= len(slots)

    def spare_rows(self, slots: Any, rows: Any) -> Any:
        """For slots whose states are in `rows`."""
        return 2 * slots + 1 + (rows & 1)

    def find(self, ids: Array) -> Array:
        """The slots of open streams, of which none may be named twice."""
        slots = ids % self.capacity
        if np.count_nonzero(wrong := (self._ids[slots] != ids) | (ids < 0)):
            id = int(ids[wrong][0])
            raise InputError(f"id {id} {'is closed' if self._was_open(id) else 'is unknown to this pool'}")
        if len(ids) > 1:
            self._places[slots] = places = np.arange(len(ids))
            if np.count_nonzero(repeated := self._places[slots] != places):
                raise InputError(f"id {ids[repeated][0]} is repeated")
        return slots

    def _was_open(self, id: int) -> bool:
        slot = id % self.capacity
        latest = max((x for x in self._freed if x % self.capacity == slot), default=self._ids[slot])
        return bool(0 <= id < latest)


def checked_ids(given: Any) -> Array:
    """From one id, or from a sequence or an array of them."""
    if isinstance(given, np.ndarray):
        if given.ndim <= 1 and (given.dtype.kind in "iu" or not given.size):
            return given.astype(np.int64).reshape(-1)
    elif not isinstance(given, bool | bytes | str):
        with suppress(TypeError, struct.error):
            ids = (given,) if isinstance(given, int | np.integer) else tuple(given)
            if not (ids and type(ids[0]) is bool):  # A mask would pass for ids of 0 and 1.
                # This is several times as fast as np.array, and takes no float for an int.
                return np.frombuffer(struct.Struct(f"{len(ids)}q").pack(*ids), np.int64)
    raise InputError(f"ids: expected the ints that open gave, got {given!r:.80}")
