"""Maps memory through the C library, since Python's `mmap` cannot protect pages and holds its file open."""

import ctypes
import mmap
import os
import weakref

import numpy as np

from recurro.ir.dtype import Array

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.mprotect.argtypes = _libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def map_file(descriptor: int, size: int) -> memoryview:
    """A read-only view, which outlives the descriptor."""
    pages = _map(size, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor) if size else b""
    return memoryview(pages).cast("B").toreadonly()


def drop_pages(array: Array) -> None:
    """Frees the memory under an array, if that lies in a view from `map_file`. It is read again on use."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if getattr(owner, "is_of_a_file", False):
        start, end = np.lib.array_utils.byte_bounds(array)
        _libc.madvise(start - start % mmap.PAGESIZE, end - start + start % mmap.PAGESIZE, mmap.MADV_DONTNEED)


def new_pages(size: int) -> ctypes.Array[ctypes.c_char]:
    return _map(size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)


def make_executable(pages: ctypes.Array[ctypes.c_char]) -> None:
    """They can no longer be written."""
    _checked(_libc.mprotect(pages, len(pages), mmap.PROT_READ | mmap.PROT_EXEC))


def prefer_huge_pages(address: int, size: int) -> None:
    """Fresh memory then fills with far fewer faults. It is only advice, which a system may lack or refuse."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        _libc.madvise(address + skipped, size - skipped, mmap.MADV_HUGEPAGE)


def trim_heap() -> None:
    """Gives freed memory back to the system. Only glibc needs to be asked, and has the function."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(ctypes.c_size_t(0))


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
