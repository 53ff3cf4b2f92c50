"""Keeps records in the disk cache, with each of their large arrays in a file of its own.

That file is named by the array's digest, so all the variants that pack a weight alike refer to one copy.
It is an entry like any other, and is evicted like one. A record whose array has gone is a miss.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from recurro.errors import PlanError
from recurro.ir.dtype import Array
from recurro.plan.cache import MAX_BYTES, DiskCache
from recurro.plan.container import SectionWriter
from recurro.plan.disposable import Packer, Unpacker
from recurro.runtime.uninterrupted import Background
from recurro.runtime.weights import WeightStore, array_digest, flat_bytes

#: An array up to this size lies in its record's own file.
MAX_INLINE_BYTES = 32 << 10

T = TypeVar("T")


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

    def put(self, key: str, build: Callable[[], T], record_of: Callable[[T], Any]) -> T:
        """Gives what `build` gives, and keeps its record. The weights that it packs are written meanwhile."""
        cache, listener, sizes = DiskCache(), self._weights.listener, list[int]()

        def write_early(array: Array) -> None:
            sizes.append(array.nbytes)
            if array.nbytes > MAX_INLINE_BYTES and sum(sizes) <= MAX_BYTES // 2:
                writing.add(functools.partial(self._write, cache, array_digest(array), array))

        def pack(writer: SectionWriter) -> bytes:
            root = (packer := Packer(writer, MAX_INLINE_BYTES)).pack(record)
            if sum(array.nbytes for array in packer.apart.values()) <= MAX_BYTES // 2:
                for digest, array in packer.apart.items():
                    self._write(cache, digest, array)
            return root

        with Background[None]() as writing:
            outer = listener.on_packed
            try:
                listener.on_packed = write_early
                record = record_of(built := build())
            finally:
                listener.on_packed = outer
            writing.results()
        cache.put(key, pack)
        return built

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
