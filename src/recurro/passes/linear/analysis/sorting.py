"""Sorts the factors of terms by the side of the state that they vary along, and joins like terms."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recurro.ir.dtype import DType
from recurro.passes.linear.analysis.expressions import (
    Formula,
    Obstacle,
    StateRead,
    Summed,
    converted,
    product_of,
    sum_of,
)
from recurro.passes.linear.analysis.form import LinearUpdate
from recurro.passes.linear.analysis.labels import Labels
from recurro.passes.linear.analysis.reading import MAX_RANK
from recurro.passes.linear.analysis.sides import EACH_ELEMENT, FULL_MATRIX, NO_OUTER_PRODUCT, summed_side
from recurro.passes.linear.analysis.terms import Monomial, terms_of

MOVED = "the step moves the state's elements to other places"


class _Factors(NamedTuple):
    """Those of a term that vary along the keys, along the values, and along neither, but for the state's."""

    by_key: list[Formula]
    by_value: list[Formula]
    rest: list[Formula]

    @property
    def masks(self) -> list[Formula]:
        return [x for x in self.rest if x.dtype is DType.BOOL]


@dataclass(frozen=True)
class Sorter:
    """It builds formulas of `dtype`, for a state with these labels."""

    labels: Labels
    keys: Labels
    values: Labels
    dtype: DType

    def gates(self, terms: Sequence[Monomial]) -> tuple[Formula | None, Formula | None]:
        """That of the keys and that of the values. In a sum, only one of the two may differ between terms."""
        parts = [self._sorted(x, EACH_ELEMENT) for x in terms]
        by_key, by_value = {_bag(x.by_key) for x in parts}, {_bag(x.by_value) for x in parts}
        if len(by_key) > 1 and len(by_value) > 1:
            raise Obstacle(EACH_ELEMENT)
        if any(by_value) and (len(by_value) > 1 or not any(by_key)):
            return self._product_if_any(parts[0].by_key), self._sum([*x.by_value, *x.rest] for x in parts)
        scales = [[*x.by_key, *x.rest] for x in parts]
        return None if scales == [[]] else self._sum(scales), self._product_if_any(
            parts[0].by_value if parts else ()
        )

    def updates(self, terms: Sequence[Monomial]) -> tuple[LinearUpdate, ...]:
        """Terms with the same key make one update. A mask clears the key too, which may be NaN behind it."""
        by_key: dict[Hashable, list[tuple[Monomial, _Factors]]] = {}
        for term in terms:
            parts = self._sorted(term, NO_OUTER_PRODUCT)
            by_key.setdefault(_bag([*parts.by_key, *parts.masks]), []).append((term, parts))
        if not 0 < len(by_key) <= MAX_RANK:
            raise Obstacle(f"a step adds {len(by_key)} outer products to the state, and not 1 to {MAX_RANK}")
        return tuple(map(self._update, by_key.values()))

    def in_reads(self, site: Formula) -> Formula:
        """A sum over the state, in terms of `StateRead`s."""
        terms = terms_of(site)
        plain = [[self._whole(group) for group in x.groups()] for x in terms if x.state is None]
        reads = self._joined((x, self._sorted(x, FULL_MATRIX)) for x in terms if x.state)
        return converted(self._sum([*plain, *([read, *scale] for read, scale in reads)]), site.dtype)

    def _update(self, terms: Sequence[tuple[Monomial, _Factors]]) -> LinearUpdate:
        values = [[*x.by_value, *x.rest] for term, x in terms if term.state is None]
        reads = self._joined((term, x._replace(by_key=[])) for term, x in terms if term.state)
        if any(read.summed != self.keys for read, _ in reads):
            raise Obstacle("the state is multiplied from both sides")
        return LinearUpdate(
            self._product([*terms[0][1].by_key, *terms[0][1].masks]),
            self._sum(values) if values else None,
            tuple((read.operands[0], self._product_if_any(scale)) for read, scale in reads),
        )

    def _joined(self, terms: Iterable[tuple[Monomial, _Factors]]) -> list[tuple[StateRead, list[Formula]]]:
        """Each read, with its other factors. Terms that differ only in vectors and numbers make one."""
        alike: dict[Hashable, list[tuple[StateRead, _Factors]]] = {}
        for term, x in terms:
            read = self._read(term, x.masks)
            alike.setdefault((read.summed, read.after, _bag([*x.by_key, *x.by_value])), []).append((read, x))
        found = []
        for (read, x), *others in alike.values():
            if others:
                vector = self._sum([*y.operands, *own.rest] for y, own in [(read, x), *others])
                read = StateRead(self.dtype, read.labels, (vector,), summed=read.summed, after=read.after)
            found.append((read, [*x.by_key, *x.by_value, *([] if others else x.rest)]))
        return found

    def _read(self, term: Monomial, masks: Sequence[Formula]) -> StateRead:
        """The part of a term that sums over the state."""
        (group,), summed = (x for x in term.groups() if x.state), summed_side(term, self.labels)
        state, kept = group.state, self.values if summed == self.keys else self.keys
        assert state is not None
        pairs = list(zip(state.labels, self.labels, strict=True))
        if not summed or any(found is not own and own not in summed for found, own in pairs):
            raise Obstacle(MOVED)
        if any(x.meets((*summed, *kept)) for x in group.factors if x is not state):
            raise Obstacle(FULL_MATRIX)
        vector = group.relabelled({found: own for found, own in pairs if own in summed})
        factors = [*(self._whole(x) for x in vector.groups() if not x.state), *masks]
        return StateRead(self.dtype, kept, (self._product(factors),), summed=summed, after=state.after)

    def _sorted(self, term: Monomial, fault: str) -> _Factors:
        found = _Factors([], [], [])
        for x in (self._whole(group) for group in term.groups() if not group.state):
            if x.meets(self.keys) and x.meets(self.values):
                raise Obstacle(fault)
            found[0 if x.meets(self.keys) else 1 if x.meets(self.values) else 2].append(x)
        return found

    def _whole(self, group: Monomial) -> Formula:
        return (
            Summed(self.dtype, group.summed, (self._product(group.factors),))
            if group.summed
            else group.factors[0]
        )

    def _product(self, factors: Iterable[Formula]) -> Formula:
        return product_of(factors, self.dtype)

    def _product_if_any(self, factors: Sequence[Formula]) -> Formula | None:
        return self._product(factors) if factors else None

    def _sum(self, products: Iterable[Iterable[Formula]]) -> Formula:
        return sum_of(map(self._product, products), self.dtype)


def _bag(factors: Iterable[Formula]) -> frozenset[tuple[Formula, int]]:
    return frozenset(Counter(factors).items())
