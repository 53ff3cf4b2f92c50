"""Says which schedules may split their float32 products for tensor cores, and what such a product costs."""

import math

from recurro.engines.cuda.gpus import GpuCosts
from recurro.engines.cuda.recurrence.schedule.layout import batches
from recurro.engines.cuda.recurrence.schedule.schedule import WARP, GpuSchedule
from recurro.engines.cuda.recurrence.schedule.slots import Replica, StepSlots, width_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Stage
from recurro.lower.precompute import is_constant

#: A shallower sum of multiply-adds is more accurate than the parts are.
_LEAST_DEPTH = 48
#: The code of a split product has no loops, so a thread may have only so many words of weights.
_MOST_WORDS = 128
#: A warp holds a row of the operand in its registers while it splits it.
_MOST_DEPTH = 1536


def can_split(slots: StepSlots) -> bool:
    operands = slots.operands.values()
    are_deep_floats = all(x.dtype is DType.F32 and width_of(x.slot) >= _LEAST_DEPTH for x in operands)
    return slots.cores is None and bool(operands) and are_deep_floats


def suits_split(slots: StepSlots, schedule: GpuSchedule) -> bool:
    """Whether a split schedule's products are short enough, and all their weights stay on the chip.

    Loads from L2 would take longer than multiply-adds do.
    """
    words = 0
    for (product, operand), place in zip(slots.operands.items(), schedule.residence, strict=True):
        if sum(place) < schedule.rounds(operand) or schedule.width(operand) > _MOST_DEPTH:
            return False
        words += sum(place) * math.prod(batches(slots, schedule, product))
    return words <= _MOST_WORDS


def first_splitter(slots: StepSlots, schedule: GpuSchedule, stage: Stage) -> int:
    """The first of a block's threads that collect what a stage waits for, and split its operands.

    Where tiles take turns, the first part is left out. It has the last tile's pointwise work to do meanwhile.
    """
    if not (schedule.is_split and schedule.tiles > 1 and schedule.parts > 1 and stage.products):
        return 0
    is_busy = stage in slots.shares or any(slots.is_early(stage, x) for x in stage.products)
    is_local = any(schedule.is_local(slots.operands[x]) for x in stage.products)
    return 0 if is_busy or is_local else schedule.workers


def collected_operand(slots: StepSlots, schedule: GpuSchedule, sender: Stage) -> Replica | None:
    """The replica that a stage sends through L2, if it is all its mail, and is split as it is collected."""
    operands = [slots.operands[product] for product in slots.after(sender).products]
    is_mailed = schedule.exchange == "grid" and not schedule.looks_ahead and sender not in slots.replicated
    if not (schedule.is_split and is_mailed and len(operands) == 1 and operands == slots.filled[sender]):
        return None
    return None if schedule.is_local(operands[0]) else operands[0]


def split_registers(schedule: GpuSchedule, passes: int, gates: int) -> int:
    """The registers of a product's sums, and of its weights' scales."""
    return passes * gates + gates * (5 + 4 * (schedule.cells - 1)) + 4 * schedule.cells


def split_instructions(schedule: GpuSchedule, gates: int) -> int:
    """The `mma` of one round."""
    return gates if schedule.cells == 1 else gates // 2 * 3 + gates % 2 * 2


def packing_cycles(slots: StepSlots, gpu: GpuCosts, processors: int) -> float:
    """What splitting the weights adds to each call, unless they are constant: two kernels for a product."""
    cycles, group = 0.0, slots.kernel.group
    for product, stage in slots.stage_of.items():
        axes = (group, stage.unit, *product.axes)
        if not is_constant(product.weights.values(), axes):
            size = math.prod(map(width_of, axes)) * len(product.weights) * DType.F32.itemsize
            cycles += 2 * gpu.launch + 3 * size / (gpu.memory_rate * processors)
    return cycles


def splitting_cycles(schedule: GpuSchedule, operand: Replica, first: int, gpu: GpuCosts) -> float:
    """The cycles in which a block splits a tile of an operand, with its threads from `first` on."""
    warps = min((schedule.threads - first) // WARP, schedule.rows)
    words = -(-schedule.rows // warps) * -(-schedule.pitch(operand) // (4 * WARP))
    cycles = gpu.splitting_latency + gpu.splitting_word * words * -(-warps // 4)
    return cycles * (1 - gpu.helped_fraction * bool(first))
