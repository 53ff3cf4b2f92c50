"""Writes `Dim` expressions, in an order that leaves their loop-invariant parts outside the loops."""

import functools
import operator
from collections.abc import Callable

from recurro.engines.cpu.llvm.writer import Index, LlvmValue, Writer
from recurro.ir.dims import Atom, Dim, DimFunction, Symbol, bounds, terms_of
from recurro.ir.dtype import DType

#: Gives a symbol's value: an int64, or a vector of them.
Bindings = Callable[[Symbol], Index]


def index_of(code: Writer, dim: Dim, bindings: Bindings) -> Index:
    """The value of `dim`, which is a Python int if it is known already."""
    if isinstance(dim, int):
        return dim
    terms, constant = _terms(code, dim, bindings)
    return functools.reduce(operator.add, terms) + constant if terms else constant


def address_of(code: Writer, pointer: LlvmValue, dtype: DType, offset: Dim, bindings: Bindings) -> LlvmValue:
    """The address of the element at `offset`. The pointer takes on each term as early as that is known."""
    terms, constant = _terms(code, offset, bindings)
    for term in terms:
        pointer = code.at(pointer, term, dtype)
    return code.at(pointer, constant, dtype)


def lesser(code: Writer, a: Index, b: Index) -> Index:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else code.minimum(a, b)


def greater(code: Writer, a: Index, b: Index) -> Index:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else code.maximum(a, b)


def quotient(code: Writer, a: Index, b: Index, fits: DType = DType.U64) -> Index:
    """a // b, where a is not negative, b is positive, and both are within the type `fits`."""
    if isinstance(b, int) and (b == 1 or isinstance(a, int)):
        return a // b if isinstance(a, int) else a
    divisor = b if isinstance(b, int) else code.cast(b, fits)
    return code.cast(code.cast(code.value(a), fits) / divisor, DType.I64)


def is_uneven(code: Writer, size: Index, step: int) -> LlvmValue | bool:
    """Whether steps of this length do not end at `size`."""
    if isinstance(size, int) or step == 1:
        return isinstance(size, int) and size % step != 0
    return size.differs(quotient(code, size, step) * step)


def _terms(code: Writer, dim: Dim, bindings: Bindings) -> tuple[list[LlvmValue], int]:
    """The addends, from the outermost to the innermost, and the constant that remains."""
    terms, constant = [], 0
    for monomial, coefficient in terms_of(dim):
        factors = []
        for atom in monomial:
            if isinstance(factor := _atom(code, atom, bindings), int):
                coefficient *= factor
            else:
                factors.append(factor)
        if not factors or not coefficient:
            constant += coefficient
            continue
        *outer, inner = sorted(factors, key=_place) if len(factors) > 1 else factors
        scale: Index = functools.reduce(operator.mul, outer, coefficient)
        if inner.sum is not None:
            inner, addend = inner.sum
            if isinstance(scale, int):
                constant += addend * scale
            else:
                terms.append(scale * addend)
        terms.append(inner * scale)
    return sorted(terms, key=_place), constant


def _place(x: LlvmValue) -> tuple[int, int]:
    return x.lanes, x.scope.depth


def _atom(code: Writer, atom: Atom, bindings: Bindings) -> Index:
    if isinstance(atom, Symbol):
        return bindings(atom)
    assert isinstance(atom, DimFunction)
    # The accesses of a tile share their divisions, and those nest.
    values = [bindings(symbol) for symbol in sorted(atom.symbols, key=repr)]
    key = (atom, *[x if isinstance(x, int) else x.typed for x in values])
    known = code.indexes.get(key)
    if known is None or (isinstance(known, LlvmValue) and not known.scope.open):
        known = code.indexes[key] = _function(code, atom, bindings)
    return known


def _function(code: Writer, atom: DimFunction, bindings: Bindings) -> Index:
    a, b = index_of(code, atom.left, bindings), index_of(code, atom.right, bindings)
    if atom.function != "div":
        return (lesser if atom.function == "min" else greater)(code, a, b)
    # Where a divisor is not positive the quotient goes unused, but it must not trap.
    if not isinstance(atom.right, int):
        b = greater(code, b, 1)
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if isinstance(a, LlvmValue) and isinstance(b, int) and b & (b - 1) == 0:
        return a >> b.bit_length() - 1
    low, high = bounds(atom.left)
    fits = DType.U32 if max(-low, high, bounds(atom.right)[1]) < 1 << 31 else DType.U64
    if low >= 0:
        return quotient(code, a, b, fits)
    # For a negative a, a // b is ~(~a // b).
    sign = code.value(a) >> 63
    return sign ^ quotient(code, sign ^ a, b, fits)
