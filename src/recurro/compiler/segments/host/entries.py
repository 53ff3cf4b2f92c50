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


class JoinedEntries(Sequence[Array]):
    """An unchanging sequence of arrays that differ in size along `axis`, and lie end to end in `slices`.

    That has the axis first. Entry n is its part from `bounds[n]` to `bounds[n + 1]`.
    """

    __slots__ = ("axis", "bounds", "slices")

    def __init__(self, slices: Array, bounds: Array, axis: int) -> None:
        self.slices, self.bounds, self.axis = slices, bounds, axis

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, place: int) -> Array:  # type: ignore[override]
        """`place` counts from the front."""
        return self._laid_out(self.slices[self.bounds[place] : self.bounds[place + 1]])

    @property
    def whole(self) -> Array:
        """The concatenation of the entries along the axis."""
        return self._laid_out(self.slices)

    def _laid_out(self, slices: Array) -> Array:
        return np.ascontiguousarray(np.moveaxis(slices, 0, self.axis)) if self.axis else slices


def appended(sequence: Sequence[Array], x: Array) -> Entries:
    own = sequence if isinstance(sequence, Entries) else Entries(list(sequence), len(sequence))
    return own.with_entry(x)


def joined(sequence: Sequence[Array]) -> JoinedEntries | None:
    """The same entries end to end, or None if they have one shape.

    Raises a ValueError if they differ other than along one axis.
    """
    if isinstance(sequence, JoinedEntries):
        return sequence
    if isinstance(sequence, Entries) and sequence.stacked is not None:
        return None
    shapes = [x.shape for x in sequence]
    if not (axes := [n for n, sizes in enumerate(zip(*set(shapes), strict=True)) if len(set(sizes)) > 1]):
        return None
    slices = np.moveaxis(np.concatenate(list(sequence), axes[0]), axes[0], 0)
    bounds = np.cumsum([0, *(shape[axes[0]] for shape in shapes)])
    return JoinedEntries(np.ascontiguousarray(slices), bounds, axes[0])


def stacked(sequence: Sequence[Array]) -> Array:
    """The entries along a new first axis. Raises a ValueError if there are none, or their shapes differ."""
    whole = sequence.stacked if isinstance(sequence, Entries) and len(sequence) else None
    return np.stack(list(sequence)) if whole is None else whole
