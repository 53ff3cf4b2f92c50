"""Decides how a recurrence runs when each step has kernels of its own."""

from dataclasses import dataclass

from recurro.engines.cuda.context import typical
from recurro.engines.cuda.contraction.bulk.costs import least_cycles
from recurro.engines.cuda.contraction.bulk.jobs import fits_bulk, shape_of
from recurro.engines.cuda.contraction.bulk.schedule import BulkShape
from recurro.engines.cuda.contraction.large import library_cycles, packing_cycles
from recurro.engines.cuda.contraction.split import split_cycles
from recurro.engines.cuda.gpus import GpuCosts
from recurro.engines.cuda.implicit.jobs import LEAST_SPLIT_DEPTH
from recurro.engines.cuda.recurrence.schedule.bounded import is_bounded
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Recurrence, Stage, Store, sums_of
from recurro.lower.offsets import points
from recurro.lower.scalar import Buffer, Fold, Read, new_axis, position, walk
from recurro.runtime.cuda.commands import GpuTarget

#: A step by cuBLASLt takes this much longer than a large product at its rate would.
_STEP_FACTOR = 1.15


@dataclass(frozen=True)
class LaunchedSteps:
    """The cost model of such steps. `splits` says whether large float32 products go to tensor cores."""

    kernel: Recurrence
    cores: DType | None
    target: GpuTarget
    splits: bool
    gpu: GpuCosts

    def shapes(self, rows: int) -> dict[Stage, BulkShape]:
        """The shape of each stage that has kernels of its own, for that many rows."""
        stages, rotated, row, shapes = self.kernel.stages, is_rotated(self.kernel), new_axis("row", rows), {}
        for stage in stages[rotated:]:
            joined = (stage, stages[0]) if rotated and stage is stages[-1] else (stage,)
            stores = [store for x in joined for store in x.stores]
            stores += (Store(Buffer(w.slot.dtype, 0), w.unit, w.value) for x in joined for w in x.writes)
            whole = Contraction((self.kernel.group,), (row,), stage.unit, stage.products, tuple(stores))
            shapes[stage] = shape_of(whole, self.cores)
        return shapes

    def is_bulk(self, stage: Stage, shape: BulkShape) -> bool:
        """Whether the stage is a bulk product, whose operands the stages before it store in tile order.

        A map after cuBLASLt does much pointwise work more quickly, since it has more threads.
        """
        if not fits_bulk(stage, self.target, shape.split):
            return False
        if self.cores:
            other = _STEP_FACTOR * library_cycles(shape, True, self.gpu, self.target.processors)
            return least_cycles(shape, self.target) < other
        slots = (x.operand.slot for x in stage.products if isinstance(x.operand, Read))
        return (
            self.is_split(stage, shape)
            and all(x.dtype is DType.F32 and is_bounded(self.kernel, x) for x in slots)
            and least_cycles(shape, self.target) < self.split_cycles(stage, shape)
        )

    def is_split(self, stage: Stage, shape: BulkShape) -> bool:
        is_single = self.cores is None and all(x.dtype is DType.F32 for x in sums_of(stage.scalars))
        is_large = shape.rows >= self.gpu.split_rows and shape.work >= self.gpu.split_product
        is_deep = sum(typical(points(x.axes)) for x in stage.products) >= LEAST_SPLIT_DEPTH
        return self.splits and is_single and is_large and is_deep

    def split_cycles(self, stage: Stage, shape: BulkShape) -> float:
        """The operand is split by the product's own kernel, or ahead of a bulk product if that is quicker."""
        processors = self.target.processors
        cycles = split_cycles(shape, self.gpu, processors)
        if not fits_bulk(stage, self.target, split=True):
            return cycles
        lines = (shape.matrices * shape.rows * stages for _, stages in shape.terms)
        packing = sum(packing_cycles(x, False, self.gpu, processors) for x in lines)
        return min(cycles, packing + least_cycles(shape, self.target))


def is_rotated(kernel: Recurrence) -> bool:
    """Whether a step's first stage can be pointwise work of the last one before it, as in a backward pass."""
    if len(kernel.stages) < 2:
        return False
    first, last = kernel.stages[0], kernel.stages[-1]
    if first.products or not last.products or first.unit != last.unit or kernel.time.high == 0:
        return False
    following = {carry.current: carry.following for carry in kernel.carries}
    scalars, own = walk(first.scalars), position(first.unit)
    reads = {(following[x.slot], x.unit) for x in scalars if isinstance(x, Read)}
    return (
        not any(isinstance(x, Fold) for x in scalars)
        and not (kernel.packing and last.stores)
        and all(unit == x.unit == own for slot, unit in reads for x in last.writes if x.slot is slot)
    )
