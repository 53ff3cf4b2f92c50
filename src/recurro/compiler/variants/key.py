"""The key of a variant, and its form in a plan."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from recurro.compiler.transfers import elements_of
from recurro.errors import PlanError
from recurro.ir.dims import MAX_SIZE, Dim, Symbol, as_symbol
from recurro.ir.dtype import Array, DType
from recurro.ir.signature import Port
from recurro.plan.container import Container, SectionWriter
from recurro.plan.tables import Record
from recurro.plan.tensors import pack_array, unpack_array

_FIXED = -1


class VariantKey(NamedTuple):
    """The call that a variant was compiled for. Plans save it, so any release can compile it again."""

    #: The inputs, with the sizes that they had.
    call: Sequence[Port]
    #: The same, with symbols in place of the sizes that may vary.
    ports: Sequence[Port]
    #: The symbols' values in that call.
    hints: Mapping[Symbol, int]
    #: The inputs whose elements shaped the code, by position.
    elements: Mapping[int, Array]

    def read(self, position: int) -> list[int]:
        return elements_of(self.elements[position], None)


def pack_key(writer: SectionWriter, key: VariantKey) -> list[Record]:
    """Gives a `PlanInput` record for each input."""
    numbers = {symbol: number for number, symbol in enumerate(key.hints)}

    def numbered(dims: Sequence[Dim]) -> list[int]:
        return [_FIXED if (symbol := as_symbol(dim)) is None else numbers[symbol] for dim in dims]

    return [
        {
            "example": pack_array(writer, key.elements[position])
            if position in key.elements
            else {"dtype": own.dtype.value, "shape": own.shape},
            "dim_symbols": numbered(port.shape),
            "element_symbols": None if port.values is None else numbered(port.values),
        }
        for position, (own, port) in enumerate(zip(key.call, key.ports, strict=True))
    ]


def unpack_key(records: Sequence[Record], names: Sequence[str], container: Container) -> VariantKey:
    hints: dict[Symbol, int] = {}

    def general(numbers: Sequence[int], sizes: Sequence[int]) -> Iterator[Dim]:
        if len(numbers) != len(sizes):
            raise PlanError(f"it is malformed: a variant has {len(numbers)} symbols for {len(sizes)} sizes")
        for number, size in zip(numbers, sizes, strict=True):
            symbol = Symbol(f"s{number}")
            if number > _FIXED and not (2 <= size <= MAX_SIZE and hints.setdefault(symbol, size) == size):
                raise PlanError(f"it is malformed: a variant's symbol cannot stand for the size {size}")
            yield symbol.dim if number > _FIXED else size

    if len(records) != len(names):
        raise PlanError(f"it is malformed: a variant has {len(records)} inputs, and its graph {len(names)}")
    call, ports, elements = [], [], {}
    for position, (name, record) in enumerate(zip(names, records, strict=True)):
        example, values = record["example"], None
        dtype = next((dtype for dtype in DType if dtype.value == example["dtype"]), None)
        shape = tuple(example["shape"])
        if dtype is None or not all(0 <= size <= MAX_SIZE for size in shape):
            raise PlanError(f"it is malformed: a variant takes a {example['dtype']!r:.40}{list(shape)}")
        dims = tuple(general(record["dim_symbols"], shape))
        if "section" in example:
            elements[position] = unpack_array(example, container)
        if "element_symbols" in record:
            if position not in elements or dtype.is_float:
                raise PlanError("it is malformed: a variant has symbols for elements that are not integers")
            values = tuple(general(record["element_symbols"], elements[position].ravel().tolist()))
        call.append(Port(name, dtype, shape))
        ports.append(Port(name, dtype, dims, values))
    return VariantKey(call, ports, hints, elements)
