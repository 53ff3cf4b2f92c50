"""Many streams of one model, of which any may be advanced by a frame in one call."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from recurro.api.arrays import show_shape
from recurro.api.frames import Frames
from recurro.api.padding import rounded_count
from recurro.api.slots import INITIAL_ROW, Slots, checked_ids
from recurro.api.states import States
from recurro.api.stream import Stream
from recurro.api.tables import new_table, read_row, write_row
from recurro.errors import InputError, UnsupportedError, taking_memory
from recurro.ir.dtype import Array

if TYPE_CHECKING:
    from recurro.api.model import Model

MAX_CAPACITY = 1 << 24


class Pool:
    """Made by `Model.pool`. Threads may share it, and pushes of different streams run at the same time.

    All its streams have states of the same shapes. A call that is refused leaves every state as it was.
    """

    def __init__(self, model: Model, states: States, capacity: int) -> None:
        if (
            not isinstance(capacity, int | np.integer)
            or capacity is True
            or not 1 <= capacity <= MAX_CAPACITY
        ):
            raise InputError(f"capacity: expected an int from 1 to {MAX_CAPACITY:,}, got {capacity!r:.80}")
        self._model, self._states, self._slots = model, states, Slots(int(capacity))
        self._changed = threading.Condition(threading.Lock())
        self._is_settling = False
        #: A state has its table once its shape is known, which may be only at the first push.
        self._tables: dict[str, Any] = self._new_tables(states.initial)

    @property
    def capacity(self) -> int:
        """The most streams that may be open."""
        return self._slots.capacity

    def __len__(self) -> int:
        """The streams that are open."""
        return self._slots.open_count

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<recurro.Pool with {len(self)} of {self.capacity} streams open>"

    def __reduce__(self) -> NoReturn:
        """A shallow copy would share the books, but not the tables that are made later."""
        raise UnsupportedError(
            "a pool cannot be copied or pickled: move a stream by other.open(pool.state(id))"
        )

    def open(self, state: Mapping[str, Any] | None = None) -> int:
        """The id of a new stream, which no stream of this pool had before.

        It starts from the initial state, but for the entries of `state`, which any pool or stream may give.
        """
        given = {} if state is None else self._states.checked("state", state)
        with self._changed:
            if not given:
                return self._slots.open(INITIAL_ROW)
            self._changed.wait_for(lambda: not self._is_settling)
            for name, x in given.items():
                if name in self._tables and x.shape != (shape := self._tables[name].shape[1:]):
                    shapes = f"{show_shape(shape)}, as the pool's streams have, got {show_shape(x.shape)}"
                    raise InputError(f"state {name!r}: expected shape {shapes}")
            row = self._slots.spare_rows(self._slots.slot_of(self._slots.next_id()), INITIAL_ROW)
            unknown = {name: np.zeros_like(x) for name, x in given.items() if name not in self._tables}
            self._tables = self._tables | self._new_tables(unknown)
            for name, table in self._tables.items():
                write_row(table, row, given[name] if name in given else read_row(table, INITIAL_ROW))
            return self._slots.open(row)

    def close(self, ids: int | Iterable[int]) -> None:
        """Ends one stream or several."""
        checked = checked_ids(ids)
        with self._changed:
            self._slots.close(self._idle_slots(checked))

    def reset(self, ids: int | Iterable[int]) -> None:
        """Takes one stream or several back to the initial state."""
        checked = checked_ids(ids)
        with self._changed:
            self._slots.rows[self._idle_slots(checked)] = INITIAL_ROW

    def state(self, id: int) -> dict[str, Array]:
        """A copy on the host of a stream's states and contexts, as `Stream.state` gives them."""
        if not isinstance(id, int | np.integer):
            raise InputError(f"id: expected an int that open gave, got {id!r:.80}")
        checked = checked_ids(id)
        with self._changed:
            (row,) = self._slots.rows[self._idle_slots(checked)]
            held = {name: read_row(table, int(row)) for name, table in self._tables.items()}
        return self._states.blank(held) | held

    @taking_memory
    def push(
        self, ids: Iterable[int], frames: Mapping[str, Any], fixed: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Advances each of the streams by a frame, and gives the outputs that are not states.

        `frames` and the outputs have a leading axis, in the order of `ids`. All streams share `fixed`.
        """
        checked, books = checked_ids(ids), self._slots
        tick = Frames(self._model, self._states, "streams", frames, fixed)
        if tick.count != len(checked):
            raise InputError(f"frames: expected one for each of the {len(checked)} ids, got {tick.count}")
        with self._changed:
            slots, tables = self._idle_slots(checked), self._tables
            read = books.rows.take(slots)
            books.busy[slots] = True
            self._is_settling = settles = len(tables) < len(self._states.names)
        rows = read
        try:
            written = books.spare_rows(slots, read)
            outputs, tables = self._run(tick, tables, read, written)
            rows = written
            return outputs
        finally:
            with self._changed:
                books.rows[slots], books.busy[slots] = rows, False
                if settles:
                    self._tables, self._is_settling = tables if tick.count else self._tables, False
                self._changed.notify_all()

    def _idle_slots(self, ids: Array) -> Array:
        """Waits for the pushes that are at work on them, and for a first push, which settles the shapes."""
        while True:
            slots = self._slots.find(ids)
            if not (self._is_settling or np.count_nonzero(self._slots.busy.take(slots))):
                return slots
            self._changed.wait()

    def _run(
        self, tick: Frames, held: Mapping[str, Any], read: Array, written: Array
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        failure: Exception | None = None
        for guess in tick.starts({name: table.shape[1:] for name, table in held.items()}):
            tables = {**held, **self._new_tables(self._states.zeros(guess))}
            try:
                try:
                    return tick.run(tables, self._padded(read, written))[0], tables
                except UnsupportedError as reason:
                    return self._push_each(tick, tables, read, written, reason), tables
            except InputError as error:
                failure = failure or error
        assert failure is not None
        raise failure

    def _padded(self, read: Array, written: Array) -> tuple[Array, Array]:
        """A GPU replays the launches of a size that it has met, so its ticks come in few sizes."""
        if self._model._gpu is None:
            return read, written
        extra = min(rounded_count(len(read)), self.capacity) - len(read)
        if not extra:
            return read, written
        waste = np.full(extra, self._slots.waste_row)
        return np.concatenate([read, read[:extra]]), np.concatenate([written, waste])

    def _push_each(
        self, tick: Frames, tables: Mapping[str, Any], read: Array, written: Array, reason: Exception
    ) -> dict[str, Any]:
        stream = Stream(self._model, *self._states.arguments)

        def push(n: int, feeds: dict[str, Any]) -> dict[str, Any]:
            stream.state = {name: read_row(table, int(read[n])) for name, table in tables.items()}
            outputs = stream.push(feeds)
            for name, x in stream.state.items():
                if x.shape != tables[name].shape[1:]:
                    shapes = f"{show_shape(tables[name].shape[1:])} to {show_shape(x.shape)}"
                    raise InputError(
                        f"state {name!r}: a pool's states keep their shapes, but it goes from {shapes}"
                    )
                write_row(tables[name], int(written[n]), x)
            return outputs

        return tick.one_by_one(push, reason)

    def _new_tables(self, initial: Mapping[str, Array]) -> dict[str, Any]:
        """Streams that were opened with only some of their states start the others from `initial`."""
        tables = {
            name: new_table(name, x, self._slots.row_count, self._model._gpu) for name, x in initial.items()
        }
        for name, table in tables.items():
            for row in self._slots.rows[self._slots.rows != INITIAL_ROW].tolist():
                write_row(table, row, initial[name])
        return tables
