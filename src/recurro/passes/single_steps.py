"""Runs one step of a scan with a large state as plain ops, which read and write that state where it lies.

A recurrence would copy the state in and out, and that takes longer than the step itself.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from recurro.ir.dims import Dim, bounds, product
from recurro.ir.graph import IRGraph, Value
from recurro.ir.guards import Guards
from recurro.ops import primitives as p
from recurro.ops.array import narrow
from recurro.ops.builder import Builder, Tensor, broadcast_to, reshape
from recurro.ops.control import branch, is_below
from recurro.passes.batch import inline
from recurro.passes.rules.driver import Rules

#: A state is large if it has this many times the elements of something that a step yields.
_STATE_PER_YIELD = 8


def with_single_steps_inlined(graph: IRGraph, guards: Guards) -> IRGraph:
    """A scan whose number of steps is a symbol gets a branch for the calls in which that is 1."""
    scans = ((op, node) for node in graph.walk() if isinstance(op := p.primitive_of(node), p.Scan))
    if not any(_may_be_one_large_step(op, node.operands) for op, node in scans):
        return graph
    return Rules(_stepped).apply(graph, guards)


def large_states(op: p.Scan, operands: Sequence[Value], count: Callable[[Dim], int]) -> list[Value]:
    """The carries of a scan that are far larger than one of its yields, by the `count` of elements."""
    smallest = min((count(product(shape)) for shape in op.yields), default=math.inf)
    least = _STATE_PER_YIELD * max(smallest, _STATE_PER_YIELD)
    return [x for x in operands[: op.carries] if count(product(x.shape)) >= least]


def _may_be_one_large_step(op: p.Scan, operands: Sequence[Value]) -> bool:
    is_plain = not op.masked and bounds(op.steps)[0] == 1
    return is_plain and bool(large_states(op, operands, lambda size: bounds(size)[0]))


def _stepped(op: p.Scan, body: IRGraph, operands: Sequence[Tensor]) -> list[Tensor] | None:
    if not _may_be_one_large_step(op, [x.value for x in operands]):
        return None
    builder, (carries, sequences, invariants, _) = operands[0].builder, op.split(operands)

    def one_step() -> list[Tensor]:
        first = [*carries, *(narrow(x, 0, 0, 1) for x in sequences), *invariants]
        results = op.single_step(partial(inline, builder, body), first, reshape)
        stacks = (broadcast_to(y, (op.steps, *y.shape[1:])) for y in results[op.carries :])
        return [*results[: op.carries], *stacks]

    if op.steps == 1:
        return one_step()
    is_single = is_below(builder, op.steps, 2)
    # The base class offers the scan to no rule again.
    return branch(is_single, one_step, lambda: Builder.emit_many(builder, op, operands, [body]))
