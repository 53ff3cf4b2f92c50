"""The policies that choose which of a call's sizes are symbols in the variant that is compiled for it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from recurro.compiler.variants.key import Site, VariantKey, sites
from recurro.ir.dims import MAX_SIZE, Dim, Symbol, product
from recurro.ir.signature import Port, Read, Signature

#: The symbols of one key, by what each is known by and by its size.
Symbols: TypeAlias = dict[tuple[Hashable, int], Symbol]


class Policy:
    """The policy that fixes every size. Others name the sites that vary.

    `sizes_matter` if what is built depends on the values that the symbols had, beyond what its guards say.
    """

    def __init__(self, *, sizes_matter: bool = False) -> None:
        self.sizes_matter = sizes_matter

    def key_for(self, call: Sequence[Port], read: Read | None) -> VariantKey:
        """Sites of one name and size share a symbol."""
        symbols: Symbols = {}

        def general(port: Port, site: Site, size: Dim) -> Dim:
            name = self._name_of(port, site, size)
            if name is None or not isinstance(size, int):
                return size
            symbol = self.new_symbol(len(symbols), site, size)
            return symbols.setdefault((name, size), symbol).dim if symbol.low <= size <= MAX_SIZE else size

        ports = []
        for n, port in enumerate(call):
            shape, values = tuple(general(port, *x) for x in sites(n, False, port.shape)), port.values
            elements = read(n) if read and shape == port.shape and self._was_read(n, port) else values or ()
            dims = tuple(general(port, *x) for x in sites(n, True, elements))
            is_fixed = values is None and all(isinstance(dim, int) for dim in dims)
            ports.append(replace(port, shape=shape, values=None if is_fixed else dims))
        hints = {symbol: size for (_, size), symbol in symbols.items()}
        return VariantKey(call, ports, hints, {}, self._offers(call, symbols))

    def record(self, key: VariantKey, compiled: Signature) -> None:
        """Hears of each variant that the cache gains."""

    def new_symbol(self, number: int, site: Site, size: int) -> Symbol:
        """A new symbol for a site. A size below its range stays fixed."""
        return Symbol(f"s{number}")

    def _name_of(self, port: Port, site: Site, size: Dim) -> Hashable:
        """What the symbol at a site is known by, or None if the size is to be fixed."""
        return None

    def _was_read(self, position: int, port: Port) -> bool:
        """Whether the input's elements have shaped earlier code, so that they count as sizes."""
        return False

    def _offers(self, call: Sequence[Port], symbols: Symbols) -> Mapping[int, Sequence[Symbol | None]]:
        """The `offers` of a key that has these `symbols`."""
        return {}


class Declared(Policy):
    """Every dim that was not declared as a number is a symbol from the first call on, but for 0 and 1.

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
    """A size is fixed until it has changed, and then a symbol."""

    def __init__(self) -> None:
        super().__init__()
        self._first, self._changed = dict[Site, Dim](), set[Site]()

    def record(self, key: VariantKey, compiled: Signature) -> None:
        for n, (port, own) in enumerate(zip(key.call, compiled.inputs, strict=True)):
            elements = () if own.values is None else key.read(n)
            for site, size in (*sites(n, False, port.shape), *sites(n, True, elements)):
                if self._first.setdefault(site, size) != size:
                    self._changed.add(site)

    def _name_of(self, port: Port, site: Site, size: Dim) -> Hashable:
        return site if site in self._changed or self._first.get(site, size) != size else None

    def _was_read(self, position: int, port: Port) -> bool:
        return (position, True, product(port.shape), 0) in self._first
