"""Imports an ONNX model through the disk cache, so that a second start has no need of onnx."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from recurro.compiler.options import Options
from recurro.compiler.plans import Plan
from recurro.compiler.runner import Runner
from recurro.errors import PlanError
from recurro.frontends.model_file import read_model_file
from recurro.ir.source import Source
from recurro.plan.cache import DiskCache, digest_of
from recurro.plan.container import Writer, open_regular


class CachedImport:
    """`model` is a path, bytes or a ModelProto. The cache knows it by its contents, never by name or date.

    `digest` names the file's own contents, and `identity` names those and its external data's. Each is None
    if they are not known.
    """

    def __init__(self, model: Any) -> None:
        self._cache, self._model = DiskCache(), model
        self._folder = None
        if isinstance(model, str | os.PathLike):
            self._model, self._folder = read_model_file(Path(model)), Path(model).parent
        self.digest = self._own_digest()
        #: The files of its external data, once known.
        self.locations: Sequence[str] | None = None
        if self.digest and (entry := self._cache.get(self.digest)):
            self.locations = json.loads(bytes(entry.root))
        self.identity = self._identity()

    def find(self, options: Options) -> Plan | None:
        """The plan, with no code in it, that `keep` left."""
        entry = self._cache.get(self._key(options)) if self.identity else None
        return Plan(entry, "the cached model") if entry else None

    def source(self) -> Source:
        from recurro.frontends.onnx import import_model
        from recurro.frontends.onnx.files import external_files, load, load_external_data

        proto = load(self._model)
        may_have_any = not isinstance(self._model, bytes) or b"location" in self._model
        if self.digest:
            self.locations = external_files(proto) if may_have_any else []
        self.identity = self._identity()
        if self._folder is not None:
            load_external_data(proto, self._folder)
        if self.identity != self._identity():  # The data changed while it was being read.
            self.identity = None
        return import_model(proto)

    def keep(self, asked: Options, options: Options, runner: Runner) -> None:
        """`asked` is what `find` will be given, and `options` is what came of that."""

        def pack(writer: Writer) -> bytes:
            from recurro.compiler.saving import pack_plan

            return pack_plan(writer, runner.source, options, [runner])

        if self.digest and self.identity:
            self._cache.put(self._key(asked), pack)
            self._cache.put(self.digest, lambda _: json.dumps(self.locations).encode())

    def _key(self, options: Options) -> str:
        return digest_of(self.identity, options.device, options.shapes, options.placement, options.fallback)

    def _own_digest(self) -> str | None:
        if isinstance(self._model, bytes):
            return hashlib.sha256(self._model).hexdigest()
        from recurro.frontends.onnx.files import serialized

        data = serialized(self._model) if self._cache.is_writable else None
        return hashlib.sha256(data).hexdigest() if data else None

    def _identity(self) -> str | None:
        if self.locations is None or (self.locations and self._folder is None):
            return None
        with suppress(OSError, ValueError, PlanError):
            return digest_of(self.digest, *map(self._file_digest, self.locations))
        return None

    def _file_digest(self, location: str) -> str:
        """onnx follows no link and stays in the model's folder, so neither may a start from the cache."""
        assert self._folder is not None
        folder = self._folder.resolve()
        path = Path(os.path.normpath(folder / location))
        if path != path.resolve() or not path.is_relative_to(folder):
            raise ValueError(location)
        with open_regular(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
