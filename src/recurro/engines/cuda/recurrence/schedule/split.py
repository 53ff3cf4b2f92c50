"""Says which schedules may split their float32 products for tensor cores, and what such a product costs."""

import math

from recurro.engines.cuda.gpus import GpuCosts
from recurro.engines.cuda.recurrence.schedule.layout import batches
from recurro.engines.cuda.recurrence.schedule.schedule import WARP, GpuSchedule
from recurro.engines.cuda.recurrence.schedule.slots import Replica, StepSlots, width_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Stage
from recurro.lower.precompute import is_constant
from recurro.lower.scalar import Read

#: A shallower sum of multiply-adds is more accurate than the parts are.
_LEAST_DEPTH = 48
#: The code of a split product has no loops, so a thread may have only so many words of weights.
_MOST_WORDS = 128
#: A warp holds a row of the operand in its registers while it splits it.
_MOST_DEPTH, _MOST_COURIER_DEPTH = 1536, 1024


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


def collected_operand(slots: StepSlots, schedule: GpuSchedule, sender: Stage) -> Replica | None:
    """The replica that a stage sends through L2, if it is all its mail, and is split as it is collected."""
    stage = slots.after(sender)
    # After the first stage, the present value of a carry is not the one that has just been sent.
    reads = (x.operand for x in stage.products if stage is not slots.kernel.stages[0])
    if any(isinstance(read, Read) and slots.is_current(read.slot) for read in reads):
        return None
    operands = [slots.operands[product] for product in stage.products]
    is_mailed = schedule.exchange == "grid" and not schedule.looks_ahead and sender not in slots.replicated
    if not (schedule.is_split and is_mailed and len(operands) == 1 and operands == slots.filled[sender]):
        return None
    return None if schedule.is_local(operands[0]) else operands[0]


def couriers_can_split(slots: StepSlots, schedule: GpuSchedule) -> bool:
    """Whether every operand is split as it is collected, and a courier has the registers for a row of it.

    With scattered products, couriers lose as often as they gain.
    """
    senders = (x for x in slots.kernel.stages if slots.after(x).products)
    operands = [collected_operand(slots, schedule, x) for x in senders]
    return not slots.shares and all(
        x is not None and schedule.width(x) <= _MOST_COURIER_DEPTH for x in operands
    )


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


def splitting_cycles(schedule: GpuSchedule, operand: Replica, gpu: GpuCosts) -> float:
    """The cycles in which a block splits a tile of an operand."""
    warps = min(schedule.threads // WARP, schedule.rows)
    words = -(-schedule.rows // warps) * -(-schedule.pitch(operand) // (4 * WARP))
    return gpu.splitting_latency + gpu.splitting_word * words * -(-warps // 4)
