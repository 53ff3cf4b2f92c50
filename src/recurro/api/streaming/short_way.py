"""The way from a pool's push straight to the entry of its code, which checks the arrays itself."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from recurro.api.streaming.frames import FormVariant, FrameForm
from recurro.api.streaming.gpu_rows import GpuRows
from recurro.api.streaming.slots import Ids, Slots
from recurro.ir.dtype import Array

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

    def advance(self, ids: Ids, frames: Any, fixed: Any) -> dict[str, Any] | None:
        """As `Pool.push`, once the streams are claimed. It gives None if the feeds need checks."""
        form, books, count, spare = self._form, self._books, len(ids), self._spare
        if fixed is None:
            fixed = _NO_FEEDS
        if type(frames) is not dict or type(fixed) is not dict or frames.keys() != form.framed:
            return None
        if self._gpu_rows is not None:
            if (found := self._gpu_rows.find(slots := books.slots_of(ids))) is None:
                return None
            written, own, places, spare = found[0], self._own_feeds(*found[1]), None, {}
        elif type(ids) is tuple:
            slots, written, views, own = places = spare.pop(count, None) or self._new_places(count)
            books.locate_few(ids, views)
        else:
            slots, read, written = books.locate(ids)
            own, places, spare = self._own_feeds(read, written), None, {}
        if (
            len(frames) + len(fixed) != self._feed_count
            or (outputs := self._try_run({**own, **frames, **fixed})) is None
        ):
            return None
        if form.core.runner.latest_lifted is not self.code.segment:
            form.core.follow(form.runner, self.code.segment)
        books.rows[slots], spare[count] = written, places
        return outputs

    def _new_places(self, count: int) -> _Places:
        slots, read, written = (np.empty(count, np.int64) for _ in range(3))
        return slots, written, (slots.data, read.data, written.data), self._own_feeds(read, written)

    def _own_feeds(self, read: Array, written: Array) -> dict[str, Array]:
        return {**self._tables, self._read: read, self._written: written}
