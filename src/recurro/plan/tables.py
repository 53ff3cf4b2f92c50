"""Writes and reads FlatBuffers as nested dicts and lists, following the schemas' layouts.

The FlatBuffers runtime for Python has no verifier, so the reader is our own, and checks all that it touches.
So is the writer, since the runtime's takes ten times as long.
"""

import functools
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from recurro.errors import PlanError
from recurro.plan.layouts import LAYOUTS

#: A table. A field that is absent is None, or has no key.
Record: TypeAlias = dict[str, Any]

#: Tables nest two deep for each level of subgraphs.
MAX_DEPTH = 160

#: Each scalar type's code in `struct`.
_SCALARS = {
    "bool": "?",
    "byte": "b",
    "ubyte": "B",
    "short": "h",
    "ushort": "H",
    "int": "i",
    "uint": "I",
    "long": "q",
    "ulong": "Q",
    "float": "f",
    "double": "d",
}
_OFFSET = struct.Struct("<I")


def encode(root: str, record: Mapping[str, Any]) -> bytes:
    writer = _Writer()
    writer.link(0, root, record)
    return bytes(writer.data)


def decode(root: str, buffer: bytes | memoryview) -> Record:
    """An absent field that has a default gets it. A `[ubyte]` is a view of the buffer."""
    record: Record = _Reader(memoryview(buffer)).follow(0, root, 0)
    return record


class _Shape(NamedTuple):
    """How the tables of one type are laid out that have the same fields."""

    vtable: bytes
    #: Packs the distance to the vtable and then the `scalars`, with room for the `links`.
    fields: struct.Struct
    scalars: list[str]
    #: The name, type and place of each field that holds an offset.
    links: list[tuple[str, str, int]]


@functools.lru_cache(maxsize=1024)
def _shape(table: str, names: tuple[str, ...]) -> _Shape:
    """The widest fields come first, so that all are aligned if the first is."""
    present = [(n, name, kind) for n, (name, kind, _) in enumerate(LAYOUTS[table]) if name in names]
    assert len(present) == len(names), table
    places = [0] * (present[-1][0] + 1 if present else 0)
    codes, scalars, links = "<i", [], []
    for slot, name, kind in sorted(present, key=lambda field: -struct.calcsize(_SCALARS.get(field[2], "I"))):
        places[slot] = struct.calcsize(codes)
        codes += _SCALARS.get(kind, "4x")
        if kind in _SCALARS:
            scalars.append(name)
        else:
            links.append((name, kind, places[slot]))
    vtable = struct.pack(f"<{len(places) + 2}H", 2 * len(places) + 4, struct.calcsize(codes), *places)
    return _Shape(vtable, struct.Struct(codes), scalars, links)


class _Writer:
    """Writes from front to back, each part after the one that leads to it."""

    def __init__(self) -> None:
        self.data = bytearray(_OFFSET.size)
        self._vtables: dict[bytes, int] = {}

    def link(self, place: int, type: str, value: Any) -> None:
        """Writes a string, a vector or a table, and at `place` the offset that leads to it."""
        if type in LAYOUTS:
            start = self._table(type, value)
        elif type == "string":
            text = value.encode(errors="surrogatepass")
            start = self._add(_OFFSET.pack(len(text)) + text + b"\0")
        elif type == "[ubyte]":
            start = self._add(_OFFSET.pack(len(raw := bytes(value))) + raw)
        elif (element := type[1:-1]) in _SCALARS:
            start = self._add(struct.pack(f"<I{len(value)}{_SCALARS[element]}", len(value), *value))
        else:
            start = self._add(_OFFSET.pack(len(value)) + bytes(4 * len(value)))
            for n, item in enumerate(value, 1):
                self.link(start + 4 * n, element, item)
        _OFFSET.pack_into(self.data, place, start - place)

    def _table(self, type: str, record: Mapping[str, Any]) -> int:
        shape = _shape(type, tuple([name for name, value in record.items() if value is not None]))
        if shape.vtable not in self._vtables:
            self._vtables[shape.vtable] = self._add(shape.vtable)
        start = self._add(b"")
        self.data += shape.fields.pack(start - self._vtables[shape.vtable], *map(record.get, shape.scalars))
        for name, kind, place in shape.links:
            self.link(start + place, kind, record[name])
        return start

    def _add(self, part: bytes) -> int:
        """Gives its place, from which what follows its first 4 bytes is aligned for any scalar."""
        self.data += bytes((4 - len(self.data)) % 8) + part
        return len(self.data) - len(part)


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
            code = _SCALARS[element]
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
                (record[name],) = self._numbers(start + places[slot], _SCALARS[kind])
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
