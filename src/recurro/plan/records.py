"""Keeps records in the disk cache, with each of their large arrays in a file of its own.

That file is named by the array's digest, so all the variants that pack a weight alike refer to one copy.
It is an entry like any other, and is evicted like one. A record whose array has gone is a miss.
"""

import contextlib
import functools
from typing import Any

from recurro.errors import PlanError
from recurro.ir.dtype import Array
from recurro.plan.cache import MAX_BYTES, DiskCache
from recurro.plan.container import SectionWriter
from recurro.plan.disposable import Packer, Unpacker
from recurro.runtime.weights import WeightStore, flat_bytes

#: An array up to this size lies in its record's own file.
MAX_INLINE_BYTES = 32 << 10


class RecordCache:
    """The disk cache as one model uses it. The arrays that it reads are shared through `weights`."""

    def __init__(self, weights: WeightStore) -> None:
        self._weights = weights
        #: The digests of the arrays whose files it has checked or written.
        self._sound: set[str] = set()

    def get(self, key: str) -> Any:
        """The record that was put under `key`, or None."""
        cache = DiskCache()
        with contextlib.suppress(PlanError):
            unpacker = Unpacker(self._weights, functools.partial(self._read, cache))
            return (entry := cache.get(key)) and unpacker.unpack(entry.root, entry)
        return None

    def put(self, key: str, record: Any) -> None:
        cache = DiskCache()

        def pack(writer: SectionWriter) -> bytes:
            root = (packer := Packer(writer, MAX_INLINE_BYTES)).pack(record)
            if sum(array.nbytes for array in packer.apart.values()) <= MAX_BYTES // 2:
                for digest, array in packer.apart.items():
                    self._write(cache, digest, array)
            return root

        cache.put(key, pack)

    def _read(self, cache: DiskCache, digest: str) -> memoryview:
        self._sound.discard(digest)
        if (file := cache.get(f"array {digest}")) is None:
            raise PlanError("an array is missing")
        self._sound.add(digest)
        return file.root

    def _write(self, cache: DiskCache, digest: str, array: Array) -> None:
        key = f"array {digest}"
        if not (cache.touch(key) if digest in self._sound else cache.get(key)):
            cache.put(key, lambda _: flat_bytes(array).data, is_last=False)
        self._sound.add(digest)
