"""Computes values of a chunk's graph from others that are stored, with one `ChunkScan` for each request."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from recurro.ir.dims import product
from recurro.ir.dtype import DType
from recurro.ir.graph import IRGraph, Node, Value
from recurro.ops import primitives as p
from recurro.ops.array import cast
from recurro.ops.builder import Builder, Tensor
from recurro.ops.primitives.views import VIEWS
from recurro.passes.batch import inline
from recurro.passes.rules.rounding import likely_size
from recurro.passes.rules.simplify import SIMPLIFY

#: In the time that a block takes to move one byte of memory, it computes so many elements, or so many terms
#: of products.
_ELEMENTS_PER_BYTE, _TERMS_PER_BYTE = 4, 128


class ChunkCarry(NamedTuple):
    """A value of the graph that starts as `first`, and then is the `following` value of the chunk before."""

    value: Value
    following: Value
    first: Tensor


class ChunkValues:
    """The stored values of `graph`, which works on one chunk of one item of `op`.

    A stored value may have another dtype than it has in the graph.
    """

    def __init__(self, builder: Builder, op: p.ChunkScan, graph: IRGraph, operands: Sequence[Tensor]) -> None:
        self._builder, self._op, self._graph = builder, op, graph
        self.sequences, self.summaries = (
            dict(zip(values, tensors, strict=False))
            for values, tensors in zip(op.split(graph.inputs)[1:], op.split(operands)[1:], strict=True)
        )

    def with_summaries(self, summaries: Mapping[Value, Tensor]) -> "ChunkValues":
        other = copy.copy(self)
        other.summaries = {**self.summaries, **summaries}
        return other

    def compute(
        self,
        carries: Sequence[ChunkCarry] = (),
        yields: Sequence[tuple[Value, DType]] = (),
        entries: Sequence[tuple[Value, DType]] = (),
        *,
        reverse: bool = False,
    ) -> tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]:
        """The last carries, and the sequence or the summary of each value asked for, in that dtype."""
        wanted = [*((x.following, x.first.dtype) for x in carries), *yields, *entries]
        values, carried = tuple(x for x, _ in wanted), {x.value: x.first for x in carries}
        nodes = self._graph.nodes_for(values, {*carried, *self.sequences, *self.summaries})
        used = IRGraph((), tuple(nodes), values).used()
        sequences = {x: y for x, y in self.sequences.items() if x in used}
        summaries = {x: y for x, y in self.summaries.items() if x in used and x not in carried}
        operands = {**carried, **sequences, **summaries}
        op = replace(
            self._op, carries=len(carries), sequences=len(sequences), yields=len(yields), reverse=reverse
        )
        builder = SIMPLIFY.builder(self._builder.guards)
        builder.sources = self._builder.sources
        inputs = list(map(builder.input, op.body_inputs([x.type for x in operands.values()])))
        given = [cast(x, value.dtype) for x, value in zip(inputs, operands, strict=True)]
        results = inline(builder, IRGraph(tuple(operands), tuple(nodes), values), given)
        body = builder.finish([cast(y, dtype) for y, (_, dtype) in zip(results, wanted, strict=True)])
        return op.split_results(self._builder.emit_many(op, list(operands.values()), [body]))


def elements_of(value: Value) -> int:
    return likely_size(product(value.shape))


def work_of(node: Node) -> float:
    """The time that a node takes, as the bytes that could be moved meanwhile."""
    if node.op == p.Inverse.name:
        return elements_of(node.outputs[0]) * likely_size(node.outputs[0].shape[-1])
    if node.op in VIEWS or not node.operands:
        return 0
    if node.op == p.Matmul.name:
        return elements_of(node.outputs[0]) * likely_size(node.operands[0].shape[-1]) / _TERMS_PER_BYTE
    return max(map(elements_of, (*node.outputs, *node.operands))) / _ELEMENTS_PER_BYTE


class Storage:
    """How a graph's values are stored: in 16 bits, if the graph rounds them so for a product anyway."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._dtypes = {x: x.dtype for node in nodes if node.op == p.Matmul.name for x in node.operands}
        for node in reversed(nodes):
            op, dtype = p.primitive_of(node), self._dtypes.get(node.outputs[0])
            if dtype and (isinstance(op, p.Cast | p.Reshape | p.Transpose) or op == p.Pointwise("select")):
                sources = (x for x in node.operands if x.dtype.is_float)
                self._dtypes |= {x: dtype for x in sources if dtype.itemsize <= self.dtype(x).itemsize}

    def dtype(self, value: Value) -> DType:
        return self._dtypes.get(value, value.dtype)

    def cost(self, value: Value) -> int:
        """The bytes of writing it or reading it. One more for a view makes its source the better choice."""
        is_view = value.producer is not None and value.producer.op in VIEWS
        return elements_of(value) * self.dtype(value).itemsize + is_view

    def typed(self, values: Iterable[Value]) -> list[tuple[Value, DType]]:
        return [(x, self.dtype(x)) for x in values]
