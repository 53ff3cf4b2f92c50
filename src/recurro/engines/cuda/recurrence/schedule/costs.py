"""Estimates what a schedule costs. The constants are cycles of an H100, fitted to measurements."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from recurro.engines.cuda.recurrence.schedule.layout import batches
from recurro.engines.cuda.recurrence.schedule.phases import phases_of
from recurro.engines.cuda.recurrence.schedule.prefetch import StageAccesses
from recurro.engines.cuda.recurrence.schedule.schedule import WARP, WORD_BYTES, GpuSchedule, Residence
from recurro.engines.cuda.recurrence.schedule.slots import CHUNK, Replica, StepSlots, width_of
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product, Stage
from recurro.lower.scalar import Apply, walk
from recurro.runtime.cuda.commands import GpuTarget

# The cycles for which an instruction holds its quarter of a processor, or the shared memory.
_MMA = 5.4
_FMA = 1.0
_SHUFFLE = 5.7
_STATE_LOAD = 1.2
_WEIGHT_LOAD = 4.8
#: How much of the shorter of those two times is not hidden by the longer.
_UNHIDDEN = 0.27
#: The same, where each quarter has only one warp.
_UNHIDDEN_ALONE = 0.63
_POINTWISE = 7.5
_CELL = 9.3
_OPERATION = 1.7
# What a warp waits for.
_STAGE_LATENCY = 58.0
_SHUFFLE_LATENCY = 3.4
_PARTS_LATENCY = 130.0
_PART_LATENCY = 13.0
#: Where a cluster's tiles take turns, the stores and the start of the wait are not hidden in the exchange.
_TURN_LATENCY = 50.0
_L2_LATENCY = 160.0
_BLOCK_LATENCY = 120.0
_WARP_LATENCY = 4.4
_CLUSTER_LATENCY = 210.0
_CLUSTER_MEMBER_LATENCY = 7.2
_GRID_LATENCY = 460.0
_COLLECT_LATENCY = 420.0
#: For each block of a team, and for each 128 bytes that a block collects.
_GRID_MEMBER_LATENCY = 1.4
_COLLECT_LINE = 5.0
#: For each message that a block of a cluster receives.
_CHUNK_MESSAGE = 0.84
_SCALAR_MESSAGE = 0.36
#: For each byte of shares that a block of a cluster receives, and each share that a warp sends or adds.
_SHARE_BYTE = 0.053
_SHARE = 0.4
#: For each part that waits while the first does the pointwise work of a scattered step.
_IDLE_PART = 60.0
#: How much of the time to send them is hidden in the product.
_SHARES_HIDDEN = 0.94
#: For each 128 bytes of shares that a block of a grid posts, empties and collects.
_SHARE_LINE = 12.0
#: For each 16-bit value that a warp sends after its first, and each message of those that a block receives.
_PIECE = 64.0
_PIECE_MESSAGE = 0.5
#: For each register that a warp lacks, after the few that the compiler can do without.
_SPILL, _SLACK = 32.0, 20
#: Each shuffle at either end of a fold's exchange, and each total that a thread reads.
_TOTAL_LATENCY = 25.0
_TOTAL = 4.0
#: What is left of the latency of collecting, if the mail was fetched ahead.
_LOOKED_LATENCY = 120.0
#: For each load or store of a warp, and each row that it touches.
_ACCESS = 3.0
_ACCESS_ROW = 1.0
#: The share of a product that need not wait for the exchange which is hidden in it.
_EARLY = 0.13
_L2_BYTES_PER_CYCLE = 32
#: Addresses, counters and the temporaries of the pointwise work.
_BASE_REGISTERS = 40
_MAILBOX_REGISTERS = 8
#: From the end of one kernel in a graph to the work of the next.
LAUNCH = 3500
_START = 4000
_L2_BYTES = 32 << 20
#: For each processor, as the multiply-adds below are.
_MEMORY_BYTES_PER_CYCLE = 12
_MULTIPLY_ADDS_PER_CYCLE = {None: 108, DType.F32: 650, DType.F16: 1300, DType.BF16: 1300, DType.I8: 1300}
#: Without tensor cores, one step's product is too small to keep every processor busy.
_SMALL_PRODUCT = 2.2
#: What the pointwise kernel of a step loads and stores for each unit and row.
_CELL_BYTES = 40


class Estimate(NamedTuple):
    start: float
    step: float
    processors: int
    is_persistent: bool = True

    def cycles(self, steps: int) -> float:
        return self.start + steps * self.step

    def merit(self, steps: int) -> float:
        """Of two that are as quick, the one that leaves more of the GPU to others has less."""
        return self.cycles(steps) * (1 + 1e-4 * self.processors)


def product_cycles(
    rows: int, unit: Symbol, products: Sequence[Product], cores: DType | None, target: GpuTarget
) -> float:
    """What the rows add to a large product that has the whole GPU."""
    results = rows * width_of(unit) * sum(len(product.weights) for product in products)
    work = rows * width_of(unit) * sum(width_of(p.axes[0]) * len(p.weights) for p in products)
    stored = results * (cores or DType.F32).itemsize / _MEMORY_BYTES_PER_CYCLE
    return max(work / _MULTIPLY_ADDS_PER_CYCLE[cores], stored) / target.processors


def resident_teams(schedule: GpuSchedule, target: GpuTarget) -> int:
    if schedule.exchange == "cluster":
        return dict(target.clusters)[schedule.blocks]
    return max(target.processors // schedule.blocks, 1)


class Costs:
    def __init__(self, slots: StepSlots, target: GpuTarget) -> None:
        self._slots, self._target = slots, target
        kernel = slots.kernel
        self._operations = {s: sum(isinstance(x, Apply) for x in walk(s.scalars)) for s in kernel.stages}
        self._stages = {product: stage for stage in kernel.stages for product in stage.products}
        #: The loads and stores of each cell.
        self._accesses = {}
        #: The registers that a stage keeps: for each cell, each cell of the next tile, each unit, and each
        #: cell of the tile at work.
        self._held = {}
        for stage in kernel.stages:
            found = StageAccesses.of(stage, kernel)
            self._accesses[stage] = 2 * len(found.streams) + len(found.stores)
            per_row = sum(kernel.row in x.symbols for x in found.invariants)
            fetched = sum(
                len(s.loads) // s.run * -(-s.run * s.loads[0].buffer.dtype.itemsize // 4)
                for s in found.streams
            )
            carried = sum(write.slot in slots.carries for write in stage.writes)
            self._held[stage] = (
                carried + 2 * per_row,
                fetched,
                len(found.invariants) - per_row + 2 * len(found.tracks),
                max(len(found.early) * (not stage.products), len(stage.stores)),
            )

    def registers(self, schedule: GpuSchedule) -> int:
        """Those that a thread needs beside its weights."""
        held = passing = 0
        for stage, (per_cell, fetched, per_unit, at_work) in self._held.items():
            passes = schedule.passes(width_of(stage.unit))
            held += passes * (
                schedule.cells * (schedule.tiles * per_cell + schedule.steps_ahead * fetched) + per_unit
            )
            passing = max(passing, passes * schedule.cells * at_work)
        sums = 0
        for product, operand in self._slots.operands.items():
            _, gates = batches(self._slots, schedule, self._stages[product], product)
            in_flight = schedule.instructions(gates) * schedule.chains(gates, operand)
            sums = max(sums, 4 * in_flight if schedule.cores else in_flight + 2 * gates)
        return _BASE_REGISTERS + held + passing + sums + _MAILBOX_REGISTERS * (schedule.exchange == "grid")

    def estimate(self, schedule: GpuSchedule, rows: int) -> Estimate:
        if schedule.exchange == "launch":
            return self._stepwise(rows)
        kernel, residence = self._slots.kernel, dict(zip(self._stages, schedule.residence, strict=True))
        teams = width_of(kernel.group) * -(-rows // (schedule.rows * schedule.tiles))
        waves = -(-teams // resident_teams(schedule, self._target))
        phases, tail = phases_of(self._slots, schedule)
        step = sum(self._phase(x, schedule, residence) for x in [[*tail, *phases[0]], *phases[1:]])
        step += (
            _SPILL
            * max(self.registers(schedule) - schedule.register_limit - _SLACK, 0)
            * schedule.threads
            / WARP
        )
        near = far = 0
        for (product, operand), place in zip(self._slots.operands.items(), schedule.residence, strict=True):
            words = math.prod(batches(self._slots, schedule, self._stages[product], product))
            size = words * schedule.threads * WORD_BYTES
            near, far = near + size * sum(place), far + size * (schedule.rounds(operand) - sum(place))
        if far * schedule.blocks * width_of(kernel.group) > _L2_BYTES:
            step = max(
                step,
                far * schedule.blocks * teams / waves / (_MEMORY_BYTES_PER_CYCLE * self._target.processors),
            )
        start = _START + near / _L2_BYTES_PER_CYCLE
        return Estimate(LAUNCH + waves * start, waves * step, -(-teams // waves) * schedule.blocks)

    def _stepwise(self, rows: int) -> Estimate:
        kernel, cores, target = self._slots.kernel, self._slots.cores, self._target
        groups, step = width_of(kernel.group), 0.0
        for stage in kernel.stages:
            weights = width_of(stage.unit) * sum(width_of(p.axes[0]) * len(p.weights) for p in stage.products)
            size = groups * weights * (cores or DType.F32).itemsize
            rate = _L2_BYTES_PER_CYCLE if size <= _L2_BYTES else _MEMORY_BYTES_PER_CYCLE
            product = product_cycles(groups * rows, stage.unit, stage.products, cores, target)
            pointwise = groups * rows * width_of(stage.unit) * _CELL_BYTES / _L2_BYTES_PER_CYCLE
            step += LAUNCH * (1 + 1.5 * len(stage.products)) + pointwise / target.processors
            step += max(product * (1 if cores else _SMALL_PRODUCT), size / rate / target.processors)
        return Estimate(2 * LAUNCH * len(kernel.carries), step, target.processors, is_persistent=False)

    def _phase(
        self, stages: list[Stage], schedule: GpuSchedule, residence: Mapping[Product, Residence]
    ) -> float:
        """While one tile waits for the exchange that ends it, the others do their work."""
        tile, last = sum(self._stage(stage, schedule, residence) for stage in stages), stages[-1]
        if last in self._slots.replicated or all(map(schedule.is_local, self._slots.filled[last])):
            return schedule.tiles * tile
        latency = _CLUSTER_LATENCY + _CLUSTER_MEMBER_LATENCY * schedule.blocks
        if schedule.exchange == "grid":
            latency = _GRID_LATENCY + _GRID_MEMBER_LATENCY * schedule.blocks
        if schedule.tiles == 1:
            return tile + latency
        turn = tile + _TURN_LATENCY * (schedule.exchange == "cluster")
        return max(schedule.tiles * turn, tile + latency)

    def _stage(self, stage: Stage, schedule: GpuSchedule, residence: Mapping[Product, Residence]) -> float:
        """The work for one tile."""
        slots = self._slots
        if stage in slots.replicated:
            return 400 * -(-schedule.rows * WARP // schedule.threads)
        products = 0.0
        for product in stage.products:
            is_hidden = schedule.tiles == 1 and slots.is_early(stage, product)
            passes, gates = batches(slots, schedule, stage, product)
            each = self._product(slots.operands[product], gates, schedule, residence[product])
            products += passes * each * (1 - _EARLY * is_hidden)
        exchange = self._exchange(stage, schedule)
        if stage in slots.shares:
            sends = _SHARE * schedule.sections * -(-schedule.workers // (4 * WARP))
            hidden = _SHARES_HIDDEN * min(products, exchange) * (schedule.exchange == "cluster")
            sends += _IDLE_PART * (schedule.parts - 1)
            return _STAGE_LATENCY + products + sends + exchange - hidden
        latency = _STAGE_LATENCY
        if stage.products and schedule.parts > 1:
            latency += _PARTS_LATENCY + _PART_LATENCY * schedule.parts * schedule.cells
        cell = _CELL + _OPERATION * self._operations[stage] + _ACCESS * max(self._accesses[stage] - 3, 0)
        each = _POINTWISE + schedule.cells * cell + _SHARE * schedule.sections * (stage in slots.scattered_by)
        lines = schedule.workers // WARP * schedule.rows * max(self._accesses[stage] - 3, 0) * _ACCESS_ROW
        work = max(-(-schedule.workers // (4 * WARP)) * each, lines)
        return products + schedule.passes(width_of(stage.unit)) * (latency + work) + exchange

    def _exchange(self, stage: Stage, schedule: GpuSchedule) -> float:
        """The time for which a block is busy with what the stage sends."""
        images, cycles = self._slots.filled[stage], 0.0
        remote = [image for image in images if not schedule.is_local(image)]
        if remote != images:
            cycles += _BLOCK_LATENCY + _WARP_LATENCY * schedule.threads / WARP
        for image in (image for image in images if image.kind == "totals"):
            reads = schedule.cells * schedule.width(image) * schedule.lanes / WARP
            cycles += 2 * _TOTAL_LATENCY * math.log2(WARP // schedule.lanes) + _TOTAL * reads
        for image in remote:
            count = schedule.width(image) * schedule.rows
            if pieces := sum(x == image for _, x in self._slots.sent[stage][1:]) * (
                image.dtype.itemsize == 2
            ):
                messages = count / CHUNK * pieces / (pieces + 1) * (schedule.exchange == "cluster")
                cycles += _PIECE * pieces + _PIECE_MESSAGE * messages
            if schedule.exchange == "grid":
                cycles += _LOOKED_LATENCY if schedule.looks_ahead else _COLLECT_LATENCY
                cycles += _COLLECT_LINE * count * image.dtype.itemsize / 128 / (1 + schedule.looks_ahead)
                cycles += _SHARE_LINE * count * image.dtype.itemsize / 128 * (image.kind == "shares")
            elif image.kind == "shares":
                cycles += _SHARE_BYTE * count * image.dtype.itemsize
            else:
                cycles += count * (_CHUNK_MESSAGE / CHUNK if image.dtype.itemsize == 2 else _SCALAR_MESSAGE)
        return cycles

    def _product(self, operand: Replica, gates: int, schedule: GpuSchedule, place: Residence) -> float:
        """One pass over one tile."""
        rounds = schedule.rounds(operand)
        warps, latency = schedule.threads // WARP, 0.0
        if schedule.cores:
            issue = rounds * schedule.instructions(gates) * _MMA
            shared = rounds * schedule.cells * _STATE_LOAD
        else:
            shuffles = gates * (schedule.rows - schedule.cells + math.log2(schedule.sharers))
            issue = rounds * schedule.rows * (4 * gates + 1) * _FMA + shuffles * _SHUFFLE
            shared = rounds * schedule.rows * max(schedule.lanes / 16, 1) * _STATE_LOAD + shuffles
            latency = _SHUFFLE_LATENCY * math.log2(schedule.lanes)
        issue, shared = issue * -(-warps // 4), (shared + place.shared * gates * _WEIGHT_LOAD) * warps
        far = rounds - sum(place)
        latency += far * gates * schedule.threads * WORD_BYTES / _L2_BYTES_PER_CYCLE + _L2_LATENCY * -(
            -far // 4
        )
        return (
            latency + max(issue, shared) + min(issue, shared) * (_UNHIDDEN if warps > 4 else _UNHIDDEN_ALONE)
        )
