"""Reads schemas through flatc, which checks them and compiles them to FlatBuffers' reflection format."""

import struct
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flatbuffers.table import Table as Cursor

#: reflection.fbs numbers the base types in this order, from 2.
BASE_TYPES = [
    "bool",
    "byte",
    "ubyte",
    "short",
    "ushort",
    "int",
    "uint",
    "long",
    "ulong",
    "float",
    "double",
    "string",
    "vector",
    "table",
]


class SchemaError(Exception):
    """A schema is malformed, or a change would make saved files unreadable."""


@dataclass(frozen=True)
class Field:
    """`default` is None for none, and ... for a field that is required."""

    name: str
    type: str
    default: Any
    notes: Mapping[str, str]


@dataclass(frozen=True)
class Table:
    """The fields are in the order of their ids. `notes` are its attributes in the schema."""

    fields: tuple[Field, ...]
    notes: Mapping[str, str]


def read_schemas(flatc: str, texts: Mapping[str, str]) -> dict[str, Table]:
    """The tables of these schemas, which are given by file name."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {**texts, "all.fbs": "".join(f'include "{name}";' for name in texts)}.items():
            Path(folder, name).write_text(text)
        command = [flatc, "--binary", "--schema", "--require-explicit-ids", "all.fbs"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SchemaError(done.stdout + done.stderr)
        data = Path(folder, "all.bfbs").read_bytes()
    objects = list(_Reflected(data, struct.unpack_from("<I", data)[0]).tables(0))
    names = [found.text(0).removeprefix("recurro.") for found in objects]
    return {name: _table(found, names) for name, found in zip(names, objects, strict=True)}


class _Reflected:
    """A table of reflection.fbs, whose fields are asked for by id."""

    def __init__(self, data: bytes, place: int) -> None:
        self._data, self._cursor = data, Cursor(data, place)

    def number(self, field: int, code: str) -> Any:
        place = self._cursor.Offset(4 + 2 * field)
        return struct.unpack_from(f"<{code}", self._data, self._cursor.Pos + place)[0] if place else 0

    def text(self, field: int) -> str:
        return str(self._cursor.String(self._place(field)), "utf-8")

    def table(self, field: int) -> "_Reflected":
        return _Reflected(self._data, self._cursor.Indirect(self._place(field)))

    def tables(self, field: int) -> Iterator["_Reflected"]:
        place = self._cursor.Offset(4 + 2 * field)
        for n in range(self._cursor.VectorLen(place) if place else 0):
            yield _Reflected(self._data, self._cursor.Indirect(self._cursor.Vector(place) + 4 * n))

    def notes(self, field: int) -> dict[str, str]:
        return {note.text(0): note.text(1) for note in self.tables(field)}

    def _place(self, field: int) -> int:
        return int(self._cursor.Pos + self._cursor.Offset(4 + 2 * field))


def _table(found: _Reflected, names: list[str]) -> Table:
    fields = sorted(found.tables(1), key=lambda field: field.number(2, "H"))
    return Table(tuple(_field(field, names) for field in fields), found.notes(5))


def _field(found: _Reflected, names: list[str]) -> Field:
    type = found.table(1)
    is_vector = BASE_TYPES[type.number(0, "b") - 2] == "vector"
    base = BASE_TYPES[type.number(1 if is_vector else 0, "b") - 2]
    element = names[type.number(2, "i")] if base == "table" else base
    default: Any
    if found.number(7, "?"):
        default = ...
    elif is_vector or base in ("string", "table") or found.number(11, "?"):
        default = None
    elif base in ("float", "double"):
        default = float(found.number(5, "d"))
    else:
        default = bool(found.number(4, "q")) if base == "bool" else found.number(4, "q")
    return Field(found.text(0), f"[{element}]" if is_vector else element, default, found.notes(9))
