"""The way from a pool's push straight to the entry of its code, which checks the arrays itself."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from recurro.api.streaming.frames import FormVariant, FrameForm
from recurro.api.streaming.gpu_rows import GpuRows
from recurro.api.streaming.slots import Ids, Slots
from recurro.ir.dtype import Array
from recurro.ir.signature import LARGE_STATE_BYTES
from recurro.runtime.interrupts import Unchecked
from recurro.runtime.native import NativeExecutable

#: The slots of a push's streams, the rows that it writes, views that take ints, and the feeds that are ours.
_Places = tuple[Array, Array, tuple[memoryview, ...], dict[str, Array]]
_NO_FEEDS: dict[str, Any] = {}


class ShortWay:
    """Advances streams whose feeds have the `form` for which `code` was chosen. A GPU needs `gpu_rows`."""

    def __init__(
        self,
        form: FrameForm,
        code: FormVariant,
        books: Slots,
        tables: Mapping[str, Any],
        gpu_rows: GpuRows | None = None,
    ) -> None:
        self.code, self._form, self._books, self._try_run = code, form, books, code.executable.try_run
        *names, self._read, self._written = (port.name for port in code.executable.signature.inputs)
        places = [x for _, x in form.lift.states(len(form.inputs), 0)]
        self._tables = {names[n]: tables[name] for n, name in zip(places, form.states.names, strict=True)}
        self._feed_count, self._gpu_rows = len(names) - len(tables), gpu_rows
        #: For each number of streams, memory that no push is using.
        self._spare: dict[int, _Places | None] = {}
        #: The way in for streams that write the rows which they read, until the code has declined that.
        self._in_place: Unchecked | None = None
        if isinstance(code.executable, NativeExecutable) and any(
            table[0].nbytes >= LARGE_STATE_BYTES for table in tables.values()
        ):
            self._in_place = code.executable.in_place({})

    def advance(
        self, ids: Ids, frames: Any, fixed: Any, may_go_in_place: bool = True
    ) -> dict[str, Any] | None:
        """As `Pool.push`, once the streams are claimed. It gives None if the feeds need checks."""
        form, books, count, spare = self._form, self._books, len(ids), self._spare
        if fixed is None:
            fixed = _NO_FEEDS
        if type(frames) is not dict or type(fixed) is not dict or frames.keys() != form.framed:
            return None
        if len(frames) + len(fixed) != self._feed_count:
            return None
        in_place = self._in_place if may_go_in_place else None
        if self._gpu_rows is not None:
            if (found := self._gpu_rows.find(slots := books.slots_of(ids))) is None:
                return None
            written, own, places, spare = found[0], self._own_feeds(*found[1]), None, {}
        elif type(ids) is tuple:
            slots, written, views, own = places = spare.pop(count, None) or self._new_places(count)
            books.locate_few(ids, views, in_place is not None)
        else:
            slots, read, written = books.locate(ids, in_place is not None)
            own, places, spare = self._own_feeds(read, written), None, {}
        if form.core.runner.latest_lifted is not self.code.segment:
            form.core.follow(form.runner, self.code.segment)
        feeds = {**own, **frames, **fixed}
        outputs: dict[str, Any] | None = (
            self._try_run(feeds) if in_place is None else in_place[feeds, _NO_FEEDS]
        )
        if outputs is not None:
            books.rows[slots], spare[count], self._in_place = written, places, in_place
        elif in_place is not None:
            return self.advance(ids, frames, fixed, False)
        return outputs

    def _new_places(self, count: int) -> _Places:
        slots, read, written = (np.empty(count, np.int64) for _ in range(3))
        return slots, written, (slots.data, read.data, written.data), self._own_feeds(read, written)

    def _own_feeds(self, read: Array, written: Array) -> dict[str, Array]:
        return {**self._tables, self._read: read, self._written: written}
