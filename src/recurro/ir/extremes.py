"""Bounds a size from above while some of its symbols range over their values, and the others stay."""

from collections.abc import Collection

from recurro.ir.dims import FUNCTIONS, Atom, Dim, DimFunction, Symbol, product, symbols_of, terms_of, total


def greatest(size: Dim, symbols: Collection[Symbol]) -> Dim:
    """A dim without `symbols` that `size` never exceeds. The factors of a product must not be negative."""
    return _extreme(size, symbols, True)


def _extreme(dim: Dim, symbols: Collection[Symbol], up: bool) -> Dim:
    if symbols_of(dim).isdisjoint(symbols):
        return dim
    return total(
        product(_of_atom(atom, symbols, up == (coefficient > 0)) for atom in monomial) * coefficient
        for monomial, coefficient in terms_of(dim)
    )


def _of_atom(atom: Atom, symbols: Collection[Symbol], up: bool) -> Dim:
    if atom.symbols.isdisjoint(symbols):
        return atom.dim
    if isinstance(atom, Symbol):
        return _extreme(atom.high, symbols, up) if up else atom.low
    assert isinstance(atom, DimFunction)
    left, right = (
        _extreme(atom.left, symbols, up),
        _extreme(atom.right, symbols, up != (atom.function == "div")),
    )
    return (
        left // FUNCTIONS["max"](right, 1)
        if atom.function == "div"
        else FUNCTIONS[atom.function](left, right)
    )
