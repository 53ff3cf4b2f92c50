"""Writes the row stages of a step, in which a block computes the units of the rows that it owns.

The text uses the emitter's variables `shared`, `rank` and `thread`.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from recurro.engines.cuda.context import typical
from recurro.engines.cuda.recurrence.emit.cells import Cells
from recurro.engines.cuda.recurrence.emit.replicas import Replicas
from recurro.engines.cuda.recurrence.emit.teams import BlockTeam, Message
from recurro.engines.cuda.recurrence.schedule.row_stage import RowStage, folds_of
from recurro.engines.cuda.recurrence.schedule.row_work import THREAD_EACH, RowTiling, RowWork, in_columns
from recurro.engines.cuda.recurrence.schedule.schedule import WARP, WORD_BYTES
from recurro.engines.cuda.recurrence.schedule.slots import Replica, own_axis, rooms_of
from recurro.engines.cuda.scalars import Scalars, combiner, unconditional
from recurro.engines.cuda.writer import index_type, literal, type_name
from recurro.ir.dims import Dim, Symbol, ceil_divide, minimum, substitute, symbols_of
from recurro.lower.offsets import is_multiple, points
from recurro.lower.scalar import Fold, Load, Read, Rewriter, Scalar, extent, new_axis, position
from recurro.lower.views import converted
from recurro.ops.primitives.reductions import identity

#: The most loads of a matrix that a thread has under way.
_IN_FLIGHT = 8


class _Point(NamedTuple):
    """A thread's place in a row stage. `own` counts its row among the block's, and `row` within the tile.

    The thread is number `lane` of those that have its point. `is_new` is false in a repeat of a point or a
    row, and `has_row` past the end of the batch.
    """

    stage: RowStage
    tiling: RowTiling
    tile: str
    step: str
    own: str
    row: str
    lane: str
    is_new: str
    has_row: str


class RowWriter:
    """Writes row stages. The rows of a team's tiles are dealt out to its blocks in turn."""

    def __init__(self, cells: Cells, replicas: Replicas, team: BlockTeam, scalars: Scalars) -> None:
        self._cells, self._replicas, self._team, self._scalars = cells, replicas, team, scalars
        self._code, self._schedule, self._slots = cells.code, cells.schedule, replicas.slots
        #: A twin of each size that is not fixed, whose bound lets indices have 32 bits.
        self._bounded: dict[Symbol, Dim] = {}

    def declare(self) -> None:
        for size, room in rooms_of(self._cells.kernel).items():
            twin = replace(size, name=f"bounded_{size.name}", high=room)
            self._code.bind(twin, self._code.index(size.dim))
            self._code.line(f"__builtin_assume({self._code.index(twin.dim)} >= {size.low});")
            self._bounded[size] = twin.dim

    def run(self, stage: RowStage, tile: str, step: str) -> None:
        """Writes a stage of the step, and sends the team what it needs of it."""
        with self._as_owner(tile):
            tiling = self._compute(stage, tile, step)
            if sent := [x for x in self._slots.filled[stage] if x.kind != "row"]:
                self._code.line("__syncthreads();")
            for replica in sent:
                self._send(stage, replica, tile, step, tiling.deal * tiling.units)

    def prefetch(self, stage: RowStage, tile: str, step: str) -> None:
        """Brings the vectors that the stage loads in the next step into L1."""
        code, time = self._code, self._cells.kernel.time
        loads: defaultdict[Symbol, dict[Load, None]] = defaultdict(dict)
        axes = {stage.unit, *(axis for fold in stage.folds for axis in fold.axes)}
        for x in _accesses([*stage.scalars, *(fold.body for fold in stage.folds)]):
            if isinstance(x, Load) and time in x.symbols and len(along := x.symbols & axes) <= 1:
                axis = own_axis(self._within_room(points(along)))
                loads[axis][Load(x.buffer, substitute(x.offset, dict.fromkeys(along, axis.dim)))] = None
        if not loads:
            return
        with self._as_owner(tile), code.when(f"{step} < {code.index(self._cells.last.dim)}"):
            self._cells.bind_time(f"({step} + 1)")
            spare = f"shared + {self._replicas.layout.spare} + thread % {WARP} * 4"
            for axis, alike in loads.items():
                with self._points(stage, axis, THREAD_EACH, tile, step) as at, code.when(at.is_new):
                    for x in alike:
                        code.line(f"bring_near({code.pointer(x.buffer)} + {code.index(x.offset)}, {spare});")

    def store(self, stage: RowStage, step: str) -> None:
        """Writes a stage that only stores, for every tile."""
        with self._cells.tiles() as tile, self._as_owner(tile):
            self._compute(stage, tile, step)

    @contextlib.contextmanager
    def _as_owner(self, tile: str) -> Iterator[None]:
        """Opens the code of the blocks that own rows of the tile, of which the first is `first_own`."""
        owners, rows = self._schedule.owners, self._schedule.rows
        places = self._schedule.blocks // owners
        with self._code.block():
            self._code.line(
                f"const u32 first_own = (rank / {owners} + {tile} * {-rows % places}) % {places};"
            )
            with self._code.when(f"first_own < {rows}"):
                yield

    @contextlib.contextmanager
    def _points(
        self, stage: RowStage, axis: Symbol, tiling: RowTiling, tile: str, step: str
    ) -> Iterator[_Point]:
        """Loops over the block's rows and its points of `axis`. Threads that share a span stay together."""
        code, schedule, span, deal = self._code, self._schedule, tiling.span, tiling.deal
        share, last = tiling.share(extent(axis)), code.index(axis.high)
        if tiling.in_columns:
            first, stride, within, lane = "0", span, f"thread % {span}", f"thread / {span}"
        else:
            first, stride = f"thread / {WARP} * {span}", schedule.threads // tiling.lanes
            within, lane = f"thread % {WARP} / {tiling.lanes}", f"thread % {tiling.lanes}"
        with code.loop("start", schedule.own_rows * share, first, stride) as start:
            n, own, row = code.let("u32", f"{start} + {within}"), "0", "first_own"
            is_new = [f"{lane} < {tiling.lanes}"]
            if schedule.own_rows > 1:
                own = code.let("u32", f"{n} / u32({code.index(share)})", "own")
                n = code.let("u32", f"{n} - {own} * u32({code.index(share)})")
                mine = code.let("u32", f"first_own + {own} * {schedule.blocks}")
                is_new.append(f"{mine} < {schedule.rows}")
                row = code.let("u32", f"least<u32>({mine}, {schedule.rows - 1})", "row")
                own = code.let("u32", f"least<u32>({own}, {schedule.own_rows - 1})", "own")
            if tiling.owners > 1:
                dealt = f"{n} / {deal} * {tiling.owners} + rank % {tiling.owners}"
                n = code.let("u32", f"({dealt}) * {deal} + {n} % {deal}")
            code.bind(axis, f"least<u32>({n}, {last})")
            lane = code.let("i32", f"least<u32>({lane}, {tiling.lanes - 1})", "lane")
            is_new.append(f"{n} <= {last}")
            has_row = self._cells.bind_row(tile, row)
            yield _Point(stage, tiling, tile, step, own, row, lane, " && ".join(is_new), has_row)

    def _compute(self, stage: RowStage, tile: str, step: str) -> RowTiling:
        code, work = self._code, RowWork.of(stage)
        tiling, width = work.tiling(self._schedule), self._within_room(extent(stage.unit))
        axis = new_axis("point", ceil_divide(width, tiling.units))
        places = [position(axis) * tiling.units + n for n in range(tiling.units)]
        if width % tiling.units != 0:
            places = [minimum(place, width - 1) for place in places]
        units = [{**self._bounded, stage.unit: place} for place in places]
        copies = list(map(Rewriter, units))
        with self._points(stage, axis, tiling, tile, step) as at:
            scalars, is_first = self._reading(at), f"{at.is_new} && {at.lane} == 0"
            self._load(at, stage.scalars, copies)
            for fold in folds_of(stage.scalars):
                self._fold(at, fold, units, 1 if work.along_units else work.run)
            for write, replica in self._slots.sent.get(stage, ()):
                for copy in copies if replica.kind == "row" else ():
                    value = scalars(converted(copy(write.value), write.slot.dtype))
                    offset = self._replicas.offset(replica, at.own, code.index(copy.index(write.unit)))
                    place = self._replicas.element(replica, tile, f"{step} + 1", offset)
                    code.line(f"if ({is_first}) {place} = {self._replicas.converted(replica, value)};")
            is_owner = f"rank % {self._schedule.owners} < {tiling.owners}"
            for store in stage.stores:
                is_for_row = not store.indices and stage.unit not in symbols_of(store.offset)
                once = [f"{code.index(position(axis))} == 0"] * is_for_row
                scalars.store([store.rewritten(x) for x in copies], is_first, at.has_row, is_owner, *once)
        return tiling

    def _fold(self, at: _Point, fold: Fold, units: Sequence[dict[Symbol, Dim]], run: int) -> None:
        """Writes a fold for each of the thread's `units`, which takes `run` terms in each turn."""
        code, ctype, tiling = self._code, type_name(fold.dtype), at.tiling
        if code.recall(Rewriter(units[0])(fold)) is not None:
            return
        inner = [x for x in folds_of([fold.body]) if x.symbols.isdisjoint(fold.axes)]
        for other in inner:
            self._fold(at, other, units, run)
        fixed = [x for x in _accesses([fold.body]) if x.symbols.isdisjoint(fold.axes)]
        self._load(at, fixed, list(map(Rewriter, units)))
        *outer, last = fold.axes
        run = run if extent(last) % run == 0 else 1
        axes = (*outer, new_axis("terms", self._within_room(extent(last)) // run))
        terms = [{last: position(axes[-1]) * run + n} for n in range(run)]
        # An inner fold may have an axis of the same name, which is not to be replaced.
        copies = [
            [Rewriter(unit | term, given={x: Rewriter(unit)(x) for x in inner}) for term in terms]
            for unit in units
        ]
        runs = [[x for (x,) in copies]] if tiling.in_columns else copies
        lanes, lane = (WARP, f"i32(thread % {WARP})") if at.stage.is_light else (tiling.lanes, at.lane)
        nothing = literal(identity(fold.function, fold.dtype), fold.dtype)
        totals = code.values(ctype, "totals", [nothing] * len(units))
        with self._turns(axes, lanes, lane, _IN_FLIGHT // len(runs)) as is_term:
            for neighbours in runs:
                self._load(at, [fold.body], neighbours)
            values = [(n, self._reading(at)(x(fold.body))) for n, alike in enumerate(copies) for x in alike]
            for n, value in values:
                total = f"{totals}[{n}]"
                code.line(
                    f"{total} = op::select_({is_term}, op::{fold.function}_({total}, {value}), {total});"
                )
        combine = combiner(fold.function, fold.dtype)
        if tiling.in_columns:
            room = f"shared + {self._replicas.layout.columns}"
            code.line(f"combine_columns<{tiling.span}, {lanes}>({totals}, {room}, {combine});")
        for n, unit in enumerate(units):
            total = (
                f"{totals}[{n}]"
                if tiling.in_columns
                else f"combine_across<{lanes}>({totals}[{n}], {combine})"
            )
            code.remember(Rewriter(unit)(fold), code.let(ctype, total))

    @contextlib.contextmanager
    def _turns(self, axes: Sequence[Symbol], lanes: int, lane: str, most: int) -> Iterator[str]:
        """Loops over a lane's terms, up to `most` at a time and with no branch, so that their loads overlap.

        It gives the condition that a term is no repeat of the last.
        """
        code, count = self._code, points(axes)
        turns = -(-typical(count) // lanes)
        together = -(-turns // -(-turns // most))
        if not isinstance(count, int):
            together = max(together, 2)
        ctype, stride = index_type(count + together * lanes), together * lanes
        is_short = isinstance(count, int) and turns <= 2 * together
        with (
            code.loop("first", count, "0", stride, "all" if is_short else 1) as first,
            code.loop("turn", together, unroll="all") as turn,
        ):
            wanted = code.let(ctype, f"{first} + {turn} * {lanes} + {lane}")
            is_term = "true" if count % stride == 0 else f"{wanted} < {code.index(count)}"
            code.bind_flat(axes, code.let(ctype, f"{is_term} ? {wanted} : {code.index(count - 1)}"))
            yield is_term

    def _load(self, at: _Point, roots: Sequence[Scalar], copies: Sequence[Rewriter]) -> None:
        """Makes one access of the copies of each that are neighbours."""
        code, run = self._code, len(copies)
        for access in _accesses(roots):
            first, *_ = alike = [copy(access) for copy in copies]
            if code.recall(first) is not None:
                continue
            name = ""
            if isinstance(first, Load):
                start, dtype = code.pointer(first.buffer), first.buffer.dtype
                if _is_run(alike, first.offset, dtype.itemsize):
                    name = code.array(f"Fetched<{type_name(dtype)}, {run}, {run}>", "run")
                    is_aligned = code.is_aligned(first.buffer, run)
                    code.line(f"{name}.load({start} + {code.index(first.offset)}, {is_aligned});")
            elif isinstance(first, Read) and _is_run(alike, first.unit, first.dtype.itemsize):
                if self._replica(at, first).dtype is not first.dtype:
                    continue
                ctype = f"Vector<{type_name(first.dtype)}, {run}>"
                name = code.let(ctype, f"*({ctype}*)&{self._element(at, first)}", "run") + ".at"
            for n, x in enumerate(alike if name else ()):
                code.remember(x, f"{name}[{n}]")

    def _send(self, stage: RowStage, replica: Replica, tile: str, step: str, deal: int) -> None:
        """Sends a slot to a replica a word at a time. Each owner sends the units that were dealt to it."""
        code, schedule, run = self._code, self._schedule, WORD_BYTES // replica.dtype.itemsize
        word, deal = new_axis("word", self._within_room(self._team.words_sent(replica))), max(deal // run, 1)
        tiling = in_columns(schedule, typical(extent(word)), run, schedule.blocks, schedule.owners, deal)
        with self._points(stage, word, tiling, tile, step) as at:
            reads = [Read(replica.slot, position(word) * run + n) for n in range(run)]
            for part in (reads[n : n + 4] for n in range(0, run, 4)):
                self._load(at, part[:1], [Rewriter(given={part[0]: x}) for x in part])
            values = ", ".join(self._replicas.converted(replica, self._reading(at)(x)) for x in reads)
            value = f"Vector<{type_name(replica.dtype)}, {run}>{{{{{values}}}}}"
            value = code.let("auto", f"bit_cast<Word>({value})" if replica.dtype.itemsize == 2 else value)
            offset = code.let("u32", self._replicas.offset(replica, at.row, code.index(reads[0].unit)))
            with code.when(at.is_new):
                self._team.deliver(stage, tile, step, Message(replica, offset, value, tiling.lanes, at.lane))

    def _within_room(self, size: Dim) -> Dim:
        return substitute(size, self._bounded)

    def _reading(self, at: _Point) -> Scalars:
        return replace(self._scalars, read=lambda read: self._element(at, read))

    def _element(self, at: _Point, read: Read) -> str:
        replica = self._replica(at, read)
        row = at.own if replica.kind == "row" else at.row
        return self._replicas.read(replica, read, at.tile, at.step, row, self._code.index(read.unit))

    def _replica(self, at: _Point, read: Read) -> Replica:
        """The replica that is read. A stage reads what it has itself written only to send it."""
        own = (x for x in self._slots.filled.get(at.stage, ()) if x.slot is read.slot and x.kind == "row")
        return next(own, None) or self._slots.replica(at.stage, read)


def _accesses(roots: Sequence[Scalar]) -> list[Scalar]:
    return unconditional(roots, lambda x: isinstance(x, Load | Read))


def _is_run(accesses: Sequence[Scalar], first: Dim, itemsize: int) -> bool:
    """Whether loads or reads are of neighbouring elements from `first` on, which one instruction can take."""
    offsets = [x.offset if isinstance(x, Load) else x.unit for x in accesses if isinstance(x, Load | Read)]
    run = len(offsets)
    is_aligned = is_multiple(first, run)
    return 1 < run <= WORD_BYTES // itemsize and is_aligned and offsets == [first + n for n in range(run)]
