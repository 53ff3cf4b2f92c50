"""Remembers the sizes that variants were compiled for, to choose which are symbolic in the next one."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from recurro.ir.dims import MAX_SIZE, Dim, Symbol, product
from recurro.ir.signature import Port, Signature

#: An input's name, whether the size is one of its elements, its rank or element count, and an index.
Place: TypeAlias = tuple[str, bool, int, int]
#: Gives the elements of input n.
Read: TypeAlias = Callable[[int], Sequence[int]]
Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]


@dataclass
class History:
    """A size that has changed is symbolic from then on. So is, from the start, a string in `named`."""

    named: Shapes = field(default_factory=dict)
    _first: dict[Place, Dim] = field(default_factory=dict)
    _changed: set[Place] = field(default_factory=set)

    def generalise(self, call: Sequence[Port], read: Read | None) -> tuple[list[Port], dict[Symbol, int]]:
        """The ports to compile for a call, and their symbols' values in it."""
        symbols: dict[tuple[Hashable, int], Symbol] = {}

        def general(place: Place, size: Dim) -> Dim:
            assert isinstance(size, int)
            name = self._name_of(place)
            varies = name is not None or place in self._changed or self._first.get(place, size) != size
            if not (varies and 2 <= size <= MAX_SIZE):
                return size
            return symbols.setdefault((name or place, size), Symbol(f"s{len(symbols)}")).dim

        ports = []
        for position, port in enumerate(call):
            shape = tuple(general(*pair) for pair in _places(port.name, False, port.shape))
            values = None
            if read is not None and self._was_read(port) and shape == port.shape:
                values = tuple(general(*pair) for pair in _places(port.name, True, read(position)))
                values = None if all(isinstance(value, int) for value in values) else values
            ports.append(Port(port.name, port.dtype, shape, values))
        return ports, {symbol: size for (_, size), symbol in symbols.items()}

    def record(self, call: Sequence[Port], read: Read | None, compiled: Signature) -> None:
        for position, (port, own) in enumerate(zip(call, compiled.inputs, strict=True)):
            elements = read(position) if read is not None and own.values is not None else ()
            for place, size in (*_places(port.name, False, port.shape), *_places(port.name, True, elements)):
                if self._first.setdefault(place, size) != size:
                    self._changed.add(place)

    def _name_of(self, place: Place) -> str | None:
        name, is_element, rank, axis = place
        shape = self.named.get(name, ())
        dim = shape[axis] if not is_element and len(shape) == rank else None
        return dim if isinstance(dim, str) else None

    def _was_read(self, port: Port) -> bool:
        return (port.name, True, product(port.shape), 0) in self._first


def _places(name: str, are_elements: bool, sizes: Sequence[Dim]) -> list[tuple[Place, Dim]]:
    return [((name, are_elements, len(sizes), index), size) for index, size in enumerate(sizes)]
