"""Finds the repeats of a graph by its flow of data, whatever the order of its nodes."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from recurro.ir.graph import IRGraph, Node, Value
from recurro.passes.reroll.columns import Columns
from recurro.passes.reroll.matching import Column, Matching
from recurro.passes.reroll.repeat import Repeat

#: The search ends after so many repeats, or once it has visited each node so often in vain.
_MAX_REPEATS, _MAX_VISITS = 64, 24
#: A loop is found if it has a kind of node that occurs at most so often in a step.
_MAX_STRIDE = 4
#: Among loops that take at least this share of what the largest takes, the one with the most steps wins.
_NEARLY = 0.8


def find_repeats(graph: IRGraph, label: Callable[[Node], Hashable | None], least: int) -> list[Node | Repeat]:
    """The graph's nodes in a valid order, with each repeat of at least `least` steps in place of its own.

    Two nodes do the same work if they have the same label. One whose label is None stays out of all repeats.
    """
    assert least >= 2
    alike: dict[Hashable, list[Node]] = {}
    for node in graph.nodes:
        if (name := label(node)) is not None:
            form = name, len(node.outputs), *[x is None for x in node.inputs]
            alike.setdefault(form, []).append(node)
    order: list[Node | Repeat] = list(graph.nodes)
    groups = [nodes for nodes in alike.values() if len(nodes) >= least]
    users = graph.users() if groups else {}
    for _ in range(_MAX_REPEATS):
        if (columns := _best(groups, users, order, least)) is None:
            break
        repeat = columns.repeat(graph.outputs)
        inside = {node for step in repeat.steps for node in step}
        order = _with(repeat, inside, order)
        groups = [left for nodes in groups if len(left := [x for x in nodes if x not in inside]) >= least]
    return order


def _best(
    groups: Sequence[Sequence[Node]],
    users: Mapping[Value, Sequence[Node]],
    order: Sequence[Node | Repeat],
    least: int,
) -> Columns | None:
    kinds = {node: n for n, nodes in enumerate(groups) for node in nodes}
    found: list[Columns] = []
    tried: list[Mapping[Node, Node]] = []
    visits = _MAX_VISITS * len(order)
    for stride in range(1, _MAX_STRIDE + 1):
        candidates: list[list[Column]] = []
        for earlier, later in _seeds(groups, stride, least):
            if visits > 0 and not any(before.get(later) is earlier for before in tried):
                matching = Matching(kinds, users, earlier, later)
                visits -= len(matching.before)
                if len(matching.before) >= least - 1:
                    tried.append(matching.before)
                    candidates.append(matching.columns())
        for columns in sorted(candidates, key=_longest, reverse=True):
            # A seed that lies many steps apart gives a great many short columns, which are slow to sift.
            if all(_MAX_STRIDE * _longest(columns) >= x.steps for x in found):
                found.append(Columns(columns, order, least))
        if most := max((x.size for x in found), default=0):
            best = max((x for x in found if x.size >= _NEARLY * most), key=lambda x: (x.steps, x.size))
            turned = best.turned()
            return turned if turned.steps >= best.steps and turned.carry_count < best.carry_count else best
    return None


def _longest(columns: Sequence[Column]) -> int:
    return max(map(len, columns), default=0)


def _seeds(groups: Sequence[Sequence[Node]], stride: int, least: int) -> Iterator[tuple[Node, Node]]:
    """Pairs that may be one step apart. A rare kind is the likeliest to occur just once in a step.

    A kind's last node may come after the loop, so a pair from the middle is tried too.
    """
    for nodes in sorted(groups, key=len):
        if len(nodes) >= least * stride:
            for at in (len(nodes) - 1, (len(nodes) + stride) // 2):
                yield nodes[at - stride], nodes[at]


def _with(repeat: Repeat, inside: set[Node], order: Sequence[Node | Repeat]) -> list[Node | Repeat]:
    """Of the nodes that lie among the repeat's own, only those that need its results come after it."""
    end = max(n for n, item in enumerate(order) if item in inside)
    made: set[Value | None] = set(repeat.outputs)
    early: list[Node | Repeat] = []
    late: list[Node | Repeat] = []
    for item in order[:end]:
        if item in inside:
            continue
        if made.isdisjoint(item.inputs):
            early.append(item)
        else:
            late.append(item)
            made.update(item.outputs)
    return [*early, repeat, *late, *order[end + 1 :]]
