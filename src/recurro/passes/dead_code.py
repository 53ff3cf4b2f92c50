"""Removes what no output needs: nodes, and the results, carries and operands of nodes with regions."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from recurro.ir.graph import IRGraph, Node, Value
from recurro.ir.guards import Guards
from recurro.ops import primitives as p

T = TypeVar("T")


def remove_dead_code(graph: IRGraph, guards: Guards) -> IRGraph:
    """The result shares its nodes and values with `graph`, which is not to be used again."""
    return _trimmed(graph, graph.outputs)


def _trimmed(graph: IRGraph, outputs: Sequence[Value]) -> IRGraph:
    needed, kept = set(outputs), []
    for node in reversed(graph.nodes):
        if wanted := [n for n, value in enumerate(node.outputs) if value in needed]:
            kept.append(_trimmed_node(node, wanted) if node.regions else node)
            needed.update(kept[-1].operands)
    return IRGraph(graph.inputs, tuple(reversed(kept)), tuple(outputs))


def _trimmed_node(node: Node, results: list[int]) -> Node:
    op = p.primitive_of(node)
    if isinstance(op, p.Chunks | p.CustomGradient):
        return replace(node, regions=tuple(_trimmed(region, region.outputs) for region in node.regions))
    if isinstance(op, p.Scan | p.ChunkScan | p.While):
        results = _with_live_carries(
            node.regions[0], op.carries, [0, *results] if isinstance(op, p.While) else results
        )
    regions = [_trimmed(region, _picked(region.outputs, results)) for region in node.regions]
    used = {n for region in regions for n in _used_inputs(region)}
    if isinstance(op, p.If | p.Sized):
        inputs = sorted(used)
        operands = [0, *(n + 1 for n in inputs)]
    else:
        assert isinstance(op, p.Scan | p.ChunkScan | p.While)
        carries = [n for n in results if n < op.carries]
        operands = inputs = sorted(used.union(carries))
        if isinstance(op, p.While):
            op = p.While(len(carries))
        elif isinstance(op, p.ChunkScan):
            op = replace(
                op,
                carries=len(carries),
                sequences=sum(op.carries <= n < op.carries + op.sequences for n in inputs),
                yields=sum(op.carries <= n < op.carries + op.yields for n in results),
            )
        else:
            yields = [n - op.carries for n in results[len(carries) :]]
            operands = [*inputs, *[len(node.inputs) - 1] * op.masked]
            op = replace(
                op,
                carries=len(carries),
                sequences=sum(op.carries <= n < op.carries + op.sequences for n in inputs),
                yields=_picked(op.yields, yields),
                yield_dtypes=_picked(op.yield_dtypes, yields),
            )
    return replace(
        node,
        inputs=_picked(node.inputs, operands),
        outputs=_picked(node.outputs, results),
        attributes=op.attributes,
        regions=tuple(replace(region, inputs=_picked(region.inputs, inputs)) for region in regions),
    )


def _with_live_carries(body: IRGraph, carries: int, results: Iterable[int]) -> list[int]:
    """`results`, and the carries that they depend on at any number of steps' distance."""
    carry_of = {value: n for n, value in enumerate(body.inputs[:carries])}
    live, seen = set(results), set()
    pending = [body.outputs[n] for n in live]
    while pending:
        value = pending.pop()
        if value not in seen:
            seen.add(value)
            if value in carry_of:
                live.add(carry_of[value])
                pending.append(body.outputs[carry_of[value]])
            elif value.producer is not None:
                pending += value.producer.operands
    return sorted(live)


def _used_inputs(graph: IRGraph) -> list[int]:
    used = graph.used()
    return [n for n, value in enumerate(graph.inputs) if value in used]


def _picked(items: Sequence[T], positions: Iterable[int]) -> tuple[T, ...]:
    return tuple(items[n] for n in positions)
