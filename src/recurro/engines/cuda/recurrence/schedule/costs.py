"""The cost model of a recurrence, which estimates a schedule's clock cycles from a GPU's constants."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from recurro.engines.cuda.context import HALVES
from recurro.engines.cuda.contraction.bulk.costs import least_cycles
from recurro.engines.cuda.gpus import GpuCosts, costs_of
from recurro.engines.cuda.implicit.factors import LINE
from recurro.engines.cuda.recurrence.schedule.launched import LaunchedSteps
from recurro.engines.cuda.recurrence.schedule.layout import SharedLayout, batches
from recurro.engines.cuda.recurrence.schedule.phases import phases_of
from recurro.engines.cuda.recurrence.schedule.prefetch import StageAccesses
from recurro.engines.cuda.recurrence.schedule.row_work import RowWork, matrix_bytes
from recurro.engines.cuda.recurrence.schedule.schedule import (
    GROUP_THREADS,
    UNROLLED_PASSES,
    WARP,
    WORD_BYTES,
    GpuSchedule,
    Residence,
)
from recurro.engines.cuda.recurrence.schedule.slots import CHUNK, Replica, StepSlots, width_of
from recurro.engines.cuda.recurrence.schedule.split import (
    collected_operand,
    split_instructions,
    split_registers,
    splitting_cycles,
)
from recurro.engines.cuda.recurrence.schedule.wide import group_cycles
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product, Stage
from recurro.lower.scalar import Apply, walk
from recurro.runtime.cuda.commands import GpuTarget


class Estimate(NamedTuple):
    """A recurrence's cycles before its first step and for each step, and the processors that it holds."""

    start: float
    step: float
    processors: int
    is_persistent: bool = True

    def cycles(self, steps: int) -> float:
        return self.start + steps * self.step

    def merit(self, steps: int) -> float:
        """What schedules are sorted by: the cycles, and in a tie the part of the GPU that they take."""
        return self.cycles(steps) * (1 + 1e-4 * self.processors)


def product_cycles(
    rows: int,
    unit: Symbol,
    products: Sequence[Product],
    cores: DType | None,
    gpu: GpuCosts,
    splits: bool = False,
) -> float:
    """The cycles that the rows add to a large product, summed over all the processors that share it."""
    results = rows * width_of(unit) * sum(len(product.weights) for product in products)
    work = rows * width_of(unit) * sum(width_of(p.axes[0]) * len(p.weights) for p in products)
    rate = {None: gpu.bulk_split_rate if splits else gpu.plain_rate, DType.F32: gpu.tf32_rate}.get(
        cores, gpu.narrow_rate
    )
    return max(work / rate, results * (2 if cores in HALVES else 4) / gpu.memory_rate)


class StepCostModel:
    """Estimates the schedules of one recurrence on one GPU. Set `gpu` to try other constants.

    `splits` says whether large float32 products go to tensor cores.
    """

    def __init__(self, slots: StepSlots, target: GpuTarget, splits: bool = False) -> None:
        self._slots, self._target, self._splits, self.gpu = slots, target, splits, costs_of(target)
        kernel = slots.kernel
        self._operations = {s: sum(isinstance(x, Apply) for x in walk(s.scalars)) for s in kernel.stages}
        self._early = {x for x, stage in slots.stage_of.items() if slots.is_early(stage, x)}
        #: The exchanges of a step in any team of several blocks.
        self._exchanges = sum(
            any(x.kind not in ("row", "section") for x in slots.filled[s]) for s in slots.spread
        )
        #: The loads and stores of each cell.
        self._accesses = {}
        #: The registers that a stage keeps: for each cell, each cell of the next tile, each unit, and each
        #: cell of the tile at work.
        self._held = {}
        self._by_row = {stage: RowWork.of(stage) for stage in slots.by_row}
        for stage in (stage for stage in kernel.stages if stage not in self._by_row):
            found = StageAccesses.of(stage, kernel)
            self._accesses[stage] = 2 * len(found.fetches) + len(found.stores)
            per_row = sum(kernel.row in x.symbols for x in found.invariants)
            carried = sum(write.slot in slots.carries for write in stage.writes)
            self._held[stage] = (
                carried + 2 * per_row,
                sum(x.registers for x in found.fetches),
                len(found.invariants) - per_row + 2 * len(found.tracks),
                max(len(found.early) * (not stage.products), len(stage.stores)),
            )

    def registers(self, schedule: GpuSchedule) -> int:
        """The registers that a thread needs beside those of its weights."""
        held = passing = 0
        for stage, (per_cell, fetched, per_unit, at_work) in self._held.items():
            passes = schedule.passes(width_of(stage.unit))
            each = schedule.tiles * per_cell + schedule.steps_ahead * fetched
            held += passes * (schedule.cells * each + per_unit)
            passing = max(passing, passes * schedule.cells * at_work)
        sums, fed = self.gpu.row_registers * bool(self._by_row), 0
        for product, operand in self._slots.operands.items():
            passes, gates = batches(self._slots, schedule, product)
            if schedule.is_split:
                sums = max(sums, split_registers(schedule, passes, gates))
                continue
            in_flight = schedule.instructions(gates) * schedule.chains(gates, operand)
            if operand in self._slots.feeds:  # Its sums wait for the others.
                fed = max(fed, 4 * in_flight // 2 if schedule.is_staggered else gates * schedule.cells)
                held += 4 + 2 * schedule.tiles
            if schedule.bands > 1:
                in_flight = (gates // 2 + gates % 2 * 2) * schedule.bands + (not schedule.is_grouped)
            sums = max(sums, 4 * in_flight if schedule.cores else in_flight + 2 * gates)
        collects = schedule.exchange == "grid" and not schedule.has_couriers
        fixed = self.gpu.base_registers + self.gpu.mailbox_registers * collects
        is_lean = (
            schedule.yields_registers if schedule.is_split else not schedule.cores and schedule.rows <= 2
        )
        fixed -= self.gpu.lean_registers * (is_lean and len(self._slots.kernel.stages) == 1)
        return fixed + held + passing + sums + fed

    def estimate(self, schedule: GpuSchedule, rows: int) -> Estimate:
        if schedule.exchange == "launch":
            return self._stepwise(rows)
        slots, target, gpu = self._slots, self._target, self.gpu
        groups = width_of(slots.kernel.group)
        teams, sharing = self._teams(schedule, rows), 1
        if schedule.exchange == "block":  # Small blocks take different quarters of one processor.
            fitting = target.shared_bytes // max(SharedLayout(slots, schedule).shared_bytes, 1)
            sharing = max(min(4 * WARP // schedule.threads, fitting), 1)
        turns = -(-teams // self._resident_teams(schedule, sharing))
        phases, tail = phases_of(slots, schedule)
        step = sum(self._phase(x, schedule) for x in [[*tail, *phases[0]], *phases[1:]])
        step += self._row_stages(schedule, bool(self._by_row) and self._caches_matrices(schedule))
        lacking = max(self.registers(schedule) - schedule.register_limit - gpu.slack_registers, 0)
        step += gpu.spill * lacking * schedule.threads / WARP
        step += gpu.fetch * max(self._multiply_adds(schedule) - gpu.cached_instructions, 0)
        near = far = 0
        for (product, operand), place in zip(slots.operands.items(), schedule.residence, strict=True):
            size = math.prod(batches(slots, schedule, product)) * schedule.threads * WORD_BYTES
            near, far = near + size * sum(place), far + size * (schedule.rounds(operand) - sum(place))
        if far * schedule.blocks * groups > gpu.l2_bytes:
            step = max(step, far * schedule.blocks * teams / turns / (gpu.memory_rate * target.processors))
        start = gpu.start + near / gpu.l2_rate
        blocks = -(-teams // turns) * schedule.blocks
        if schedule.is_narrow:
            step = self._crowded(step, schedule, blocks)
        return Estimate(
            gpu.launch + turns * start,
            turns * step,
            min(blocks, target.processors) if sharing > 1 else blocks,
        )

    def lower_bound(self, shape: GpuSchedule, rows: int, steps: int) -> float:
        """Fewer cycles than the estimate of a shape, wherever its weights will be. It needs no layout.

        It counts only products, row stages and latencies, and gives each product all of a block's room.
        """
        slots, gpu = self._slots, self.gpu
        room = shape.register_limit // 4 + self._target.shared_bytes // (shape.threads * WORD_BYTES)
        tile = gpu.stage_latency * len(slots.spread) * (not shape.is_staggered)
        for product, operand in slots.operands.items():
            if operand not in slots.feeds:
                passes, gates = batches(slots, shape, product)
                place = Residence(min(room // (passes * gates), shape.rounds(operand)), 0)
                hidden = gpu.early_fraction * (shape.tiles == 1 and product in self._early)
                tile += passes * self._product(operand, gates, shape, place) * (1 - hidden)
        step = shape.tiles * tile + self._exchanges * self._latency(shape) * (shape.tiles == 1)
        sharing = max(4 * WARP // shape.threads, 1) if shape.exchange == "block" else 1
        turns = -(-self._teams(shape, rows) // self._resident_teams(shape, sharing))
        return steps * turns * (step + self._row_stages(shape, True))

    def _teams(self, schedule: GpuSchedule, rows: int) -> int:
        return width_of(self._slots.kernel.group) * -(-rows // schedule.team_rows)

    def _resident_teams(self, schedule: GpuSchedule, sharing: int) -> int:
        """The teams that run at once, if so many blocks share a processor."""
        if schedule.exchange == "cluster":
            return dict(self._target.clusters)[schedule.blocks]
        return max(sharing * self._target.processors // schedule.blocks, 1)

    def _crowded(self, step: float, schedule: GpuSchedule, blocks: int) -> float:
        """A step's cycles when so many blocks share L2 and memory. Only narrow products near their limits."""
        gpu, slots, share = self.gpu, self._slots, blocks / self._target.processors
        mailed = (x for xs in slots.filled.values() for x in xs if not schedule.is_local(x))
        mail = schedule.tiles * sum(map(schedule.replica_bytes, mailed)) * (schedule.exchange == "grid")
        # A stage's own cost has those after its third.
        accesses = sum(min(self._accesses[x], 3) * schedule.passes(width_of(x.unit)) for x in slots.spread)
        traffic = accesses * schedule.units * schedule.team_rows * gpu.cell_access
        return math.cbrt(sum(x**3 for x in (step, mail * share / gpu.mail_rate, traffic)))

    def _multiply_adds(self, schedule: GpuSchedule) -> int:
        """Those in the code of a step, where a loop has four rounds of weights that are not in registers."""
        if schedule.cores or schedule.is_split:
            return 0
        words = 0
        for (product, operand), place in zip(self._slots.operands.items(), schedule.residence, strict=True):
            rest = schedule.rounds(operand) - place.registers
            passes, gates = batches(self._slots, schedule, product)
            rounds = place.registers + (rest if rest < 12 else 4 + rest % 4)
            words += rounds * gates * (passes if passes <= UNROLLED_PASSES else 1)
        return 4 * words * schedule.team_rows

    def _caches_matrices(self, schedule: GpuSchedule) -> bool:
        """Whether those of a block's own rows fit in L1, which has what shared memory leaves."""
        room = self._target.shared_bytes - SharedLayout(self._slots, schedule).shared_bytes
        rows = -(-schedule.team_rows // schedule.blocks)
        return rows * matrix_bytes(self._by_row.values(), schedule.owners) <= room

    def _row_stages(self, schedule: GpuSchedule, is_cached: bool) -> float:
        """The cycles of a block's work on its own rows."""
        return schedule.tiles * sum(x.cycles(schedule, self.gpu, is_cached) for x in self._by_row.values())

    def _stepwise(self, rows: int) -> Estimate:
        """The estimate when each step has kernels of its own, which take the whole GPU."""
        kernel, cores, gpu = self._slots.kernel, self._slots.cores, self.gpu
        groups, processors, step = width_of(kernel.group), self._target.processors, 0.0
        launched = LaunchedSteps(kernel, cores, self._target, self._splits, gpu)
        for stage, shape in launched.shapes(rows).items():
            size = shape.weight_lines * LINE
            streaming = size / (gpu.l2_rate if size <= gpu.l2_bytes else gpu.memory_rate) / processors
            if launched.is_bulk(stage, shape):
                step += least_cycles(shape, self._target)
            elif launched.is_split(stage, shape):
                step += max(launched.split_cycles(stage, shape), streaming)
            else:
                product = product_cycles(groups * rows, stage.unit, stage.products, cores, gpu) / processors
                product *= gpu.small_product_on_cores_factor if cores else gpu.small_product_factor
                step += gpu.launch * (1 + gpu.product_launches * len(stage.products))
                step += max(product, streaming)
                step += groups * rows * width_of(stage.unit) * gpu.cell_bytes / gpu.l2_rate / processors
        step += groups * rows * matrix_bytes(self._by_row.values(), 1) / gpu.l2_rate / processors
        return Estimate(2 * gpu.launch * len(kernel.carries), step, processors, is_persistent=False)

    def _phase(self, stages: list[Stage], schedule: GpuSchedule) -> float:
        """The cycles of a phase. While one tile waits for the exchange that ends it, the others work."""
        gpu, tile, last = self.gpu, sum(self._stage(stage, schedule) for stage in stages), stages[-1]
        if last in self._slots.replicated or all(map(schedule.is_local, self._slots.filled[last])):
            return schedule.tiles * tile
        latency = self._latency(schedule)
        if schedule.has_couriers:
            collecting = self._collecting(last, schedule)
            turn = tile + (gpu.split_courier_turn if schedule.is_split else gpu.courier_turn)
            return max(schedule.tiles * max(turn, collecting), turn + latency + collecting)
        if schedule.tiles == 1:
            return tile + latency
        turn = tile + gpu.turn_latency * (schedule.exchange == "cluster")
        return max(schedule.tiles * turn, tile + latency)

    def _latency(self, schedule: GpuSchedule) -> float:
        """The time from a block's last message to its first from the whole team."""
        if schedule.exchange == "grid":
            return self.gpu.grid_latency + self.gpu.grid_member_latency * schedule.blocks
        latency = self.gpu.cluster_latency + self.gpu.cluster_member_latency * schedule.blocks
        return latency if schedule.exchange == "cluster" else 0.0

    def _collecting(self, stage: Stage, schedule: GpuSchedule) -> float:
        """The time that couriers take for what a stage posts for one tile."""
        gpu, lines = self.gpu, (schedule.replica_bytes(x) / 128 for x in self._slots.filled[stage])
        if collected_operand(self._slots, schedule, stage):
            return gpu.split_courier_line * sum(lines)
        return sum(gpu.courier_collect + gpu.courier_line * n for n in lines)

    def _feed(self, operand: Replica, product: float, is_hidden: bool, schedule: GpuSchedule) -> float:
        """What a tile's input adds to its turn, where its product takes so many cycles."""
        gpu, wait = self.gpu, self._latency(schedule) * is_hidden
        if schedule.exchange != "grid":
            return max(product + gpu.feed - gpu.cluster_feed_fraction * wait, 0)
        words = schedule.replica_bytes(operand) / WORD_BYTES
        return max(product + gpu.feed + gpu.grid_feed_word * words * math.sqrt(schedule.blocks) - wait, 0)

    def _stage(self, stage: Stage, schedule: GpuSchedule) -> float:
        """The cycles of a stage's work for one tile."""
        slots, gpu = self._slots, self.gpu
        if stage in slots.replicated:
            return gpu.row_fold * -(-schedule.rows * WARP // schedule.threads)
        if stage in self._by_row:
            return self._exchange(stage, schedule)
        products, residence = 0.0, dict(zip(slots.operands, schedule.residence, strict=True))
        for product in stage.products:
            is_hidden = schedule.tiles == 1 and product in self._early
            passes, gates = batches(slots, schedule, product)
            each = self._product(slots.operands[product], gates, schedule, residence[product])
            if slots.operands[product] in slots.feeds:
                products += self._feed(
                    slots.operands[product], passes * each, is_hidden and passes == 1, schedule
                )
                continue
            splits = schedule.is_split and not schedule.has_couriers
            splitting = splitting_cycles(schedule, slots.operands[product], gpu) if splits else 0.0
            products += (splitting + passes * each) * (1 - gpu.early_fraction * is_hidden)
        exchange = self._exchange(stage, schedule)
        if stage in slots.shares:
            sends = gpu.share * schedule.sections * -(-schedule.workers // (4 * WARP))
            hidden = gpu.shares_hidden_fraction * min(products, exchange) * (schedule.exchange == "cluster")
            hidden *= schedule.bands == 1  # A wide tile has too few products between its sends.
            sends += gpu.idle_part * (schedule.parts - 1)
            return gpu.stage_latency + products + sends + exchange - hidden
        latency = gpu.stage_latency + gpu.byte_latency * (schedule.cores is DType.I8 and schedule.tiles == 1)
        if stage.products and schedule.parts > 1:
            latency += gpu.parts_latency + gpu.part_latency * schedule.parts * schedule.cells
        accesses = max(self._accesses[stage] - 3, 0)
        cell = gpu.cell + gpu.operation * self._operations[stage] + gpu.access * accesses
        cell += gpu.byte_cell * (schedule.cores is DType.I8)
        is_alone = schedule.workers <= GROUP_THREADS or schedule.is_staggered
        cell += (gpu.lone_wide_cell if is_alone else gpu.wide_cell) * (schedule.bands > 1)
        each = (
            gpu.pointwise
            + schedule.cells * cell
            + gpu.share * schedule.sections * (stage in slots.scattered_by)
        )
        lines = schedule.workers // WARP * schedule.rows * accesses * gpu.access_row
        work = max(-(-schedule.workers // (4 * WARP)) * each, lines)
        rest = schedule.passes(width_of(stage.unit)) * (latency + work) + exchange
        return products + rest - gpu.staggered_fraction * min(products, rest) * schedule.is_staggered

    def _exchange(self, stage: Stage, schedule: GpuSchedule) -> float:
        """The time for which a block is busy with what the stage sends."""
        replicas, gpu, cycles = self._slots.filled[stage], self.gpu, 0.0
        remote = [replica for replica in replicas if not schedule.is_local(replica)]
        if remote != replicas:
            meeting = gpu.block_latency + gpu.warp_latency * schedule.threads / WARP
            is_only = schedule.exchange == "block" and sum(map(bool, self._slots.filled.values())) == 1
            cycles += meeting * (gpu.narrow_block_fraction if schedule.is_narrow and is_only else 1)
        for replica in (replica for replica in replicas if replica.kind == "totals"):
            reads = schedule.cells * schedule.width(replica) * schedule.lanes / WARP
            cycles += 2 * gpu.total_latency * math.log2(WARP // schedule.lanes) + gpu.total * reads
        for replica in remote:
            count, size = schedule.width(replica) * schedule.rows, replica.dtype.itemsize
            pieces = sum(x == replica for _, x in self._slots.sent[stage][1:])
            if pieces and size == 2:
                messages = count / CHUNK * pieces / (pieces + 1) * (schedule.exchange == "cluster")
                cycles += gpu.piece * pieces + gpu.piece_message * messages
            if schedule.exchange == "grid":
                collect = gpu.looked_latency if schedule.looks_ahead else gpu.collect_latency
                collect += gpu.collect_line * count * size / 128 / (1 + schedule.looks_ahead)
                collect += gpu.narrow_collect * (schedule.is_narrow and schedule.tiles > 1)
                is_direct = collected_operand(self._slots, schedule, stage) is not None
                cycles += collect * (1 - gpu.collected_fraction * is_direct) * (not schedule.has_couriers)
                cycles += gpu.share_line * count * size / 128 * (replica.kind == "shares")
            elif replica.kind == "shares":
                cycles += gpu.share_byte * count * size
            elif stage in self._by_row:
                cycles += gpu.stage_latency + gpu.chunk_message * count * size / WORD_BYTES
            elif schedule.cores is None and replica.kind == "whole":
                cycles += self._packets(stage, count, schedule)
            else:
                cycles += count * (gpu.chunk_message / CHUNK if size <= 2 else gpu.scalar_message)
                cycles += gpu.pair_latency * (size <= 2 and schedule.rows == 2)
        return cycles

    def _packets(self, stage: Stage, values: int, schedule: GpuSchedule) -> float:
        """The cycles in which a block of a cluster gets so many exact values from a stage."""
        gpu = self.gpu
        if schedule.gathers and self._slots.can_gather(stage):
            return (
                values * (gpu.packet / schedule.units + gpu.packet_value)
                + gpu.gather * schedule.workers / WARP
            )
        stores = schedule.cells * -(-schedule.blocks // schedule.sharers)
        return values * (gpu.packet * schedule.lanes / WARP + gpu.packet_value) + gpu.packet_store * (
            stores - 1
        )

    def _product(self, operand: Replica, gates: int, schedule: GpuSchedule, place: Residence) -> float:
        """The cycles of one pass of a product over one tile."""
        gpu, rounds, warps, latency = self.gpu, schedule.rounds(operand), schedule.threads // WARP, 0.0
        if schedule.is_grouped:
            return group_cycles(schedule, gates, place, gpu)
        if schedule.cores:
            issue = rounds * schedule.instructions(gates) * (gpu.mma if schedule.bands == 1 else gpu.wide_mma)
            shared = rounds * schedule.cells * gpu.state_load
        elif schedule.is_split:
            issue = rounds * split_instructions(schedule, gates) * gpu.split_mma
            issue += gates * schedule.cells * gpu.split_sum
            shared, latency = rounds * schedule.cells * gpu.split_load, gpu.split_latency
        else:
            shuffles = gates * (schedule.rows - schedule.cells + math.log2(schedule.sharers))
            issue = rounds * schedule.rows * (4 * gates + 1) * gpu.fma + shuffles * gpu.shuffle
            shared = rounds * schedule.rows * max(schedule.lanes / 16, 1) * gpu.lane_load + shuffles
            latency = gpu.shuffle_latency * math.log2(schedule.lanes)
        weight_load = gpu.narrow_weight_load if schedule.is_narrow else gpu.weight_load
        issue, shared = issue * -(-warps // 4), (shared + place.shared * gates * weight_load) * warps
        far = rounds - sum(place)
        latency += far * gates * schedule.threads * WORD_BYTES / gpu.l2_rate + gpu.l2_latency * -(-far // 4)
        unhidden = gpu.unhidden_fraction if warps > 4 else gpu.unhidden_alone_fraction
        return latency + max(issue, shared) + min(issue, shared) * unhidden
