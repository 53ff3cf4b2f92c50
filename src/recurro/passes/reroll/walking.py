"""Leads a walk through a source graph, and rolls the repeats that it meets on the way."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

from recurro.ir.graph import IRGraph, Node, Value
from recurro.ops.builder import Builder
from recurro.ops.composite import describe
from recurro.ops.primitives import Scan
from recurro.passes.reroll.choice import worthwhile_repeats
from recurro.passes.reroll.labels import SourceLabels
from recurro.passes.reroll.repeat import Repeat
from recurro.passes.reroll.rolling import NotRolledError, UnsettledError, roll
from recurro.passes.reroll.stacks import StackedItems

LOG = logging.getLogger("recurro")

#: So many first steps may go by before the types of the carries settle.
_MOST_PEELED = 3
#: A repeat is searched again so often, each time without one more node that kept it from being a scan.
_MOST_SEARCHES = 4

#: A graph's nodes and repeats in order, and their labels if it has a repeat.
_Found: TypeAlias = tuple[Sequence[Node | Repeat], SourceLabels | None]
#: A graph is walked when it is checked, and once or more for each variant.
_searched = WeakKeyDictionary[IRGraph, _Found]()


class Rerolling:
    """One walk's way through a graph. The walk keeps what each value has become in `items`.

    A walk that `only_checks` may lack values, and sees just the first step of a repeat that is no scan.
    """

    def __init__(self, builder: Builder, *, only_checks: bool = False) -> None:
        self.items = StackedItems()
        #: The results of scans that may have been known at compile time, had their steps stayed apart.
        self.doubtful: set[Value] = set()
        self._builder, self._only_checks = builder.proxy, only_checks

    def nodes(self, graph: IRGraph) -> Iterator[Node]:
        """The needed nodes that are left to the walk, which expands each before it asks for the next."""
        if graph not in _searched:
            _searched[graph] = _search(graph.pruned())
        order, labels = _searched[graph]
        if labels is None:
            yield from (node for node in order if isinstance(node, Node))
            return
        items, firsts = self.items, labels.firsts
        for node in self._through(order, graph.outputs, labels, _MOST_SEARCHES):
            equals = [first for x in node.outputs if (first := firsts.get(x)) and first in items]
            if len(equals) == len(node.outputs):
                items.update(zip(node.outputs, map(items.__getitem__, equals), strict=True))
            elif not items.add_join(node):
                yield node

    def _through(
        self, order: Sequence[Node | Repeat], outputs: Iterable[Value], labels: SourceLabels, searches: int
    ) -> Iterator[Node]:
        needed = {*outputs, *filter(None, (x for item in order for x in item.inputs))}
        for item in order:
            if isinstance(item, Node):
                yield item
            else:
                yield from self._repeat(item, needed, labels, searches)

    def _repeat(
        self, repeat: Repeat, needed: Collection[Value], labels: SourceLabels, searches: int
    ) -> Iterator[Node]:
        for peeled in range(_MOST_PEELED + 1):
            if self._only_checks and not all(map(self.items.__contains__, repeat.inputs)):
                yield from repeat.steps[0]
                return
            try:
                self.doubtful.update(roll(self._builder, repeat, self.items, needed))
                return
            except NotRolledError as error:
                reason, culprit, may_settle = str(error), error.culprit, isinstance(error, UnsettledError)
            if not may_settle or peeled == _MOST_PEELED:
                break
            yield from repeat.steps[0]
            repeat = repeat.after(1)
        nodes = tuple(node for step in repeat.steps for node in step)
        if self._only_checks:
            yield from repeat.steps[0]
        elif culprit is None or not searches:
            LOG.info("%d steps stay unrolled from the %s: %s", len(repeat.steps), describe(nodes[0]), reason)
            yield from nodes
        else:
            barred = {step[culprit] for step in repeat.steps}
            LOG.info("%d nodes like the %s stay unrolled: %s", len(barred), describe(nodes[culprit]), reason)
            without = labels.without(barred)
            outputs = tuple(x for x in repeat.outputs if x in needed)
            order = worthwhile_repeats(IRGraph(tuple(repeat.inputs), nodes, outputs), without)
            yield from self._through(order, outputs, without, searches - 1)


def rolled_scans(graph: IRGraph) -> dict[frozenset[int], int]:
    """The steps of each scan that a walk has made of a repeat, by its sources. Any other has just one."""
    scans = (node for node in graph.nodes if node.op == Scan.name and len(node.sources) > 1)
    return {node.sources: node.attributes["steps"] for node in scans}


def _search(graph: IRGraph) -> _Found:
    labels = SourceLabels(graph)
    order = worthwhile_repeats(graph, labels)
    return (order, labels) if len(order) < len(graph.nodes) else (graph.nodes, None)
