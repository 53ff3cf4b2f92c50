"""Expands a repeat of source nodes as one scan.

Its body knows the number of the step, as that of an ONNX Loop does. So `x[t]` becomes a sequence, and
`y[t] = h` is taken out of the loop, by the code that does so for a Loop.
"""

from collections.abc import Collection, Sequence

import numpy as np

from recurro.errors import RecurroError
from recurro.ir.dims import Dim, symbols_of
from recurro.ir.graph import IRGraph, Value
from recurro.ops import primitives as p
from recurro.ops.builder import Builder, Tensor
from recurro.ops.expansion import expand_node
from recurro.ops.items import Item
from recurro.ops.loops.counting import counted_scan
from recurro.passes.reroll.entries import entries_of
from recurro.passes.reroll.repeat import Repeat
from recurro.passes.reroll.stacks import StackedItems


class NotRolledError(Exception):
    """Says why a repeat is no scan. `culprit` is the position in its steps of a node that is at fault."""

    def __init__(self, reason: str, culprit: int | None = None) -> None:
        super().__init__(reason)
        self.culprit = culprit


class UnsettledError(NotRolledError):
    """A step changes the type of a carry, as the first does that starts from a scalar."""


class _ChangesError(Exception):
    """Abandons a body that took these carries for constants."""

    def __init__(self, carries: set[int]) -> None:
        self.carries = carries


def roll(builder: Builder, repeat: Repeat, items: StackedItems, needed: Collection[Value]) -> list[Value]:
    """`items` gets those of its results that are `needed`, or else it raises a NotRolledError.

    It gives the results of the scan that follow from no floats. Unrolled, they may be known at compile time.
    """
    outer = builder.sources
    try:
        rolling = _Rolling(builder, repeat, items, needed)
        while True:
            try:
                return rolling.build()
            except _ChangesError as error:
                rolling.steady -= error.carries
    except RecurroError as error:
        raise NotRolledError(str(error)) from None
    finally:
        builder.sources = outer


class _Rolling:
    def __init__(
        self, builder: Builder, repeat: Repeat, items: StackedItems, needed: Collection[Value]
    ) -> None:
        self._builder, self._repeat, self._items, self._needed = builder, repeat, items, needed
        self._sources = [
            frozenset().union(*[x.sources for x in nodes]) for nodes in zip(*repeat.steps, strict=True)
        ]
        self._firsts = [items[x[0]] for x in repeat.carries]
        self._sequences = [entries_of(x, items) for x in repeat.sequences]
        self._shared = [items[x] for x in repeat.shared]
        #: The carries that are taken to keep their first value, as a shape does.
        self.steady = {n for n, x in enumerate(self._firsts) if _is_known_integer(x)}
        #: What the latest body gave for each result, and those that it stacks.
        self._results: list[Item] = []
        self._stacked: list[int] = []
        self._from_floats: set[Value] = set()

    def build(self) -> list[Value]:
        repeat, items = self._repeat, self._items
        firsts = [self._tensor(self._firsts[n], n) for n in self._moving]
        finals, stacks = counted_scan(self._builder, self._step, firsts, len(repeat.steps))
        lasts = {repeat.carries[n][-1]: x for n, x in zip(self._moving, finals, strict=True)}
        stacked, doubtful = dict(zip(self._stacked, stacks, strict=True)), []
        for n, (values, result) in enumerate(zip(repeat.results, self._results, strict=True)):
            if n in stacked:
                items.add_stack(values, stacked[n])
            if values[-1] in lasts:
                items[values[-1]] = lasts[values[-1]]
            elif n not in stacked:
                items.update(dict.fromkeys(values, result))
            if isinstance(result, Tensor) and result.value not in self._from_floats:
                doubtful += [x.value for x in (stacked.get(n), lasts.get(values[-1])) if x is not None]
        return doubtful

    @property
    def _moving(self) -> list[int]:
        return [n for n in range(len(self._firsts)) if n not in self.steady]

    def _step(self, step: Dim, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        repeat, scope, count = self._repeat, self._builder.scopes[0], len(self._firsts)
        moving = dict(zip(self._moving, states, strict=True))
        entries = [x.at(step) for x in self._sequences]
        carries = (moving.get(n, x) for n, x in enumerate(self._firsts))
        outputs = self._expand([*carries, *entries, *self._shared])
        if changed := {n for n in self.steady if not _are_equal(self._firsts[n], outputs[n])}:
            raise _ChangesError(changed)
        following = [self._tensor(outputs[n], n) for n in moving]
        for (n, state), after in zip(moving.items(), following, strict=True):
            if state.type != after.type:
                error = NotRolledError if _grows(state, after) else UnsettledError
                raise error(f"a state of {state.type} becomes {after.type}", self._maker(n))

        graph = IRGraph((), tuple(scope.nodes), ())
        gathered = [x for x, y in zip(entries, self._sequences, strict=True) if y.is_gathered]
        _check_gain(graph, states, [x for x in gathered if isinstance(x, Tensor)])
        inputs = (*scope.inputs, *scope.captures.values())
        self._from_floats = graph.following(x for x in inputs if x.dtype.is_float)

        self._builder.sources = frozenset().union(*(node.sources for node in scope.nodes))
        self._results, self._stacked = outputs[count:], []
        lasts = {repeat.carries[n][-1] for n in moving}
        for n, (values, result) in enumerate(zip(repeat.results, self._results, strict=True)):
            is_read = any(x in self._needed for x in values[: -1 if values[-1] in lasts else None])
            if is_read and (values[-1] in lasts or _varies(self._tensor(result, count + n), step)):
                self._stacked.append(n)
        return following, [self._tensor(self._results[n], count + n) for n in self._stacked]

    def _expand(self, inputs: Sequence[Item]) -> list[Item]:
        builder, body, scope = self._builder, self._repeat.body, self._builder.scopes[0]
        body = body.copied()
        items = dict(zip(body.inputs, inputs, strict=True))
        for position, node in enumerate(body.nodes):
            node.sources = self._sources[position]
            try:
                expand_node(builder, node, items)
            except RecurroError as error:
                raise NotRolledError(str(error), position) from None
            if builder.scopes[0] is not scope:
                raise NotRolledError("a size depends on the data", position)
        return [items[x] for x in body.outputs]

    def _tensor(self, item: Item, output: int) -> Tensor:
        if not isinstance(item, Tensor):
            raise NotRolledError("a step gives a sequence or an optional", self._maker(output))
        return item

    def _maker(self, output: int) -> int | None:
        body = self._repeat.body
        return next((n for n, node in enumerate(body.nodes) if body.outputs[output] in node.outputs), None)


def _check_gain(body: IRGraph, states: Sequence[Tensor], gathered: Sequence[Tensor]) -> None:
    """Refuses a stack of layers, whose weights would have to be copied together, and a filter's taps."""
    products = [node for node in body.walk() if node.op in (p.Matmul.name, p.Conv.name)]
    gathers = (node for node in body.nodes if node.op == p.Gather.name)
    stateful = body.following(x.value for x in states)
    if not products and any(stateful.isdisjoint(node.operands) for node in gathers):
        raise NotRolledError("its steps only combine what they gather")
    weights = body.following(x.value for x in gathered) - stateful
    for node in products:
        if not weights.isdisjoint(node.operands) and not stateful.isdisjoint(node.operands):
            raise NotRolledError("each step has weights of its own")


def _grows(state: Tensor, after: Tensor) -> bool:
    """Whether a size changes in a way that broadcasting does not explain."""
    sizes = zip(state.shape, after.shape, strict=False)
    return state.rank == after.rank and any(a != 1 and not state.guards.agree(a, b) for a, b in sizes)


def _is_known_integer(x: Item) -> bool:
    return isinstance(x, Tensor) and x.dtype.is_integer and x.known is not None


def _are_equal(first: Item, other: Item) -> bool:
    if not (isinstance(first, Tensor) and isinstance(other, Tensor)) or first.type != other.type:
        return False
    return other.known is not None and bool(np.all(first.known == other.known))


def _varies(x: Tensor, step: Dim) -> bool:
    """Whether a tensor of the body differs from step to step."""
    known = x.known
    if known is None:
        return x.scope is x.builder.scopes[0]
    return known.dtype == object and any(symbols_of(step) <= symbols_of(dim) for dim in known.flat)
