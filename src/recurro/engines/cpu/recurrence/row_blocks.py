"""Rewrites a recurrence's expressions for one block of its rows, whose slots lie in small buffers.

With lengths, a block keeps its rows in order of length. Those still running are then its first ones, and a
step computes no others.
"""

from dataclasses import replace

from recurro.engines.cpu.recurrence.schedule import RecurrenceSchedule
from recurro.ir.dims import Dim, Symbol, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Map, Recurrence, Store, Write
from recurro.lower.offsets import expected
from recurro.lower.rewrite.axes import coalesced
from recurro.lower.scalar import (
    Apply,
    Buffer,
    Choose,
    Convert,
    Fold,
    Let,
    Load,
    Position,
    Read,
    Rewriter,
    Scalar,
    Slot,
    extent,
    moving,
    new_axis,
    position,
)
from recurro.lower.views import number
from recurro.runtime.abi import LINE

#: With fewer rows, a tile of all of them costs little more than a tile of one.
_LEAST_ORDERED = 4
#: Rows that lie a multiple of this many bytes apart compete for the same sets of L1.
_CROWDING = 2048


class RowBlock:
    """A row block is some rows of a recurrence that go through all their steps together.

    The loops around its kernels bind `first` and `size`, and with lengths also `live` and `recent`.
    """

    def __init__(self, kernel: Recurrence, schedule: RecurrenceSchedule) -> None:
        most = self.most_rows = schedule.most_rows
        likely = 1 if expected(extent(kernel.row)) == 1 else None
        self.first, self.size = Symbol("first_row", 0), Symbol("block_rows", 1, most, likely)
        #: How many rows are running at this time, and how many were at the time before.
        self.live, self.recent = Symbol("live_rows", 0, most), Symbol("recent_rows", 0, most)
        self.ordered = kernel.lengths is not None and (most >= _LEAST_ORDERED or bool(kernel.packing))
        self.rows: Dim = schedule.rows or self.size.dim
        self.row = new_axis("row", self.live.dim if self.ordered else self.rows)
        self.buffers: list[Buffer] = []
        self._kernel, self._slots = kernel, dict[Slot, Buffer]()
        self._first: Dim = 0 if schedule.blocks == 1 else self.first.dim
        self._origins, self._lengths, self._starts = (Buffer(DType.I64, most) for _ in range(3))
        #: What each row has in a list of its own, by the symbol that stands for it.
        self._listed = {kernel.row: self._origins} | (
            {kernel.packing.first: self._starts} if kernel.packing else {}
        )
        self._rewritten: dict[Scalar, Scalar] = {}

    @property
    def rewrite(self) -> Rewriter:
        """Rewrites expressions for the row being computed."""
        return self._at(position(self.row), self._rewritten)

    def buffer(self, slot: Slot) -> Buffer:
        if slot not in self._slots:
            self._slots[slot] = self.scratch(slot.dtype, self.most_rows * self._pitch(slot))
        return self._slots[slot]

    def scratch(self, dtype: DType, size: Dim) -> Buffer:
        self.buffers.append(Buffer(dtype, size))
        return self.buffers[-1]

    def store(self, result: Store | Write, row: Dim | None = None) -> Store:
        """`result` as a store in the row being computed, or else in `row`."""
        row, rewrite = (position(self.row), self.rewrite) if row is None else (row, self._at(row))
        if isinstance(result, Write):
            offset = row * self._pitch(result.slot) + rewrite.index(result.unit)
            return Store(self.buffer(result.slot), offset, rewrite(result.value))
        store = result.rewritten(rewrite)
        used = symbols_of(store.offset)
        indices = ((x, Load(buffer, row)) for x, buffer in self._listed.items() if x in used)
        return replace(store, indices=(*indices, *store.indices))

    def ordering(self) -> list[Map]:
        """The maps that put the rows in order. Each row finds its place by counting those before it."""
        if not self.ordered or (lengths := self._kernel.lengths) is None:
            return []
        self.buffers += (self._lengths, *self._listed.values())
        row, other, place = (new_axis(name, self.rows) for name in ("row", "other", "place"))
        in_row, in_other = (Rewriter({self._kernel.row: self._first + axis.dim}) for axis in (row, other))
        own, theirs = in_row(lengths), in_other(lengths)
        tie_first = Apply(
            "and", (Apply("eq", (own, theirs)), Apply("lt", (Position(other.dim), Position(row.dim))))
        )
        rank = Fold("add", (other,), Convert(Apply("or", (Apply("lt", (own, theirs)), tie_first)), DType.I64))
        values = {self._origins: Position(self._first + row.dim), self._lengths: own}
        values |= {self._starts: in_row(packing.start)} if (packing := self._kernel.packing) else {}
        return [Map((row,), tuple(Store(to, place.dim, x, ((place, rank),)) for to, x in values.items()))]

    @property
    def longest(self) -> Scalar:
        return Load(self._lengths, 0)

    def running(self, time: Dim) -> Scalar:
        """How many rows are longer than `time`."""
        other = new_axis("other", self.rows)
        longer = Apply("lt", (Position(time), Load(self._lengths, other.dim)))
        return Fold("add", (other,), Convert(longer, DType.I64))

    def idling(self) -> list[Map]:
        """The maps that a step runs for the rows that have ended.

        Those yield zeros unless they are packed, and one that has just ended has its state put in both of a
        carry's buffers.
        """
        if not self.ordered:
            return []
        idle, ended = (new_axis("row", end - self.live.dim) for end in (self.rows, self.recent.dim))
        work: list[tuple[Symbol, Symbol, Store | Write]] = [
            (ended, c.unit, Write(c.following, position(c.unit), Read(c.current, position(c.unit))))
            for c in self._kernel.carries
        ]
        for stage in () if self._kernel.packing else self._kernel.stages:
            work += ((idle, stage.unit, replace(s, value=number(0, s.buffer.dtype))) for s in stage.stores)
        return [
            coalesced(Map(moving(row, unit), (self.store(result, self.live.dim + row.dim),)))
            for row, unit, result in work
        ]

    def _pitch(self, slot: Slot) -> Dim:
        crowded = self.most_rows > 1 and slot.width * slot.dtype.itemsize % _CROWDING == 0
        return slot.width + crowded * LINE // slot.dtype.itemsize

    def _at(self, row: Dim, done: dict[Scalar, Scalar] | None = None) -> Rewriter:
        listed, fixed = self._listed, {} if self.ordered else {self._kernel.row: self._first + row}
        if packing := self._kernel.packing:
            fixed[packing.entry] = packing.at(self._kernel.time)

        def placed(x: Scalar) -> Scalar:
            if isinstance(x, Read):
                return Load(self.buffer(x.slot), row * self._pitch(x.slot) + x.unit)
            for symbol in x.symbols & listed.keys() if isinstance(x, Load | Position | Choose) else ():
                x = Let(symbol, Load(listed[symbol], row), x)
            return x

        return Rewriter(fixed, placed, done)
