"""Names the build of recurro that is running, and those of its tools, by the contents of their files.

Modules are imported late, so a process whose files change under it may run a mixture of two builds. Such a
process, and one that cannot read its own code, gets a name which nothing else has.
"""

import contextlib
import functools
import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_PACKAGE = str(Path(__file__).absolute().parents[1])
#: The zip file that the package lies in, if it does.
_ARCHIVE: str | None = getattr(__spec__.loader, "archive", None)
_CODE_SUFFIXES = (".py", ".pyc", ".cuh")
#: The packages that have a say in what code a model becomes, each with the module that holds its version.
_TOOLS = {"llvmlite": "_version", "ml_dtypes": "__init__", "numpy": "version", "onnx": "version"}
_DISTRIBUTIONS = (*(f"{name}-" for name in _TOOLS), "nvidia_cuda_")


def release() -> str:
    """Names recurro's build. It differs between any two code generators, whatever their version numbers."""
    digest = _own_digest()
    return digest if digest and _are_unchanged(len(sys.modules))[0] else _unique()


def tools() -> str:
    """Names the builds of recurro's tools without importing them, which is slow."""
    digest = _tools_digest()
    return digest if _are_unchanged(len(sys.modules))[1] else _unique()


def look_again() -> None:
    """Call it before naming anything that is saved, since compiling also reads files that are no modules."""
    _are_unchanged.cache_clear()


@functools.lru_cache(maxsize=1)
def _are_unchanged(modules: int) -> tuple[bool, bool]:
    """For recurro's files and its tools'. A change cannot matter until the number of `modules` has grown."""
    return _stamps(_OWN_FILES) == _OWN_STAMPS, _tool_stamps() == _TOOL_STAMPS


@functools.cache
def _own_digest() -> str | None:
    digest, has_code = hashlib.sha256(), False
    with contextlib.suppress(OSError):
        for name, contents in _in_archive(_ARCHIVE) if _ARCHIVE else _in_folder():
            digest.update(os.fsencode(f"{name} {len(contents)}\n") + contents)
            has_code = has_code or name.startswith("/__init__.")
        return digest.hexdigest()[:32] if has_code else None
    return None


def _in_folder() -> Iterator[tuple[str, bytes]]:
    """Every start reads them all, so it does without file objects, which would take half as long again."""
    for file, (_, size, _) in zip(_OWN_FILES, _OWN_STAMPS, strict=False):
        descriptor = os.open(file, os.O_RDONLY)
        try:
            yield file.removeprefix(_PACKAGE), os.read(descriptor, size)
        finally:
            os.close(descriptor)


def _in_archive(path: str) -> Iterator[tuple[str, bytes]]:
    """Gives what the same files in a folder would, so that a plan serves both kinds of install."""
    import zipfile

    inner = os.path.relpath(_PACKAGE, path)
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        for name in sorted(archive.namelist()):
            if name.startswith(f"{inner}/") and name.endswith(_CODE_SUFFIXES) and "/__pycache__/" not in name:
                yield name.removeprefix(inner), archive.read(name)


def _code_files(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for entry in os.scandir(folder):
            if entry.name.endswith(_CODE_SUFFIXES) and entry.is_file():
                yield entry.path
            elif entry.is_dir() and entry.name != "__pycache__":
                yield from _code_files(entry.path)


@functools.cache
def _tools_digest() -> str:
    """The versions are those that the installer recorded, and those in the packages themselves."""
    recorded = {name for folder in sys.path for name in _distributions(folder)}
    digest = hashlib.sha256(ascii(sorted(recorded)).encode())
    for spec in _version_modules():
        loader: Any = spec.loader
        with contextlib.suppress(OSError):
            digest.update(loader.get_data(spec.origin))
    return digest.hexdigest()


def _distributions(folder: str) -> list[str]:
    try:
        names = os.listdir(folder or ".")  # noqa: PTH208
    except OSError:
        return []
    return [name for name in names if name.startswith(_DISTRIBUTIONS) and name.endswith("-info")]


def _version_modules() -> Iterator[ModuleSpec]:
    for name, module in _TOOLS.items():
        package = PathFinder.find_spec(name)
        if package and package.origin:
            yield PathFinder.find_spec(f"{name}.{module}", package.submodule_search_locations) or package


def _tool_stamps() -> list[tuple[int, int, int]]:
    return _stamps(getattr(spec.loader, "archive", str(spec.origin)) for spec in _version_modules())


def _stamps(files: Iterable[str]) -> list[tuple[int, int, int]]:
    """Tells files from all that may take their place: no installer can choose a file's ctime."""
    try:
        return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in map(os.stat, files)]
    except OSError:
        return [(-1, 0, time.monotonic_ns())]  # It equals no other list.


def _unique() -> str:
    return os.urandom(16).hex()


_OWN_FILES = [_ARCHIVE] if _ARCHIVE else sorted(_code_files(_PACKAGE))
_OWN_STAMPS, _TOOL_STAMPS = _stamps(_OWN_FILES), _tool_stamps()
