"""Writes the loads and stores of a step, so that the chain from one state to the next waits for none.

The text uses the emitter's variables `first_row`, `worker` and `sharer`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from recurro.engines.cuda.recurrence.emit.cells import CellNames, Cells, Pass
from recurro.engines.cuda.recurrence.schedule.prefetch import (
    Fetch,
    StageAccesses,
    Track,
    track_of,
    unrounded,
)
from recurro.engines.cuda.recurrence.schedule.schedule import UNROLLED_PASSES
from recurro.engines.cuda.recurrence.schedule.slots import width_of
from recurro.engines.cuda.scalars import Scalars
from recurro.engines.cuda.writer import type_name
from recurro.ir.dims import Symbol, stride_of, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Stage, Store
from recurro.lower.scalar import Load, Scalar, extent

#: Inputs are brought into L2 this many times further ahead than into registers.
_PREFETCH_STEPS = 7

#: In a stage's turn: the work that needs no state, the wait for the state, and the rest of the work.
Moment = Literal["early", "wait", "work"]


@dataclass(frozen=True)
class _Arrays:
    """A stage's register arrays, with what each cell has ready before its step and stores after it."""

    invariants: dict[Scalar, str] = field(default_factory=dict)
    fetches: dict[Fetch, str] = field(default_factory=dict)
    early: dict[Scalar, str] = field(default_factory=dict)
    stored: dict[Store, str] = field(default_factory=dict)
    #: For each pass, a pointer to the first cell's place in the step last fetched, or next to be stored.
    cursors: dict[Track, str] = field(default_factory=dict)


class Traffic:
    """Writes each stage's loads a turn ahead of their use, and its stores after the exchange has begun.

    A stage of too many passes has no arrays. It loads and stores in the middle of its work.
    """

    def __init__(self, cells: Cells, scalars: Scalars) -> None:
        self._cells, self._scalars, self._code, self._schedule = cells, scalars, cells.code, cells.schedule
        self._kernel, schedule = cells.kernel, cells.schedule
        self._is_delayed = schedule.tiles > 1 and schedule.parts == 1 and not schedule.is_grouped
        self._accesses: dict[Stage, StageAccesses] = {}
        self._arrays: dict[Stage, _Arrays] = {}

    def start(self, stages: Sequence[Stage]) -> None:
        code, schedule = self._code, self._schedule
        left = f"{code.index(extent(self._kernel.row))} - first_row"
        own = f"i32(worker % {schedule.rows // schedule.cells})"
        code.line(f"const i32 rows_left = kept(i32(least<i64>({left}, {schedule.team_rows})) - {own});")
        if self._is_delayed:
            code.line("const u32 nothing = pinned(u32(u64(fault))) % 2;")  # No compiler can tell.
        for stage in stages:
            if schedule.passes(width_of(stage.unit)) <= UNROLLED_PASSES:
                self._start(stage)

    def before(self, stage: Stage, tile: str, step: str) -> None:
        """Writes what comes before the wait, which a stage with no product fills with work that needs no
        state.

        What lasts for one turn is cleared here, or the compiler would keep it for the parts that skip it.
        """
        if (arrays := self._arrays.get(stage)) is None:
            return
        code, cells, found, width = self._code, self._cells, self._accesses[stage], width_of(stage.unit)
        for store in (store for run in found.stores for store in run):
            arrays.stored[store] = cells.array(type_name(store.value.dtype), "stored", width, zeroed=True)
        if self._fetches_after(stage) == "work":
            return
        for scalar in found.early:
            arrays.early[scalar] = cells.array(type_name(scalar.dtype), "early", width, zeroed=True)
        # The assembler would wait for the loads at the end of a branch, and with none it would mix tiles up.
        is_for_all = self._schedule.tiles == 1 and self._fetches_after(stage) == "early"
        with code.when(*["part == 0"] * (not is_for_all)), cells.passes(stage.unit, tile) as at:
            with cells.of_pass(stage.unit, at) as cell:
                self._remember(arrays.invariants, cell)
                self._remember_fetches(arrays, at, cell)
                for scalar, array in arrays.early.items():
                    code.line(f"{array}{cell.index} = {self._pin(stage, scalar)}({self._scalars(scalar)});")
            self.fetch(stage, at, step, after="early")

    def fetch(self, stage: Stage, at: Pass, step: str, *, after: Moment) -> None:
        """Asks for the inputs of the stage's next turn, if this is its moment to."""
        if (arrays := self._arrays.get(stage)) is None or after != self._fetches_after(stage):
            return
        tracks = {track_of(fetch.loads[0]) for fetch in arrays.fetches}
        self._advance(arrays, tracks, at, f"{self._steps_left(at, step)} >= 0")
        delay = self._delay(arrays, at) if after == "work" else ""
        for fetch, queue, place in self._next_places(stage, at):
            for n in range(1, self._schedule.steps_ahead):
                self._code.line(f"{queue}[{n - 1}] = {queue}[{n}];")
            self._load(fetch, f"{queue}[{self._schedule.steps_ahead - 1}]", place + delay)
        if after != "work":
            self._prefetch(stage, at, step)

    def in_cell(self, stage: Stage, at: Pass, cell: CellNames) -> None:
        """Makes what is ready known to the code of a cell."""
        if (arrays := self._arrays.get(stage)) is not None:
            self._remember(arrays.invariants | arrays.early, cell)
            if self._fetches_after(stage) == "work":
                self._remember_fetches(arrays, at, cell)

    def hold(self, stage: Stage, at: Pass, cell: CellNames, scalars: Scalars) -> None:
        """Keeps the values that can be stored later, and stores the others."""
        held = self._arrays.get(stage, _Arrays()).stored
        for store in stage.stores:
            if store in held:
                value = unrounded(store.value, store.buffer.dtype)
                self._code.line(f"{held[store]}{cell.index} = {scalars(value)};")
            else:
                within = self._cells.within_row(scalars)
                scalars.store([store], cell.should_store, *within, *self._once(stage, store, at))

    def after(self, stage: Stage, tile: str, step: str) -> None:
        """Writes the stores that were put off until the phase had sent all that the team waits for."""
        if (arrays := self._arrays.get(stage)) is None:
            return
        code = self._code
        with code.when("part == 0"), self._cells.passes(stage.unit, tile) as at:
            with self._cells.of_pass(stage.unit, at) as cell:
                has_unit, rows = f"{at.unit} <= {stage.unit.high} && sharer == 0", self._rows_on(at, cell)
                self._remember(arrays.invariants, cell)
                wanted = [self._has_row(at, cell), has_unit, *self._cells.within_row(self._scalars)]
                for run in self._accesses[stage].stores:
                    ctype, place = type_name(run[0].buffer.dtype), self._place(arrays, run[0], at, cell, rows)
                    values = ", ".join(f"convert<{ctype}>({arrays.stored[x]}{cell.index})" for x in run)
                    is_aligned = code.is_aligned(run[0].buffer, len(run))
                    with code.when(*wanted, *self._once(stage, run[0], at)):
                        code.line(f"store_run<{ctype}, {len(run)}>({place}, {{{values}}}, {is_aligned});")
            self._advance(arrays, set(map(track_of, arrays.stored)), at)
            if self._fetches_after(stage) == "work":
                self._prefetch(stage, at, step)

    def _fetches_after(self, stage: Stage) -> Moment:
        """The moment at which a stage asks for its next inputs.

        Loads come back in order, so they must not be just ahead of a look into a mailbox. Nor should they be
        just behind the last tile's stores. A product has no registers to spare for early work.
        """
        schedule = self._schedule
        if stage.products:
            return "work"
        is_crowded = schedule.tiles > 1 or schedule.exchange == "grid"
        return "wait" if is_crowded and not schedule.looks_ahead else "early"

    def _delay(self, arrays: _Arrays, at: Pass) -> str:
        """A term that adds zero to an address, once this turn's inputs have come.

        The assembler would start the next tile's loads first, and can then wait only for both.
        """
        if not (arrays.fetches and self._is_delayed):
            return ""
        array = next(iter(arrays.fetches.values()))
        return " + " + self._code.let("u32", f"{array}[{at.number}][0][0].arrival(nothing)", "delay")

    def _pin(self, stage: Stage, early: Scalar) -> str:
        """The function that keeps the compiler from putting an early value off.

        A bare input needs a true copy. Else the next is loaded elsewhere, and moving it is a wait.
        """
        is_bare = isinstance(early, Load) and early.buffer.dtype is DType.F32 and not self._schedule.is_quick
        if is_bare and self._fetches_after(stage) == "early":
            return "kept"
        return "pinned" * early.dtype.is_float

    def _next_places(self, stage: Stage, now: Pass) -> Iterator[tuple[Fetch, str, str]]:
        """Each fetch, with each cell's queue and place. A cell that has no row takes the thread's first."""
        arrays, at = self._arrays[stage], now._replace(tile=f"(({now.tile} + 1) % {self._schedule.tiles})")
        with self._cells.of_pass(stage.unit, at) as cell:
            rows = f"({self._has_row(at, cell)} ? {self._rows_on(at, cell)} : 0)"
            for fetch, array in arrays.fetches.items():
                place = self._place(arrays, fetch.loads[0], at, cell, rows)
                yield fetch, f"{array}[{at.number}][{cell.number}]", place

    def _steps_left(self, at: Pass, step: str) -> str:
        """The steps after the one whose inputs are fetched now. Past the end, the last is fetched again."""
        ahead = f"({at.tile} + {self._schedule.steps_ahead}) / {self._schedule.tiles}"
        return f"{self._code.index(self._cells.last.dim)} - {step} - {ahead}"

    def _prefetch(self, stage: Stage, at: Pass, step: str) -> None:
        if self._schedule.bands > 1 and self._schedule.exchange != "grid":
            return  # The turn of a wide tile is as long as a load from memory.
        further = _PREFETCH_STEPS * self._schedule.steps_ahead
        for fetch, _, place in self._next_places(stage, at):
            ahead = f"{place} + {further} * {self._stride(track_of(fetch.loads[0]))}"
            self._code.line(f"prefetch({ahead}, part == 0 && {self._steps_left(at, step)} >= {further});")

    def _start(self, stage: Stage) -> None:
        code, cells, width = self._code, self._cells, width_of(stage.unit)
        passes, ahead = self._schedule.passes(width), self._schedule.steps_ahead
        arrays = self._arrays[stage] = _Arrays()
        found = self._accesses[stage] = StageAccesses.of(stage, self._kernel)
        for scalar in found.invariants:
            arrays.invariants[scalar] = cells.array(type_name(scalar.dtype), "fixed", width)
        for fetch in found.fetches:
            ctype = f"Fetched<{type_name(fetch.loads[0].buffer.dtype)}, {len(fetch.loads)}, {fetch.run}>"
            arrays.fetches[fetch] = code.array(ctype, "next", passes, self._schedule.cells, ahead)
        loaded = {track_of(fetch.loads[0]) for fetch in found.fetches}
        for track in found.tracks:
            ctype = f"{'const ' * (track in loaded)}{type_name(track.buffer.dtype)}*"
            arrays.cursors[track] = code.array(ctype, "cursor", passes)
        with cells.all(stage.unit) as (_, cell):
            for scalar, array in arrays.invariants.items():
                code.line(f"{array}{cell.index} = {self._scalars(scalar)};")
        with cells.all(stage.unit, "0") as (at, cell):
            for step in range(ahead):
                with code.block():
                    cells.bind_time(f"least<i64>({step}, {code.index(cells.last.dim)})")
                    for fetch, array in arrays.fetches.items():
                        first = fetch.loads[0]
                        place = f"{code.pointer(first.buffer)} + {code.index(first.offset)}"
                        self._load(fetch, f"{array}[{at.number}][{cell.number}][{step}]", place)
                    for track in (x for x in arrays.cursors if step == (ahead - 1) * (x in loaded)):
                        start = code.pointer(track.buffer, stored=track not in loaded)
                        place = f"{start} + {code.index(track.offset)}"
                        code.line(f"if ({cell.number} == 0) {arrays.cursors[track]}[{at.number}] = {place};")

    def _remember(self, arrays: dict[Scalar, str], cell: CellNames) -> None:
        for scalar, array in arrays.items():
            self._code.remember(scalar, f"{array}{cell.index}")

    def _remember_fetches(self, arrays: _Arrays, at: Pass, cell: CellNames) -> None:
        for fetch, array in arrays.fetches.items():
            for n, load in enumerate(fetch.loads):
                self._code.remember(load, f"{array}[{at.number}][{cell.number}][0][{n}]")

    def _load(self, fetch: Fetch, target: str, place: str) -> None:
        is_aligned = self._code.is_aligned(fetch.loads[0].buffer, fetch.run)
        self._code.line(f"{target}.load({place}, {is_aligned});")

    def _rows_on(self, at: Pass, cell: CellNames) -> str:
        """How far the cell's row is from the thread's first."""
        return f"({at.tile} * {self._schedule.rows} + {cell.number} * {self._schedule.lanes})"

    def _has_row(self, at: Pass, cell: CellNames) -> str:
        is_full = extent(self._kernel.row) % self._schedule.team_rows == 0
        return "true" if is_full else f"{self._rows_on(at, cell)} < rows_left"

    def _place(self, arrays: _Arrays, access: Load | Store, at: Pass, cell: CellNames, rows: str) -> str:
        track, axis = track_of(access), self._kernel.row
        if packing := self._kernel.packing:
            starts = arrays.invariants[packing.start]
            axis, rows = packing.first, f"({starts}[{at.tile}][0][{cell.number}] - {starts}[0][0][0])"
        cursor, down = f"{arrays.cursors[track]}[{at.number}]", self._along(track, axis)
        return f"{cursor} + {rows} * {down} + {access.offset - track.offset}"

    def _stride(self, track: Track) -> str:
        """The elements by which a track moves from one step to the next."""
        stride = self._along(track, self._kernel.time)
        return f"({self._cells.runs_backwards()} ? -{stride} : {stride})"

    def _along(self, track: Track, axis: Symbol) -> str:
        stride = stride_of(track.offset, axis)
        assert stride is not None
        return f"i64({self._code.index(stride)})"

    def _advance(self, arrays: _Arrays, tracks: set[Track], at: Pass, condition: str = "true") -> None:
        moves = f"{at.tile} == {self._schedule.tiles - 1} && {condition}"
        for track in (track for track in arrays.cursors if track in tracks):
            self._code.line(f"{arrays.cursors[track]}[{at.number}] += {moves} ? {self._stride(track)} : 0;")

    def _once(self, stage: Stage, store: Store, at: Pass) -> Iterator[str]:
        """The condition, if any, that leaves a value of the whole row to be stored by its first unit."""
        if not store.indices and stage.unit not in symbols_of(store.offset):
            yield f"{at.unit} == 0"
