"""Translates a `chunk_scan`: a loop over its items, around a loop over its chunks."""

from collections.abc import Mapping, Sequence

from recurro.ir.dims import Dim, Symbol, ceil_divide, minimum, product
from recurro.ir.graph import Node, Value
from recurro.lower.kernels import Chunk, Loop, Step, stored
from recurro.lower.offsets import Index, unravel
from recurro.lower.rewrite.finish import finished
from recurro.lower.scalar import Scalar, choose, position
from recurro.lower.translate.block import Block
from recurro.lower.translate.loops.bodies import BodyTranslator
from recurro.lower.views import Region, View, derived, number
from recurro.ops import primitives as p


def chunk_scan(
    block: Block, node: Node, body: BodyTranslator, operands: Sequence[View], homes: Mapping[int, Region]
) -> list[View]:
    """Adds its loops to `block`, and gives the views of its results, which lie at `homes`."""
    op = p.ChunkScan(**node.attributes)
    places = [homes[n] for n in range(len(node.outputs))]
    if op.carries and block.live_steps is not None:
        assert not op.items
        block.steps += _Item(block, node, (), operands, places).all_chunks(body)
        return [x.view for x in places]
    shape = op.items if op.carries else (*op.items, op.chunks)
    counter = block.axis(product(shape), "item")
    first = Symbol(f"first_{counter.name}", 0, counter.high)
    index = unravel(first.dim, shape)
    item = _Item(block, node, index[: len(op.items)], operands, places)
    steps = item.all_chunks(body) if op.carries else item.one_chunk(body, index[-1])
    passes = Chunk(product(shape), 1, first, Symbol(f"one_{counter.name}", 1, 1), independent=True)
    reason = f"it takes each item alone, {op.size} steps at a time"
    block.steps.append(Loop(counter, None, tuple(steps), "items", reason, block.sources, passes))
    return [x.view for x in places]


class _Item:
    """Makes the steps of the item at `index`. All that its body reads and writes is scratch of its own.

    But a body may be made of inner chunk scans, which take the steps of its chunk in shorter ones. Those then
    copy its sequences in and out, and stop at its last step.
    """

    def __init__(
        self, block: Block, node: Node, index: Index, operands: Sequence[View], places: Sequence[Region]
    ) -> None:
        self._block, self._op, self._index = block, p.ChunkScan(**node.attributes), index
        self._graph = node.regions[0]
        self._steps = self._op.steps if block.live_steps is None else block.live_steps
        self._initial, self._sequences, self._summaries = self._op.split(operands)
        self._finals, self._stacks, self._entries = self._op.split_results(places)
        self._states = [Region.scratch(x.dtype, x.shape[len(index) :]) for x in self._initial]

    def all_chunks(self, body: BodyTranslator) -> list[Step]:
        op, before, after = self._op, self._block.inner(), self._block.inner()
        for state, initial, final in zip(self._states, self._initial, self._finals, strict=True):
            before.fill(state, _entry_of(initial, self._index))
            after.fill(_place_of(final, self._index), state.view)
        counter = self._block.axis(ceil_divide(self._steps, op.size), "c")
        steps = self.one_chunk(body, counter.high - position(counter) if op.reverse else position(counter))
        reason = f"it takes {op.size} steps at a time"
        loop = Loop(counter, None, tuple(steps), "chunks", reason, self._block.sources)
        return [*_finished(before), loop, *_finished(after)]

    def one_chunk(self, body: BodyTranslator, chunk: Dim) -> list[Step]:
        """Copies a chunk in, runs the body, and copies its results out."""
        op, graph = self._op, self._graph
        entering, inner, leaving, passing = (self._block.inner() for _ in range(4))
        start, own = chunk * op.size, (chunk, *self._index)
        rows = inner.live_steps = (
            op.size if self._steps % op.size == 0 else minimum(op.size, self._steps - start)
        )
        given = [
            *(self._cut(x, start) for x in self._sequences),
            *(_entry_of(x, own) for x in self._summaries),
        ]
        inputs = [
            x if self._is_at_hand(x, value) else entering.stored(x, range(len(x.shape)))
            for x, value in zip(given, graph.inputs[op.carries :], strict=True)
        ]
        stacks = [self._rows_of(x, start, rows) for x in self._stacks]
        places = [*self._states, *stacks, *(_place_of(x, own) for x in self._entries)]
        homes = {
            y: x for y, x in zip(graph.outputs[op.carries :], stacks, strict=False) if self._is_inner_stack(y)
        }
        results = body(inner, [*(x.view for x in self._states), *inputs], homes)
        kept = [x.buffer for x in homes.values()]
        for n, (value, place, y) in enumerate(zip(graph.outputs, places, results, strict=True)):
            if value in homes:
                continue
            if n < op.carries or value not in graph.inputs:
                inner.fill(held := Region.scratch(y.dtype, y.shape), y)
                kept.append(held.buffer)
                y = held.view
            (passing if n < op.carries else leaving).fill(place, y.moved(place.shape, lambda i: i))
        steps = finished(inner.steps, kept, one_sum=not inner.options.blocks)
        return [*_finished(entering), *steps, *_finished(leaving), *_finished(passing)]

    def _is_at_hand(self, x: View, value: Value) -> bool:
        """Whether an input needs no copy: it lies in the item's scratch, or inner chunk scans copy it."""
        users = [node for node in self._graph.nodes if value in node.operands]
        is_near = self._block.live_steps is not None and not x.computes
        return is_near or (bool(users) and all(node.op == p.ChunkScan.name for node in users))

    def _is_inner_stack(self, y: Value) -> bool:
        """Whether a yield is that of an inner chunk scan, and has no other use."""
        if (node := y.producer) is None or node.op != p.ChunkScan.name:
            return False
        is_used = self._graph.outputs.count(y) > 1 or any(y in x.operands for x in self._graph.nodes)
        return not is_used and y in p.ChunkScan(**node.attributes).split_results(node.outputs)[1]

    def _cut(self, sequence: View, start: Dim) -> View:
        op, index, zero = self._op, self._index, number(0, sequence.dtype)

        def at(i: Index) -> Scalar:
            within = [] if self._steps % op.size == 0 else [self._steps - 1 - start - i[0]]
            return choose(within, sequence.at((start + i[0], *index, *i[1:])), zero)

        return derived(sequence.dtype, (op.size, *sequence.shape[1 + len(index) :]), at, [sequence])

    def _rows_of(self, stack: Region, start: Dim, rows: Dim) -> Region:
        shape = (rows, *stack.shape[1 + len(self._index) :])
        return Region(stack.buffer, shape, lambda i: stack.offset((start + i[0], *self._index, *i[1:])))


def _entry_of(x: View, index: Index) -> View:
    return x.moved(x.shape[len(index) :], lambda i: (*index, *i))


def _place_of(x: Region, index: Index) -> Region:
    return Region(x.buffer, x.shape[len(index) :], lambda i: x.offset((*index, *i)))


def _finished(copies: Block) -> list[Step]:
    return finished(copies.steps, [buffer for step in copies.steps for buffer in stored(step)])
