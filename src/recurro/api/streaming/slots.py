"""Where a pool keeps its streams' states: a table for each state, and a slot of two rows for each stream."""

from __future__ import annotations

import struct
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from recurro.compiler.transfers import DTYPE_NAMES, is_on_gpu
from recurro.errors import InputError
from recurro.ir.dtype import Array, DType
from recurro.runtime.weights import aligned_empty

#: The row of every table that holds the initial state. It is never written, so a new stream needs no copy.
INITIAL_ROW = 0
#: Up to this many ids are quicker to look up one by one than by NumPy.
_FEW = 16

#: The ids of a call's streams: a few as a tuple of ints, or any number as an array.
Ids: TypeAlias = tuple[int, ...] | Array


class Slots:
    """A pool's books: which stream has which slot, and which row of the tables holds its state.

    Slot s owns rows 2s + 1 and 2s + 2. A push reads one and writes the other, so one that fails has changed
    nothing. One that cannot fail midway may write the row that it reads. The low bits of an id are its slot,
    and the others count the slot's earlier streams.

    Opening and closing take effect in their last statement, an assignment, so Ctrl-C never tears the books.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity, self.row_count = capacity, 2 * capacity + 2
        #: The row that takes the states which nobody wants.
        self.waste_row = self.row_count - 1
        self.open_count = 0
        #: The row that holds each slot's state.
        self.rows = np.zeros(capacity, np.int64)
        self._period = 1 << capacity.bit_length()
        #: A free slot has one more than its last id, which is no id of that slot.
        self._ids = np.arange(1 - self._period, 1)
        #: From the number of open streams on, the next id of each free slot. That of the slot freed last
        #: comes first, since its rows are the likeliest to be cached.
        self._next_ids = np.arange(capacity)
        self._numbers, self._places = np.arange(capacity, dtype=np.int32), np.zeros(capacity, np.int32)
        self._views = self._ids.data, self.rows.data
        #: The latest long list of ids with its array, and the bytes of the latest open ids with their slots.
        self._listed: tuple[list[int], Array] | None = None
        self._found: tuple[bytes, Array] | None = None

    def next_id(self) -> int:
        if (count := self.open_count) == self.capacity:
            raise InputError(f"the pool is full: all its {self.capacity} streams are open")
        return int(self._next_ids[count])

    def slot_of(self, ids: Any) -> Any:
        return ids & (self._period - 1)

    def open(self, row: int) -> int:
        slot = self.slot_of(id := self.next_id())
        self.rows[slot] = row
        self._ids[slot], self.open_count = id, self.open_count + 1
        return id

    def close(self, slots: Array) -> None:
        ids, left = self._ids.take(slots), self.open_count - len(slots)
        self._next_ids[left : left + len(slots)] = ids[::-1] + self._period
        self._ids[slots], self.open_count, self._found = ids + 1, left, None

    def spare_rows(self, slots: Any, rows: Any) -> Any:
        """The rows that a push may write, for slots whose states are in `rows`."""
        return (rows & 1) + 1 + slots + slots

    def find(self, ids: Array) -> Array:
        """Finds the slots of open streams, none of which may be named twice. The caller has claimed them."""
        slots: Array = self.slot_of(ids)
        if np.count_nonzero(wrong := self._ids.take(slots) != ids):
            id = int(ids[wrong][0])
            was_open = 0 <= id < self._ids[self.slot_of(id)]
            raise InputError(f"id {id} {'is closed' if was_open else 'is unknown to this pool'}")
        if len(ids) > 1:
            numbers = self._numbers[: len(ids)] if len(ids) <= self.capacity else np.arange(len(ids))
            self._places[slots] = numbers
            if np.count_nonzero(repeated := self._places.take(slots) != numbers):
                raise InputError(f"id {ids[repeated][0]} is repeated")
        return slots

    def pushed_ids(self, given: Any) -> Ids:
        """As `checked_ids`, but a few ids become a tuple, and a list like the last is not converted again."""
        kind = type(given)
        if (kind is list or kind is tuple) and 0 < len(given) <= _FEW:
            for id in (ids := tuple(given)):
                if type(id) is not int or id >> 63:
                    break
            else:
                return ids
        elif kind is np.ndarray and given.ndim == 1 and 0 < len(given) <= _FEW and given.dtype.kind == "i":
            return tuple(given.tolist())
        elif kind is list and given and type(given[0]) is int:
            listed = self._listed
            try:
                is_new = listed is None or listed[0] != given
            except ValueError:  # It holds an array.
                is_new = True
            if listed is None or is_new:
                listed = self._listed = (own := given.copy()), checked_ids(own)
            return listed[1]
        return checked_ids(given)

    def slots_of(self, ids: Ids) -> Array:
        """As `find`, and quick if they are the ids of the last push."""
        ids, found = np.asarray(ids), self._found
        if found is None or found[0] != ids.tobytes():
            found = self._found = ids.tobytes(), self.find(ids)
        return found[1]

    def locate(self, ids: Ids, in_place: bool = False) -> tuple[Array, Array, Array]:
        """The slots of the streams of a push, the rows that it reads, and the rows that it writes."""
        read = self.rows.take(slots := self.slots_of(ids))
        spare = self.spare_rows(slots, read)
        return slots, read, np.where(read == INITIAL_ROW, spare, read) if in_place else spare

    def locate_few(self, ids: tuple[int, ...], into: tuple[memoryview, ...], in_place: bool) -> None:
        """As `locate`, into the caller's memory."""
        (slots, read, written), (open_ids, rows), mask, n = into, self._views, self._period - 1, 0
        for id in ids:
            slots[n] = slot = id & mask
            if open_ids[slot] != id:
                break
            read[n] = row = rows[slot]
            written[n] = row if in_place and row != INITIAL_ROW else (row & 1) + 1 + slot + slot
            n += 1
        if n < len(ids) or (n > 1 and len(set(ids)) < n):
            self.find(np.array(ids))  # It raises the error.

    def clash(self, *claims: Claim | Ids) -> bool:
        """Whether two calls must not run at the same time. Plain ids claim just their streams."""
        first, second = (x if isinstance(x, Claim) else Claim(self, x) for x in claims)
        return first.clashes(second)

    def new_table(self, name: str, initial: Array, gpu: int | None) -> Any:
        """Makes the table of a state, on the host or on a GPU. Every open stream has `initial` in it."""
        shape = (self.row_count, *initial.shape)
        if gpu is not None and initial.dtype.name in DTYPE_NAMES:
            from recurro.runtime.cuda.memory.arrays import empty_on_gpu

            table: Any = empty_on_gpu(DType.of(initial.dtype), shape, gpu)
        else:
            try:
                table = (np.empty if initial.dtype.hasobject else aligned_empty)(shape, initial.dtype)
            except MemoryError:
                size = f"{self.row_count * initial.nbytes:,} bytes, which is too much"
                raise InputError(f"capacity: the state {name!r} would take {size}") from None
        for row in (INITIAL_ROW, *self.rows[self.rows != INITIAL_ROW].tolist()):
            write_row(table, row, initial)
        return table


class Claim:
    """The part of a pool that one call needs to itself: the slots of `ids`, or with None the whole pool.

    A call that opens or closes streams also claims the `books`.
    """

    __slots__ = ("_bits", "_books", "_ids", "_slots")

    def __init__(self, slots: Slots, ids: Ids | None, books: bool = False) -> None:
        self._slots, self._ids, self._books = slots, ids, books
        self._bits: int | None = None

    def clashes(self, other: Claim) -> bool:
        if self._ids is None or other._ids is None or (self._books and other._books):
            return True
        return bool(self._mask(self._ids) & other._mask(other._ids))

    def _mask(self, ids: Ids) -> int:
        """A bit for each slot. It is worked out only when calls overlap in time."""
        if self._bits is None:
            slots = self._slots.slot_of(np.asarray(ids))
            marks = np.zeros(int(slots.max(initial=0)) + 1, bool)
            marks[slots] = True
            self._bits = int.from_bytes(np.packbits(marks, bitorder="little").data, "little")
        return self._bits


def read_row(table: Any, row: int) -> Array:
    return np.asarray(table.row(row).to_host(None) if is_on_gpu(table) else table[row, ...].copy())


def write_row(table: Any, row: int, state: Array) -> None:
    if is_on_gpu(table):
        table.row(row).assign(state, None)
    else:
        table[row] = state


def checked_ids(given: Any) -> Array:
    """Makes an array of ids from one id, or from a sequence or an array of them."""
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
