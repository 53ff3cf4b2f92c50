"""Makes names for the values and nodes that are added to an ONNX model."""

import itertools
from collections.abc import Iterable


class Names:
    """A stem that is taken gets a number, counted from `first`."""

    def __init__(self, taken: Iterable[str], first: int = 0) -> None:
        self._taken, self._numbers = set(taken), itertools.count(first)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{next(self._numbers)}"
        self._taken.add(name)
        return name
