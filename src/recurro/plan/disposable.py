"""Writes and reads the records that go with machine code, in a form that only the same release can read.

They are recurro's own classes, as JSON, with their bytes and arrays in sections. Like the code that they
describe, they are read only from the cache or from a trusted plan.
"""

import enum
import importlib
import json
import math
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np

from recurro.ir.dtype import Array
from recurro.plan.container import Container, SectionWriter
from recurro.plan.tensors import dtype_named
from recurro.runtime.weights import WeightStore, array_digest

_COLLECTIONS = {"tuple": tuple, "list": list, "frozenset": frozenset}


class Packer:
    """Writes records into one file, which holds equal arrays once.

    An array of more than `most_bytes` is only named by its digest, and is left in `apart` for the caller.
    """

    def __init__(self, writer: SectionWriter, most_bytes: float = math.inf) -> None:
        self.apart: dict[str, Array] = {}
        self._writer, self._most_bytes = writer, most_bytes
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
            digest = array_digest(value)
            if value.nbytes > self._most_bytes:
                self.apart[digest] = value
            elif digest not in self._sections:
                self._sections[digest] = self._writer.add(value)
            return ["array", self._sections.get(digest), value.dtype.name, digest, *value.shape]
        if isinstance(value, dict):
            return ["dict", *map(self._plain, value.items())]
        if kind in _COLLECTIONS.values():
            return [kind.__name__, *map(self._plain, sorted(value) if kind is frozenset else value)]
        parts = value if isinstance(value, tuple) else (getattr(value, x.name) for x in fields(value))
        return [_name_of(kind), *map(self._plain, parts)]


class Unpacker:
    """Reads records. Their arrays go through the store, so one that it has already is not read again.

    Given the digest of an array that was left apart, `apart` gives its bytes.
    """

    def __init__(self, weights: WeightStore, apart: Callable[[str], memoryview] | None = None) -> None:
        self._weights, self._apart = weights, apart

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
            return self._weights.obtain(parts[2], lambda: self._array(container, *parts))
        module, _, name = kind.partition(":")
        return getattr(importlib.import_module(f"recurro.{module}"), name)(*parts)

    def _array(
        self, container: Container, section: int | None, dtype: str, digest: str, *shape: int
    ) -> Array:
        if section is not None:
            return container.array(section, dtype_named(dtype), shape)
        assert self._apart is not None
        return np.frombuffer(self._apart(digest), dtype_named(dtype)).reshape(shape)


def _name_of(kind: type) -> str:
    return f"{kind.__module__.removeprefix('recurro.')}:{kind.__name__}"
