"""Keeps a table within a bound, while other threads read it without a lock."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def with_item(table: dict[K, V], key: K, value: V, most: int) -> dict[K, V]:
    """A copy of the table with one more item, and without its oldest if it would have more than `most`."""
    return dict([*table.copy().items(), (key, value)][-most:])
