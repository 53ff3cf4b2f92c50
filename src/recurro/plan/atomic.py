"""Writes a file so that a reader finds the old one or the whole new one, and never a part."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, *, cached: bool = False) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` if the block ends well. It keeps the old one's
    permissions, and maps of the old one stay valid.

    A `cached` file is its user's alone, follows no link, and need not survive a loss of power.
    """
    target = path if cached else Path(os.path.realpath(path))
    if not cached and target.exists() and not target.is_file():
        raise FileExistsError(errno.EEXIST, "it is not a regular file", str(path))
    draft = target.with_name(f".{os.urandom(8).hex()}.part")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if cached else 0o666)
    try:
        with os.fdopen(descriptor, "wb") as file:
            if not cached and target.exists():
                os.fchmod(descriptor, target.stat().st_mode & 0o777)
            yield file
            file.flush()
            if not cached:
                os.fsync(descriptor)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
