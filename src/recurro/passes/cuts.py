"""Finds the cheapest values to hand from one part of a graph to another, which computes the rest again."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from recurro.ir.graph import Value

_SOURCE, _SINK = "source", "sink"


def smallest_cut(
    candidates: Sequence[Value],
    needed: Iterable[Value],
    cost: Callable[[Value], int],
    repeating: Mapping[Value, float],
) -> list[Value]:
    """The `candidates` from which `needed` follows most cheaply. Any other value is at hand.

    Each costs something to hand over, and some cost `repeating` to compute again, which may be infinite. Of
    equal cuts it is the last, which leaves the least to repeat.
    """
    room: defaultdict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def connect(start: Hashable, end: Hashable, capacity: float = math.inf) -> None:
        room[start][end] = capacity
        room[end].setdefault(start, 0)

    for value in candidates:
        connect((value, "made"), (value, "had"), cost(value))
        for operand in value.producer.operands if value.producer else ():
            connect((operand, "had"), (value, "made"))
    for value, price in repeating.items():
        connect(_SOURCE, (value, "made"), price)
    for value in needed:
        connect((value, "had"), _SINK)

    while _SOURCE in (toward := _ways_to_sink(room)):
        path: list[tuple[Hashable, Hashable]] = [(_SOURCE, toward[_SOURCE])]
        while (here := path[-1][1]) != _SINK:
            path.append((here, toward[here]))
        flow = min(room[start][end] for start, end in path)
        for start, end in path:
            room[start][end] -= flow
            room[end][start] += flow
    return [x for x in candidates if (x, "had") in toward and (x, "made") not in toward]


def _ways_to_sink(room: dict[Hashable, dict[Hashable, float]]) -> dict[Hashable, Hashable]:
    """For each place from which more could flow to the sink, the next place on the shortest way."""
    toward: dict[Hashable, Hashable] = {_SINK: _SINK}
    queue: list[Hashable] = [_SINK]
    for end in queue:
        for start in room[end]:
            if start not in toward and room[start][end] > 0:
                toward[start] = end
                queue.append(start)
    return toward
