"""The policy of a model's segments, for which every size that may change is a symbol from the first call."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from recurro.compiler.options import Shapes
from recurro.compiler.variants.key import Site, VariantKey
from recurro.compiler.variants.policies import History, Symbols
from recurro.ir.dims import MAX_DIMS, Dim, Symbol, bounds, evaluate, product
from recurro.ir.graph import Value
from recurro.ir.signature import Port, Signature
from recurro.ir.source import TensorInfo

#: The likely value of a size from 2 to twice the first, as a batch has, and the least of any larger one.
_FEW, _MANY = 8, 64


def has_free_dims(inputs: Iterable[TensorInfo]) -> bool:
    return any(not isinstance(dim, int) for info in inputs for dim in info.shape or ())


@dataclass
class Handover:
    """What the segments of a model know of the values that they pass on, once they have code.

    `ports` has each such value's shape, in the symbols of the segment that comes with it. Where the host
    makes a value nothing is known, and its sizes are taken to be free if the model `has_free_dims`.
    """

    has_free_dims: bool
    ports: dict[Value, tuple[Hashable, Port]] = field(default_factory=dict)


class Link(NamedTuple):
    """The place of one segment among the others. `name` tells its symbols from theirs."""

    handover: Handover
    name: Hashable
    inputs: Sequence[Value]
    outputs: Sequence[Value]


class FreeSizes(History):
    """A size is a symbol at once if the model declares it free, or it follows from such a size or from data.

    Any other is fixed until it has changed. `declared` has the model's own inputs by position, and `named`
    the user's shapes. A segment that is the whole model has no `link`.
    """

    def __init__(self, declared: Mapping[int, TensorInfo], named: Shapes, link: Link | None = None) -> None:
        super().__init__()
        self._declared, self._named, self._link = declared, named, link
        self._has_free_dims = link.handover.has_free_dims if link else has_free_dims(declared.values())

    def record(self, key: VariantKey, compiled: Signature) -> None:
        super().record(key, compiled)
        if link := self._link:
            made = zip(link.outputs, compiled.outputs, strict=True)
            link.handover.ports.update({value: (link.name, port) for value, port in made})

    def new_symbol(self, number: int, site: Site, size: int) -> Symbol:
        position, is_element, rank, axis = site
        if is_element:
            return _from_data(number)
        made = self._made(position)
        may_be_empty = made and len(made[1].shape) == rank and bounds(made[1].shape[axis])[0] < 1
        return Symbol(f"s{number}", 0 if may_be_empty else 1, likely=_order_of(size))

    def _name_of(self, port: Port, site: Site, size: Dim) -> Hashable:
        return (None if site[1] else self._free(port, site)) or super()._name_of(port, site, size)

    def _free(self, port: Port, site: Site) -> Hashable:
        position, _, rank, axis = site
        named = self._named.get(port.name, ())
        if len(named) == rank and (given := named[axis]) is not None:
            return None if isinstance(given, int) else given
        if (info := self._declared.get(position)) is None:
            if (made := self._made(position)) is None or len(made[1].shape) != rank:
                return site if self._link and self._has_free_dims else None
            dim = made[1].shape[axis]
            return None if isinstance(dim, int) else (made[0], dim)
        if info.shape is None or len(info.shape) != rank or isinstance(name := info.shape[axis], int):
            return None
        # Some exporters give one name, such as "?", to all the unknown dims of an input.
        return name if name and info.shape.count(name) == 1 else site

    def _was_read(self, position: int, port: Port) -> bool:
        return not self._is_offered(position, port) and super()._was_read(position, port)

    def _offers(self, call: Sequence[Port], symbols: Symbols) -> Mapping[int, Sequence[Symbol | None]]:
        """An element that is known to equal a dim shares its symbol."""
        known = {name: symbol for (name, _), symbol in symbols.items()}
        first, offers = len(symbols) - len(known), {}
        for position, port in enumerate(call):
            if self._is_offered(position, port):
                count, made = evaluate(product(port.shape), {}), self._made(position)
                names: list[Hashable] = [(position, n) for n in range(count)]
                if made and made[1].values and len(made[1].values) == count:
                    names = [None if isinstance(dim, int) else (made[0], dim) for dim in made[1].values]
                offers[position] = [
                    None if x is None else known.setdefault(x, _from_data(first + len(known))) for x in names
                ]
        return offers

    def _is_offered(self, position: int, port: Port) -> bool:
        is_small = port.dtype.is_integer and evaluate(product(port.shape), {}) <= MAX_DIMS
        return is_small and (self._has_free_dims or self._made(position) is not None)

    def _made(self, position: int) -> tuple[Hashable, Port] | None:
        return self._link.handover.ports.get(self._link.inputs[position]) if self._link else None


def _order_of(size: int) -> int:
    """The size to tune for. There are few, so that the disk cache serves first calls of other lengths."""
    if size == 1:
        return 1
    return _FEW if 0 < size <= 2 * _FEW else max(_MANY, 1 << (size.bit_length() & ~1))


def _from_data(number: int) -> Symbol:
    return Symbol(f"s{number}", 0, likely=_MANY)
