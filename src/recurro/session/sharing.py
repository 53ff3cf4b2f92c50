"""Gives sessions of the same file one model, since servers open a session for each caller."""

import functools
import hashlib
import time
import weakref
from collections import deque
from dataclasses import dataclass, field, replace
from pathlib import Path

from recurro.api.core import ModelCore
from recurro.api.model import Model
from recurro.api.opening import compile_import
from recurro.compiler.export.importing import CachedImport
from recurro.compiler.options import Options
from recurro.compiler.store.code_store import CodeStore
from recurro.errors import InputError
from recurro.frontends.model_file import Summary
from recurro.plan.cache import digest_of
from recurro.runtime.locks import CompileLock

#: This many models outlive their last session, for programs whose sessions do not overlap.
KEPT_MODELS = 4
#: A file's times move in ticks, so they show a later change only once they are this old, in nanoseconds.
_FINE_TICK, _COARSE_TICK = 5 * 10**7, 2 * 10**9


@dataclass(frozen=True, eq=False)
class Shared:
    """A model, with what its sessions need to know of its file."""

    model: Model
    summary: Summary
    #: Its name in the disk cache, if it has one.
    identity: str | None
    #: The digest of each file of the model's external data.
    external: dict[Path, str]
    #: The model's bytes, if they were asked for.
    contents: bytes | None
    #: What ONNX Runtime has said of its inputs and outputs, by the options that it was given.
    ports: dict[str, bytes] = field(default_factory=dict)
    _loose: list[ModelCore] = field(default_factory=list)

    @property
    def with_any_ranks(self) -> ModelCore:
        """The same model, but each input that it declares as a scalar may have any shape."""
        # Python 3.11's cached_property holds a lock, which a forked child could inherit.
        if not self._loose:
            source, options = self.model.core.source, self.model.core.options
            inputs = tuple(replace(x, shape=None) if x.shape == () else x for x in source.inputs)
            identity = self.identity and digest_of(self.identity, "any ranks")
            self._loose.append(
                ModelCore(replace(source, inputs=inputs), options, CodeStore(options, identity))
            )
        return self._loose[0]


_models: weakref.WeakValueDictionary[tuple[object, ...], Shared] = weakref.WeakValueDictionary()
_recent: deque[Shared] = deque(maxlen=KEPT_MODELS)
_recent_lock = CompileLock()


def shared_model(model: Path | bytes, options: Options, *, with_contents: bool) -> Shared:
    """Finds or compiles the model of a file. It is shared for as long as the caller holds the result."""
    digest: str | None
    if isinstance(model, bytes):
        folder, digest = None, hashlib.sha256(model).hexdigest()
    elif isinstance(model, Path):
        folder, digest = model.absolute().parent, _digest(model)
    else:
        raise InputError(f"expected a path or the bytes of a model, got {type(model).__name__}")
    choices = (folder, options.device, options.threads, options.spinning, options.fallback, with_contents)
    with CompileLock((digest, *choices)):
        shared = _models.get((digest, *choices))
        if shared is None or any(_digest(path) != known for path, known in shared.external.items()):
            importing = CachedImport(model)
            compiled = compile_import(importing, options)
            assert importing.summary is not None
            external = {folder / name: known for name, known in importing.data_digests.items() if folder}
            contents = bytes(importing.contents) if with_contents else None
            shared = Shared(compiled, importing.summary, importing.identity, external, contents)
            _models[importing.digest or digest, *choices] = shared
    with _recent_lock:
        if shared in _recent:
            _recent.remove(shared)
        _recent.append(shared)
    return shared


def _digest(path: Path) -> str | None:
    """The SHA-256 of a file, or None if it cannot be read, in which case compiling says why."""
    try:
        status = path.stat()
        changed = max(status.st_ctime_ns, status.st_mtime_ns)
        is_settled = time.time_ns() - changed > (_FINE_TICK if changed % 10**9 else _COARSE_TICK)
        stamp = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        return (_remembered_digest if is_settled else _read_digest)(path, stamp) if path.is_file() else None
    except (OSError, ValueError):
        return None


def _read_digest(path: Path, stamp: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


_remembered_digest = functools.lru_cache(maxsize=256)(_read_digest)
