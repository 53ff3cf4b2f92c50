"""Many streams of one model, of which any may be advanced by a frame in one call."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from recurro.api.arrays import show_shape
from recurro.api.core import ModelCore
from recurro.api.streaming.frames import FrameForm, Frames
from recurro.api.streaming.gpu_rows import GpuRows
from recurro.api.streaming.short_way import ShortWay
from recurro.api.streaming.slots import (
    INITIAL_ROW,
    Claim,
    Ids,
    Slots,
    checked_ids,
    read_row,
    write_row,
)
from recurro.api.streaming.states import States
from recurro.api.streaming.stream import Stream
from recurro.compiler.transfers import is_on_gpu
from recurro.errors import InputError, UnsupportedError, out_of_memory
from recurro.ir.dtype import Array
from recurro.runtime.turns import Turns

MAX_CAPACITY = 1 << 24
#: So many more streams take a GPU next to no time. Above it, a tick grows by at most a sixteenth.
_FREE_STREAMS = 512
#: A tick of up to this many streams is not rounded up.
_EXACT_STREAMS = 16
_NO_IDS = np.zeros(0, np.int64)


class Pool:
    """Keeps the states of many streams of one model, and advances any of them by a frame in one call.

    `Model.pool` makes one. Threads may share it, and pushes of different streams run at the same time.
    All its streams have states of the same shapes. A call that raises, KeyboardInterrupt too, leaves every
    stream as it was.
    """

    def __init__(self, core: ModelCore, states: States, capacity: int) -> None:
        is_count = isinstance(capacity, int | np.integer) and capacity is not True
        if not (is_count and 1 <= capacity <= MAX_CAPACITY):
            raise InputError(f"capacity: expected an int from 1 to {MAX_CAPACITY:,}, got {capacity!r:.80}")
        self._core, self._states, self._slots = core, states, Slots(int(capacity))
        self._form: FrameForm | None = None
        self._short_way: ShortWay | None = None
        self._turns = Turns[Claim | Ids](self._slots.clash)
        #: A state has its table once its shape is known, which may be only at the first push.
        self._tables: dict[str, Any] = self._new_tables(states.initial)

    @property
    def capacity(self) -> int:
        """The most streams that may be open."""
        return self._slots.capacity

    def __len__(self) -> int:
        """The number of streams that are open."""
        return self._slots.open_count

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<recurro.Pool with {len(self)} of {self.capacity} streams open>"

    def __reduce__(self) -> NoReturn:
        """Refuses, since a shallow copy would share the slots but not the tables that are made later."""
        raise UnsupportedError(
            "a pool cannot be copied or pickled: move a stream by other.open(pool.state(id))"
        )

    def open(self, state: Mapping[str, Any] | None = None) -> int:
        """Opens a new stream and gives its id, which no stream of this pool had before.

        It starts from the initial state, but for the entries of `state`, which any pool or stream may give.
        """
        given = {} if state is None else self._states.checked("state", state)
        return self._turns.run(Claim(self._slots, _NO_IDS, books=True), lambda: self._open(given))

    def close(self, ids: int | Iterable[int]) -> None:
        """Ends one stream or several."""
        checked, books = checked_ids(ids), self._slots
        self._turns.run(Claim(books, checked, books=True), lambda: books.close(books.find(checked)))

    def reset(self, ids: int | Iterable[int]) -> None:
        """Takes one stream or several back to the initial state."""
        checked, books = checked_ids(ids), self._slots

        def rewind() -> None:
            books.rows[books.find(checked)] = INITIAL_ROW

        self._turns.run(Claim(books, checked), rewind)

    def state(self, id: int) -> dict[str, Array]:
        """A copy on the host of a stream's states and contexts, as `Stream.state` gives them."""
        if not isinstance(id, int | np.integer):
            raise InputError(f"id: expected an int that open gave, got {id!r:.80}")
        checked, books = checked_ids(id), self._slots

        def read() -> dict[str, Array]:
            (row,) = books.rows[books.find(checked)]
            return {name: read_row(table, int(row)) for name, table in self._tables.items()}

        return self._states.completed(self._turns.run(Claim(books, checked), read))

    def push(
        self, ids: Iterable[int], frames: Mapping[str, Any], fixed: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Advances each of the streams by a frame, and gives the outputs that are not states.

        `frames` and the outputs have a leading axis, in the order of `ids`. All streams share `fixed`.
        """
        try:
            checked, short_way = self._slots.pushed_ids(ids), self._short_way
            if short_way is not None:
                claim = checked if type(checked) is tuple else Claim(self._slots, checked)
                outputs = self._turns.run(claim, lambda: short_way.advance(checked, frames, fixed))
                if outputs is not None:
                    return outputs
            tick = Frames(self._core, self._states, "streams", frames, fixed, self._form)
            self._form = tick.form
            if tick.count != len(checked):
                raise InputError(f"frames: expected one for each of the {len(checked)} ids, got {tick.count}")
            # The first push settles the shapes, and makes tables for every stream.
            is_settled = len(self._tables) == len(self._states.names)
            claim = Claim(self._slots, checked if is_settled else None)
            return self._turns.run(claim, lambda: self._advance(checked, tick))
        except MemoryError as error:  # Ctrl-C could come in a decorator, after the streams had advanced.
            raise out_of_memory(error) from None

    def _open(self, given: Mapping[str, Array]) -> int:
        books, tables = self._slots, self._tables
        if not given:
            return books.open(INITIAL_ROW)
        for name, x in given.items():
            if name in tables and x.shape != (shape := tables[name].shape[1:]):
                shapes = f"{show_shape(shape)}, as the pool's streams have, got {show_shape(x.shape)}"
                raise InputError(f"state {name!r}: expected shape {shapes}")
        row = books.spare_rows(books.slot_of(books.next_id()), INITIAL_ROW)
        tables = tables | self._new_tables({n: np.zeros_like(x) for n, x in given.items() if n not in tables})
        for name, table in tables.items():
            write_row(table, row, given[name] if name in given else read_row(table, INITIAL_ROW))
        id, self._tables = books.open(row), tables
        return id

    def _advance(self, ids: Ids, tick: Frames) -> dict[str, Any]:
        """Writes each stream's spare rows, and as its last act makes those the ones that count."""
        books, held = self._slots, self._tables
        slots, read, written = books.locate(ids)

        def attempt(zeros: dict[str, Array]) -> tuple[dict[str, Any], dict[str, Any]]:
            tables = held | self._new_tables(zeros) if zeros else held
            try:
                return tick.run(tables, self._padded(read, written))[0], tables
            except UnsupportedError as reason:
                return self._push_each(tick, tables, read, written, reason), tables

        shapes = {name: table.shape[1:] for name, table in held.items()}
        outputs, tables = self._states.settle(tick.form.shapes, shapes, attempt)
        if tick.count:
            short_way = self._short_way_for(tick, tables)
            self._tables, self._short_way, books.rows[slots] = tables, short_way, written
        return outputs

    def _short_way_for(self, tick: Frames, tables: Mapping[str, Any]) -> ShortWay | None:
        """The short way for pushes like the one that has just run. Baked code has none."""
        form, known = tick.form, self._short_way
        if (code := form.latest) is None or form.runner.is_random or code.is_baked:
            return None
        if (gpu := self._core.gpu) is not None:
            if code.shaping or not all(map(is_on_gpu, tick.feeds.values())):
                return None
            return ShortWay(
                form, code, self._slots, tables, GpuRows(self._slots, gpu, _EXACT_STREAMS, tick.count)
            )
        return known if known and known.code is code else ShortWay(form, code, self._slots, tables)

    def _padded(self, read: Array, written: Array) -> tuple[Array, Array]:
        """Rounds a tick on a GPU up to one of a few sizes, since a GPU replays the launches of a known size.

        The tick's first streams run twice, so it stays below twice its size.
        """
        if not self._core.has_gpu or len(read) <= _EXACT_STREAMS:
            return read, written
        count = len(read)
        power = 1 << count.bit_length() >> 1
        extra = min(-count % max(min(power, _FREE_STREAMS), power >> 4, 1), self.capacity - count)
        if not extra:
            return read, written
        waste = np.full(extra, self._slots.waste_row)
        return np.concatenate([read, read[:extra]]), np.concatenate([written, waste])

    def _push_each(
        self, tick: Frames, tables: Mapping[str, Any], read: Array, written: Array, reason: Exception
    ) -> dict[str, Any]:
        """Advances the streams one at a time, for a model that cannot be lifted."""
        stream = Stream(self._core, self._states, {})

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
        return {name: self._slots.new_table(name, x, self._core.gpu) for name, x in initial.items()}
