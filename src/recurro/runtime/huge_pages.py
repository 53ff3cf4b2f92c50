"""Moves weights that about fill an L2 cache into memory that is physically contiguous.

Small pages fall on the cache's sets by chance, so some sets overflow long before the cache is full, and the
same model runs up to twice as fast in one process as in the next.
"""

import weakref
from collections.abc import Sequence

import numpy as np

from recurro.ir.dtype import Array
from recurro.runtime.alignment import aligned_offsets
from recurro.runtime.os import HAS_HUGE_PAGES, new_pages, prefer_huge_pages

_PAGE, _ALIGNMENT = 2 << 20, 64
#: Less fits any L2 however it lies, and more fits none.
_LEAST, _MOST = 384 << 10, 4 << 20


class HugePages:
    """The variants of a model share the copies."""

    def __init__(self) -> None:
        self._copies: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def placed(self, weights: Sequence[Array]) -> list[Array]:
        """The caller keeps `weights` for as long as it keeps the results."""
        copies = {id(x): copy for x in weights if (copy := self._copies.get(id(x))) is not None}
        new = {id(x): x for x in weights if id(x) not in copies}
        *starts, size = aligned_offsets((x.nbytes for x in new.values()), _ALIGNMENT)
        if HAS_HUGE_PAGES and _LEAST <= size <= _MOST:
            block = _huge(size)
            for (key, x), start in zip(new.items(), starts, strict=True):
                copies[key] = self._copies[key] = block[start : start + x.nbytes].view(x.dtype)
                copies[key][:] = x.reshape(-1)
        return [copies.get(id(x), x) for x in weights]


def _huge(size: int) -> Array:
    block = np.frombuffer(memoryview(new_pages(size + -size % _PAGE + _PAGE)), np.uint8)
    prefer_huge_pages(block.ctypes.data, block.nbytes)
    return block[-block.ctypes.data % _PAGE :]
