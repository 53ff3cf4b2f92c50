"""Gives sessions of the same file one model, since servers open a session for each caller."""

import functools
import hashlib
import time
import weakref
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from recurro.api.model import Model
from recurro.api.opening import compile_import
from recurro.compiler.importing import CachedImport
from recurro.compiler.options import Options
from recurro.errors import InputError
from recurro.runtime.locks import CompileLock

#: This many models outlive their last session, for programs whose sessions do not overlap.
KEPT_MODELS = 4
#: A file's times move in ticks, so they show a later change only once they are this old, in nanoseconds.
_FINE_TICK, _COARSE_TICK = 5 * 10**7, 2 * 10**9


@dataclass(frozen=True, eq=False)
class Shared:
    """`external` has the digest of each file of the model's external data."""

    model: Model
    external: dict[Path, str | None]


_models: weakref.WeakValueDictionary[tuple[object, ...], Shared] = weakref.WeakValueDictionary()
_recent: deque[Shared] = deque(maxlen=KEPT_MODELS)
_lock = CompileLock()


def shared_model(model: Path | bytes, options: Options) -> Shared:
    """It is shared for as long as the caller holds the result."""
    digest: str | None
    if isinstance(model, bytes):
        folder, digest = None, hashlib.sha256(model).hexdigest()
    elif isinstance(model, Path):
        folder, digest = model.absolute().parent, _digest(model)
    else:
        raise InputError(f"expected a path or the bytes of a model, got {type(model).__name__}")
    choices = (folder, options.device, options.threads, options.spinning, options.fallback)
    with _lock:
        shared = _models.get((digest, *choices))
        if shared is None or any(_digest(path) != known for path, known in shared.external.items()):
            importing = CachedImport(model)
            compiled = compile_import(importing, options)
            paths = [folder / location for location in importing.locations or ()] if folder else []
            shared = Shared(compiled, {path: _digest(path) for path in paths})
            _models[importing.digest, *choices] = shared
        if shared in _recent:
            _recent.remove(shared)
        _recent.append(shared)
    return shared


def _digest(path: Path) -> str | None:
    """None if it cannot be read. Compiling says why."""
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
