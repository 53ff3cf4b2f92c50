"""The key of a variant, and its form in a plan."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, TypeVar

from recurro.compiler.transfers import elements_of
from recurro.errors import PlanError
from recurro.ir.dims import MAX_SIZE, Dim, Symbol, as_symbol
from recurro.ir.dtype import Array, DType
from recurro.ir.signature import Port
from recurro.plan.container import Container, SectionWriter
from recurro.plan.tables import Record
from recurro.plan.tensors import pack_array, unpack_array

D = TypeVar("D", bound=Dim)
_FIXED = -1
#: Where a size stands: an input's position, whether the size is one of its elements, its rank or its count of
#: elements, and an index.
Site: TypeAlias = tuple[int, bool, int, int]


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
    #: What is to stand for an input's elements if they turn out to shape the code. None fixes an element.
    offers: Mapping[int, Sequence[Symbol | None]] = {}

    def read(self, position: int) -> list[int]:
        return elements_of(self.elements[position], None)

    def fixing_all_but(self, names: Collection[str]) -> "VariantKey":
        """The key for the same call in which only the symbols of these names are left."""
        fixed = {symbol: size for symbol, size in self.hints.items() if symbol.name not in names}
        hints = {symbol: size for symbol, size in self.hints.items() if symbol not in fixed}
        offers = {n: [x if x and x.name in names else None for x in xs] for n, xs in self.offers.items()}
        return VariantKey(self.call, [port.substituted(fixed) for port in self.ports], hints, {}, offers)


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


def unpack_key(
    records: Sequence[Record],
    names: Sequence[str],
    container: Container,
    new_symbol: Callable[[int, Site, int], Symbol],
) -> VariantKey:
    """`new_symbol` makes the symbol of a number, for the site and the size at which it is first met."""
    symbols: dict[int, Symbol] = {}
    hints: dict[Symbol, int] = {}

    def general(
        position: int, are_elements: bool, numbers: Sequence[int], sizes: Sequence[int]
    ) -> Iterator[Dim]:
        if len(numbers) != len(sizes):
            raise PlanError(f"it is malformed: a variant has {len(numbers)} symbols for {len(sizes)} sizes")
        for number, (site, size) in zip(numbers, sites(position, are_elements, sizes), strict=True):
            if number <= _FIXED:
                yield size
                continue
            symbol = symbols.setdefault(number, new_symbol(number, site, size))
            if not (symbol.low <= size <= MAX_SIZE and hints.setdefault(symbol, size) == size):
                raise PlanError(f"it is malformed: a variant's symbol cannot stand for the size {size}")
            yield symbol.dim

    if len(records) != len(names):
        raise PlanError(f"it is malformed: a variant has {len(records)} inputs, and its graph {len(names)}")
    call, ports, elements = [], [], {}
    for position, (name, record) in enumerate(zip(names, records, strict=True)):
        example = record["example"]
        dtype = next((dtype for dtype in DType if dtype.value == example["dtype"]), None)
        shape = tuple(example["shape"])
        if dtype is None or not all(0 <= size <= MAX_SIZE for size in shape):
            raise PlanError(f"it is malformed: a variant takes a {example['dtype']!r:.40}{list(shape)}")
        if "section" in example:
            elements[position] = unpack_array(example, container)
        call.append(Port(name, dtype, shape))
        ports.append(Port(name, dtype, tuple(general(position, False, record["dim_symbols"], shape))))
    # An element may share the symbol of any input's dim, so the elements come last.
    for position, record in enumerate(records):
        if "element_symbols" in record:
            if position not in elements or ports[position].dtype.is_float:
                raise PlanError("it is malformed: a variant has symbols for elements that are not integers")
            values = general(position, True, record["element_symbols"], elements[position].ravel().tolist())
            ports[position] = replace(ports[position], values=tuple(values))
    return VariantKey(call, ports, hints, elements)


def sites(position: int, are_elements: bool, sizes: Sequence[D]) -> list[tuple[Site, D]]:
    return [((position, are_elements, len(sizes), index), size) for index, size in enumerate(sizes)]
