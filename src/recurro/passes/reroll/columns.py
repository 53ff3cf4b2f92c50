"""Keeps those columns of matched nodes that make a loop together, and finds how many steps it has.

The columns are lined up at their ends, since a loop's first steps differ more often than its last ones.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from recurro.ir.graph import IRGraph, Node, Value
from recurro.passes.reroll.matching import Column
from recurro.passes.reroll.repeat import Repeat

#: A step may read what was computed up to so many steps before it.
_MAX_DELAY = 8
#: So many last steps may differ from the others.
_MAX_ODD = 2


class _Read(NamedTuple):
    """What the nodes of one column read at one position, last step first, as far as it is regular.

    With a `source`, that is a result of that column, from `delay` steps before.
    """

    values: list[Value]
    source: int | None = None
    delay: int = 0

    @property
    def is_shared(self) -> bool:
        return self.source is None and self.values[0] is self.values[1]

    def from_outside(self, steps: int) -> Sequence[Value]:
        if self.source is not None:
            return self.values[max(steps - self.delay, 0) : steps]
        return self.values[: 1 if self.is_shared else steps]


class Columns:
    """Those of the columns that one loop of at least `least` steps can take. There may be none.

    `order` is the graph in which they lie, with the repeats that have been found so far.
    """

    def __init__(self, columns: Sequence[Column], order: Sequence[Node | Repeat], least: int) -> None:
        self._order, self._least = order, least
        columns = _without_odd_ends([column for column in columns if len(column) >= least])
        self._kept = {n: column for n, column in enumerate(columns) if len(column) >= least}
        self._places = {node: (n, at) for n, column in self._kept.items() for at, node in enumerate(column)}
        self._reads = {n: self._reads_of(column) for n, column in self._kept.items()}
        self._skipped = 0
        while self._kept and (unfit := self._short() or self._idle() or self._entangled()):
            self._drop(unfit)
        self.steps = self._most_steps() - self._skipped if self._kept else 0
        self.size = self.steps * len(self._kept)

    @property
    def carry_count(self) -> int:
        return len({x.values[0] for reads in self._reads.values() for x in reads if x.delay})

    def turned(self) -> "Columns":
        """The loop with its steps cut elsewhere, as suits one whose last step is incomplete."""
        shortest = min(map(len, self._kept.values()))
        columns = [x[1:] if len(x) > shortest else x for x in self._kept.values()]
        is_same = columns == list(self._kept.values())
        return self if is_same else Columns(columns, self._order, self._least)

    def repeat(self, outputs: Collection[Value]) -> Repeat:
        """`outputs` are the graph's."""
        steps, last = self.steps, {column[0]: n for n, column in self._kept.items()}
        numbers = [last[x] for x in self._order if isinstance(x, Node) and x in last]
        columns = [self._kept[n][steps - 1 :: -1] for n in numbers]
        inside = {node for column in columns for node in column}
        needed = {*outputs, *(x for item in self._order if item not in inside for x in item.inputs)}
        made = (list(x) for column in columns for x in zip(*(node.outputs for node in column), strict=True))
        results = [x for x in made if not needed.isdisjoint(x)]
        # In one step two of these may be the same value, so each goes by all its values.
        carries, sequences, shared = (defaultdict[tuple[Value, ...], Value](Value) for _ in range(3))
        copies = {x: Value(x.type, x.name) for node in last for x in node.outputs}

        def operand(read: _Read) -> Value:
            if read.delay:
                return [carries[x] for x in self._delayed(read)][-1]
            if read.source is not None:
                return copies[read.values[0]]
            return shared[read.values[0],] if read.is_shared else sequences[(*read.values[steps - 1 :: -1],)]

        nodes = []
        for n in numbers:
            node, operands = self._kept[n][0], map(operand, self._reads[n])
            inputs = tuple([x and next(operands) for x in node.inputs])
            nodes.append(replace(node, inputs=inputs, outputs=tuple([copies[x] for x in node.outputs])))
        following = [copies.get(x[-1]) or carries[self._younger(x, carries)] for x in carries]
        body = IRGraph(
            (*carries.values(), *sequences.values(), *shared.values()),
            tuple(nodes),
            (*following, *(copies[x[-1]] for x in results)),
        )
        lists = ([list(x) for x in each] for each in (carries, sequences))
        return Repeat(
            body, list(zip(*columns, strict=True)), next(lists), next(lists), [x for (x,) in shared], results
        )

    def _delayed(self, read: _Read) -> Iterator[tuple[Value, ...]]:
        """A value that waits several steps passes through as many carries."""
        assert read.source is not None
        column = self._kept[read.source]
        output = column[read.delay].outputs.index(read.values[0])
        values = (*(node.outputs[output] for node in column[: read.delay]), *read.values[: self.steps])
        return (values[n : n + self.steps + 1][::-1] for n in range(read.delay))

    @staticmethod
    def _younger(carry: tuple[Value, ...], carries: Iterable[tuple[Value, ...]]) -> tuple[Value, ...]:
        """The carry that holds each of this one's values a step earlier."""
        return next(x for x in carries if x[:-1] == carry[1:])

    def _reads_of(self, column: Column) -> list[_Read]:
        operands = zip(*(node.inputs for node in column), strict=True)
        return [self._read(list(filter(None, values))) for values in operands if values[0] is not None]

    def _read(self, values: list[Value]) -> _Read:
        first = values[0]
        if first is values[1]:
            return _Read(values[: _count(x is first for x in values)])
        source, delay = self._places.get(first.producer) or (None, 0)  # type: ignore[arg-type]
        if source is None or delay > _MAX_DELAY:
            return _Read(values[: _count(x.producer not in self._places for x in values)])
        makers = self._kept[source][delay:]
        output = makers[0].outputs.index(first)
        regular = _count(x is node.outputs[output] for x, node in zip(values, makers, strict=False))
        # A carry may start from any value.
        return _Read(values[: regular + bool(delay)], source, delay)

    def _length(self, n: int) -> int:
        return min([len(self._kept[n]), *(len(x.values) for x in self._reads[n])])

    def _most_steps(self) -> int:
        return min(map(self._length, self._kept))

    def _drop(self, unfit: Collection[int]) -> None:
        for n in unfit:
            del self._reads[n]
            for node in self._kept.pop(n):
                del self._places[node]
        for n, reads in self._reads.items():
            if any(x.source in unfit or len(x.values) < len(self._kept[n]) for x in reads):
                self._reads[n] = self._reads_of(self._kept[n])

    def _short(self) -> set[int]:
        return {n for n in self._kept if self._length(n) < self._least}

    def _idle(self) -> set[int]:
        """Those that have nothing to do with any carry."""
        links = list(self._links())
        return self._kept.keys() - _reached(self._stateful(), [*links, *((b, a) for a, b in links)])

    def _stateful(self) -> set[int]:
        return _reached({n for n, reads in self._reads.items() if any(x.delay for x in reads)}, self._links())

    def _links(self) -> Iterator[tuple[int, int]]:
        return ((x.source, n) for n, reads in self._reads.items() for x in reads if x.source is not None)

    def _entangled(self) -> set[int]:
        """Columns that must leave, since the loop would else wait for something that waits for the loop.

        A first step may read its own result in place of a carry. The loop then only starts later.
        """
        steps, self._skipped = self._most_steps(), 0
        if not (unfit := self._waiting(steps)):
            return unfit
        delay = max(x.delay for reads in self._reads.values() for x in reads)
        for skipped in range(1, min(delay, steps - self._least) + 1):
            if not self._waiting(steps - skipped):
                self._skipped = skipped
                return set()
        return unfit

    def _waiting(self, steps: int) -> set[int]:
        # For each value, a bit for every column that it follows from by a way that leaves the loop.
        origins: dict[Value | None, int] = {}
        for item in self._order:
            n, at = self._places.get(item) or (0, steps)  # type: ignore[arg-type]
            bits = 1 << n if at < steps else 0
            if not bits:
                for x in item.inputs:
                    bits |= origins.get(x, 0)
            if bits:
                origins.update(dict.fromkeys(item.outputs, bits))
        waiting, awaited = set(), 0
        for n, reads in self._reads.items():
            for bits in {origins.get(x, 0) for read in reads for x in read.from_outside(steps)} - {0}:
                waiting.add(n)
                awaited |= bits
        stateless = {n for n in self._kept.keys() - self._stateful() if awaited >> n & 1}
        return stateless or _reached(waiting, self._links())


def _without_odd_ends(columns: Sequence[Column]) -> list[Column]:
    """Drops a column's last node while that reads from outside what the node before reads from a column.

    A column of a loop that runs the other way would never stop losing nodes. It keeps them all.
    """
    ends = [0] * len(columns)
    inside = {node for column in columns for node in column}
    late = {node for column in columns for node in column[:_MAX_DELAY]}

    def is_odd(column: Column, end: int) -> bool:
        if end == _MAX_ODD + 1 or end + 1 == len(column):
            return False
        pairs = zip(column[end].inputs, column[end + 1].inputs, strict=True)
        return any(x and y and x.producer not in inside and y.producer in late for x, y in pairs)

    while odd := [n for n, column in enumerate(columns) if is_odd(column, ends[n])]:
        for n in odd:
            inside.remove(node := columns[n][ends[n]])
            late.discard(node)
            ends[n] += 1
    return [column[end:] if end <= _MAX_ODD else column for column, end in zip(columns, ends, strict=True)]


def _count(flags: Iterable[bool]) -> int:
    """How many are true before the first that is not."""
    return [*flags, False].index(False)


def _reached(roots: Iterable[int], links: Iterable[tuple[int, int]]) -> set[int]:
    following: dict[int, list[int]] = {}
    for source, target in links:
        following.setdefault(source, []).append(target)
    pending = list(reached := set(roots))
    while pending:
        new = set(following.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return reached
