"""The memory that steps touch, which tells whether they may change places."""

from collections.abc import Iterable

from recurro.lower.kernels import Step, loaded, stored
from recurro.lower.scalar import Buffer


class Footprint:
    """A footprint is the buffers that some work loads, and those that it stores to."""

    def __init__(self, loads: Iterable[Buffer] = (), stores: Iterable[Buffer] = ()) -> None:
        self._loads, self._stores = set(loads), set(stores)

    @classmethod
    def of(cls, *steps: Step) -> "Footprint":
        return cls((x for step in steps for x in loaded(step)), (x for step in steps for x in stored(step)))

    def add(self, other: "Footprint") -> None:
        self._loads |= other._loads
        self._stores |= other._stores

    def feeds(self, other: "Footprint") -> bool:
        """Whether the other loads a buffer that this stores to."""
        return not self._stores.isdisjoint(other._loads)

    def conflicts(self, other: "Footprint") -> bool:
        """Whether the order of the two may matter."""
        return self.feeds(other) or other.feeds(self) or not self._stores.isdisjoint(other._stores)
