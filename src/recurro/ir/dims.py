"""Symbolic integers, for sizes and for index maps.

An expression is a polynomial over atoms in one normal form, so `==` proves two dims equal. An expression
without symbols is always a plain `int`. Expressions have no `<`: ask `provably_nonnegative`, or the guards.

A compilation asks the same few questions over and over, so the latest answers are remembered. Equal
expressions are then mostly one object, which knows its hash, its symbols and its bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias, TypeVar

#: No dim, and no tensor's element count, exceeds this.
MAX_SIZE = 1 << 40
#: Tensors of dims, such as shapes, are followed up to this many elements.
MAX_DIMS = 64

_Answer = TypeVar("_Answer")
_QUESTIONS: list[Any] = []


def _remembered(question: Callable[..., _Answer]) -> Callable[..., _Answer]:
    """More answers would gain little."""
    _QUESTIONS.append(remembering := lru_cache(maxsize=512)(question))
    return remembering


class _Hashed:
    """An immutable value that hashes its fields once."""

    _fields: tuple[object, ...]
    _hash: int

    def __post_init__(self) -> None:
        fields = tuple(self.__dict__.values())
        self.__dict__.update(_fields=fields, _hash=hash(fields))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Hashed) and self._fields == other._fields)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Another process hashes strings differently."""
        return type(self), self._fields


class Atom(_Hashed):
    """A factor that arithmetic cannot open."""

    @cached_property
    def text(self) -> str:
        raise NotImplementedError

    @property
    def symbols(self) -> frozenset[Symbol]:
        raise NotImplementedError

    @property
    def dim(self) -> Expr:
        """The atom does not hold it, since the two would then form a reference cycle."""
        return _alone(self)

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(Atom):
    """An unknown integer from `low` to `high`. recurro makes its name; it never comes from a model.

    Sizes 0 and 1 change what some ops do, so by default they get their own variants.
    Schedules are tuned for the `likely` value, where one is known.
    """

    name: str
    low: int = 2
    high: Dim = MAX_SIZE
    likely: int | None = None

    @cached_property
    def text(self) -> str:
        return self.name

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset([self])


@dataclass(frozen=True, eq=False, repr=False)
class DimFunction(Atom):
    """Floor division by a positive dim, or the lesser or greater of two dims."""

    function: Literal["div", "min", "max"]
    left: Dim
    right: Dim

    @cached_property
    def text(self) -> str:
        return f"{self.function}({self.left}, {self.right})"

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(self.left) | symbols_of(self.right)


@dataclass(frozen=True, eq=False, repr=False)
class Expr(_Hashed):
    """A sum of monomials with non-zero coefficients, of which at least one holds an atom."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other) if isinstance(other, _DIMS) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other) if isinstance(other, _DIMS) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return _sum(self, -other) if isinstance(other, _DIMS) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of {self} is not known at compile time")

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        parts = []
        for monomial, coefficient in self.terms:
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
            parts += ["-" if coefficient < 0 else "+", "*".join([*factors, *map(repr, monomial)])]
        return ("-" if parts[0] == "-" else "") + " ".join(parts[1:])

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*[atom.symbols for monomial, _ in self.terms for atom in monomial])

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return _bounds(self)


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
Monomial: TypeAlias = tuple[Atom, ...]
_DIMS = (int, Expr)


def terms_of(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Expr) else (((), dim),) if dim else ()


def symbols_of(dim: Dim) -> frozenset[Symbol]:
    return dim.symbols if isinstance(dim, Expr) else frozenset()


def as_symbol(dim: Dim) -> Symbol | None:
    """The symbol that `dim` is, if it is nothing more."""
    match terms_of(dim):
        case (((Symbol() as symbol,), 1),):
            return symbol
    return None


def bounds(dim: Dim) -> tuple[int, int]:
    """Integers that `dim` never goes below and above."""
    return dim.bounds if isinstance(dim, Expr) else (dim, dim)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def total(dims: Iterable[Dim]) -> Dim:
    return _collect(term for dim in dims for term in terms_of(dim))


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def power_of_two(least: int) -> int:
    """The smallest power of two that is at least that."""
    return 1 << (least - 1).bit_length()


def minimum(a: Dim, b: Dim) -> Dim:
    if provably_nonnegative(b - a):
        return a
    return b if provably_nonnegative(a - b) else DimFunction("min", *sorted((a, b), key=repr)).dim


def maximum(a: Dim, b: Dim) -> Dim:
    if provably_nonnegative(a - b):
        return a
    return b if provably_nonnegative(b - a) else DimFunction("max", *sorted((a, b), key=repr)).dim


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if isinstance(dim, int):
        return dim
    changes = [(symbol, values[symbol]) for symbol in dim.symbols if symbol in values]
    return _substituted(dim, *changes) if changes else dim


@_remembered
def _substituted(dim: Expr, *changes: tuple[Symbol, Dim]) -> Dim:
    values = dict(changes)

    def replaced(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return values.get(atom, atom.dim)
        assert isinstance(atom, DimFunction)
        return FUNCTIONS[atom.function](substitute(atom.left, values), substitute(atom.right, values))

    return total(product(map(replaced, monomial)) * coefficient for monomial, coefficient in dim.terms)


def map_dims(change: Callable[[Expr], Dim], item: Any) -> Any:
    """`item` with `change` applied to each expression in it, at any depth of tuples."""
    if isinstance(item, tuple):
        return tuple(map_dims(change, part) for part in item)
    return change(item) if isinstance(item, Expr) else item


def evaluate(dim: Dim, values: Mapping[Symbol, int]) -> int:
    """The value of `dim`, all of whose symbols are in `values`."""
    if isinstance(dim, int):
        return dim
    result = 0
    for monomial, term in dim.terms:
        for atom in monomial:
            if isinstance(atom, Symbol):
                term *= values[atom]
            elif isinstance(atom, DimFunction):
                a, b = evaluate(atom.left, values), evaluate(atom.right, values)
                term *= (
                    a // b if atom.function == "div" else min(a, b) if atom.function == "min" else max(a, b)
                )
        result += term
    return result


@_remembered
def stride_of(dim: Dim, symbol: Symbol) -> Dim | None:
    """How much `dim` grows with `symbol`, or None if it is not linear in it."""
    stride = []
    for monomial, coefficient in terms_of(dim):
        others = tuple(atom for atom in monomial if atom != symbol)
        if len(others) < len(monomial) - 1 or any(symbol in atom.symbols for atom in others):
            return None
        if len(others) < len(monomial):
            stride.append((others, coefficient))
    return _collect(stride)


def provably_nonnegative(dim: Dim) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0:
        return low >= 0
    return _nonnegative_at_worst(dim)


@_remembered
def _nonnegative_at_worst(dim: Dim) -> bool:
    """Intervals forget that an index stays below a symbolic size, so this moves each symbol to its worst end,
    indices before the sizes that bound them."""
    for symbol in sorted(symbols_of(dim), key=lambda s: (isinstance(s.high, int), s.name)):
        stride = stride_of(dim, symbol)
        if stride is not None and (bounds(stride)[0] >= 0 or bounds(stride)[1] <= 0):
            worst = symbol.low if bounds(stride)[0] >= 0 else symbol.high
            return provably_nonnegative(substitute(dim, {symbol: worst}))
    return False


FUNCTIONS: Mapping[str, Callable[[Dim, Dim], Dim]] = {
    "div": lambda a, b: a // b,
    "min": minimum,
    "max": maximum,
}


def forget_answers() -> None:
    """Frees the expressions that only the remembered answers hold, which the collector would have to walk."""
    for question in _QUESTIONS:
        question.cache_clear()


@_remembered
def _alone(atom: Atom) -> Expr:
    return _expression((((atom,), 1),))


@_remembered
def _expression(terms: tuple[tuple[Monomial, int], ...]) -> Expr:
    return Expr(terms)


@_remembered
def _sum(a: Expr, b: Dim) -> Dim:
    return a if b == 0 else _collect((*a.terms, *terms_of(b)))


@_remembered
def _product(a: Expr, b: Dim) -> Dim:
    if isinstance(b, int):
        return _expression(tuple([(m, c * b) for m, c in a.terms])) if b else 0
    return _collect([(tuple(sorted(m + n, key=repr)), c * d) for m, c in a.terms for n, d in b.terms])


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = [term for term in sums.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), [atom.text for atom in term[0]]))
    return _expression(tuple(kept)) if kept and kept[0][0] else sums.get((), 0)


@_remembered
def _floor_divide(numerator: Dim, divisor: Dim) -> Dim:
    if bounds(divisor)[1] < 0:
        return -numerator // -divisor
    quotient = _whole_part(numerator, divisor)
    rest = numerator - quotient * divisor
    if isinstance(rest, int) and isinstance(divisor, int):
        return quotient + rest // divisor
    if rest == 0:
        return quotient
    if provably_nonnegative(rest) and provably_nonnegative(divisor - 1 - rest):
        return quotient
    if isinstance(divisor, int):
        low, high = bounds(rest)
        if low // divisor == high // divisor:
            return quotient + low // divisor
        for factor in sorted({math.gcd(c, divisor) for m, c in terms_of(rest) if m} - {1}, reverse=True):
            coarse = _whole_part(rest, factor)
            low, high = bounds(rest - coarse * factor)
            if low >= 0 and high < factor:
                return quotient + coarse // (divisor // factor)
        match terms_of(rest):
            case (((DimFunction("div", inner, int(by)),), 1), *constant) if not any(m for m, _ in constant):
                return quotient + (inner + by * _collect(constant)) // (by * divisor)
    return quotient + DimFunction("div", rest, divisor).dim


def _whole_part(numerator: Dim, divisor: Dim) -> Dim:
    """The terms of `numerator` that the divisor's leading term divides, divided by it."""
    lead, scale = terms_of(divisor)[0]
    whole = []
    for monomial, coefficient in terms_of(numerator):
        left = list(monomial)
        for atom in lead:
            if atom in left:
                left.remove(atom)
        if len(left) == len(monomial) - len(lead) and (coefficient % scale == 0 or not monomial):
            whole.append((tuple(left), coefficient // scale))
    return _collect(whole)


def _bounds(expr: Expr) -> tuple[int, int]:
    low = high = 0
    for monomial, coefficient in expr.terms:
        ends = [coefficient]
        for atom in monomial:
            ends = [end * other for end in (min(ends), max(ends)) for other in _atom_bounds(atom)]
        low, high = low + min(ends), high + max(ends)
    # Intervals forget that x and div(x, c) move together. c * div(x, c) is x less a remainder, which
    # brings that back, and with it the bounds of x % c.
    for monomial, coefficient in sorted(expr.terms, key=lambda term: -len(repr(term[0]))):
        match monomial:
            case (DimFunction("div", inner, int(by)) as atom,) if len(expr.terms) > 1:
                near, far = bounds((expr - atom.dim * coefficient) * by + inner * coefficient)
                slack = -coefficient * (by - 1)
                return max(low, -(-(near + min(slack, 0)) // by)), min(high, (far + max(slack, 0)) // by)
    return low, high


def _atom_bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, max(atom.low, bounds(atom.high)[1])
    assert isinstance(atom, DimFunction)
    (a, b), (c, d) = bounds(atom.left), bounds(atom.right)
    if atom.function == "div":
        ends = [n // max(by, 1) for n in (a, b) for by in (c, d)]
        return min(ends), max(ends)
    pick = min if atom.function == "min" else max
    return pick(a, c), pick(b, d)
