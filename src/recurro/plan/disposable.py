"""Writes and reads the records that go with machine code, in a form that only the same release can read.

They are recurro's own dataclasses, as JSON, with their bytes and arrays in sections. Like the code that they
describe, they are read only from the cache or from a trusted plan.
"""

import dataclasses
import enum
import hashlib
import importlib
import json
import weakref
from typing import Any

import numpy as np

from recurro.ir.dtype import Array
from recurro.plan.container import Container, SectionWriter
from recurro.plan.tensors import dtype_named

_COLLECTIONS = {"tuple": tuple, "list": list, "frozenset": frozenset}


class Packer:
    """Equal arrays are written once."""

    def __init__(self, writer: SectionWriter) -> None:
        self._writer = writer
        self._sections: dict[str, int] = {}

    def pack(self, value: Any) -> bytes:
        return json.dumps(self._plain(value), separators=(",", ":")).encode()

    def _plain(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, enum.Enum):
            return [_name_of(kind), self._plain(value.value)]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, bytes):
            return ["bytes", self._writer.add(value)]
        if isinstance(value, np.ndarray):
            digest = hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data).hexdigest()
            if digest not in self._sections:
                self._sections[digest] = self._writer.add(value)
            return ["array", self._sections[digest], value.dtype.name, digest, *value.shape]
        if isinstance(value, dict):
            return ["dict", *map(self._plain, value.items())]
        if kind in _COLLECTIONS.values():
            return [kind.__name__, *map(self._plain, sorted(value) if kind is frozenset else value)]
        return [_name_of(kind), *(self._plain(getattr(value, x.name)) for x in dataclasses.fields(value))]


class Unpacker:
    """Equal arrays are one view, even from different files, so only one copy is ever resident."""

    def __init__(self) -> None:
        self._arrays: weakref.WeakValueDictionary[tuple[Any, ...], Array] = weakref.WeakValueDictionary()

    def unpack(self, text: memoryview, container: Container) -> Any:
        return self._built(json.loads(bytes(text)), container)

    def _built(self, plain: Any, container: Container) -> Any:
        if type(plain) is not list:
            return plain
        kind, *parts = (self._built(part, container) for part in plain)
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](parts)
        if kind == "dict":
            return dict(parts)
        if kind == "bytes":
            return bytes(container.section(*parts))
        if kind == "array":
            section, dtype, _, *shape = parts
            view = container.array(section, dtype_named(dtype), shape)
            return self._arrays.setdefault(tuple(parts[1:]), view)
        module, _, name = kind.partition(":")
        return getattr(importlib.import_module(f"recurro.{module}"), name)(*parts)


def _name_of(kind: type) -> str:
    return f"{kind.__module__.removeprefix('recurro.')}:{kind.__name__}"
