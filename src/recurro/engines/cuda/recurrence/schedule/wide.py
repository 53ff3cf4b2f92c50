"""The schedules whose tiles have more rows than one `mma` takes, for factors of 16 or 8 bits."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from recurro.engines.cuda.gpus import GpuCosts
from recurro.engines.cuda.recurrence.schedule.schedule import GROUP_THREADS, MMA_ROWS, GpuSchedule, Residence
from recurro.engines.cuda.recurrence.schedule.slots import StepSlots, width_of
from recurro.engines.cuda.recurrence.schedule.split import couriers_can_split
from recurro.ir.dtype import DType
from recurro.runtime.cuda.commands import GpuTarget

#: A warp sends a row from each lane, so a tile has no more rows than that.
_WIDE_ROWS = (16, 32)
_MOST_THREADS = 512
#: Wide tiles are slower until a team for each narrow one would take this share of the GPU.
_BUSY = 0.5


def widened(shape: GpuSchedule, slots: StepSlots, batch: int, target: GpuTarget) -> Iterator[GpuSchedule]:
    """The shape with wide tiles in place of those of `MMA_ROWS`, for single warps and for groups of them."""
    if not shape.is_narrow or shape.rows != MMA_ROWS or slots.by_row or slots.replicated:
        return
    if -(-batch // MMA_ROWS) * width_of(slots.kernel.group) * shape.blocks < _BUSY * target.processors:
        return
    if any(shape.passes(width_of(stage.unit)) > 1 for stage in slots.spread):
        return
    grouped = replace(shape, workers=-(-shape.workers // GROUP_THREADS) * GROUP_THREADS, is_grouped=True)
    if shape.exchange == "grid":
        widest = max(width_of(stage.unit) for stage in slots.spread)
        grouped = replace(grouped, blocks=-(-widest // grouped.units))
    shapes = [shape, grouped] if _can_group(grouped, slots, target) else [shape]
    # Where a cluster's tiles take turns in 16 bits, those of 16 rows are slower than of 8 or 32.
    takes_turns = shape.exchange == "cluster" and shape.tiles > 1 and shape.cores is not DType.I8
    for each, rows in itertools.product(shapes, _WIDE_ROWS[takes_turns:]):
        if rows < 2 * batch and rows * (shape.tiles - 1) < batch:
            yield replace(each, rows=rows)


def with_couriers(shape: GpuSchedule, slots: StepSlots, target: GpuTarget) -> Iterator[GpuSchedule]:
    """The shape with couriers, if it has work to do while they collect, and no barrier in its step."""
    if shape.exchange != "grid" or not (shape.is_narrow or shape.is_split) or shape.tiles == 1 or shape.feeds:
        return
    if target.capability != 90 or shape.threads not in (GROUP_THREADS, 2 * GROUP_THREADS):
        return
    filled = (x for replicas in slots.filled.values() for x in replicas)
    is_plain = not (slots.by_row or slots.replicated or any(map(shape.is_local, filled)))
    if is_plain and all(shape.passes(width_of(stage.unit)) == 1 for stage in slots.spread):
        shape = replace(shape, has_couriers=True)
        if not shape.is_split or couriers_can_split(slots, shape):
            yield shape


def group_cycles(schedule: GpuSchedule, gates: int, place: Residence, gpu: GpuCosts) -> float:
    """The cycles in which all of a block's groups multiply one tile."""
    near = max(gpu.group_mma, gpu.group_row * schedule.rows)
    far = gpu.group_weight_load + gpu.group_state_load * schedule.rows
    each = (gates + gates % 2) * (place.registers * near + place.shared * max(near, far))
    return gpu.group_latency + schedule.threads // GROUP_THREADS * each


def _can_group(shape: GpuSchedule, slots: StepSlots, target: GpuTarget) -> bool:
    """Only sm_90 has `wgmma`, which cannot take bytes as they come through L2."""
    if shape.exchange == "grid":
        senders = (width_of(stage.unit) for stage in slots.spread if slots.sent[stage])
        if shape.cores is DType.I8 or not 0 < (shape.blocks - 1) * shape.units < max(senders):
            return False
    return target.capability == 90 and shape.threads <= _MOST_THREADS
