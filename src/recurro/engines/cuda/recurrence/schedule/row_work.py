"""Decides how the threads of a row's owners share a row stage, and estimates its time.

A row's matrices are not packed. They are read where they lie, and stay in L1 if it has room, or else in L2.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from recurro.engines.cuda.context import typical
from recurro.engines.cuda.gpus import GpuCosts
from recurro.engines.cuda.recurrence.schedule.row_stage import RowStage
from recurro.engines.cuda.recurrence.schedule.schedule import WARP, WORD_BYTES, GpuSchedule
from recurro.engines.cuda.recurrence.schedule.slots import CHUNK
from recurro.ir.dims import Dim, ceil_divide, power_of_two
from recurro.lower.offsets import points, step_along
from recurro.lower.scalar import Apply, Buffer, Scalar, extent, walk

#: The neighbouring elements of a matrix that a thread loads at once.
_RUN = 4
#: The most units for which a thread multiplies one load of the vector.
_MOST_UNITS = 4
#: The scalar functions that take many instructions, and about how many.
_SLOW, _SLOW_INSTRUCTIONS = frozenset(("tanh", "sigmoid", "exp", "log", "div", "erf", "sqrt")), 16


class RowTiling(NamedTuple):
    """How a block takes the points of a row stage. A point is `units` units, and has `lanes` threads.

    Those are neighbours in a warp, which takes `span` points at a time. But `in_columns`, neighbours have
    neighbouring points, and the whole block takes `span`. A row's points are dealt out to its `owners`,
    `deal` at a time.
    """

    units: int
    lanes: int
    span: int
    in_columns: bool
    owners: int
    deal: int

    def share(self, count: Dim) -> Dim:
        """The points that one owner takes of a row's `count`, with any repeats of the last."""
        return ceil_divide(count, self.deal * self.owners) * self.deal


#: A thread for each unit, in every owner.
THREAD_EACH = RowTiling(units=1, lanes=1, span=WARP, in_columns=False, owners=1, deal=WARP)


def in_columns(schedule: GpuSchedule, count: int, units: int, most: int, owners: int, deal: int) -> RowTiling:
    """The tiling in columns of about `count` points in a row, each with up to `most` lanes."""
    span = min(schedule.own_rows * -(-count // (deal * owners)) * deal, schedule.threads)
    return RowTiling(units, min(schedule.threads // span, most), span, True, owners, deal)


@dataclass(frozen=True)
class RowWork:
    """The shape of a row stage's work on one row. Sizes that are not fixed have typical values.

    Neighbouring threads load neighbouring runs of a matrix. Those lie `along_units`, or else along its fold.
    """

    units: int
    #: The terms of its longest fold, and the number of folds.
    depth: int
    folds: int
    is_light: bool
    along_units: bool
    run: int
    #: The instructions for each unit, and for each term.
    pointwise: int
    term: int
    #: The bytes that it loads of each matrix.
    matrices: dict[Buffer, int]

    @staticmethod
    def of(stage: RowStage) -> "RowWork":
        unit, folds, matrices = stage.unit, stage.folds, stage.matrices
        along_units = any(step_along(load.offset, unit) == 1 for load in matrices)
        axes = [unit] if along_units else [fold.axes[-1] for fold in matrices.values()]
        has_runs = all(extent(axis) % _RUN == 0 for axis in axes) and all(
            load.dtype.itemsize * _RUN <= WORD_BYTES for load in (*matrices, *folds)
        )
        term = _instructions(fold.body for fold in folds)
        return RowWork(
            typical(extent(unit)),
            max((typical(points(fold.axes)) for fold in folds), default=1),
            len(folds),
            stage.is_light,
            along_units,
            _RUN if matrices and has_runs else 1,
            _instructions(stage.scalars) - term,
            term,
            {
                x.buffer: typical(points((unit, *f.axes))) * x.buffer.dtype.itemsize
                for x, f in matrices.items()
            },
        )

    def tiling(self, schedule: GpuSchedule) -> RowTiling:
        """Keeps the block busy, with each load of a warp on whole cache lines. A deal is whole chunks."""
        owners = schedule.owners if self.matrices else 1
        if self.is_light:
            return THREAD_EACH
        if self.along_units:
            return in_columns(
                schedule, self.units // self.run, self.run, self.depth, owners, WARP // self.run
            )
        own = schedule.own_rows * -(-self.units // owners)
        lanes = WARP if own * WARP <= schedule.threads else WARP // 2
        lanes = min(lanes, power_of_two(-(-self.depth // self.run)))
        units = min(power_of_two(-(-own * lanes // schedule.threads)), _MOST_UNITS)
        span = WARP // lanes
        return RowTiling(units, lanes, span, False, owners, max(span, CHUNK // units) if owners > 1 else span)

    def cycles(self, schedule: GpuSchedule, gpu: GpuCosts, is_cached: bool) -> float:
        """The time for one tile, with the matrices in L1 if `is_cached`."""
        tiling = self.tiling(schedule)
        own = schedule.own_rows * typical(tiling.share(-(-self.units // tiling.units)))
        passes = -(-own // (tiling.span if tiling.in_columns else schedule.threads // tiling.lanes))
        lanes = WARP if self.is_light else tiling.lanes
        waits = gpu.row_latency + self.folds * math.log2(lanes) * gpu.total_latency
        turns = -(-self.depth // lanes) * tiling.units
        # A warp issues an instruction in every other cycle at best, so two keep a quarter busy.
        issue = turns * (self.term + 1) * max(2, min(schedule.threads, own * tiling.lanes) / (4 * WARP))
        size = schedule.own_rows * sum(self.matrices.values()) / tiling.owners
        loading = size / (gpu.l1_rate if is_cached else gpu.l2_rate)
        return max(loading, passes * issue) + passes * (waits + gpu.operation * self.pointwise)


def matrix_bytes(stages: Iterable[RowWork], owners: int) -> int:
    """The bytes of a row's matrices that one of its owners loads. It may take a part of one in each way."""
    sizes = {
        (x, owners > 1 and work.along_units): size for work in stages for x, size in work.matrices.items()
    }
    return sum(sizes.values()) // owners


def _instructions(scalars: Iterable[Scalar]) -> int:
    return sum(
        _SLOW_INSTRUCTIONS if x.function in _SLOW else 1 for x in walk(scalars) if isinstance(x, Apply)
    )
