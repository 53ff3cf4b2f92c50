"""Lays arrays out one after another in one block of memory."""

from collections.abc import Iterable
from itertools import accumulate


def aligned_offsets(sizes: Iterable[int], alignment: int) -> list[int]:
    """Where each array of so many bytes starts, and where the last one's padding ends."""
    return list(accumulate([size + -size % alignment for size in sizes], initial=0))
