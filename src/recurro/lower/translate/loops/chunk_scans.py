"""Translates a `chunk_scan`: a loop over its items, around a loop over its chunks."""

from collections.abc import Sequence

from recurro.ir.dims import Dim, Symbol, minimum, product
from recurro.ir.graph import TensorType
from recurro.lower.kernels import Chunk, Loop, Step, stored
from recurro.lower.offsets import Index, unravel
from recurro.lower.rewrite.finish import finished
from recurro.lower.scalar import Scalar, choose, position
from recurro.lower.translate.block import Block
from recurro.lower.translate.loops.bodies import BodyTranslator
from recurro.lower.views import Region, View, derived, number
from recurro.ops import primitives as p


def chunk_scan(
    block: Block, op: p.ChunkScan, body: BodyTranslator, operands: Sequence[View], types: Sequence[TensorType]
) -> list[View]:
    """Adds its loop to `block`, and gives the views of its results, which have these `types`."""
    places = [Region.scratch(y.dtype, y.shape) for y in types]
    shape = op.items if op.carries else (*op.items, op.chunks)
    counter = block.axis(product(shape), "item")
    first = Symbol(f"first_{counter.name}", 0, counter.high)
    index = unravel(first.dim, shape)
    item = _Item(block, op, index[: len(op.items)], operands, places)
    steps = item.all_chunks(body) if op.carries else item.one_chunk(body, index[-1])
    passes = Chunk(product(shape), 1, first, Symbol(f"one_{counter.name}", 1, 1), independent=True)
    reason = f"it takes each item alone, {op.size} steps at a time"
    block.steps.append(Loop(counter, None, tuple(steps), "items", reason, block.sources, passes))
    return [x.view for x in places]


class _Item:
    """Makes the steps of the item at `index`. All that its body reads and writes is scratch of its own."""

    def __init__(
        self, block: Block, op: p.ChunkScan, index: Index, operands: Sequence[View], places: Sequence[Region]
    ) -> None:
        self._block, self._op, self._index = block, op, index
        self._initial, self._sequences, self._summaries = op.split(operands)
        self._finals, self._stacks, self._entries = op.split_results(places)
        self._states = [Region.scratch(x.dtype, x.shape[len(index) :]) for x in self._initial]

    def all_chunks(self, body: BodyTranslator) -> list[Step]:
        op, before, after = self._op, self._block.inner(), self._block.inner()
        for state, initial, final in zip(self._states, self._initial, self._finals, strict=True):
            before.fill(state, _entry_of(initial, self._index))
            after.fill(_place_of(final, self._index), state.view)
        counter = self._block.axis(op.chunks, "c")
        steps = self.one_chunk(body, counter.high - position(counter) if op.reverse else position(counter))
        reason = f"it takes {op.size} steps at a time"
        loop = Loop(counter, None, tuple(steps), "chunks", reason, self._block.sources)
        return [*_finished(before), loop, *_finished(after)]

    def one_chunk(self, body: BodyTranslator, chunk: Dim) -> list[Step]:
        """Copies a chunk in, runs the body, and copies its results out."""
        op, (entering, inner, leaving) = self._op, (self._block.inner() for _ in range(3))
        start, own = chunk * op.size, (chunk, *self._index)
        given = [
            *(self._cut(x, start) for x in self._sequences),
            *(_entry_of(x, own) for x in self._summaries),
        ]
        inputs = [entering.stored(x, range(len(x.shape))) for x in given]
        results = body(inner, [*(x.view for x in self._states), *inputs])
        held = [Region.scratch(y.dtype, y.shape) for y in results]
        for region, y in zip(held, results, strict=True):
            inner.fill(region, y)
        following, yields, entries = op.split_results([x.view for x in held])
        rows = op.size if op.steps % op.size == 0 else minimum(op.size, op.steps - start)
        for stack, y in zip(self._stacks, yields, strict=True):
            shape = (rows, *y.shape[1:])
            leaving.fill(self._rows_of(stack, start, shape), y.moved(shape, lambda i: i))
        for stack, y in zip(self._entries, entries, strict=True):
            leaving.fill(_place_of(stack, own), y)
        for state, y in zip(self._states, following, strict=True):
            leaving.fill(state, y)
        return [*_finished(entering), *finished(inner.steps, [x.buffer for x in held]), *_finished(leaving)]

    def _cut(self, sequence: View, start: Dim) -> View:
        op, index, zero = self._op, self._index, number(0, sequence.dtype)

        def at(i: Index) -> Scalar:
            within = [] if op.steps % op.size == 0 else [op.steps - 1 - start - i[0]]
            return choose(within, sequence.at((start + i[0], *index, *i[1:])), zero)

        return derived(sequence.dtype, (op.size, *sequence.shape[1 + len(index) :]), at, [sequence])

    def _rows_of(self, stack: Region, start: Dim, shape: Index) -> Region:
        return Region(stack.buffer, shape, lambda i: stack.offset((start + i[0], *self._index, *i[1:])))


def _entry_of(x: View, index: Index) -> View:
    return x.moved(x.shape[len(index) :], lambda i: (*index, *i))


def _place_of(x: Region, index: Index) -> Region:
    return Region(x.buffer, x.shape[len(index) :], lambda i: x.offset((*index, *i)))


def _finished(copies: Block) -> list[Step]:
    return finished(copies.steps, [buffer for step in copies.steps for buffer in stored(step)])
