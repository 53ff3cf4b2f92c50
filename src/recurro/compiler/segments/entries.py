"""How the host holds an ONNX sequence that a model makes, so that appending to it copies nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from recurro.ir.dtype import Array


class Entries(Sequence[Array]):
    """An unchanging sequence of arrays: the first `length` of a list that others may share and append to.

    A compiled loop gives its entries `stacked` in one array, which is cut up only if they are asked for.
    """

    __slots__ = ("_length", "_shared", "stacked")

    def __init__(self, shared: list[Array], length: int, stacked: Array | None = None) -> None:
        self._shared, self._length, self.stacked = shared, length, stacked

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, place: int) -> Array:  # type: ignore[override]
        """`place` counts from the front."""
        return self._shared[place] if self.stacked is None else self.stacked[place, ...]

    def __iter__(self) -> Iterator[Array]:
        if self.stacked is None:
            return islice(self._shared, self._length)
        return map(self.__getitem__, range(self._length))

    def with_entry(self, x: Array) -> Entries:
        shared = self._shared if len(self._shared) == self._length else list(self)
        shared.append(x)
        return Entries(shared, self._length + 1)


def appended(sequence: Sequence[Array], x: Array) -> Entries:
    own = sequence if isinstance(sequence, Entries) else Entries(list(sequence), len(sequence))
    return own.with_entry(x)


def stacked(sequence: Sequence[Array]) -> Array:
    """The entries along a new first axis. Raises a ValueError if there are none, or their shapes differ."""
    whole = sequence.stacked if isinstance(sequence, Entries) and len(sequence) else None
    return np.stack(list(sequence)) if whole is None else whole
