"""The journal of a cell's writes. It keeps what objects held before, to compare them or to put them back."""

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from recurro.frontends.torch.lines import Line

_PLAIN = (bool, int, float, str, bytes)


@dataclass
class Note:
    """The journal's entry for one object that a run has touched. `before` is None if its contents cannot be
    read.
    """

    target: Any
    line: Line
    before: Any
    #: Its place on the run's route.
    position: int = 0
    #: Whether its attributes are meant, and not its items.
    of_attributes: bool = False

    @property
    def container(self) -> Any:
        return vars(self.target) if self.of_attributes else self.target

    def has_changed(self, alike: Callable[[Any, Any], bool] = operator.is_) -> bool:
        """Tells whether the contents differ now. `alike` tells whether one object serves as well as another
        in its place.
        """
        return self.before is None or not _same(self.before, _contents(self.container), alike)

    def counts(self) -> bool:
        """Tells whether a plain value in the object has become another, as a counter's would, as far as can
        be seen.
        """
        if self.before is None or isinstance(self.before, np.ndarray):
            return self.has_changed()
        old, new = (
            x if isinstance(x, dict) else dict(enumerate(x)) for x in (self.before, _contents(self.container))
        )
        return any(
            type(x) in _PLAIN and type(new.get(key)) in _PLAIN and x != new[key] for key, x in old.items()
        )

    def undo(self) -> None:
        if self.before is None or not self.has_changed():
            return
        container = self.container
        if isinstance(self.target, type):
            for name in container.keys() - self.before.keys():
                delattr(self.target, name)
            for name, value in self.before.items():
                if name not in container or container[name] is not value:
                    setattr(self.target, name, value)
        elif isinstance(container, np.ndarray):
            container[...] = self.before
        elif isinstance(container, dict):
            for key in container.keys() - self.before.keys():
                del container[key]
            for key, value in self.before.items():
                container[key] = value
        else:
            while container:
                container.pop()
            (container.update if isinstance(container, set) else container.extend)(self.before)


class Journal:
    """The notes on all the objects that one run has touched."""

    def __init__(self) -> None:
        self.notes: dict[tuple[int, bool], Note] = {}

    def add(
        self, target: Any, line: Line, position: int, *, readable: bool = True, of_attributes: bool = False
    ) -> None:
        if (key := (id(target), of_attributes)) not in self.notes:
            before = _contents(vars(target) if of_attributes else target) if readable else None
            self.notes[key] = Note(target, line, before, position, of_attributes)

    def drop_the_dead(self) -> None:
        """Forgets the objects that nothing else refers to, which were the run's own."""
        alone, count = _references(Note(object(), Line("", 0), None)), None
        while count != len(self.notes):  # The note of one may be all that keeps another alive.
            count = len(self.notes)
            self.notes = {key: note for key, note in self.notes.items() if _references(note) > alone}

    def undo(self) -> None:
        while self.notes:
            self.notes.popitem()[1].undo()


def _references(note: Note) -> int:
    return sys.getrefcount(note.target)


def _contents(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.copy()
    return dict(container) if hasattr(container, "keys") else list(container)


def _same(old: Any, new: Any, alike: Callable[[Any, Any], bool]) -> bool:
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, np.ndarray):
        return bool(old.shape == new.shape and old.tobytes() == new.tobytes())
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(_same(x, new[key], alike) for key, x in old.items())
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(_same(a, b, alike) for a, b in zip(old, new, strict=True))
    return bool(old == new) if type(old) in _PLAIN else alike(old, new)
