"""Cuts work on many rows into chunks, whose size suits the memory that they are to stay in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from recurro.ir.dims import Dim, Symbol, evaluate, product, symbols_of
from recurro.ir.graph import IRGraph, TensorType, Value
from recurro.ops import primitives as p
from recurro.ops.builder import Builder, Tensor
from recurro.ops.folding import held, known_value
from recurro.passes.dead_code import remove_dead_code
from recurro.passes.rules.simplify import SIMPLIFY

#: What a size that is known only at run time is taken for.
_LIKELY_SIZE = 64
#: What a core multiplies and adds in a cycle, and what it reads of weights that have left its nearest caches.
_PRODUCTS_PER_CYCLE, _BYTES_PER_CYCLE = 32, 16
#: A stream that works for longer than this, and waits for less than this part of that time, goes alone.
_LONG_CYCLES, _WAITING_SHARE = 10_000, 0.75
#: A chunk's largest value may always take this part of the weights that each chunk reads again.
_WEIGHTS_PER_VALUE = 8
_VIEWS = frozenset(op.name for op in (p.Broadcast, p.Reshape, p.Slice, p.Transpose, p.Window, p.Constant))


@dataclass(frozen=True)
class Chunking:
    """A chunk has at most `most_rows`, and its largest value takes about `value_bytes`."""

    value_bytes: int
    most_rows: int
    #: Whether rows run side by side anyway, as on a GPU, so that two always gain from going together.
    is_parallel: bool = False

    def rows(self, graph: IRGraph, unstacked: Value | None = None) -> int:
        """For a graph that computes one row. Many weights take more rows to pay for reading them.

        Values of the size of the state `unstacked` do not count, since the rows will share one of each.
        """
        size = unstacked and product(unstacked.shape)
        stored = (x for n in graph.nodes if n.op not in _VIEWS for x in n.outputs if product(x.shape) != size)
        largest = max(map(_bytes, stored), default=1)
        waited_for = int(_cycles(graph)[0] * _BYTES_PER_CYCLE)
        rows = max(self.value_bytes, waited_for // _WEIGHTS_PER_VALUE) // max(largest, 1)
        return max(1, min(rows, self.most_rows))

    def streams(self, graph: IRGraph) -> tuple[int, int]:
        """The `most` and the `least` of a `Chunks` whose rows are streams, for a graph that steps one.

        Code for one stream knows all its sizes, and is the quicker for it. On a CPU, streams gain from going
        together only where a few rows wait for their weights, or where each has little work.
        """
        if self.is_parallel:
            return max(self.rows(graph), 2), 2
        waiting, working = _cycles(graph)
        if working > _LONG_CYCLES and waiting < working * _WAITING_SHARE:
            return 1, 1
        return max(self.rows(graph), 2), 2 if waiting > 2 * working else 3


def in_chunks(
    builder: Builder,
    chunk: Callable[[Builder, list[Tensor]], Sequence[Tensor]],
    most: int,
    carries: Sequence[Tensor],
    sequences: Sequence[Tensor],
    tables: Sequence[Tensor],
    invariants: Sequence[Tensor],
    least: int = 1,
) -> list[Tensor]:
    """The results of a `Chunks` whose bodies `chunk` builds, and which no later pass needs to look into."""
    guards = builder.guards

    def body(rows: Dim) -> IRGraph:
        inner = Builder(guards)
        cut = (TensorType(x.dtype, (rows, *x.shape[1:])) for x in (*sequences, *tables))
        types = [*(x.type for x in carries), *cut, *(x.type for x in invariants)]
        graph = inner.finish(chunk(inner, [inner.input(type) for type in types]))
        return remove_dead_code(SIMPLIFY.apply(remove_dead_code(graph, guards), guards), guards)

    bodies = [body(1 if most == 1 else Symbol("rows", 1, most, most).dim), *([body(1)] if least > 1 else [])]
    op = p.Chunks(most, len(carries), len(sequences), len(tables), least)
    return builder.emit_many(op, [*carries, *sequences, *tables, *invariants], bodies)


def _cycles(graph: IRGraph) -> tuple[float, float]:
    """Roughly, how long a CPU waits for the graph's weights beyond its arithmetic, and how long it works."""
    waiting = working = 0.0
    for node in graph.nodes:
        for region in node.regions:
            steps, (waits, works) = rough_size(node.attributes.get("steps", 1)), _cycles(region)
            waiting, working = waiting + steps * waits, working + steps * works
        if node.op in (p.Matmul.name, p.Conv.name):
            result, weights = node.outputs[0], node.operands[1]
            depth = weights.shape[-2] if node.op == p.Matmul.name else product(weights.shape[1:])
            own = rough_size(product(result.shape) * depth) / _PRODUCTS_PER_CYCLE
            size = max(map(_weight_bytes, node.operands))
            waiting, working = waiting + max(size / _BYTES_PER_CYCLE - own, 0), working + own
        elif node.op not in _VIEWS and not node.regions:
            working += _bytes(node.outputs[0]) / _BYTES_PER_CYCLE / 4
    return waiting, working


def _weight_bytes(value: Value) -> int:
    """Of a constant, or of an input, which in a scan's body is how weights arrive. Anything else has none."""
    if (known := known_value(value)) is not None:
        return held(known) * known.itemsize
    return _bytes(value) if value.producer is None else 0


def _bytes(value: Value) -> int:
    return value.dtype.itemsize * rough_size(product(value.shape))


def rough_size(size: Dim) -> int:
    """A number for comparing sizes, whatever their symbols turn out to be."""
    return evaluate(size, dict.fromkeys(symbols_of(size), _LIKELY_SIZE))
