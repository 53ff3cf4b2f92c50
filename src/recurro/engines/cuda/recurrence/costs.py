"""Estimates what a schedule costs. The constants are cycles of an H100, fitted to measurements."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recurro.engines.cuda.recurrence.schedule import WARP, WORD_BYTES, Residence, Schedule
from recurro.engines.cuda.recurrence.slots import CHUNK, Slots, width_of
from recurro.engines.cuda.recurrence.streams import invariants, streams
from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.lower.kernels import Product, Stage
from recurro.lower.scalar import Apply, walk
from recurro.runtime.cuda.plan import Target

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
_MULTIPLY_ADDS_PER_CYCLE = {None: 108, DType.F32: 650, DType.F16: 1300, DType.BF16: 1300}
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
    rows: int, unit: Symbol, products: Sequence[Product], cores: DType | None, target: Target
) -> float:
    """What the rows add to a large product that has the whole GPU."""
    results = rows * width_of(unit) * sum(len(product.weights) for product in products)
    work = rows * width_of(unit) * sum(width_of(p.axes[0]) * len(p.weights) for p in products)
    stored = results * (cores or DType.F32).itemsize / _MEMORY_BYTES_PER_CYCLE
    return max(work / _MULTIPLY_ADDS_PER_CYCLE[cores], stored) / target.processors


def resident_teams(schedule: Schedule, target: Target) -> int:
    if schedule.exchange == "cluster":
        return dict(target.clusters)[schedule.blocks]
    return max(target.processors // schedule.blocks, 1)


class Costs:
    def __init__(self, slots: Slots, target: Target) -> None:
        self._slots, self._target = slots, target
        kernel = slots.kernel
        self._operations = {s: sum(isinstance(x, Apply) for x in walk(s.scalars)) for s in kernel.stages}
        #: The registers that a stage keeps for each cell, and for each unit.
        self._held = {}
        for stage in kernel.stages:
            fixed = [kernel.row in x.symbols for x in invariants(stage, kernel.time)]
            fetched = sum(
                2 + len(s.loads) // s.run * -(-s.run * s.loads[0].buffer.dtype.itemsize // 4)
                for s in streams(stage, kernel.time)
            )
            carried = sum(write.slot in slots.carries for write in stage.writes)
            self._held[stage] = (
                fetched + carried + 2 * len(stage.stores) + 2 * sum(fixed),
                len(fixed) - sum(fixed),
            )

    def registers(self, schedule: Schedule) -> int:
        """Those that a thread needs beside its weights."""
        held = sum(
            schedule.passes(width_of(stage.unit)) * (schedule.tiles * schedule.cells * per_cell + per_unit)
            for stage, (per_cell, per_unit) in self._held.items()
        )
        sums = 0
        for product, operand in self._slots.operands.items():
            gates = len(product.weights)
            in_flight = schedule.instructions(gates) * schedule.chains(gates, operand)
            sums = max(sums, 4 * in_flight if schedule.cores else in_flight + 2 * gates)
        return _BASE_REGISTERS + held + sums + _MAILBOX_REGISTERS * (schedule.exchange == "grid")

    def estimate(self, schedule: Schedule, rows: int) -> Estimate:
        if schedule.exchange == "launch":
            return self._stepwise(rows)
        kernel, residence = self._slots.kernel, iter(schedule.residence)
        teams = width_of(kernel.group) * -(-rows // (schedule.rows * schedule.tiles))
        waves = -(-teams // resident_teams(schedule, self._target))
        step = sum(self._stage(stage, schedule, residence) for stage in kernel.stages)
        near = far = 0
        for (product, operand), place in zip(self._slots.operands.items(), schedule.residence, strict=True):
            size = len(product.weights) * schedule.threads * WORD_BYTES * self._passes(product, schedule)
            near, far = near + size * sum(place), far + size * (schedule.rounds(operand) - sum(place))
        if far * schedule.blocks * width_of(kernel.group) > _L2_BYTES:
            step = max(
                step,
                far * schedule.blocks * teams / waves / (_MEMORY_BYTES_PER_CYCLE * self._target.processors),
            )
        start = _START + near / _L2_BYTES_PER_CYCLE
        return Estimate(LAUNCH + waves * start, waves * step, -(-teams // waves) * schedule.blocks)

    def _passes(self, product: Product, schedule: Schedule) -> int:
        return next(
            schedule.passes(width_of(s.unit)) for s in self._slots.kernel.stages if product in s.products
        )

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

    def _stage(self, stage: Stage, schedule: Schedule, residence: Iterator[Residence]) -> float:
        if stage in self._slots.replicated:
            return schedule.tiles * 400 * -(-schedule.rows * WARP // schedule.threads)
        tile = _STAGE_LATENCY
        for product in stage.products:
            is_hidden = schedule.tiles == 1 and self._slots.is_early(stage, product)
            tile += self._product(product, schedule, next(residence)) * (1 - _EARLY * is_hidden)
        if stage.products and schedule.parts > 1:
            tile += _PARTS_LATENCY + _PART_LATENCY * schedule.parts * schedule.cells
        each = _POINTWISE + schedule.cells * (_CELL + _OPERATION * self._operations[stage])
        passes = schedule.passes(width_of(stage.unit))
        tile = passes * (tile + -(-schedule.workers // (4 * WARP)) * each)
        if not (sent := self._slots.sent[stage]):
            return schedule.tiles * tile
        cells = passes * schedule.blocks * schedule.units * schedule.rows
        latency = _BLOCK_LATENCY + _WARP_LATENCY * schedule.threads / WARP
        if schedule.exchange == "grid":
            tile += _COLLECT_LATENCY + _COLLECT_LINE * sum(cells * i.dtype.itemsize for _, i in sent) / 128
            latency = _GRID_LATENCY + _GRID_MEMBER_LATENCY * schedule.blocks
        elif schedule.exchange == "cluster":
            costs = (_CHUNK_MESSAGE / CHUNK if i.dtype.itemsize == 2 else _SCALAR_MESSAGE for _, i in sent)
            tile += cells * sum(costs)
            latency = _CLUSTER_LATENCY + _CLUSTER_MEMBER_LATENCY * schedule.blocks
        if schedule.tiles == 1:
            return tile + latency
        turn = tile + _TURN_LATENCY * (schedule.exchange == "cluster")
        return max(schedule.tiles * turn, tile + latency)

    def _product(self, product: Product, schedule: Schedule, place: Residence) -> float:
        """One pass over one tile."""
        rounds, gates = schedule.rounds(self._slots.operands[product]), len(product.weights)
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
