"""The constants that a model's variants share."""

import hashlib
import weakref

import numpy as np

from recurro.ir.dtype import Array

_ALIGNMENT = 64


class Weights:
    """Holds one aligned copy of each distinct run of bytes, for as long as some variant uses it."""

    def __init__(self) -> None:
        self._by_digest: weakref.WeakValueDictionary[tuple[str, bytes], Array] = weakref.WeakValueDictionary()
        self._by_identity: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def keep(self, contents: Array) -> Array:
        """The shared copy of a flat array."""
        if self._by_identity.get(id(contents)) is contents:
            return contents
        raw = np.ascontiguousarray(contents).view(np.uint8)
        key = (contents.dtype.name, hashlib.sha256(raw.data).digest())
        if (kept := self._by_digest.get(key)) is None:
            block = np.empty(raw.size + _ALIGNMENT, np.uint8)
            aligned = block[-block.ctypes.data % _ALIGNMENT :][: raw.size]
            aligned[:] = raw
            kept = aligned.view(contents.dtype)
            self._by_digest[key] = self._by_identity[id(kept)] = kept
        return kept
