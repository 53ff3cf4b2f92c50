"""Lays out the steps of a scan for a `ChunkScan`, which knows no lengths, directions or packed rows."""

from collections.abc import Callable, Sequence
from typing import Protocol

from recurro.ir.dims import Dim, Shape
from recurro.ir.dtype import DType
from recurro.ops import control
from recurro.ops import primitives as p
from recurro.ops.array import flip, full, iota, narrow, split, squeeze, unsqueeze, where
from recurro.ops.builder import Builder, Tensor, pointwise, reshape
from recurro.ops.composites.recurrent.ragged import last_at_most, taken

#: From a chunk's first state, its steps of each sequence and which are live, to its last state and yields.
Body = Callable[[Tensor, Sequence[Tensor], Tensor], tuple[Tensor, Sequence[Tensor]]]


class Steps(Protocol):
    def ordered(self, x: Tensor) -> Tensor:
        """A sequence [steps, ...] of the scan, in the order in which the chunks take it."""

    @property
    def count(self) -> Dim:
        """The length of such a sequence."""

    @property
    def live(self) -> Tensor:
        """[count, ...]: whether each step counts, for each row that has a length of its own."""

    def run(
        self, body: Body, first: Tensor, sequences: Sequence[Tensor], live: Tensor, items: Shape
    ) -> tuple[Tensor, list[Tensor]]:
        """The last state, and the yields in the scan's own order."""


def steps_of(builder: Builder, op: p.Scan, lengths: Tensor | None, size: int) -> Steps:
    return (
        _Packed(op, lengths, size)
        if lengths is not None and op.is_packed
        else _Padded(builder, op, lengths, size)
    )


class _Padded:
    def __init__(self, builder: Builder, op: p.Scan, lengths: Tensor | None, size: int) -> None:
        self._builder, self._size, self._reverse, self.count = builder, size, op.reverse[0], op.steps
        self.live = full(builder, (op.steps,), True, DType.BOOL)
        if lengths is not None:
            time = reshape(iota(builder, op.steps), (op.steps, *(1 for _ in lengths.shape)))
            self.live = self.ordered(time < unsqueeze(lengths, 0))

    def ordered(self, x: Tensor) -> Tensor:
        return flip(x, 0) if self._reverse else x

    def run(
        self, body: Body, first: Tensor, sequences: Sequence[Tensor], live: Tensor, items: Shape
    ) -> tuple[Tensor, list[Tensor]]:
        def chunk(
            state: Sequence[Tensor], own: Sequence[Tensor], _: Sequence[Tensor]
        ) -> control.ChunkResults:
            following, yields = body(state[0], own[:-1], own[-1])
            return [following], yields, []

        (last,), yields, _ = control.chunk_scan(
            self._builder,
            chunk,
            [first],
            [*sequences, live],
            [],
            items=items,
            steps=self.count,
            size=self._size,
        )
        return last, list(map(self.ordered, yields))


class _Packed:
    """The rows follow one another, and each begins a new chunk, which starts from the row's first state."""

    def __init__(self, op: p.Scan, spans: Tensor, size: int) -> None:
        builder, self._size, self._entries = spans.builder, size, op.steps
        starts, lengths = (squeeze(x, 0) for x in split(spans, 2, 0))
        counts, rows = (lengths + (size - 1)) / size, spans.shape[1]
        _, (firsts,) = control.scan(
            builder,
            lambda total, own: ([total[0] + own[0]], total),
            [builder.constant(0, DType.I64)],
            [counts],
            rows,
        )
        chunks = iota(builder, op.steps // size + rows)
        self._rows, self._lasts = last_at_most(firsts, chunks), firsts + counts - 1
        number, start, length = (unsqueeze(taken(x, self._rows), 1) for x in (firsts, starts, lengths))
        self._begins = pointwise("eq", chunks, squeeze(number, 1))
        time = (unsqueeze(chunks, 1) - number) * size + iota(builder, size)
        self.count = chunks.shape[0] * size
        self.live = reshape(time < length, (self.count,))
        self._places = reshape(start + (length - 1 - time if op.reverse[0] else time), (self.count,))

    def ordered(self, x: Tensor) -> Tensor:
        return taken(x, self._places)

    def run(
        self, body: Body, first: Tensor, sequences: Sequence[Tensor], live: Tensor, items: Shape
    ) -> tuple[Tensor, list[Tensor]]:
        builder, chunks = first.builder, self._begins.shape[0]

        def chunk(
            state: Sequence[Tensor], own: Sequence[Tensor], row: Sequence[Tensor]
        ) -> control.ChunkResults:
            following, yields = body(where(row[0], row[1], state[0]), own[:-1], own[-1])
            return [following], yields, [following]

        begins = builder.emit(
            p.Broadcast((chunks, *items)), reshape(self._begins, (chunks, *(1 for _ in items)))
        )
        _, yields, (states,) = control.chunk_scan(
            builder,
            chunk,
            [full(builder, first.shape[1:], 0, first.dtype)],
            [*sequences, live],
            [begins, taken(first, self._rows)],
            items=items,
            steps=self.count,
            size=self._size,
        )
        nowhere = full(builder, (self._entries + 1,), 0, DType.I64)
        places = where(self.live, self._places, self._entries)
        slots = builder.emit(p.Scatter(0, "set"), nowhere, iota(builder, self.count), places)
        slots = narrow(slots, 0, 0, self._entries)
        return taken(states, self._lasts), [taken(y, slots) for y in yields]
