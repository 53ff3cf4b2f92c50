"""Multiplies a formula out into a sum of terms, each of which holds the state at most once."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from recurro.ir.dims import Dim
from recurro.ops import primitives as p
from recurro.passes.linear.analysis.expressions import (
    Applied,
    FixedNumber,
    Formula,
    Obstacle,
    Same,
    StateItself,
    Summed,
    applied,
    is_spread,
)
from recurro.passes.linear.analysis.labels import Label, Labels, atoms

#: Each delta rule that follows another doubles the terms. With more, chunks compile slowly and gain nothing.
MAX_TERMS = 48
_SUMS = (p.Pointwise("add"), p.Pointwise("sub"))


class Monomial(NamedTuple):
    """The product of `factors`, summed over the labels `summed`. A factor of bools is a mask."""

    factors: tuple[Formula, ...]
    summed: Labels = ()

    @property
    def state(self) -> StateItself | None:
        return next((x for x in self.factors if isinstance(x, StateItself)), None)

    def relabelled(self, labels: Mapping[Label, Label]) -> "Monomial":
        """A label that is replaced is no longer summed over."""
        summed = tuple(x for x in atoms(self.summed) if x not in labels)
        return Monomial(tuple(x.relabelled(labels) for x in self.factors), summed)

    def groups(self) -> list["Monomial"]:
        """Its independent factors: those that share a summed label stay together."""
        groups = [Monomial((x,), tuple(n for n in self.summed if n in x.varies)) for x in self.factors]
        for label in self.summed:
            joined = [x for x in groups if label in x.summed] or [Monomial((), (label,))]
            groups = [*(x for x in groups if label not in x.summed), _times(joined)]
        return groups

    def unrolled(self, labels: Labels) -> Iterator["Monomial"]:
        """One term for each value of these summed labels."""
        sizes = (range(x.size) for x in labels if isinstance(x.size, int))
        for index in itertools.product(*sizes):
            yield self.relabelled({x: _fixed(x.size, n) for x, n in zip(labels, index, strict=True)})


def terms_of(x: Formula) -> list[Monomial]:
    """It raises an `Obstacle` if the formula is not linear in the state."""
    return [_without_identities(term.relabelled({})) for term in _expanded(x)]


def _expanded(x: Formula) -> list[Monomial]:
    if isinstance(x, FixedNumber):
        return [] if x.value == 0 else [Monomial(() if x.value == 1 else (x,))]
    if isinstance(x, Summed):
        # Each use of a sum needs labels of its own, since two uses may meet in one term.
        own = {label: Label(label.size) for label in atoms(x.labels)}
        terms = _expanded(x.operands[0].relabelled(own))
        return [Monomial(term.factors, (*term.summed, *own.values())) for term in terms]
    found = _opened(x) if isinstance(x, Applied) and _may_open(x) else None
    if found is not None and len(found) > MAX_TERMS:
        raise Obstacle(f"its update multiplies out to more than {MAX_TERMS} terms")
    if found is None and isinstance(x, Applied) and x.has_state:
        name = x.op.function if isinstance(x.op, p.Pointwise) else f"a cast to {x.dtype}"
        raise Obstacle(f"it is not linear: the state passes through {name}")
    return [Monomial((x,))] if found is None else found


def _may_open(x: Applied) -> bool:
    """Besides the state and outer products, a vector is parted from a number that scales it."""
    if x.has_state or is_spread(x):
        return True
    if x.op in (p.Pointwise("mul"), p.Pointwise("div")):
        return any(len(y.varies) < len(x.varies) for y in x.operands)
    return x.op == p.Pointwise("neg")


def _opened(x: Applied) -> list[Monomial] | None:
    a, b, minus = x.operands[0], x.operands[-1], [Monomial((FixedNumber(x.dtype, value=-1),))]
    if not x.dtype.is_float:
        return None
    match x.op:
        case p.Cast() if a.dtype.is_float or isinstance(a, Same):
            return _expanded(a)
        case p.Pointwise("add"):
            return [*_expanded(a), *_expanded(b)]
        case p.Pointwise("sub"):
            return [*_expanded(a), *_products(minus, _expanded(b))]
        case p.Pointwise("neg"):
            return _products(minus, _expanded(a))
        case p.Pointwise("mul"):
            left, right = _expanded(a), _expanded(b)
            if a.has_state and b.has_state:
                raise Obstacle("it is not linear: the state is multiplied by itself")
            return _products(left, right)
        case p.Pointwise("div") if not b.has_state:
            return _products(_expanded(a), [Monomial((applied("div", FixedNumber(b.dtype, value=1), b),))])
        case p.Pointwise("select") if not a.has_state:
            chosen, other = (_expanded(y) for y in x.operands[1:])
            return [*_products([Monomial((a,))], chosen), *_products([Monomial((applied("not", a),))], other)]
        case p.Pointwise("exp") if not x.has_state and isinstance(a, Applied) and a.op in _SUMS:
            first, second = a.operands
            second = second if a.op == _SUMS[0] else applied("neg", second)
            return _expanded(applied("mul", applied("exp", first), applied("exp", second)))
    return None


def _products(left: Sequence[Monomial], right: Sequence[Monomial]) -> list[Monomial]:
    return [_times(pair) for pair in itertools.product(left, right)]


def _times(terms: Iterable[Monomial]) -> Monomial:
    factors, summed = zip(*terms, strict=True)
    return Monomial(tuple(itertools.chain(*factors)), tuple(dict.fromkeys(itertools.chain(*summed))))


def _without_identities(term: Monomial) -> Monomial:
    """A sum over one label of an identity matrix only renames that label."""
    for n, factor in enumerate(term.factors):
        if isinstance(factor, Same) and len(factor.labels) == 2:
            for old, new in (factor.labels, factor.labels[::-1]):
                if old in term.summed:
                    rest = Monomial((*term.factors[:n], *term.factors[n + 1 :]), term.summed)
                    return _without_identities(rest.relabelled({old: new}))
    return term


@functools.cache
def _fixed(size: Dim, index: int) -> Label:
    """Formulas that pick the same element must be equal."""
    return Label(size, index)
