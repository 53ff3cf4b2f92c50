"""The form of a kernel: all that it says, but for the names of its axes and the memory that it works on.

The layers of a network repeat, so most of its kernels have the form of an earlier one.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any

from recurro.ir.dims import DimFunction, Expr, Symbol, terms_of
from recurro.lower.kernels import Kernel, Product, Store
from recurro.lower.scalar import Buffer, Load, Scalar, Slot, walk


def form_of(kernel: Kernel) -> tuple[Hashable, dict[Buffer, int]]:
    """Gives the form, and the kernel's buffers in an order in which those of equal forms correspond.

    Each buffer comes with its origin: the form counts offsets from there, so that it is the same for work on
    another slice. It does hold the origins of constants and weights, since their packing may depend on them.
    Of a constant, it says nothing that depends on the elements.
    """
    reader = _Reader()
    reader.read(kernel)
    origins = {x: reader.origins.get(x, 0) for x in reader.numbers if isinstance(x, Buffer)}
    weights = {x.buffer for x in walk(reader.weights) if isinstance(x, Load)}
    held = [origin if x.data is not None or x in weights else None for x, origin in origins.items()]
    return (*reader.words, *held), origins


class _Reader:
    """Spells a kernel as a flat list of words. What it meets again is spelled by the number that it got."""

    def __init__(self) -> None:
        self.words: list[object] = []
        self.numbers: dict[Hashable, int] = {}
        self.origins: dict[Buffer, int] = {}
        self.weights: list[Scalar] = []
        self._named: set[Hashable] = set()

    def read(self, item: Any) -> None:
        kind, words = type(item), self.words
        if kind in (int, str, bool) or item is None:
            words.append(item)
        elif kind is tuple or kind is list:
            words += (tuple, len(item))
            for part in item:
                self.read(part)
        elif not isinstance(item, _SHARED):
            self._spell(item)
        elif (number := self.numbers.get(item)) is not None:
            words += (_Reader, number)
        else:
            self._spell(item)
            self.numbers[item] = len(self.numbers)

    def _spell(self, item: Any) -> None:
        words = self.words
        words.append(type(item))
        if isinstance(item, Expr):
            words.append(len(item.terms))
            for monomial, coefficient in item.terms:
                words += (coefficient, len(monomial))
                for atom in monomial:
                    # A symbol that is used before the kernel declares it, such as a size, keeps its name.
                    if isinstance(atom, DimFunction) or atom in self.numbers:
                        self.read(atom)
                    else:
                        words.append(atom)
                        self._named.add(atom)
        elif isinstance(item, Symbol) and item in self._named:
            words.append(item)
        elif isinstance(item, Buffer):
            words += (item.data is None, not item.digest)
            self._fields(item)
        elif isinstance(item, Load | Store):
            constant = dict(terms_of(item.offset)).get((), 0)
            self.read(item.offset - self.origins.setdefault(item.buffer, constant))
            self._fields(item)
        elif dataclasses.is_dataclass(item):
            self.weights += item.weights.values() if isinstance(item, Product) else ()
            self._fields(item)
        elif isinstance(item, Mapping):
            self.read(list(item.items()))
        else:
            words.append(repr(item) if isinstance(item, float) else item)  # 0.0 equals -0.0.

    def _fields(self, item: Any) -> None:
        kind: Any = type(item)
        for name in _spelled_fields(kind):
            self.read(getattr(item, name))


#: What a kernel may hold in several places.
_SHARED = (Scalar, Expr, Symbol, DimFunction, Buffer, Slot)
_UNSPELLED = {
    Symbol: ("name",),
    Buffer: ("position", "data", "digest"),
    Load: ("offset",),
    Store: ("offset",),
}


@functools.cache
def _spelled_fields(kind: Any) -> list[str]:
    return [x.name for x in dataclasses.fields(kind) if x.name not in _UNSPELLED.get(kind, ("sources",))]
