"""The policies that choose which of a call's sizes are symbols in the variant that is compiled for it."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeAlias

from recurro.compiler.options import Shapes
from recurro.compiler.variants.key import VariantKey
from recurro.ir.dims import MAX_SIZE, Dim, Symbol, product
from recurro.ir.signature import Port, Read, Signature

#: Where a size stands: an input's position, whether the size is one of its elements, its rank or its count of
#: elements, and an index.
Site: TypeAlias = tuple[int, bool, int, int]


class Policy:
    """The policy that fixes every size. Others name the sites that vary.

    `sizes_matter` if what is built depends on the values that the symbols had, beyond what its guards say.
    """

    def __init__(self, *, sizes_matter: bool = False) -> None:
        self.sizes_matter = sizes_matter

    def key_for(self, call: Sequence[Port], read: Read | None) -> VariantKey:
        """Sites of one name and size share a symbol. Sizes 0 and 1 change what ops do, so they stay fixed."""
        symbols: dict[tuple[Hashable, int], Symbol] = {}

        def general(port: Port, site: Site, size: Dim) -> Dim:
            name = self._name_of(port, site, size)
            if name is None or not (isinstance(size, int) and 2 <= size <= MAX_SIZE):
                return size
            return symbols.setdefault((name, size), Symbol(f"s{len(symbols)}")).dim

        ports = []
        for n, port in enumerate(call):
            shape, values = tuple(general(port, *x) for x in _sites(n, False, port.shape)), port.values
            elements = read(n) if read and shape == port.shape and self._was_read(n, port) else values or ()
            dims = tuple(general(port, *x) for x in _sites(n, True, elements))
            is_fixed = values is None and all(isinstance(dim, int) for dim in dims)
            ports.append(replace(port, shape=shape, values=None if is_fixed else dims))
        return VariantKey(call, ports, {symbol: size for (_, size), symbol in symbols.items()}, {})

    def record(self, key: VariantKey, compiled: Signature) -> None:
        """Hears of each variant that the cache gains."""

    def _name_of(self, port: Port, site: Site, size: Dim) -> Hashable:
        """What the symbol at a site is known by, or None if the size is to be fixed."""
        return None

    def _was_read(self, position: int, port: Port) -> bool:
        """Whether the input's elements have shaped earlier code, so that they count as sizes."""
        return False


class Declared(Policy):
    """Every dim that was not declared as a number is a symbol from the first call on.

    `dims` has each input's declared dims, or None if it has none. If it has `values`, they name those.
    """

    def __init__(
        self, dims: Sequence[Sequence[int | str | None] | None], *, sizes_matter: bool = False
    ) -> None:
        super().__init__(sizes_matter=sizes_matter)
        self._dims = dims

    def _name_of(self, port: Port, site: Site, size: Dim) -> Hashable:
        declared = self._dims[site[0]]
        dim = None if declared is None else declared[site[3]]
        return None if isinstance(dim, int) else dim or site


class History(Policy):
    """A size is fixed until it has changed, and then a symbol. A string in `named` is one from the start."""

    def __init__(self, named: Shapes) -> None:
        super().__init__()
        self._named, self._first, self._changed = named, dict[Site, Dim](), set[Site]()

    def record(self, key: VariantKey, compiled: Signature) -> None:
        for n, (port, own) in enumerate(zip(key.call, compiled.inputs, strict=True)):
            elements = () if own.values is None else key.read(n)
            for site, size in (*_sites(n, False, port.shape), *_sites(n, True, elements)):
                if self._first.setdefault(site, size) != size:
                    self._changed.add(site)

    def _name_of(self, port: Port, site: Site, size: Dim) -> Hashable:
        (_, is_element, rank, axis), shape = site, self._named.get(port.name, ())
        if not is_element and len(shape) == rank and isinstance(shape[axis], str):
            return shape[axis]
        return site if site in self._changed or self._first.get(site, size) != size else None

    def _was_read(self, position: int, port: Port) -> bool:
        return (position, True, product(port.shape), 0) in self._first


def _sites(position: int, are_elements: bool, sizes: Sequence[Dim]) -> list[tuple[Site, Dim]]:
    return [((position, are_elements, len(sizes), index), size) for index, size in enumerate(sizes)]
