"""The store that holds one copy of each of a model's packed weights, for all its variants."""

import functools
import hashlib
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from recurro.ir.dtype import Array

#: Makes a flat array of a size and a dtype.
Allocator: TypeAlias = Callable[[int, np.dtype[Any]], Array]

_ALIGNMENT = 64
#: The digests of read-only arrays, by their places in memory, each with a watch on that memory's owner.
_DIGESTS: dict[tuple[object, ...], tuple[str, object]] = {}


class _Listener(threading.local):
    #: It is given each array that the thread packs.
    on_packed: Callable[[Array], None] | None = None


class WeightStore:
    """Finds arrays by the digests of their contents, for as long as some variant uses them.

    Compiled, cached and saved variants all go through it, so equal weights are one array wherever they came
    from. `layouts` has the digest that each way of packing a large weight has given.
    """

    def __init__(self) -> None:
        self.layouts: dict[str, str] = {}
        self.listener = _Listener()
        self._arrays: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()

    def keep(self, contents: Array) -> Array:
        """The shared array that equals `contents`. It is read-only, and starts at a multiple of 64 bytes."""
        return self.obtain(array_digest(contents), lambda: aligned_copy(contents))

    def packed(self, layout: str | None, pack: Callable[[Allocator], Array | None]) -> Array | None:
        """Keeps what `pack` gives, which is an array that it got from the function that it is given.

        If a `layout` names that and the store has it, `pack` is not called.
        """
        kept = self._arrays.get(self.layouts.get(layout or "", ""))
        if kept is None and (contents := pack(_aligned_zeros)) is not None:
            kept = self.obtain(array_digest(contents), lambda: _read_only(contents, contents.dtype))
            if layout:
                self.layouts[layout] = array_digest(kept)
            if self.listener.on_packed:
                self.listener.on_packed(kept)
        return kept

    def obtain(self, digest: str, read: Callable[[], Array]) -> Array:
        """The array with this digest. If the store lacks it, `read` gives it, read-only and aligned."""
        if (kept := self._arrays.get(digest)) is None:
            kept = self._arrays.setdefault(digest, read())
            _remember(kept, digest)
        return kept


def array_digest(array: Array) -> str:
    """Names an array's dtype, shape and elements. Read-only memory is hashed only once."""
    if known := _DIGESTS.get(_place(array)):
        return known[0]
    digest = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    digest.update(flat_bytes(array).data)
    _remember(array, digest.hexdigest())
    return digest.hexdigest()


def flat_bytes(array: Array) -> Array:
    """An array's bytes in row-major order. They are copied only if they do not lie so."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def aligned_bytes(size: int, new: Allocator = np.empty) -> Array:
    """New memory that starts at a multiple of 64 bytes."""
    room = new(size + _ALIGNMENT, np.dtype(np.uint8))
    return room[-room.ctypes.data % _ALIGNMENT :][:size]


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A new array that starts at a multiple of 64 bytes."""
    return aligned_bytes(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


def aligned_copy(array: Array) -> Array:
    """A read-only copy that starts at a multiple of 64 bytes."""
    copy = aligned_bytes(array.nbytes)
    copy[:] = flat_bytes(array)
    return _read_only(copy, array.dtype).reshape(array.shape)


def _aligned_zeros(size: int, dtype: np.dtype[Any]) -> Array:
    return aligned_bytes(size * dtype.itemsize, np.zeros).view(dtype)


def _read_only(array: Array, dtype: np.dtype[Any]) -> Array:
    return np.frombuffer(flat_bytes(array).data.toreadonly(), dtype)


def _remember(array: Array, digest: str) -> None:
    owner, place = array.base if isinstance(array.base, np.ndarray) else array, _place(array)
    if not owner.flags.writeable:
        _DIGESTS[place] = digest, weakref.ref(owner, functools.partial(_DIGESTS.pop, place))


def _place(array: Array) -> tuple[object, ...]:
    return array.ctypes.data, array.dtype, array.shape, array.strides
