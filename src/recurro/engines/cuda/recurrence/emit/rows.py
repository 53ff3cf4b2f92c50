"""Writes the row stages of a step, in which a block computes all the units of the rows that it owns.

The text uses the emitter's variables `shared`, `rank` and `thread`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from recurro.engines.cuda.recurrence.emit.cells import Cells
from recurro.engines.cuda.recurrence.emit.replicas import Replicas
from recurro.engines.cuda.recurrence.emit.teams import BlockTeam, Message
from recurro.engines.cuda.recurrence.schedule.row_work import RowWork, folds_of
from recurro.engines.cuda.recurrence.schedule.schedule import WARP, WORD_BYTES
from recurro.engines.cuda.recurrence.schedule.slots import Replica
from recurro.engines.cuda.scalars import Scalars, combiner, unconditional
from recurro.engines.cuda.writer import index_type, literal, type_name
from recurro.ir.dims import Dim, Symbol, ceil_divide, substitute, terms_of
from recurro.lower.kernels import Stage, Store
from recurro.lower.offsets import nominal, points
from recurro.lower.scalar import Fold, Load, Read, Rewriter, Scalar, extent, new_axis, position
from recurro.lower.views import converted
from recurro.ops.primitives.reductions import identity

#: The most turns of a fold whose loads are under way together, and as many where its length is not fixed.
_MOST_TURNS, _FREE_TURNS = 8, 4


class _Point(NamedTuple):
    """A thread's place in a row stage.

    `own` counts the row among the block's, and `row` within the tile. The thread is number `sharer` of the
    `lanes` that have this point, which are `apart`. `is_new` is false in a repeat of the last point or row,
    and `has_row` past the end of the batch.
    """

    tile: str
    step: str
    own: str
    row: str
    is_new: str
    has_row: str
    sharer: str
    lanes: int
    apart: int


@dataclass
class RowWriter:
    """Writes row stages. The rows of a team's tiles are dealt out to its blocks in turn."""

    cells: Cells
    replicas: Replicas
    team: BlockTeam
    scalars: Scalars

    def __post_init__(self) -> None:
        self._code, self._schedule, self._slots = self.cells.code, self.cells.schedule, self.replicas.slots
        self._soon = new_axis("soon", extent(self.cells.kernel.time))

    def run(self, stage: Stage, tile: str, step: str) -> None:
        """Writes a stage of the step, and sends the team what it needs of it."""
        with self._as_owner(tile) as first:
            last, backwards = self._code.index(self.cells.last.dim), self.cells.runs_backwards()
            following = f"least<{index_type(self._soon.dim)}>({step} + 1, {last})"
            self._code.bind(self._soon, f"{backwards} ? {last} - {following} : {following}")
            self._compute(stage, tile, step, first)
            sent = [x for x in self._slots.filled[stage] if x.kind != "row"]
            if sent:
                self._code.line("__syncthreads();")
            for replica in sent:
                self._send(stage, replica, tile, step, first)

    def store(self, stage: Stage, step: str) -> None:
        """Writes a stage that only stores, for every tile."""
        with self.cells.tiles() as tile, self._as_owner(tile) as first:
            self._compute(stage, tile, step, first)

    @contextlib.contextmanager
    def _as_owner(self, tile: str) -> Iterator[str]:
        """Opens the code of the blocks that own rows of the tile, and gives the first of those rows."""
        blocks, rows = self._schedule.blocks, self._schedule.rows
        first = self._code.let("u32", f"(rank + {tile} * {-rows % blocks}) % {blocks}", "first_own")
        with self._code.when(f"{first} < {rows}"):
            yield first

    @contextlib.contextmanager
    def _points(
        self, axis: Symbol, tile: str, step: str, first: str, lanes: int, apart: int
    ) -> Iterator[_Point]:
        """Loops over the block's rows and `axis`. A warp's threads stay together, and may repeat the last."""
        code, schedule, own = self._code, self._schedule, new_axis("own_row", self._schedule.own_rows)
        count, each = points((own, axis)), WARP // lanes
        lane = f"i32(thread % {WARP})"
        within = f"{lane} / {lanes}" if apart == 1 else f"{lane} % {each}"
        with code.loop("point", count, f"thread / {WARP} * {each}", schedule.threads // lanes) as start:
            wanted = code.let("i32", f"{start} + {within}")
            point = code.let("i32", f"least<i32>({wanted}, {code.index(count - 1)})")
            code.bind_flat((own, axis) if schedule.own_rows > 1 else (axis,), point)
            number = code.index(position(own))
            mine = code.let("u32", f"{first} + {number} * {schedule.blocks}")
            row = code.let("u32", f"least<u32>({mine}, {schedule.rows - 1})", "row")
            has_row, sharer = self.cells.bind_row(tile, row), f"{lane} / {apart} % {lanes}"
            is_new = f"{wanted} == {point} && {mine} == {row}"
            yield _Point(tile, step, number, row, is_new, has_row, sharer, lanes, apart)

    def _compute(self, stage: Stage, tile: str, step: str, first: str) -> None:
        work = RowWork.of(stage)
        run, lanes = work.run if work.along_units else 1, work.lanes(self._schedule)
        axis = new_axis("units", extent(stage.unit) // run)
        units = [{stage.unit: position(axis) * run + n} for n in range(run)]
        copies = list(map(Rewriter, units))
        with self._points(axis, tile, step, first, lanes, WARP // lanes if work.along_units else 1) as at:
            scalars, is_first = self._reading(stage, at), f"{at.is_new} && {at.sharer} == 0"
            self._load(stage, at, stage.scalars, copies)
            for fold in folds_of(stage.scalars):
                self._fold(stage, at, fold, units, work.run // run)
            for write, replica in self._slots.sent.get(stage, ()):
                for copy in copies if replica.kind == "row" else ():
                    value = scalars(converted(copy(write.value), write.slot.dtype))
                    offset = self.replicas.offset(replica, at.own, self._code.index(copy.index(write.unit)))
                    place = self.replicas.element(replica, tile, f"{step} + 1", offset)
                    self._code.line(f"if ({is_first}) {place} = {self.replicas.converted(replica, value)};")
            stores: list[Store] = [store.rewritten(copy) for store in stage.stores for copy in copies]
            if stores:
                scalars.store(stores, is_first, at.has_row)

    def _fold(
        self, stage: Stage, at: _Point, fold: Fold, units: Sequence[dict[Symbol, Dim]], run: int
    ) -> None:
        """Writes a fold for each of the thread's `units`, which takes `run` terms in each turn."""
        code, ctype = self._code, type_name(fold.dtype)
        if code.recall(Rewriter(units[0])(fold)) is not None:
            return
        inner = [x for x in folds_of([fold.body]) if x.symbols.isdisjoint(fold.axes)]
        for other in inner:
            self._fold(stage, at, other, units, run)
        *outer, last = fold.axes
        run = run if extent(last) % run == 0 else 1
        axes = (*outer, new_axis("terms", extent(last) // run))
        # An inner fold may have an axis of the same name, which is not to be replaced.
        copies = [
            Rewriter(unit | {last: position(axes[-1]) * run + n}, given={x: Rewriter(unit)(x) for x in inner})
            for unit in units
            for n in range(run)
        ]
        nothing = literal(identity(fold.function, fold.dtype), fold.dtype)
        totals, combine = code.values(ctype, "totals", [nothing] * len(copies)), f"op::{fold.function}_"
        with self._turns(axes, at) as is_term:
            self._load(stage, at, [fold.body], copies)
            for n, value in enumerate([self._reading(stage, at)(copy(fold.body)) for copy in copies]):
                code.line(f"if ({is_term}) {totals}[{n}] = {combine}({totals}[{n}], {value});")
        across = f"combine_across<{at.lanes * at.apart}, {at.apart}>"
        for n, unit in enumerate(units):
            own = reduce(
                lambda a, b: f"{combine}({a}, {b})", (f"{totals}[{n * run + k}]" for k in range(run))
            )
            code.remember(
                Rewriter(unit)(fold),
                code.let(ctype, f"{across}({own}, {combiner(fold.function, fold.dtype)})"),
            )

    @contextlib.contextmanager
    def _turns(self, axes: Sequence[Symbol], at: _Point) -> Iterator[str]:
        """Loops over a lane's terms, several turns at a time and with no branch, so that their loads overlap.

        It gives the condition that a term is no repeat of the last.
        """
        code, count = self._code, points(axes)
        turns, together = ceil_divide(count, at.lanes), _FREE_TURNS
        if isinstance(turns, int):
            together = -(-turns // -(-turns // _MOST_TURNS))
        elif at.lanes == WARP:
            together //= 2
        ctype, stride = index_type(count + together * at.lanes), together * at.lanes
        is_short = isinstance(turns, int) and turns <= 2 * together
        with (
            code.loop("first", count, "0", stride, "all" if is_short else 1) as first,
            code.loop("turn", together, unroll="all") as turn,
        ):
            wanted = code.let(ctype, f"{first} + {turn} * {at.lanes} + {at.sharer}")
            is_term = "true" if count % stride == 0 else f"{wanted} < {code.index(count)}"
            code.bind_flat(axes, code.let(ctype, f"{is_term} ? {wanted} : {code.index(count - 1)}"))
            yield is_term

    def _load(self, stage: Stage, at: _Point, roots: Sequence[Scalar], copies: Sequence[Rewriter]) -> None:
        """Makes one access of the copies of each that are neighbours, and prefetches the next step's."""
        code, time, run = self._code, self.cells.kernel.time, len(copies)
        for access in unconditional(roots, lambda x: isinstance(x, Load | Read)):
            first, *_ = alike = [copy(access) for copy in copies]
            name = ""
            if isinstance(first, Load):
                start, ctype = code.pointer(first.buffer), type_name(first.buffer.dtype)
                if time in first.symbols and stage in self._slots.sent:
                    soon = substitute(first.offset, {time: position(self._soon)})
                    code.line(f"prefetch_near({start} + {code.index(soon)});")
                if _is_run(alike, first.offset, first.buffer.dtype.itemsize):
                    name = code.array(f"Fetched<{ctype}, {run}, {run}>", "run")
                    is_aligned = code.is_aligned(first.buffer, run)
                    code.line(f"{name}.load({start} + {code.index(first.offset)}, {is_aligned});")
            elif isinstance(first, Read) and _is_run(alike, first.unit, first.dtype.itemsize):
                if self._slots.replica(stage, first).dtype is not first.dtype:
                    continue
                ctype = f"Vector<{type_name(first.dtype)}, {run}>"
                name = code.let(ctype, f"*({ctype}*)&{self._element(stage, at, first)}", "run") + ".at"
            for n, x in enumerate(alike if name else ()):
                code.remember(x, f"{name}[{n}]")

    def _send(self, stage: Stage, replica: Replica, tile: str, step: str, first: str) -> None:
        """Sends the block's rows of a slot to a replica, a word at a time, with zeros past their ends."""
        code, schedule, run = self._code, self._schedule, WORD_BYTES // replica.dtype.itemsize
        word = new_axis("word", ceil_divide(replica.slot.width, run))
        spare = schedule.threads // (schedule.own_rows * nominal(extent(word)))
        lanes = 1 << max(min(spare, schedule.blocks, WARP // 8), 1).bit_length() - 1
        with self._points(word, tile, step, first, lanes, WARP // lanes) as at:
            read = Read(replica.slot, word.dim * run)
            values: list[str] = []
            for start in range(0, run, together := min(run, WORD_BYTES // max(read.dtype.itemsize, 4))):
                copies = [
                    Rewriter(given={read: Read(read.slot, read.unit + start + n)}) for n in range(together)
                ]
                self._load(stage, at, [read], copies)
                values += (
                    self.replicas.converted(replica, self._reading(stage, at)(x(read))) for x in copies
                )
            ctype = f"Vector<{type_name(replica.dtype)}, {run}>"
            value = f"{ctype}{{{{{', '.join(values)}}}}}"
            value = code.let("auto", f"bit_cast<Word>({value})" if replica.dtype.itemsize == 2 else value)
            offset = code.let("u32", self.replicas.offset(replica, at.row, code.index(read.unit)))
            with code.when(at.is_new):
                self.team.deliver(stage, tile, step, Message(replica, offset, value, lanes, at.sharer))

    def _reading(self, stage: Stage, at: _Point) -> Scalars:
        return replace(self.scalars, read=lambda read: self._element(stage, at, read))

    def _element(self, stage: Stage, at: _Point, read: Read) -> str:
        row = at.own if self._slots.replica(stage, read).kind == "row" else at.row
        return self.replicas.read(stage, read, at.tile, at.step, row, self._code.index(read.unit))


def _is_run(accesses: Sequence[Scalar], first: Dim, itemsize: int) -> bool:
    """Whether loads or reads are of neighbouring elements from `first` on, which one instruction can take."""
    offsets = [x.offset if isinstance(x, Load) else x.unit for x in accesses if isinstance(x, Load | Read)]
    run = len(offsets)
    is_aligned = all(coefficient % run == 0 for _, coefficient in terms_of(first))
    return 1 < run <= WORD_BYTES // itemsize and is_aligned and offsets == [first + n for n in range(run)]
