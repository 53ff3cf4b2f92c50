"""Decides how a block's threads share a row stage, and estimates its time.

A row's matrices are not packed. They are read where they lie, and stay in L1 if it has room, or else in L2.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from recurro.engines.cuda.context import typical
from recurro.engines.cuda.gpus import GpuCosts
from recurro.engines.cuda.recurrence.schedule.schedule import WARP, WORD_BYTES, GpuSchedule
from recurro.engines.cuda.scalars import unconditional
from recurro.ir.dims import Symbol
from recurro.lower.kernels import Stage
from recurro.lower.offsets import points, step_along
from recurro.lower.scalar import Apply, Buffer, Fold, Load, Scalar, extent, walk

#: The neighbouring elements of a matrix that a thread loads at once.
RUN = 4
#: The lanes whose runs fill a cache line.
_LINE_LANES = 8
#: The scalar functions that take many instructions, and about how many.
_SLOW, _SLOW_INSTRUCTIONS = frozenset(("tanh", "sigmoid", "exp", "log", "div", "erf", "sqrt")), 12


@dataclass(frozen=True)
class RowWork:
    """The shape of a row stage's work on one row. Sizes that are not fixed have typical values.

    Neighbouring lanes load neighbouring elements of a matrix. If those belong to different units, the work is
    `along_units`, and a thread takes `run` units. Otherwise it takes `run` terms of a fold at a time.
    """

    units: int
    #: The terms of its longest fold, and the number of folds.
    depth: int
    folds: int
    along_units: bool
    run: int
    #: The instructions for each unit, and for each term.
    pointwise: int
    term: int
    #: The bytes that it loads of each matrix.
    matrices: dict[Buffer, int]

    @staticmethod
    def of(stage: Stage) -> "RowWork":
        unit, folds = stage.unit, [x for x in walk(stage.scalars) if isinstance(x, Fold)]
        loads = [(fold, load) for fold in folds for load in matrices_of(fold, unit)]
        along_units = any(step_along(load.offset, unit) == 1 for _, load in loads)
        axes = [unit] if along_units else [fold.axes[-1] for fold, _ in loads]
        has_runs = all(extent(axis) % RUN == 0 for axis in axes) and all(
            load.buffer.dtype.itemsize * RUN <= WORD_BYTES for _, load in loads
        )
        term = _instructions(fold.body for fold in folds)
        return RowWork(
            typical(extent(unit)),
            max((typical(points(fold.axes)) for fold in folds), default=1),
            len(folds),
            along_units,
            RUN if loads and has_runs else 1,
            _instructions(stage.scalars) - term,
            term,
            {x.buffer: typical(points((unit, *f.axes))) * x.buffer.dtype.itemsize for f, x in loads},
        )

    def lanes(self, schedule: GpuSchedule) -> int:
        """The lanes that share each unit's folds: as many as keep the block busy, and use whole lines."""
        least, most = (1, _LINE_LANES) if self.along_units else (_LINE_LANES if self.matrices else 1, WARP)
        useful = self.depth if self.along_units else -(-self.depth // self.run)
        lanes = min(max(schedule.threads // self._points(schedule), least), most, 2 * useful - 1)
        return 1 << lanes.bit_length() - 1

    def cycles(self, schedule: GpuSchedule, gpu: GpuCosts, is_cached: bool) -> float:
        """The time for one tile, with the matrices in L1 if `is_cached`."""
        lanes, height = self.lanes(schedule), schedule.own_rows
        passes = -(-self._points(schedule) * lanes // schedule.threads)
        loading = height * sum(self.matrices.values()) / (gpu.l1_rate if is_cached else gpu.l2_rate)
        issue = height * self.units * self.depth * (self.term + 1) / min(schedule.threads / 2, 4 * WARP)
        waits = gpu.stage_latency + self.folds * math.log2(lanes) * gpu.total_latency
        return max(loading, issue) + passes * (waits + gpu.operation * self.pointwise)

    def _points(self, schedule: GpuSchedule) -> int:
        return schedule.own_rows * max(self.units // (self.run if self.along_units else 1), 1)


def matrix_bytes(stages: Iterable[RowWork]) -> int:
    """The bytes of all the matrices that a row's stages load."""
    return sum({buffer: size for work in stages for buffer, size in work.matrices.items()}.values())


def folds_of(scalars: Iterable[Scalar]) -> list[Fold]:
    """The outermost folds that are evaluated whenever `scalars` are."""
    return [x for x in unconditional(scalars, lambda x: isinstance(x, Fold)) if isinstance(x, Fold)]


def matrices_of(fold: Fold, unit: Symbol) -> list[Load]:
    """The fold's loads that take another element for each unit and each term."""
    loads = (x for x in walk([fold.body]) if isinstance(x, Load))
    return [x for x in loads if unit in x.symbols and not x.symbols.isdisjoint(fold.axes)]


def _instructions(scalars: Iterable[Scalar]) -> int:
    return sum(
        _SLOW_INSTRUCTIONS if x.function in _SLOW else 1 for x in walk(scalars) if isinstance(x, Apply)
    )
