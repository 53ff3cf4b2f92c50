"""Cuts work on many rows into chunks, whose size suits the memory that they are to stay in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from recurro.ir.dims import Symbol, evaluate, product, symbols_of
from recurro.ir.graph import IRGraph, TensorType, Value
from recurro.ops import primitives as p
from recurro.ops.builder import Builder, Tensor
from recurro.passes.dead_code import remove_dead_code
from recurro.passes.simplify import SIMPLIFY

#: What a size that is known only at run time is taken for.
_LIKELY_SIZE = 64
_VIEWS = frozenset(op.name for op in (p.Broadcast, p.Reshape, p.Slice, p.Transpose, p.Window, p.Constant))


@dataclass(frozen=True)
class Chunking:
    """A chunk has at most `most_rows`, and its largest value takes about `value_bytes`."""

    value_bytes: int
    most_rows: int

    def rows(self, graph: IRGraph) -> int:
        """For a graph that computes one row. Many weights take more rows to pay for reading them."""
        largest = max((_bytes(x) for n in graph.nodes if n.op not in _VIEWS for x in n.outputs), default=1)
        rows = self.value_bytes // max(largest, 1)
        return max(1, min(rows, self.most_rows))


def in_chunks(
    builder: Builder,
    chunk: Callable[[Builder, list[Tensor]], Sequence[Tensor]],
    most: int,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    tables: Sequence[Tensor],
    invariants: Sequence[Tensor],
) -> list[Tensor]:
    """The results of a `Chunks` whose body `chunk` builds, and which no later pass needs to look into."""
    guards, rows = builder.guards, Symbol("rows", 1, max(most, 2), most).dim
    inner = Builder(guards)
    cut = (TensorType(x.dtype, (rows, *x.shape[1:])) for x in sequences)
    types = [*(x.type for x in carries), *cut, *(x.type for x in (*tables, *invariants))]
    body = inner.finish(chunk(inner, [inner.input(type) for type in types]))
    body = remove_dead_code(SIMPLIFY.apply(remove_dead_code(body, guards), guards), guards)
    op = p.Chunks(most, len(carries), len(sequences), len(tables))
    return builder.emit_many(op, [*carries, *sequences, *tables, *invariants], [body])


def _bytes(value: Value) -> int:
    size = product(value.shape)
    return value.dtype.itemsize * evaluate(size, dict.fromkeys(symbols_of(size), _LIKELY_SIZE))
