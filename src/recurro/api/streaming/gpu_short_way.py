"""The way from a pool's push straight to its code on a GPU, for a push that is like the one before it."""

from collections.abc import Mapping
from typing import Any

from recurro.api.arrays import gpu_arrays
from recurro.api.streaming.frames import FormVariant, Frames
from recurro.api.streaming.slots import Ids, Slots
from recurro.bounded import with_item
from recurro.compiler.transfers import copied
from recurro.ir.dtype import Array
from recurro.runtime.executable import CHECKED_STREAM

#: The same streams read and write two sets of rows by turns, after a first push from the initial row.
_KEPT_ROWS = 8


class GpuShortWay:
    """Advances streams whose feeds are ready on the GPU, with the dtypes and shapes of those of `tick`."""

    def __init__(self, tick: Frames, code: FormVariant, books: Slots, tables: Mapping[str, Any]) -> None:
        self.code, self._form, self._books, self._tables = code, tick.form, books, tables
        self._count, self._types = tick.count, _types_of(tick.feeds)
        self._sizes = {**code.sizes, code.counted: tick.count}
        self._device = next(iter(tick.feeds.values())).device
        #: Recent lists of rows, by their bytes. Those that have come twice have a copy on the GPU.
        self._rows: dict[bytes, Any] = {}

    def advance(self, ids: Ids, frames: Any, fixed: Any) -> dict[str, Any] | None:
        """As `Pool.push`, once the streams are claimed. It gives None if the feeds need checks."""
        form, code, fixed = self._form, self.code, {} if fixed is None else fixed
        if type(frames) is not dict or type(fixed) is not dict or frames.keys() != form.framed:
            return None
        ready, given = gpu_arrays().ready_array, (*frames.items(), *fixed.items())
        feeds = {name: ready(x, self._device, None) for name, x in given}
        if len(ids) != self._count or len(feeds) < len(given) or _types_of(feeds) != self._types:
            return None
        slots, read, written = self._books.locate(ids)
        inputs = [*form.inputs_of(feeds, self._tables), self._placed(read), self._placed(written)]
        results = code.executable.run(inputs, self._sizes, form.out_for(code, self._tables), CHECKED_STREAM)
        form.core.follow(form.runner, code.segment)
        outputs = {name: results[n] for name, (n, _, _) in code.frames.items()}
        self._books.rows[slots] = written
        return outputs

    def _placed(self, rows: Array) -> Any:
        if (found := self._rows.get(key := rows.tobytes())) is None:
            found = copied(rows, self._device.index, None) if key in self._rows else None
            self._rows = with_item(self._rows, key, found, _KEPT_ROWS)
        return rows if found is None else found


def _types_of(feeds: Mapping[str, Any]) -> dict[str, object]:
    return {name: x and (x.dtype, x.shape) for name, x in feeds.items()}
