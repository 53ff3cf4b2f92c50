"""Collects what dead objects leave behind, for a later call to clear away.

A finalizer in Python would swallow any Ctrl-C that came while it ran. This one is a method of `deque`.
"""

import weakref
from collections import deque
from typing import Any, Generic, TypeVar

Thing = TypeVar("Thing")


class _Watch(weakref.ref[Any]):
    __slots__ = ("key", "thing")
    key: int
    thing: Any


class Leftovers(Generic[Thing]):
    """The things whose owners have died. Threads may share it."""

    def __init__(self) -> None:
        self._watches: dict[int, _Watch] = {}
        self._dead: deque[_Watch] = deque()

    def watch(self, owner: object, thing: Thing) -> None:
        watch = _Watch(owner, self._dead.append)
        watch.key, watch.thing = id(watch), thing
        self._watches[watch.key] = watch

    def take(self) -> Thing | None:
        """One of them, or None. Ctrl-C cannot come after it has left the queue, and lose it."""
        if not self._dead:
            return None
        try:
            [watch] = map(deque.popleft, [self._dead])
        except IndexError:  # Another thread took it.
            return None
        del self._watches[watch.key]
        thing: Thing = watch.thing
        return thing
