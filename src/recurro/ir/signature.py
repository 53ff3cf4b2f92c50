"""The calls that one compiled variant accepts, and what it returns for them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from recurro.ir.dims import Dim, Shape, Symbol, as_symbol, evaluate, substitute
from recurro.ir.dtype import DType
from recurro.ir.guards import Guard

#: A state of this many bytes is worth updating in place.
LARGE_STATE_BYTES = 1 << 14

#: Gives the elements of the input at a position, in row-major order.
Read: TypeAlias = Callable[[int], Sequence[int]]
#: The same, where symbols may stand for some of them.
ReadDims: TypeAlias = Callable[[int], Sequence[Dim]]


@dataclass(frozen=True)
class Port:
    """An input or output of a variant.

    `values` is set on a small integer or bool input that the code was specialised on: its elements in
    row-major order, each fixed or symbolic. An output has them if they follow from the sizes alone.
    `strides` count elements, and are None for row-major. A `steady`
    input seldom changes, so an engine may move the work on it to a setup of its own. An output that is
    `passed_on` is read by another part of the same model. One that `updates` the input at that position is
    the same array, changed in place.
    """

    name: str
    dtype: DType
    shape: Shape
    values: tuple[Dim, ...] | None = None
    strides: Shape | None = None
    steady: bool = False
    passed_on: bool = False
    updates: int | None = None

    @property
    def dims(self) -> tuple[Dim, ...]:
        return (*self.shape, *(self.values or ()))

    def substituted(self, dims: Mapping[Symbol, Dim]) -> "Port":
        values = self.values and tuple(substitute(dim, dims) for dim in self.values)
        return replace(self, shape=tuple(substitute(dim, dims) for dim in self.shape), values=values)


@dataclass(frozen=True)
class Signature:
    """Every symbol stands alone somewhere among the inputs' dims, and takes its value from the first such
    place. Every other dim, the symbols' own bounds and the guards are then checks."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...] = ()
    guards: tuple[Guard, ...] = ()

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """In the order in which generated code receives their values."""
        found = (as_symbol(dim) for port in self.inputs for dim in port.dims)
        return tuple(dict.fromkeys(symbol for symbol in found if symbol is not None))

    def holds(self, sizes: Mapping[Symbol, int]) -> bool:
        """Whether its guards hold for these values of its symbols."""
        return all(guard.holds(sizes) for guard in self.guards)

    def match(self, shapes: Sequence[tuple[int, ...]], read: Read) -> dict[Symbol, int] | None:
        """The symbols' values for inputs of these shapes, or None if the variant does not accept them.

        `read(n)` gives the elements of input n, and is called only where they were specialised on.
        """
        pairs: list[tuple[Dim, int]] = []
        for position, (port, shape) in enumerate(zip(self.inputs, shapes, strict=True)):
            if len(shape) != len(port.shape) or (port.values is not None and shape != port.shape):
                return None
            pairs += zip(port.dims, shape if port.values is None else (*shape, *read(position)), strict=True)
        sizes: dict[Symbol, int] = {}
        for dim, value in pairs:
            if (symbol := as_symbol(dim)) is not None:
                sizes.setdefault(symbol, value)
        accepted = (
            all(symbol.low <= value <= evaluate(symbol.high, sizes) for symbol, value in sizes.items())
            and self.holds(sizes)
            and all(evaluate(dim, sizes) == value for dim, value in pairs)
        )
        return sizes if accepted else None
