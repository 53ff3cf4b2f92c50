"""Chooses the schedule of a recurrence: the one that a model of the GPU expects to finish first."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from recurro.engines.cuda.context import typical
from recurro.engines.cuda.recurrence.schedule.costs import StepCostModel
from recurro.engines.cuda.recurrence.schedule.layout import SharedLayout, batches
from recurro.engines.cuda.recurrence.schedule.row_stage import RowStage
from recurro.engines.cuda.recurrence.schedule.schedule import (
    UNROLLED_PASSES,
    WARP,
    WORD_BYTES,
    Exchange,
    GpuSchedule,
    Residence,
)
from recurro.engines.cuda.recurrence.schedule.slots import (
    CHUNK,
    StepSlots,
    can_scatter,
    carrier_of,
    width_of,
    writes_to,
)
from recurro.engines.cuda.recurrence.schedule.split import can_split, packing_cycles, suits_split
from recurro.engines.cuda.recurrence.schedule.wide import widened, with_couriers
from recurro.ir.dtype import DType
from recurro.lower.kernels import Recurrence
from recurro.lower.scalar import extent, position
from recurro.runtime.cuda.commands import GpuTarget

#: A sequence whose length is not known is scheduled for as if it had this many.
TYPICAL_STEPS = 384
_ROWS, _SPLIT_ROWS = (1, 2, 4, 8), (4, 8)
_GRID_TEAMS = (1, 2, 3, 4, 6, 8, 16)
_TILES = (1, 2, 3, 4)
_THREAD_LIMITS = (256, 512)
_GRID_SECTIONS = (2, 3, 4, 6, 8, 16)
_MMA_LANES = 4


def ranked_schedules(
    kernel: Recurrence, cores: DType | None, rows: int, target: GpuTarget, splits: bool = False
) -> Iterator[tuple[float, GpuSchedule]]:
    """Every schedule that fits, with its expected cycles, from the quickest on. With feeds none may.

    A shape is laid out and estimated only once nothing promises to be quicker, so the first is found soon.
    """
    cores = cores if any(stage.products for stage in kernel.stages) else None
    steps = typical(extent(kernel.time), TYPICAL_STEPS)
    # An entry has an estimate, or else a lower bound and what is needed to make one. Its number breaks ties.
    queue: list[tuple[float, int, GpuSchedule, tuple[StepSlots, StepCostModel, float] | None]] = []
    scatterings = dict.fromkeys([False, any(can_scatter(kernel, stage) for stage in kernel.stages)])
    divisions = dict.fromkeys([False, any(isinstance(x, RowStage) and x.matrices for x in kernel.stages)])
    carriers = dict.fromkeys([False, carrier_of(cores) is not cores])
    for scattered, divided, mailed in itertools.product(scatterings, divisions, carriers):
        slots = StepSlots(kernel, cores, scattered, divided, mailed)
        costs, shapes = StepCostModel(slots, target, splits), _shapes(slots, rows, target, False)
        if splits and rows > 2 and can_split(slots):
            split = (x for x in _shapes(slots, rows, target, True) if _may_hold_weights(x, slots, target))
            shapes = itertools.chain(shapes, split)
        if cores is None and any(map(slots.can_gather, slots.kernel.stages)):
            shapes = (x for shape in shapes for x in _gathering_or_not(shape, slots, target))
        if slots.feeds:
            shapes = (replace(x, feeds=True) for x in shapes if _may_hold_weights(x, slots, target))
        shapes = iter(dict.fromkeys(x for s in shapes for x in (s, *widened(s, slots, rows, target))))
        if len(carriers) > 1:
            shapes = (x for x in shapes if (x.exchange == "grid") == mailed)
        if scattered:
            shapes = (cut for shape in shapes for cut in _in_sections(shape, slots))
        shapes = (x for shape in shapes for x in (shape, *with_couriers(shape, slots, target)))
        if divided:
            spare = (x for x in shapes if x.blocks > x.team_rows and x.blocks % x.team_rows == 0)
            shapes = (replace(x, owners=x.blocks // x.team_rows) for x in spare)
        packing = packing_cycles(slots, costs.gpu, target.processors) if splits else 0
        for shape in shapes:
            extra = packing * shape.is_split
            queue.append(
                (costs.lower_bound(shape, rows, steps) + extra, len(queue), shape, (slots, costs, extra))
            )
        if not (scattered or divided or mailed or slots.feeds):
            launched = GpuSchedule("launch", blocks=0, workers=0, lanes=0, rows=0, cores=cores)
            queue.append((costs.estimate(launched, rows).merit(steps), len(queue), launched, None))
    heapq.heapify(queue)
    while queue:
        cycles, number, shape, pending = heapq.heappop(queue)
        if pending is None:
            yield cycles, shape
            continue
        slots, costs, extra = pending
        if fitted := _fitted(shape, slots, costs.registers(shape), target):
            heapq.heappush(queue, (costs.estimate(fitted, rows).merit(steps) + extra, number, fitted, None))


def _shapes(slots: StepSlots, batch: int, target: GpuTarget, is_split: bool) -> Iterator[GpuSchedule]:
    """The ways to spread the work over blocks and threads, as schedules whose weights have no place yet."""
    if not slots.can_persist:
        return
    stages = slots.spread
    widths = {width_of(stage.unit) for stage in stages} or {WARP if slots.by_row else 1}
    if slots.cores or is_split:
        splits = [(_MMA_LANES, parts) for parts in (1, 2, 4, 8)]
    else:
        splits = [(lanes, 1) for lanes in (1, 2, 4, 8, 16, 32)]
    # Split tiles are slow enough that it pays to have just the teams that the batch needs.
    needed = (width_of(slots.kernel.group) * -(-batch // (8 * tiles)) for tiles in _TILES if is_split)
    counts = (*_GRID_TEAMS, *(teams for teams in needed if 2 * teams <= target.processors))
    seen, widest_sender = set(), max((width_of(s.unit) for s in stages if slots.sent[s]), default=0)
    for width, (lanes, parts), limit in itertools.product(widths, splits, _THREAD_LIMITS):
        warps = -(-width * lanes // WARP)
        for exchange, blocks in _teams(slots, warps, counts, target):
            each = -(-warps // blocks)
            passes = -(-each * WARP * parts // limit)
            workers = min(-(-each // passes), limit // parts // WARP) * WARP
            if (exchange, blocks, workers, lanes, parts) in seen or (blocks - 1) * each >= warps:
                continue
            seen.add((exchange, blocks, workers, lanes, parts))
            # A block that posts nothing could fall behind, and find its mailboxes in use for later steps.
            if exchange == "grid" and (blocks - 1) * (workers // lanes) >= widest_sender:
                continue
            for rows, tiles in itertools.product(
                _SPLIT_ROWS if is_split else _ROWS, _TILES if exchange != "block" else (1,)
            ):
                if rows < 2 * batch and rows <= 2 * lanes and (tiles == 1 or 4 <= rows < batch / (tiles - 1)):
                    sizes = (blocks, workers, lanes, rows, tiles)
                    yield GpuSchedule(
                        exchange, *sizes, slots.cores, parts, is_quick=not slots.replicas, is_split=is_split
                    )


def _gathering_or_not(shape: GpuSchedule, slots: StepSlots, target: GpuTarget) -> Iterator[GpuSchedule]:
    """Gathering is worth trying where a step waits for packets, and not for weights or other tiles."""
    yield shape
    has_packets = shape.exchange == "cluster" and shape.workers > WARP and shape.units % 4 == 0
    if has_packets and shape.tiles == 1 and _may_hold_weights(shape, slots, target):
        yield replace(shape, gathers=True)


def _may_hold_weights(shape: GpuSchedule, slots: StepSlots, target: GpuTarget) -> bool:
    """A quick test, which spares the layouts of many shapes that cannot."""
    depths = (len(p.weights) * width_of(x.slot) for p, x in slots.operands.items())
    size = shape.units * sum(depths) * (shape.cores or DType.F32).itemsize
    return size <= target.shared_bytes + 4 * shape.threads * shape.register_limit


def _in_sections(shape: GpuSchedule, slots: StepSlots) -> Iterator[GpuSchedule]:
    """The ways to cut a team into sections for scattered products.

    In a cluster each block is a section, which saves an exchange. In L2 that would be too much mail.
    """
    operands = [replica.slot for replica in slots.replicas if replica.kind == "section"]
    stages = [*slots.shares, *(stage for slot in operands for stage, _ in writes_to(slots.kernel, slot))]
    if (
        shape.cells <= 4
        and not shape.is_grouped
        and shape.exchange != "block"
        and all(shape.passes(width_of(stage.unit)) == 1 for stage in stages)
    ):
        for sections in (shape.blocks,) if shape.exchange == "cluster" else _GRID_SECTIONS:
            if shape.blocks % sections == 0 and sections % shape.parts == 0:
                yield replace(shape, sections=sections)


def _teams(
    slots: StepSlots, warps: int, counts: Sequence[int], target: GpuTarget
) -> Iterator[tuple[Exchange, int]]:
    """The kinds and sizes of team that are worth trying for stages of that many warps.

    The GPU is divided among each of `counts` teams that meet in L2.
    """
    yield "block", 1
    # Only an exchange in which every block sends keeps a team together.
    if not any(slots.sent[stage] for stage in slots.spread):
        yield "block", 1 if slots.by_row else -(-warps // 4)
        return
    for size, _ in target.clusters:
        yield "cluster", size
    if _can_meet_in_l2(slots):
        for teams in counts:
            each = -(-warps // max(target.processors // teams, 1))
            yield "grid", -(-warps // each)


def _can_meet_in_l2(slots: StepSlots) -> bool:
    """Whether every replica can go through a mailbox.

    A mailbox needs a value that the data never has, and is collected all at once.
    """
    for replica in slots.replicas:
        writes = writes_to(slots.kernel, replica.slot)
        writers = {stage for stage, _ in writes}
        if writers <= slots.replicated or replica.kind == "row":
            continue
        run = CHUNK if replica.dtype.itemsize == 2 else 1
        written = sum(-(-width_of(stage.unit) // run) for stage, _ in writes)
        is_whole = written == -(-width_of(replica.slot) // run)
        is_shifted = all(isinstance(write.unit - position(stage.unit), int) for stage, write in writes)
        has_spare_value = replica.dtype.computed_as is DType.F32 or replica.dtype is carrier_of(slots.cores)
        if len(writers) > 1 or not (is_whole and is_shifted) or not has_spare_value:
            return False
    return True


def _fitted(shape: GpuSchedule, slots: StepSlots, registers: int, target: GpuTarget) -> GpuSchedule | None:
    """The schedule with a place for its weights, or None if it does not fit in shared memory.

    Weights fill the registers that the rest of the kernel leaves, and then the shared memory.
    """
    room = target.shared_bytes - SharedLayout(slots, shape).shared_bytes
    if room < 0:
        return None
    free_registers = max(shape.register_limit - registers, 0) // 4
    free_shared = room // (shape.threads * WORD_BYTES)
    residence = {}
    for product, operand in sorted(slots.operands.items(), key=lambda pair: pair[1] in slots.feeds):
        passes, gates = batches(slots, shape, product)
        words, rounds = passes * gates, shape.rounds(operand)
        held = min(free_registers // words, rounds) if passes <= UNROLLED_PASSES else 0
        shared = min(free_shared // words, rounds - held)
        free_registers, free_shared = free_registers - held * words, free_shared - shared * words
        residence[product] = Residence(held, shared)
        if held + shared < rounds and (shape.feeds or shape.is_grouped):
            return None
    fitted = replace(shape, residence=tuple(residence[product] for product in slots.operands))
    return None if shape.is_split and not suits_split(slots, fitted) else fitted
