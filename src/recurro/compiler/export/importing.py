"""Imports an ONNX model through the disk cache, so that a second start has no need of onnx."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from recurro.compiler.options import Options
from recurro.compiler.segments.runner import Runner
from recurro.compiler.store.lazy_source import once
from recurro.compiler.store.plans import Plan
from recurro.errors import ModelError, PlanError
from recurro.frontends.external_data import data_file, pinned
from recurro.frontends.model_file import MAX_BYTES, Summary, read_model_file
from recurro.ir.source import Source
from recurro.plan.cache import DiskCache, digest_of, has_a_name, nameless_copy
from recurro.plan.container import Container, SectionWriter, open_regular
from recurro.plan.disposable import Packer, Unpacker
from recurro.plan.spilling import drop_stored, spilled
from recurro.runtime.os import drop_pages, map_file
from recurro.runtime.uninterrupted import import_whole
from recurro.runtime.weights import WeightStore, aligned_copy

#: The plain weights of a model whose files are larger than this are kept neither in memory nor in the cache.
MAX_RESIDENT_BYTES = 16 << 20
#: A longer graph is imported again when it is needed, which is quicker than writing and reading it.
MAX_CACHED_NODES = 5_000


class CachedImport:
    """One import of a model that is given as a path, as bytes or as a ModelProto.

    The cache knows a file by its contents, never by its name or date. A model that comes from memory may have
    been decrypted there, so nothing of it is written to disk.
    """

    def __init__(self, model: Any) -> None:
        self._path = pinned(Path(model)) if isinstance(model, str | os.PathLike) else None
        #: The bytes of the file, which are mapped if it is large, or else the model as it was given.
        self.contents: Any = _contents_of(self._path) if self._path else model
        self._cache = DiskCache() if self._path and has_a_name(self._path) else None
        self.digest = hashlib.sha256(self.contents).hexdigest() if self._path else ""
        #: It is known once the model has been found or imported.
        self.summary: Summary | None = None
        if self._cache and (entry := self._cache.get(self.digest)):
            self.summary = Summary(*Unpacker(WeightStore()).unpack(entry.root, entry))
        #: The size of each file of its external data.
        self._sizes: dict[str, int] = {}
        #: The digest of each file of its external data, or "" for one that cannot be read or has changed.
        self.data_digests = self._data_digests()

    @property
    def identity(self) -> str | None:
        """Names the model and its external data in the cache. It is None for a model that stays out of it."""
        is_known = self._cache and self.summary and all(self.data_digests.values())
        return digest_of(self.digest, *self.data_digests.values()) if is_known else None

    @property
    def _is_large(self) -> bool:
        return self._cache is not None and len(self.contents) + sum(self._sizes.values()) > MAX_RESIDENT_BYTES

    def find(self, options: Options) -> Plan | None:
        """The plan that `keep` left. It holds no code, and its graph is read only when it is needed."""
        entry = self._cache.get(self._key(options)) if self._cache and self.identity else None
        if entry is None or (read := self._graph_reader()) is None:
            return None
        plan = Plan(entry, "the cached model")
        inputs = plan.declared.inputs
        plan.declared = plan.declared._replace(source=once(lambda: replace(read(), inputs=inputs)))
        return plan

    def source(self) -> Source:
        """Imports the model with onnx."""
        from recurro.frontends.onnx import import_model
        from recurro.frontends.onnx.files import (
            external_files,
            load,
            load_apart,
            load_external_data,
            summary_of,
        )

        is_bytes = isinstance(self.contents, bytes) or self._path is not None
        proto, data, apart = load_apart(self.contents) if is_bytes else (load(self.contents), b"", {})
        locations = external_files(proto, data) if self._path else ()
        self.summary = summary_of(proto, locations)
        if self._path and locations:
            before = self._data_digests()
            load_external_data(proto, self._path)
            unchanged = self._data_digests() == before
            self.data_digests = before if unchanged else dict.fromkeys(before, "")
        if not self._is_large:
            apart = {position: aligned_copy(array) for position, array in apart.items()}
        source = import_model(proto, apart)
        return spilled(source) if self._is_large else source

    def keep(self, asked: Options, options: Options, runner: Runner) -> None:
        """Caches the import. `asked` is what `find` will be given, and `options` is what came of that."""

        def pack(writer: SectionWriter) -> bytes:
            from recurro.compiler.export.saving import pack_plan

            return pack_plan(writer, runner.source, options, [runner], with_graph=False)

        def pack_graph(writer: SectionWriter) -> bytes:
            from recurro.plan.source import pack_cached_source

            return pack_cached_source(writer, runner.source)

        drop_stored(runner.source.graph)
        _drop(self.contents)
        if self._cache and self.identity:
            is_long = len(runner.source.graph.nodes) > MAX_CACHED_NODES and not self.data_digests
            if not (self._is_large or is_long):
                self._cache.put(self._graph_key, pack_graph)
            self._cache.put(self._key(asked), pack)
            self._cache.put(self.digest, lambda writer: Packer(writer).pack(tuple(self.summary or ())))

    def _graph_reader(self) -> Callable[[], Source] | None:
        """A function that gives the graph whatever happens to the model's files and to the cache meanwhile.

        The cache has no graph of a large model, since it would then hold the weights twice. That graph is
        imported again, from the private copy of the file. External data would have to be copied too.
        """
        assert self._cache is not None
        cache, key, contents = self._cache, self._graph_key, self.contents
        if self._is_large:
            _drop(contents)
            is_whole = isinstance(contents, memoryview) and not self.data_digests
            return functools.partial(_spilled_again, contents) if is_whole else None
        if self.data_digests:
            entry = cache.get(key)
            return None if entry is None else functools.partial(_cached_source, entry)
        return lambda: _cached_source(found) if (found := cache.get(key)) else _imported_again(contents)

    @property
    def _graph_key(self) -> str:
        return digest_of(self.identity, "graph")

    def _key(self, options: Options) -> str:
        return digest_of(self.identity, options.device, options.shapes, options.placement, options.fallback)

    def _data_digests(self) -> dict[str, str]:
        return {name: self._data_digest(name) for name in self.summary.locations} if self.summary else {}

    def _data_digest(self, location: str) -> str:
        assert self._path is not None
        with (
            suppress(OSError, ValueError, ModelError, PlanError),
            open_regular(data_file(self._path, location)) as file,
        ):
            self._sizes[location] = os.fstat(file.fileno()).st_size
            return hashlib.file_digest(file, "sha256").hexdigest()
        return ""


def _contents_of(path: Path) -> bytes | memoryview:
    """If a large file cannot be mapped it is read, and so is a file that may have to be refused."""
    with suppress(OSError, ValueError, PlanError), open_regular(path) as file:
        if MAX_RESIDENT_BYTES < (size := os.fstat(file.fileno()).st_size) <= MAX_BYTES and has_a_name(path):
            with nameless_copy(file, size) as copy:
                return map_file(copy.fileno(), os.fstat(copy.fileno()).st_size)
    return read_model_file(path)


def _drop(contents: object) -> None:
    if isinstance(contents, memoryview):
        drop_pages(np.asarray(contents))


def _cached_source(entry: Container) -> Source:
    from recurro.frontends.origin import OnnxOrigin
    from recurro.plan.source import unpack_cached_source

    return unpack_cached_source(entry, OnnxOrigin)


def _imported_again(contents: bytes) -> Source:
    import_whole("recurro.frontends.onnx")
    from recurro.frontends.onnx import import_model

    return import_model(contents)


def _spilled_again(contents: memoryview) -> Source:
    import_whole("recurro.frontends.onnx")
    from recurro.frontends.onnx import import_model
    from recurro.frontends.onnx.files import load_apart

    proto, _, apart = load_apart(contents)
    source = spilled(import_model(proto, apart))
    _drop(contents)
    return source
