"""Decides whether a carry is a linear matrix state, and finds its gates, updates and reads.

The next state is multiplied out into terms. One that holds the state as it is has a gate. One without the
state must be an outer product. One that sums over the state is feedback, along the labels that are the keys.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recurro.ir.dims import product
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Value
from recurro.ops import primitives as p
from recurro.passes.linear.expressions import (
    Formula,
    Leaf,
    Obstacle,
    Read,
    State,
    Summed,
    converted,
    product_of,
    rewritten,
    sum_of,
)
from recurro.passes.linear.labels import Label, Labels, align, atoms, fresh, size_of
from recurro.passes.linear.reading import MAX_RANK, Reader, Surroundings
from recurro.passes.linear.terms import Term, terms_of
from recurro.passes.linear.uses import dependents, results_of

#: The most channels on one side of a state. Further value channels become items.
MAX_CHANNELS = 1024
_EACH_ELEMENT = "it has a gate for each element, so a chunk would be no matrix product"


class LinearUpdate(NamedTuple):
    """An outer product that a step adds. `feedback` has each vector that reads, and its factor if any."""

    key: Formula
    value: Formula | None
    feedback: tuple[tuple[Formula, Formula | None], ...]


class Result(NamedTuple):
    """A value of the body, its labels, and its formula in `Read`s."""

    value: Value
    labels: Labels
    formula: Formula


@dataclass(frozen=True)
class LinearCarry:
    """A carry in the form that `ChunkOfSteps` takes. Its `labels` are `items`, `keys` and `values`."""

    labels: Labels
    items: Labels
    keys: Labels
    values: Labels
    key_gate: Formula | None
    value_gate: Formula | None
    updates: tuple[LinearUpdate, ...]
    results: tuple[Result, ...]
    #: The labels of the steps, which the leaves from around the scan have.
    time: Labels
    #: The items that have lengths of their own.
    rows: Labels
    #: Whether the cell itself rounds the state to bfloat16 for its products.
    rounds_state: bool

    @property
    def formulas(self) -> Iterator[Formula]:
        yield from filter(None, (self.key_gate, self.value_gate))
        for key, value, feedback in self.updates:
            yield from filter(None, (key, value, *(x for pair in feedback for x in pair)))
        yield from (x.formula for x in self.results)

    @property
    def has_column_systems(self) -> bool:
        """Whether each column of the state needs a triangular system of its own."""
        scales = [scale for x in self.updates for _, scale in x.feedback]
        return bool(scales) and any(x and _meets(x, self.values) for x in (self.value_gate, *scales))

    @property
    def leaves(self) -> list[Leaf]:
        return list(dict.fromkeys(x for root in self.formulas for x in root.nodes() if isinstance(x, Leaf)))


def linear_carry(op: p.Scan, body: IRGraph, position: int, around: Surroundings, rows: int) -> LinearCarry:
    """Describes one carry, or raises an `Obstacle`. Its first `rows` axes have lengths of their own."""
    carry, following = body.inputs[position], body.outputs[position]
    dependent, later = dependents(body, op.carries, position)
    if following not in dependent or not carry.dtype.is_float:
        raise Obstacle("it has no state that decays or grows")
    by_row, rest = fresh(carry.shape[:rows]), fresh(carry.shape[rows:])
    step = Reader(carry, dependent, later, around).formula(following, by_row + rest)
    terms_of(step)  # Most cells end here.
    if following in later:
        raise Obstacle("the step feeds the state back through another state")
    reader = Reader(carry, dependent, later, around, following)
    wanted = [(x, fresh(x.shape)) for x in results_of(body, position, dependent, later)]
    results = [Result(x, labels, reader.formula(x, labels)) for x, labels in wanted]
    _align_states([step, *(x.formula for x in results)], by_row + rest)
    casts = (x for x in dependent if x.dtype is DType.BF16 and x.producer and x.producer.op == p.Cast.name)
    rounds = any(product(x.shape) == product(carry.shape) and x is not following for x in casts)
    sides = _Sides(atoms(by_row + rest), carry.dtype.computed_as)
    return sides.described(terms_of(step), results, atoms(by_row), atoms([around.time]), rounds)


def _align_states(formulas: Sequence[Formula], labels: Labels) -> None:
    states = [x for root in formulas for x in root.nodes() if isinstance(x, State)]
    while any([x.size for x in atoms(y.labels)] != [x.size for x in atoms(labels)] for y in states):
        if not all(align(x.labels, labels) for x in states):
            raise Obstacle("the state is cut into heads in two ways that do not match")


class _Sides:
    """Sorts the factors of terms by the side of the state that they belong to."""

    def __init__(self, labels: Labels, dtype: DType) -> None:
        self._labels, self._dtype = labels, dtype
        self._keys: Labels = ()
        self._values: Labels = ()

    def described(
        self, terms: Sequence[Term], results: Sequence[Result], rows: Labels, time: Labels, rounds: bool
    ) -> LinearCarry:
        # A term without the state may have had it, behind a factor of zero.
        gates = [x for x in terms if x.state and not self._summed_side(x)]
        added = [y for x in terms if x not in gates for y in self._of_rank_one(x)]
        if any(x.state and x.state.labels != self._labels for x in gates):
            raise Obstacle("the step moves the state's elements about")
        results = [self._with_own_labels(x) for x in results]
        reads = [term for x in results for site in _sites(x.formula) for term in terms_of(site) if term.state]
        self._choose_sides(gates, added, reads, rows)
        items = tuple(x for x in self._labels if x not in (*self._keys, *self._values))
        return LinearCarry(
            self._labels,
            items,
            self._keys,
            self._values,
            *self._gates(gates),
            self._updates(added),
            tuple(x._replace(formula=rewritten(x.formula, self._in_reads)) for x in results),
            time,
            rows,
            rounds,
        )

    def _summed_side(self, term: Term) -> Labels:
        """The labels of the state over which a term sums it."""
        pairs = zip(term.state.labels, self._labels, strict=True) if term.state else ()
        return tuple(own for found, own in pairs if found in term.summed)

    def _of_rank_one(self, term: Term) -> Iterator[Term]:
        """Takes apart a short sum of outer products."""
        own = term.state.labels if term.state else ()
        for group in term.groups():
            free = {label for x in group.factors for label in x.varies if label in self._labels}
            # In a dot product, all the factors vary along the same axes of the state.
            if (
                all(free <= set(x.varies) for x in group.factors if not isinstance(x, State))
                and not group.state
            ):
                continue
            if group.state and free <= set(own):
                continue
            extra = tuple(x for x in group.summed if x not in own)
            if extra and isinstance(size := size_of(extra), int) and size <= MAX_RANK:
                for each in term.unrolled(extra):
                    yield from self._of_rank_one(each)
                return
        yield term

    def _with_own_labels(self, result: Result) -> Result:
        """Gives a result the state's labels in place of those that run along the state."""
        formula, pairs = result.formula.relabelled({}), set[tuple[Label, Label]]()
        for site in _sites(formula):
            for state in filter(None, (term.state for term in terms_of(site))):
                pairs.update(x for x in zip(state.labels, self._labels, strict=True) if x[0] in site.varies)
        if len(pairs) != len(own := dict(pairs)) or len(pairs) != len(set(own.values())):
            raise Obstacle("one value reads the state along different axes")
        return Result(
            result.value, tuple(own.get(x, x) for x in atoms(result.labels)), formula.relabelled(own)
        )

    def _choose_sides(
        self, gates: Sequence[Term], added: Sequence[Term], reads: Sequence[Term], rows: Labels
    ) -> None:
        """The values are labels along which no key varies. Those with a gate of their own are items instead,
        if that leaves any."""
        sides = list(dict.fromkeys(self._summed_side(x) for x in (*added, *reads) if x.state))
        if not sides:
            raise Obstacle("no product reads it")
        keys, others = sides[0], [x for x in self._labels if x not in sides[0]]
        groups = (
            x
            for term in (*gates, *added, *reads)
            if self._summed_side(term) in ((), keys)
            for x in term.groups()
        )
        of_keys = [
            y for x in groups for y in x.factors if not isinstance(y, State) and (x.state or _meets(y, keys))
        ]
        taken = {*rows, *(label for x in of_keys for label in x.varies)}
        free = [x for x in others if x not in taken and isinstance(x.size, int)]
        scales = (x for term in (*gates, *(x for x in added if x.state)) for x in term.factors)
        gated = {label for x in scales if not isinstance(x, State) for label in x.varies}
        values = sides[1] if sides[1:] else tuple([x for x in free if x not in gated] or free[-1:])
        while not sides[1:] and values[1:] and product(x.size for x in values) > MAX_CHANNELS:  # type: ignore[operator]
            values = values[1:]
        if not values or not set(values) <= set(free) or sides[2:] or _meets_any(keys, rows):
            raise Obstacle(self._why_no_matrix(gates, added, keys))
        if not all(isinstance(n := size_of(x), int) and n <= MAX_CHANNELS for x in (keys, values)):
            raise Obstacle(f"a side of its matrix is not a fixed size of at most {MAX_CHANNELS}")
        self._keys, self._values = keys, values

    def _why_no_matrix(self, gates: Sequence[Term], added: Sequence[Term], keys: Labels) -> str:
        if any(x.state and _meets(y, keys) for term in added for x in term.groups() for y in x.factors):
            return "the state is multiplied by a full matrix"
        if any(
            not isinstance(x, State) and len(x.varies) > 1 and set(self._labels[-2:]) <= set(x.varies)
            for term in gates
            for x in term.factors
        ):
            return _EACH_ELEMENT
        return "what a step adds to it is no outer product of two vectors"

    def _parted(self, term: Term, fault: str) -> tuple[list[Formula], list[Formula], list[Formula]]:
        """The factors that vary along the keys, along the values, and along neither, but for the state's."""
        found: tuple[list[Formula], list[Formula], list[Formula]] = [], [], []
        for x in (self._whole(group) for group in term.groups() if not group.state):
            if _meets(x, self._keys) and _meets(x, self._values):
                raise Obstacle(fault)
            found[0 if _meets(x, self._keys) else 1 if _meets(x, self._values) else 2].append(x)
        return found

    def _whole(self, group: Term) -> Formula:
        if not group.summed:
            return group.factors[0]
        return Summed(self._dtype, group.summed, (self._product(group.factors),))

    def _gates(self, terms: Sequence[Term]) -> tuple[Formula | None, Formula | None]:
        """That of the keys and that of the values. In a sum, only one of the two may differ between terms."""
        parts = [self._parted(x, _EACH_ELEMENT) for x in terms]
        by_key, by_value = ({_bag(x[side]) for x in parts} for side in range(2))
        if len(by_key) > 1 and len(by_value) > 1:
            raise Obstacle(_EACH_ELEMENT)
        if not parts:
            return self._sum([]), None
        if any(by_value) and (len(by_value) > 1 or not any(by_key)):
            return self._product_if_any(parts[0][0]), self._sum([*v, *rest] for _, v, rest in parts)
        scales = [[*k, *rest] for k, _, rest in parts]
        return None if scales == [[]] else self._sum(scales), self._product_if_any(parts[0][1])

    def _updates(self, terms: Sequence[Term]) -> tuple[LinearUpdate, ...]:
        """Terms with the same key make one update. Reads that have the same factor along the values join."""
        by_key: dict[object, tuple[list[Formula], list[list[Formula]], dict[object, list[_Fed]]]] = {}
        for term in terms:
            key, value, rest = self._parted(term, "what a step adds to it is no outer product of two vectors")
            masks = [x for x in rest if x.dtype is DType.BOOL]
            _, values, reads = by_key.setdefault(_bag([*key, *masks]), ([*key, *masks], [], {}))
            if term.state is None:
                values.append([*value, *rest])
            elif (read := self._read(term)).summed != self._keys or _meets(read, self._keys):
                raise Obstacle("the state is multiplied by a full matrix, or from both sides")
            else:
                reads.setdefault(_bag(value), []).append(_Fed([read.operands[0], *masks], value, rest))
        if not 0 < len(by_key) <= MAX_RANK:
            raise Obstacle(f"a step adds {len(by_key)} outer products to it, and not 1 to {MAX_RANK}")
        return tuple(
            LinearUpdate(
                self._product(key),
                self._sum(values) if values else None,
                tuple(map(self._fed, reads.values())),
            )
            for key, values, reads in by_key.values()
        )

    def _fed(self, reads: Sequence["_Fed"]) -> tuple[Formula, Formula | None]:
        if len(reads) == 1:
            return self._product(reads[0].vector), self._product_if_any([*reads[0].by_value, *reads[0].rest])
        return self._sum([*x.vector, *x.rest] for x in reads), self._product_if_any(reads[0].by_value)

    def _read(self, term: Term) -> Read:
        """The part of a term that sums over the state."""
        (group,) = (x for x in term.groups() if x.state)
        state = group.state
        assert state is not None
        summed = self._summed_side(term)
        kept = self._values if summed == self._keys else self._keys
        if any(
            x not in term.summed and x is not own for x, own in zip(state.labels, self._labels, strict=True)
        ):
            raise Obstacle("the step moves the state's elements about")
        if any(_meets(x, (*summed, *kept)) for x in group.factors if x is not state):
            raise Obstacle("the state is multiplied by a full matrix")
        own = group.relabelled({x: y for x, y in zip(state.labels, self._labels, strict=True) if y in summed})
        parts = (self._whole(x) for x in own.groups() if not x.state)
        return Read(self._dtype, kept, (self._product(parts),), summed=summed, after=state.after)

    def _in_reads(self, x: Formula) -> Formula | None:
        if not (x.has_state and isinstance(x, Summed | State)):
            return None
        products = []
        for term in terms_of(x):
            if term.state and not self._summed_side(term):
                raise Obstacle("a product takes the state's elements one by one")
            parts = [self._whole(group) for group in term.groups() if not group.state]
            products.append([*parts, self._read(term)] if term.state else parts)
        return converted(self._sum(products), x.dtype)

    def _product(self, factors: Iterable[Formula]) -> Formula:
        return product_of(factors, self._dtype)

    def _product_if_any(self, factors: Sequence[Formula]) -> Formula | None:
        return self._product(factors) if factors else None

    def _sum(self, products: Iterable[Iterable[Formula]]) -> Formula:
        return sum_of(map(self._product, products), self._dtype)


class _Fed(NamedTuple):
    """The factors of a term of feedback: of the vector that reads, along the values, and the rest."""

    vector: list[Formula]
    by_value: list[Formula]
    rest: list[Formula]


def _sites(x: Formula) -> Iterator[Formula]:
    """The outermost sums over the state."""
    if isinstance(x, Summed | State):
        yield from [x] * x.has_state
    else:
        for operand in x.operands:
            yield from _sites(operand)


def _meets(x: Formula, labels: Labels) -> bool:
    return _meets_any(x.varies, labels)


def _meets_any(first: Labels, second: Labels) -> bool:
    return not set(first).isdisjoint(second)


def _bag(factors: Iterable[Formula]) -> frozenset[tuple[Formula, int]]:
    return frozenset(Counter(factors).items())
