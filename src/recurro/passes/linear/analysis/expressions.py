"""A step's arithmetic as formulas over labelled axes, with no views left in them."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace

from recurro.ir.dtype import DType
from recurro.ir.graph import Value
from recurro.ops import primitives as p
from recurro.passes.linear.analysis.labels import Label, Labels, atoms


class Obstacle(Exception):
    """The exception that says why a carry cannot be chunked, in words for the author of the cell."""


@dataclass(frozen=True, eq=False)
class Formula:
    """It is a function of some `operands`, and of the indexes in `labels`. Equal ones have equal fields."""

    dtype: DType
    labels: Labels = ()
    operands: tuple["Formula", ...] = ()

    @functools.cached_property
    def _key(self) -> tuple[object, ...]:
        return (type(self), *(getattr(self, field.name) for field in fields(self)))

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Formula) and self._key == other._key)

    @functools.cached_property
    def has_state(self) -> bool:
        return isinstance(self, StateItself) or any(x.has_state for x in self.operands)

    @functools.cached_property
    def count(self) -> int:
        """Of its nodes, as a tree."""
        return 1 + sum(x.count for x in self.operands)

    @property
    def varies(self) -> Labels:
        """The labels that its value depends on."""
        inner = dict.fromkeys(label for x in self.operands for label in x.varies)
        own = (label for label in atoms(self.labels) if label.fixed is None)
        return tuple(inner | dict.fromkeys(own))

    def meets(self, labels: Iterable[Label]) -> bool:
        """Whether it varies along any of these."""
        return not set(self.varies).isdisjoint(labels)

    def nodes(self) -> Iterator["Formula"]:
        yield self
        for operand in self.operands:
            yield from operand.nodes()

    def relabelled(self, labels: Mapping[Label, Label]) -> "Formula":
        """With atoms for labels, of which some are replaced."""
        own = tuple(labels.get(x, x) for x in atoms(self.labels))
        return replace(self, labels=own, operands=tuple(x.relabelled(labels) for x in self.operands))


@dataclass(frozen=True, eq=False, kw_only=True)
class Leaf(Formula):
    """A value that does not need the state. It is either of the body, or of the graph around the scan.

    A constant needs no labels for the axes along which it repeats itself.
    """

    value: Value


@dataclass(frozen=True, eq=False, kw_only=True)
class FixedNumber(Formula):
    value: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Same(Leaf):
    """An identity matrix. It is one, or true, where its two labels are equal."""


@dataclass(frozen=True, eq=False, kw_only=True)
class StateItself(Formula):
    """The carry as it enters the step, or `after` it."""

    after: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Applied(Formula):
    op: p.Pointwise | p.Cast


@dataclass(frozen=True, eq=False)
class Summed(Formula):
    """The sum of its operand over its labels."""

    @property
    def varies(self) -> Labels:
        own = atoms(self.labels)
        return tuple(label for label in self.operands[0].varies if label not in own)


@dataclass(frozen=True, eq=False, kw_only=True)
class StateRead(Formula):
    """The product of the state with its operand, a vector. That is summed over one side of the state, and
    the result has the `labels` of the other."""

    summed: Labels
    after: bool

    @property
    def varies(self) -> Labels:
        return (*(label for label in self.operands[0].varies if label not in self.summed), *self.labels)


def applied(function: str, *operands: Formula) -> Formula:
    dtype = DType.BOOL if function == "not" else operands[-1].dtype
    return Applied(dtype, (), operands, op=p.Pointwise(function))


def converted(x: Formula, dtype: DType) -> Formula:
    return x if x.dtype is dtype else Applied(dtype, (), (x,), op=p.Cast(dtype))


def product_of(factors: Iterable[Formula], dtype: DType) -> Formula:
    """A factor of bools is a mask. Where it is false the product is zero, whatever the others hold."""
    ordered = sorted(factors, key=lambda x: len(x.varies))
    numbers = [converted(x, dtype) for x in ordered if x.dtype is not DType.BOOL]
    result = _folded("mul", numbers or [FixedNumber(dtype, value=1)])
    for mask in dict.fromkeys(x for x in ordered if x.dtype is DType.BOOL):
        result = applied("select", mask, result, FixedNumber(dtype, value=0))
    return result


def sum_of(terms: Iterable[Formula], dtype: DType) -> Formula:
    return _folded("add", list(terms) or [FixedNumber(dtype, value=0)])


def rewritten(x: Formula, change: Callable[[Formula], Formula | None]) -> Formula:
    """Replaces the outermost parts for which `change` gives a formula."""
    return change(x) or replace(x, operands=tuple(rewritten(y, change) for y in x.operands))


def is_spread(x: Formula) -> bool:
    """Whether it is made of smaller tensors alone, as an outer product is."""
    return bool(x.varies) and not leaves_over(x, x.varies)


def leaves_over(x: Formula, labels: Labels) -> set[Formula]:
    """Its leaves that vary along all of these labels, but for identity matrices."""
    own = set(atoms(labels))
    return {y for y in x.nodes() if type(y) is Leaf and own <= set(y.varies)}


def _folded(function: str, operands: list[Formula]) -> Formula:
    return functools.reduce(functools.partial(applied, function), operands)
