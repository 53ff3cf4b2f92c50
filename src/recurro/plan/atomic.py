"""Writes a file so that a reader finds the old one or the whole new one, and never a part.

On Linux the draft has no name until it is whole, so a writer that is killed leaves nothing. Some file systems
cannot do that. So a writer also locks its draft, and removes from the folder the drafts that nobody locks.
"""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from recurro.runtime.os import lock_file, name_file, open_itself, open_nameless

_DRAFT_NAME = re.compile(r"\.[0-9a-f]{16}\.part")


@contextlib.contextmanager
def replacing(path: Path, *, cached: bool = False) -> Iterator[BinaryIO]:
    """Gives a new file, which takes the place of `path` if the block ends well, with its permissions.

    A `cached` file is its user's alone, follows no link, and need not survive a loss of power. The cache
    removes its own abandoned drafts, once for many files.
    """
    target = path if cached else Path(os.path.realpath(path))
    if not cached and target.exists() and not target.is_file():
        raise FileExistsError(errno.EEXIST, "it is not a regular file", str(path))
    if not cached:
        remove_abandoned_drafts(target.parent)
    draft, mode = target.with_name(f".{os.urandom(8).hex()}.part"), 0o600 if cached else 0o666
    try:
        nameless = open_nameless(target.parent, mode)
        with _open_named(draft, mode) if nameless is None else _locked(nameless) as file:
            if not cached and target.exists():
                os.fchmod(file.fileno(), target.stat().st_mode & 0o777)
            yield file
            file.flush()
            if not cached:
                os.fsync(file.fileno())
            if nameless is not None:
                name_file(file, draft)
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _open_named(draft: Path, mode: int) -> BinaryIO:
    """Until a draft is locked, another writer may take it for an abandoned one. It is then made again."""
    while True:
        file = _locked(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
        if draft.exists():
            return file
        file.close()


def _locked(descriptor: int) -> BinaryIO:
    file = os.fdopen(descriptor, "wb")
    with contextlib.suppress(OSError):  # Where there are no locks, no writer removes a draft either.
        lock_file(file)
    return file


def remove_abandoned_drafts(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for name in filter(_DRAFT_NAME.fullmatch, os.listdir(folder)):  # noqa: PTH208 - Path is slower
            draft = folder / name
            with contextlib.suppress(OSError), open(draft, "rb", opener=open_itself) as file:
                lock_file(file, probe=True)
                draft.unlink()
