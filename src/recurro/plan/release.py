"""Names the build of recurro that is running, by the contents of its files."""

import functools
import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_IMPORTED_AT = time.time_ns()
#: The distributions that have a say in what code a model becomes.
_TOOLS = ("llvmlite-", "ml_dtypes-", "numpy-", "nvidia_cuda_", "onnx-")


def release() -> str:
    """It differs between any two code generators, whatever their version numbers.

    Modules are imported late, so once a file has changed under this process, it may be running a mixture of
    two releases. That gets a name which nothing else has.
    """
    digest, files = _contents()
    return os.urandom(16).hex() if changed_since(files, _IMPORTED_AT) else digest


@functools.cache
def tools() -> tuple[str, ...]:
    """Their names and versions, read from their folders, since importing them is slow."""
    folders = (Path(entry) for entry in sys.path)
    names = (name for folder in folders for name in _listed(folder))
    return tuple(sorted({name for name in names if name.startswith(_TOOLS) and name.endswith("-info")}))


def changed_since(files: Iterable[str | Path], start: int) -> bool:
    try:
        changes = [os.stat(file).st_ctime_ns for file in files]  # noqa: PTH116 - Path takes twice as long
    except OSError:
        return True
    now = time.time_ns()
    return any(start <= change <= now for change in changes)


@functools.cache
def _contents() -> tuple[str, list[str]]:
    digest, files = hashlib.sha256(), sorted(_sources(str(_PACKAGE)))
    for file in files:
        with open(file, "rb", buffering=0) as opened:  # noqa: PTH123
            contents = opened.readall()
        digest.update(f"{file.removeprefix(str(_PACKAGE))} {len(contents)}\n".encode() + contents)
    return digest.hexdigest()[:32], files


def _sources(folder: str) -> Iterator[str]:
    for entry in os.scandir(folder):
        if entry.name.endswith((".py", ".cuh")) and entry.is_file():
            yield entry.path
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _sources(entry.path)


def _listed(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208
    except OSError:
        return []
