"""Decides how a recurrence runs when each step has kernels of its own."""

from recurro.engines.cuda.contraction.bulk.costs import least_cycles
from recurro.engines.cuda.contraction.bulk.jobs import fits_bulk, shape_of
from recurro.engines.cuda.contraction.bulk.schedule import BulkShape
from recurro.engines.cuda.contraction.large import library_cycles
from recurro.engines.cuda.gpus import costs_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Contraction, Recurrence, Stage, Store
from recurro.lower.scalar import Buffer, Fold, Read, new_axis, position, walk
from recurro.runtime.cuda.commands import GpuTarget

#: A step by cuBLASLt takes this much longer than a large product at its rate would.
_STEP_FACTOR = 1.15


def is_bulk(stage: Stage, shape: BulkShape, target: GpuTarget) -> bool:
    """Whether the stage is a bulk product, whose operands the stages before it store in tile order.

    Where there is much pointwise work, a map after cuBLASLt does it more quickly, since it has more threads.
    """
    if shape.split or not fits_bulk(stage, target, split=False):
        return False
    other = library_cycles(shape, True, costs_of(target), target.processors)
    return least_cycles(shape, target) < other * _STEP_FACTOR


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


def shapes_of(kernel: Recurrence, cores: DType | None, rows: int) -> dict[Stage, BulkShape]:
    """The shape of each stage that has kernels of its own, for that many rows."""
    stages, row, shapes = kernel.stages, new_axis("row", rows), {}
    for stage in stages[is_rotated(kernel) :]:
        joined = (stage, stages[0]) if stage is stages[-1] and is_rotated(kernel) else (stage,)
        stores = [store for x in joined for store in x.stores]
        for write in (write for x in joined for write in x.writes):
            stores.append(Store(Buffer(write.slot.dtype, 0), write.unit, write.value))
        whole = Contraction((kernel.group,), (row,), stage.unit, stage.products, tuple(stores))
        shapes[stage] = shape_of(whole, cores)
    return shapes
