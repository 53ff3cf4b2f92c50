"""Writes and reads FlatBuffers as nested dicts and lists, following the schemas' layouts.

The FlatBuffers runtime for Python has no verifier, so the reader is our own, and checks all that it touches.
"""

import functools
import struct
from collections.abc import Mapping
from typing import Any, TypeAlias

from recurro.errors import PlanError
from recurro.plan.layouts import LAYOUTS

#: A table. A field that is absent is None, or has no key.
Record: TypeAlias = dict[str, Any]

#: Tables nest two deep for each level of subgraphs.
MAX_DEPTH = 160

#: Each scalar type's code in `struct`, and its name in the FlatBuffers runtime.
_SCALARS = {
    "bool": ("?", "Bool"),
    "byte": ("b", "Int8"),
    "ubyte": ("B", "Uint8"),
    "short": ("h", "Int16"),
    "ushort": ("H", "Uint16"),
    "int": ("i", "Int32"),
    "uint": ("I", "Uint32"),
    "long": ("q", "Int64"),
    "ulong": ("Q", "Uint64"),
    "float": ("f", "Float32"),
    "double": ("d", "Float64"),
}


def encode(root: str, record: Mapping[str, Any]) -> bytes:
    import flatbuffers

    builder = flatbuffers.Builder()
    builder.Finish(_write(builder, root, record))
    return bytes(builder.Output())


def decode(root: str, buffer: bytes | memoryview) -> Record:
    """An absent field that has a default gets it. A `[ubyte]` is a view of the buffer."""
    record: Record = _Reader(memoryview(buffer)).follow(0, root, 0)
    return record


def _write(builder: Any, type: str, value: Any) -> int:
    """Writes a string, a vector or a table, and gives its offset."""
    if type == "string":
        return int(builder.CreateString(value, errors="surrogatepass"))
    if type == "[ubyte]":
        return int(builder.CreateByteVector(bytes(value)))
    if type.startswith("["):
        element = type[1:-1]
        code, name = _SCALARS.get(element, ("I", "UOffsetTRelative"))
        items = list(value) if element in _SCALARS else [_write(builder, element, x) for x in value]
        builder.StartVector(struct.calcsize(code), len(items), struct.calcsize(code))
        for item in reversed(items):
            getattr(builder, f"Prepend{name}")(item)
        return int(builder.EndVector())
    slots = [
        (slot, kind, value[name] if kind in _SCALARS else _write(builder, kind, value[name]))
        for slot, name, kind in sorted(map(_slots(type).__getitem__, value))
        if value[name] is not None
    ]
    builder.StartObject(slots[-1][0] + 1 if slots else 0)
    for slot, kind, item in slots:
        getattr(builder, f"Prepend{_SCALARS[kind][1] if kind in _SCALARS else 'UOffsetTRelative'}")(item)
        builder.Slot(slot)
    return int(builder.EndObject())


@functools.cache
def _slots(table: str) -> dict[str, tuple[int, str, str]]:
    return {name: (slot, name, kind) for slot, (name, kind, _) in enumerate(LAYOUTS[table])}


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self._data = data
        #: Only vtables are shared, so a sound buffer holds no more than its size. One whose offsets met
        #: could otherwise stand for exponentially many objects.
        self._unread = len(data)

    def follow(self, place: int, type: str, depth: int) -> Any:
        """The string, vector or table that the offset at `place` leads to."""
        start = place + self._numbers(place, "I")[0]
        if type in LAYOUTS:
            return self._table(start, type, depth + 1)
        (count,), first = self._numbers(start, "I"), start + 4
        if type == "[ubyte]":
            return self._take(first, count)
        if type == "string":
            try:
                return str(self._take(first, count), "utf-8", "surrogatepass")
            except UnicodeDecodeError:
                raise _malformed("a string is not UTF-8") from None
        element = type[1:-1]
        if element in _SCALARS:
            code = _SCALARS[element][0]
            return list(struct.unpack(f"<{count}{code}", self._take(first, count * struct.calcsize(code))))
        self._take(first, 4 * count)
        return [self.follow(first + 4 * n, element, depth) for n in range(count)]

    def _table(self, start: int, type: str, depth: int) -> Record:
        if depth > MAX_DEPTH:
            raise _malformed(f"its tables nest deeper than the limit of {MAX_DEPTH}")
        self._take(start, 4)
        vtable = start - self._numbers(start, "i")[0]
        (size,) = self._numbers(vtable, "H")
        layout = LAYOUTS[type]
        if size < 4 or size % 2:
            raise _malformed(f"the table {type} has a vtable of {size} bytes")
        places = self._numbers(vtable + 4, "H", size // 2 - 2)
        if any(places[len(layout) :]):
            raise PlanError(
                f"its table {type} has a field that this release lacks: a newer recurro is needed"
            )
        record = {}
        for slot, (name, kind, default) in enumerate(layout):
            if slot >= len(places) or not places[slot]:
                if default is ...:
                    raise _malformed(f"the table {type} lacks its {name}")
                if default is not None:
                    record[name] = default
            elif kind in _SCALARS:
                (record[name],) = self._numbers(start + places[slot], _SCALARS[kind][0])
            else:
                record[name] = self.follow(start + places[slot], kind, depth)
        return record

    def _numbers(self, place: int, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self._span(place, count * struct.calcsize(code)))

    def _take(self, place: int, size: int) -> memoryview:
        span = self._span(place, size)
        self._unread -= size
        if self._unread < 0:
            raise _malformed("its parts overlap")
        return span

    def _span(self, place: int, size: int) -> memoryview:
        if place < 0 or place + size > len(self._data):
            raise _malformed("an offset leads outside its buffer")
        return self._data[place : place + size]


def _malformed(fault: str) -> PlanError:
    return PlanError(f"it is malformed: {fault}")
