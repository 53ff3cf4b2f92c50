"""Writes the loops over a thread's cells: the pairs of a unit and a row that it computes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from recurro.engines.cuda.recurrence.schedule.schedule import UNROLLED_PASSES, GpuSchedule
from recurro.engines.cuda.recurrence.schedule.slots import width_of
from recurro.engines.cuda.scalars import Scalars
from recurro.engines.cuda.writer import CudaWriter, index_type
from recurro.ir.dims import Symbol
from recurro.lower.kernels import Recurrence
from recurro.lower.scalar import extent


class Pass(NamedTuple):
    """A thread's place in the loops over a stage. `unit` may be past the stage's last."""

    tile: str
    number: str
    unit: str


@dataclass(frozen=True)
class CellNames:
    """The names by which code refers to one of a thread's cells.

    `row` counts within the tile. `index` picks from an array made by `Cells.array`.
    """

    number: str
    index: str
    row: str
    should_store: str


@dataclass(frozen=True)
class Cells:
    """Writes the loops over a thread's tiles, passes and cells, and binds the axes in them.

    The text uses the variables that the emitter declares: `rank`, `worker`, `sharer` and `first_row`. The
    emitter also binds `last`, the team's last step.
    """

    code: CudaWriter
    kernel: Recurrence
    schedule: GpuSchedule
    last: Symbol

    def array(self, ctype: str, stem: str, width: int, zeroed: bool = False) -> str:
        shape = (self.schedule.tiles, self.schedule.passes(width), self.schedule.cells)
        return self.code.array(ctype, stem, *shape, zeroed=zeroed)

    def tiles(self) -> contextlib.AbstractContextManager[str]:
        return self.code.loop("tile", self.schedule.tiles, unroll="all")

    @contextlib.contextmanager
    def passes(self, axis: Symbol, tile: str) -> Iterator[Pass]:
        schedule, count = self.schedule, self.schedule.passes(width_of(axis))
        with self.code.loop("pass", count, unroll="all" if count <= UNROLLED_PASSES else 1) as number:
            unit = f"({number} * {schedule.blocks} + rank) * {schedule.units} + worker / {schedule.lanes}"
            yield Pass(tile, number, self.code.let("u32", unit, "unit"))

    @contextlib.contextmanager
    def of_pass(self, axis: Symbol, at: Pass) -> Iterator[CellNames]:
        """Loops over the cells of a pass. One past the last row or unit repeats it, and stores nothing."""
        code, lanes = self.code, self.schedule.lanes
        with code.loop("cell", self.schedule.cells, unroll="all") as number:
            row = code.let("u32", f"worker % {min(lanes, self.schedule.rows)} + {lanes} * {number}", "row")
            code.bind(axis, f"least<u32>({at.unit}, {axis.high})")
            should_store = f"{self.bind_row(at.tile, row)} && {at.unit} <= {axis.high} && sharer == 0"
            yield CellNames(number, f"[{at.tile}][{at.number}][{number}]", row, should_store)

    @contextlib.contextmanager
    def all(self, axis: Symbol, tile: str = "") -> Iterator[tuple[Pass, CellNames]]:
        """Loops over the cells of every pass, in one tile if it is given, and else in every tile."""
        tiles = contextlib.nullcontext(tile) if tile else self.tiles()
        with tiles as each, self.passes(axis, each) as at, self.of_pass(axis, at) as cell:
            yield at, cell

    def bind_row(self, tile: str, row: str) -> str:
        """Binds the kernel's row to that of a tile, and returns the condition that there is such a row."""
        ctype, last = index_type(extent(self.kernel.row)), self.code.index(self.kernel.row.high)
        wanted = self.code.let(ctype, f"first_row + {tile} * {self.schedule.rows} + {row}")
        self.code.bind(self.kernel.row, f"least<{ctype}>({wanted}, {last})")
        if packing := self.kernel.packing:
            self.code.bind(packing.first, Scalars(self.code, {})(packing.start))
        return f"{wanted} <= {last}"

    def within_row(self, scalars: Scalars) -> list[str]:
        """The condition, if any, on the stores of a step. A packed row has no place past its length."""
        if self.kernel.packing is None or self.kernel.lengths is None:
            return []
        return [f"{self.code.index(self.kernel.time.dim)} < {scalars(self.kernel.lengths)}"]

    def runs_backwards(self) -> str:
        group, flags = self.code.index(self.kernel.group.dim), self.kernel.reverse
        if len(set(flags)) == 1:
            return str(flags[0]).lower()
        return " || ".join(f"{group} == {n}" for n, flag in enumerate(flags) if flag)

    def bind_time(self, step: str) -> None:
        last = self.code.index(self.last.dim)
        self.code.bind(self.kernel.time, f"{self.runs_backwards()} ? {last} - {step} : {step}")
