"""The disk cache. Whatever goes wrong with it is a miss, so it may be deleted, damaged, read-only or full."""

import contextlib
import hashlib
import io
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from recurro.errors import PlanError
from recurro.plan.atomic import remove_abandoned_drafts
from recurro.plan.container import Container, Kind, SectionWriter, open_regular, read_open_file
from recurro.plan.release import look_again, release, tools
from recurro.runtime.os import is_private, open_nameless, user_id

#: Past either limit, the entries that were used longest ago are removed.
MAX_BYTES = 4 << 30
MAX_ENTRIES = 4096
_OWN_NAME = re.compile(r"[0-9a-f]{64}")


def digest_of(*parts: object) -> str:
    """Each part's `repr` has to say all that matters of it."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class DiskCache:
    """Files by key. Only this user, with this release and these versions of its tools, finds them."""

    def __init__(self) -> None:
        self.folder = _folder()
        self._build = release(), tools()

    @property
    def is_writable(self) -> bool:
        """Makes the folder, if there is none."""
        return _is_writable(self.folder)

    def get(self, key: str) -> Container | None:
        name = self._name(key)
        with contextlib.suppress(OSError, PlanError), open_regular(self.folder / name) as file:
            if is_private(os.fstat(file.fileno())):
                entry = read_open_file(file, Kind.CACHE_ENTRY)
                if entry.section(0) == name.encode():
                    with contextlib.suppress(OSError):
                        os.utime(file.fileno())
                    return entry
        return None

    def touch(self, key: str) -> bool:
        """Marks an entry as just used without reading it, and says whether it is there."""
        with contextlib.suppress(OSError):
            os.utime(self.folder / self._name(key), follow_symlinks=False)
            return True
        return False

    def put(
        self, key: str, pack: Callable[[SectionWriter], bytes | memoryview], is_last: bool = True
    ) -> None:
        """`pack` adds the entry's sections, and gives its root.

        Only the entry that `is_last` of a batch looks through the folder, and at recurro's own files. The
        others must hold nothing that depends on the release.
        """
        name, writer = self._name(key), SectionWriter(Kind.CACHE_ENTRY)
        writer.add(name.encode())
        with contextlib.suppress(OSError):
            if self.is_writable:
                root = pack(writer)
                size = writer.size(root)
                if is_last:
                    look_again()
                if size > MAX_BYTES // 2 or (is_last and (release(), tools()) != self._build):
                    return
                if is_last:
                    self._make_room(size)
                writer.save(self.folder / name, root, cached=True)

    def _name(self, key: str) -> str:
        return digest_of(*self._build, key)

    def _make_room(self, size: int) -> None:
        remove_abandoned_drafts(self.folder)
        for count, (_, own, name) in enumerate(sorted(self._entries(), reverse=True), 2):
            size += own
            if size > MAX_BYTES or count > MAX_ENTRIES:
                (self.folder / name).unlink(missing_ok=True)

    def _entries(self) -> Iterator[tuple[int, int, str]]:
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):
                if _OWN_NAME.fullmatch(entry.name) and entry.is_file():
                    yield entry.stat().st_mtime_ns, entry.stat().st_size, entry.name


def has_a_name(file: str | os.PathLike[str] | int) -> bool:
    """Whether a file may be cached. A path such as /proc/self/fd/3 can lead to a model in memory."""
    try:
        return os.stat(file).st_nlink > 0  # noqa: PTH116 - It may be a descriptor.
    except OSError:
        return False


def nameless_file() -> io.BufferedRandom:
    """A new file in the cache's folder, which nobody else can find and which ends with its last use."""
    if not _is_writable(folder := _folder()) or (descriptor := open_nameless(folder, 0o600)) is None:
        raise PermissionError("the cache takes no file")
    return os.fdopen(descriptor, "r+b")


def nameless_copy(file: io.BufferedReader, size: int) -> io.BufferedRandom:
    """A `nameless_file` with the first `size` bytes of another, which never enter this process's memory."""
    with contextlib.ExitStack() as closing:
        copy, done = closing.enter_context(nameless_file()), 0
        while done < size and (count := os.sendfile(copy.fileno(), file.fileno(), done, size - done)):
            done += count
        closing.pop_all()
        return copy


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        return is_private(folder.lstat()) and os.access(folder, os.W_OK)
    return False


def _folder() -> Path:
    return _root() / f"user-{user_id()}"


def _root() -> Path:
    if chosen := os.environ.get("RECURRO_CACHE"):
        return Path(chosen).absolute()
    import platformdirs

    return platformdirs.user_cache_path("recurro")
