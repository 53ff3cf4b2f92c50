"""Cuts a parallel `ChunkScan` whose body is too large for a block's shared memory.

The results that have some axis are computed in pieces of that axis. The others, and all that is summed along
it, are computed before, by a scan of their own.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from recurro.ir.graph import IRGraph, Value
from recurro.ops import primitives as p
from recurro.ops.builder import Tensor
from recurro.ops.primitives.views import VIEWS
from recurro.passes.chunk_values import ChunkValues, Storage, elements_of, work_of
from recurro.passes.cuts import smallest_cut
from recurro.passes.fit.axes import Cuts, axes_through, one_piece
from recurro.passes.fit.splitting import pieces_of, split, ways_to_split

#: The share of the memory that a body's values may take by estimate.
_USABLE = 0.95
#: A byte that finds no room costs as much as moving this many.
_SPILL_COST = 4
#: Two stages must be this much better by estimate.
_STAGES_COST = 1.1


class _Plan(NamedTuple):
    """The results of the first scan, what else it hands to the second, and the results of that."""

    early: Sequence[Value]
    passed: Sequence[Value] = ()
    late: Sequence[Value] = ()


def in_stages(op: p.ChunkScan, body: IRGraph, operands: Sequence[Tensor], *, room: int) -> Sequence[Tensor]:
    """Its results, from two scans if the second can then be split to fit, and that pays."""
    builder, storage, yields = operands[0].builder, Storage(body.nodes), op.split_results(body.outputs)[1]

    def cost(wanted: Sequence[Value], given: Sequence[Value] = ()) -> float:
        graph = IRGraph((*body.inputs, *given), tuple(body.nodes_for(wanted, given)), tuple(wanted))
        return _best_cuts(replace(op, yields=sum(y in yields for y in wanted)), graph, room)[0]

    def computed(known: ChunkValues, wanted: Sequence[Value], passed: Sequence[Value] = ()) -> list[Tensor]:
        typed = [[(y, y.dtype) for y in wanted if (y in yields) == is_yield] for is_yield in (True, False)]
        return [y for part in known.compute((), typed[0], typed[1] + storage.typed(passed)) for y in part]

    plans = [_Plan(body.outputs), *_plans(body, storage)] if not op.carries and _overflow(body, room) else []

    def total(plan: _Plan) -> float:
        both = cost([*plan.early, *plan.passed]) + cost(plan.late, plan.passed)
        return _STAGES_COST * both if plan.late else both

    plan = min(plans, key=total, default=None)
    if plan is None or not plan.late:
        return builder.emit_many(op, operands, [body])
    known = ChunkValues(builder, op, body, operands)
    first = computed(known, plan.early, plan.passed)
    known = known.with_summaries(dict(zip(plan.passed, first[len(plan.early) :], strict=True)))
    found = dict(zip((*plan.late, *plan.early), (*computed(known, plan.late), *first), strict=False))
    return [found[y] for y in body.outputs]


def _plans(body: IRGraph, storage: Storage) -> Iterator[_Plan]:
    made = [y for node in body.nodes for y in node.outputs]
    for axis, mixed in axes_through(body):
        early, late = ([y for y in body.outputs if (y in axis) == has] for has in (False, True))
        passed = smallest_cut(made, late, storage.cost, dict.fromkeys(mixed, math.inf))
        if (early or passed) and not any(x in axis for x in passed):
            yield _Plan(early, passed, late)


def in_pieces(op: p.ChunkScan, body: IRGraph, operands: Sequence[Tensor], *, room: int) -> Sequence[Tensor]:
    """Its results, from a scan that is split until it fits, if it is parallel and that pays."""
    return split(op, body, operands, [] if op.carries else _best_cuts(op, body, room)[1])


def _best_cuts(op: p.ChunkScan, body: IRGraph, room: int) -> tuple[float, Cuts]:
    """The least cost of one chunk of an item, and the cuts that give it."""
    found = []
    for cuts in ways_to_split(op, body):
        piece = one_piece(body, cuts)
        overflow = _overflow(piece, room)
        cost = _bytes(_ends(piece)) + _SPILL_COST * overflow + sum(map(work_of, piece.nodes))
        found.append((pieces_of(cuts) * cost, cuts))
        if not overflow:
            break
    return min(found, key=lambda x: x[0])


def _overflow(graph: IRGraph, room: int) -> float:
    """Shared memory holds what a body reads and writes, and the values that pass between its threads."""
    read = [x for node in graph.nodes if node.op in (p.Matmul.name, p.Slice.name) for x in node.operands]
    read += (x for node in graph.nodes if node.regions for x in (*node.operands, *node.outputs))
    return max(_bytes({*_ends(graph), *map(_behind_views, read)}) - _USABLE * room, 0)


def _ends(graph: IRGraph) -> set[Value]:
    return {*graph.used().intersection(graph.inputs), *graph.outputs}


def _bytes(values: Iterable[Value]) -> int:
    return sum(elements_of(x) * x.dtype.itemsize for x in values)


def _behind_views(value: Value) -> Value:
    while value.producer is not None and value.producer.op in VIEWS:
        value = value.producer.operands[0]
    return value
