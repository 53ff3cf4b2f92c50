"""Differentiates a `ChunkScan`. The forward one saves its carries, and a reverse one repeats the rest."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from recurro.ir.dims import product
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.array import cast
from recurro.ops.builder import Builder, Tensor
from recurro.passes.chunk_values import ChunkCarry, ChunkValues, Storage, work_of
from recurro.passes.differentiate.gradient import wide, zeros_for
from recurro.passes.differentiate.saving import lost_values, saved_values
from recurro.passes.differentiate.tape import Joint, Pullback, ScanRule, joint

#: A processor takes short chunks, and saves the carries of a long sequence only once in so many steps.
_INTERVAL = 128
#: Up to this many bytes, saving every carry is quicker than computing it again. Far larger blocks of
#: memory come fresh from the system in every call.
_MOST_BYTES = 1 << 23


def chunk_scan_rule(
    node: Node, operands: Sequence[Tensor], active: Collection[int], *, inner: ScanRule, for_gpu: bool
) -> tuple[list[Tensor], Pullback]:
    """A `ScanRule`, once its options are bound. `inner` differentiates the scans in the body."""
    op, (body,), guards = p.ChunkScan(**node.attributes), node.regions, operands[0].guards
    if for_gpu or not _needs_intervals(op, body, guards):
        return _derivative(op, body, operands, active, inner, cached=False)
    interval, outer = Builder(guards), replace(op, size=_INTERVAL)
    inputs = list(map(interval.input, outer.body_inputs([x.type for x in operands])))
    graph = interval.finish(interval.emit_many(replace(op, items=(), steps=_INTERVAL), inputs, [body]))
    return _derivative(outer, graph, operands, active, partial(_within_interval, inner=inner), cached=False)


def _needs_intervals(op: p.ChunkScan, body: IRGraph, guards: Guards) -> bool:
    """Whether the carries of all the chunks would be too large. A guard tells short calls apart."""
    has_summaries = op.split(body.inputs)[2] or op.split_results(body.outputs)[2]
    if has_summaries or not op.carries or _INTERVAL % op.size or op.size == _INTERVAL:
        return False
    item_bytes = sum(product(x.shape) * x.dtype.itemsize for x in body.inputs[: op.carries])
    chunks = _MOST_BYTES // guards.hint(product(op.items) * item_bytes)
    return not guards.at_least(max(_INTERVAL, chunks * op.size), op.steps)


def _within_interval(
    node: Node, operands: Sequence[Tensor], active: Collection[int], *, inner: ScanRule
) -> tuple[list[Tensor], Pullback]:
    return _derivative(p.ChunkScan(**node.attributes), node.regions[0], operands, active, inner, cached=True)


def _derivative(
    op: p.ChunkScan,
    graph: IRGraph,
    operands: Sequence[Tensor],
    active: Collection[int],
    inner: ScanRule,
    *,
    cached: bool,
) -> tuple[list[Tensor], Pullback]:
    """If what it saves stays `cached`, that includes the sums that the carries need anyway."""
    builder = operands[0].builder
    body = joint(graph, builder.guards, {*range(op.carries), *active}, inner, op.carries)
    following, yields, entries = op.split_results(body.outputs)
    storage = Storage(body.nodes_for(body.outputs))
    lost, free = _lost(op, body, cached), body.inputs[op.carries :]
    saved = saved_values(body, lost, free, lambda x: 2 * storage.cost(x), work_of)
    last, stacks, stored = ChunkValues(builder, op, body, operands).compute(
        list(map(ChunkCarry, body.inputs, following, operands)),
        [(y, y.dtype) for y in yields],
        [*((y, y.dtype) for y in entries), *storage.typed(saved)],
        reverse=op.reverse,
    )
    results = [*last, *stacks, *stored[: len(entries)]]

    def pullback(seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        given = {n: zeros_for(results[n]) if (g := seeds[n]) is None else g for n in body.seeds}
        known = ChunkValues(builder, op, body, operands)
        known.summaries |= zip(saved, stored[len(entries) :], strict=True)
        for n, seed in body.seeds.items():
            if n >= op.carries:
                place = known.sequences if n < op.carries + op.yields else known.summaries
                place[seed] = cast(given[n], seed.dtype)
        passed = [n for n in given if n < op.carries]
        wanted = [[n for n in part if n in body.gradients] for part in op.split(range(len(operands)))[1:]]
        gradients = known.compute(
            [ChunkCarry(body.seeds[n], body.gradients[n], given[n]) for n in passed],
            *([(body.gradients[n], operands[n].dtype) for n in part] for part in wanted),
            reverse=not op.reverse,
        )
        found = dict(zip(chain(passed, *wanted), map(wide, chain(*gradients)), strict=True))
        return [found.get(n) for n in range(len(operands))]

    return results, pullback


def _lost(op: p.ChunkScan, body: Joint, cached: bool) -> list[Value]:
    """What the backward pass does not compute again."""
    cycle = {y for node in body.nodes_for(body.outputs[: op.carries]) for y in node.outputs}
    return [*body.inputs[: op.carries], *(x for x in lost_values(body) if cached and x in cycle)]
