"""Everything that differs between operating systems: memory, processors, files and `fork`.

Only POSIX systems are supported. Where one of them lacks something that Linux has, the function says what
happens instead. Memory is mapped through the C library, since Python's `mmap` cannot protect pages and holds
its file open.
"""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from recurro.ir.dtype import Array

if os.name != "posix":
    raise ImportError("recurro loads its code through POSIX calls, which Windows lacks: use WSL 2")

#: The system and its kind of processor, such as "linux-x86_64".
PLATFORM = f"{sys.platform}-{os.uname().machine}"
HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")
register_at_fork, user_id = os.register_at_fork, os.getuid
_DESCRIPTORS = Path("/proc/self/fd")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mprotect.argtypes = _libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
#: The address of C's `time`, for a driver that wants a callback which is not Python's.
TIME_FUNCTION = ctypes.cast(_libc.time, ctypes.c_void_p).value


def map_file(descriptor: int, size: int) -> memoryview:
    """Maps a file as a read-only view, which stays valid after the descriptor is closed."""
    pages = _map(size, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor) if size else b""
    return memoryview(pages).cast("B").toreadonly()


def is_mapped(array: Array) -> bool:
    """Whether an array lies in a view from `map_file`."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return getattr(owner, "is_of_a_file", False)


def drop_pages(array: Array) -> None:
    """Frees the memory under an array, if that `is_mapped`. It is read again on use."""
    if is_mapped(array):
        start, end = np.lib.array_utils.byte_bounds(array)
        _libc.madvise(start - start % mmap.PAGESIZE, end - start + start % mmap.PAGESIZE, mmap.MADV_DONTNEED)


def new_pages(size: int) -> ctypes.Array[ctypes.c_char]:
    """Maps zeroed, writable memory, which is unmapped when the result is freed."""
    return _map(size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)


def make_executable(pages: ctypes.Array[ctypes.c_char]) -> None:
    """Lets the pages run as code. They can then no longer be written."""
    _checked(_libc.mprotect(pages, len(pages), mmap.PROT_READ | mmap.PROT_EXEC))


def prefer_huge_pages(address: int, size: int) -> None:
    """Asks for huge pages, so that fresh memory fills with fewer faults. A system may lack or refuse them."""
    if HAS_HUGE_PAGES:
        skipped = -address % mmap.PAGESIZE
        _libc.madvise(address + skipped, size - skipped, mmap.MADV_HUGEPAGE)


def trim_heap() -> None:
    """Gives freed memory back to the system. Only glibc needs to be asked, and has the function."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def available_threads() -> int:
    """The processors that this process may run on, or its control group's quota if that is less."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *cpu_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))]))


def cpu_quotas(root: Path, membership: Path) -> list[int]:
    """The whole processors' worth of time allowed by the process's control group and by each one above it."""
    limits = []
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            if not controllers:
                limits.append(_read(root / folder / "cpu.max").split())
            elif "cpu" in controllers.split(","):
                limits.append([_read(root / "cpu" / folder / f"cpu.cfs_{x}_us") for x in ("quota", "period")])
    return [int(limit[0]) // int(limit[1]) for limit in limits if limit and limit[0].isdigit()]


@functools.cache
def cpu_description() -> Mapping[str, str]:
    """The fields that Linux lists for the first processor. Other systems give none."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as file:
        lines = (line.partition(":") for line in itertools.takewhile(str.strip, file))
        return {key.strip(): value.strip() for key, _, value in lines}
    return {}


def ask_for_matrix_registers() -> bool:
    """Asks that all threads of the process, and of its forks, may use AMX. Gives whether they may.

    Linux can grant that from 5.16 on. It refuses if some thread's signal stack could not hold the registers.
    """
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    call = map(ctypes.c_long, (arch_prctl, request_permission, tile_data))
    return PLATFORM == "linux-x86_64" and _libc.syscall(*call) == 0


def cache_sizes() -> dict[int, int]:
    """The bytes of the first processor's data caches, by level. Only Linux publishes them."""
    return {
        int(_read(size.with_name("level"))): int(_read(size).removesuffix("K")) << 10
        for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        if _read(size.with_name("type")) in ("Data", "Unified")
    }


def is_private(status: os.stat_result) -> bool:
    """Whether a file belongs to this user, and nobody else may write it."""
    return status.st_uid == user_id() and not status.st_mode & 0o022


def open_nameless(folder: Path, mode: int) -> int | None:
    """Opens a new file that has no name, and so ends with its last use, or gives None where none can be made.

    Only Linux has such files, and not on every file system. `name_file` needs /proc for them.
    """
    if hasattr(os, "O_TMPFILE") and _DESCRIPTORS.is_dir():
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_RDWR | os.O_TMPFILE, mode)
    return None


def name_file(file: BinaryIO, path: Path) -> None:
    """Gives a name to a file that `open_nameless` made."""
    # Python follows the link only if it is given a `dir_fd`, which an absolute path ignores.
    os.link(_DESCRIPTORS / str(file.fileno()), path, src_dir_fd=file.fileno())


def open_itself(path: str, flags: int) -> int:
    """An opener for `open`, which follows no link and does not wait for a pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def lock_file(file: BinaryIO, *, probe: bool = False) -> None:
    """Locks a file until it is closed. A `probe` takes a shared lock, or raises an OSError at once."""
    import fcntl

    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB if probe else fcntl.LOCK_EX)


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def _map(size: int, protection: int, flags: int, descriptor: int) -> ctypes.Array[ctypes.c_char]:
    address = _checked(_libc.mmap(None, size, protection, flags, descriptor, 0))
    pages = (ctypes.c_char * size).from_address(address)
    vars(pages)["is_of_a_file"] = descriptor >= 0
    weakref.finalize(pages, _libc.munmap, address, size).atexit = False
    return pages


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
