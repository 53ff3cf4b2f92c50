"""Runs one step of a scan with a large state as plain ops, which read and write that state where it lies.

A recurrence would copy the state in and out, and that takes longer than the step itself.
"""

from collections.abc import Callable, Sequence
from functools import partial

from recurro.ir.dims import Dim, bounds, product
from recurro.ir.graph import IRGraph, Node, TensorType, Value
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.array import narrow
from recurro.ops.builder import Builder, Tensor, broadcast_to, reshape
from recurro.ops.control import branch, is_below
from recurro.passes.batch import inline

#: A state is large if it has this many times the elements of something that a step yields.
_STATE_PER_YIELD = 8


def with_single_steps_inlined(graph: IRGraph, guards: Guards) -> IRGraph:
    """A scan whose number of steps is a symbol gets a branch for the calls in which that is 1."""
    if not any(map(_may_be_one_large_step, graph.nodes)):
        return graph
    builder = Builder(guards)
    known = {x: builder.input(TensorType(x.dtype, x.shape)) for x in graph.inputs}
    for node in graph.nodes:
        builder.sources, operands = node.sources, [known[x] for x in node.operands]
        if _may_be_one_large_step(node):
            results = _stepped(builder, node, operands)
        elif node.operands or node.regions:
            results = builder.emit_many(p.primitive_of(node), operands, node.regions)
        else:
            results = inline(builder, IRGraph((), (node,), node.outputs), [])
        known.update(zip(node.outputs, results, strict=True))
    return builder.finish([known[y] for y in graph.outputs])


def _may_be_one_large_step(node: Node) -> bool:
    op = p.primitive_of(node)
    is_plain = isinstance(op, p.Scan) and not op.masked and bounds(op.steps)[0] == 1
    return is_plain and bool(large_states(node, lambda size: bounds(size)[0]))


def large_states(node: Node, count: Callable[[Dim], int]) -> list[Value]:
    """The carries of a scan that are far larger than one of its yields, by the `count` of elements."""
    if not isinstance(op := p.primitive_of(node), p.Scan) or not op.yields:
        return []
    least = _STATE_PER_YIELD * max(min(count(product(shape)) for shape in op.yields), _STATE_PER_YIELD)
    return [x for x in node.operands[: op.carries] if count(product(x.shape)) >= least]


def _stepped(builder: Builder, node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
    op = p.primitive_of(node)
    assert isinstance(op, p.Scan)

    def one_step() -> list[Tensor]:
        carries, sequences, invariants, _ = op.split(operands)
        first = [*carries, *(narrow(x, 0, 0, 1) for x in sequences), *invariants]
        results = op.single_step(partial(inline, builder, node.regions[0]), first, reshape)
        return [broadcast_to(y, value.shape) for y, value in zip(results, node.outputs, strict=True)]

    if op.steps == 1:
        return one_step()
    return branch(
        is_below(builder, op.steps, 2), one_step, lambda: builder.emit_many(op, operands, node.regions)
    )
