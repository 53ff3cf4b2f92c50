"""Estimates what a schedule costs. The constants are cycles of an H100, fitted to measurements."""

import math
from collections.abc import Iterator

from recurro.engines.cuda.recurrence.schedule import WARP, WORD_BYTES, Residence, Schedule
from recurro.engines.cuda.recurrence.slots import Slots, width_of
from recurro.engines.cuda.recurrence.streams import invariants, streams
from recurro.lower.kernels import Stage
from recurro.lower.scalar import Apply, walk
from recurro.runtime.cuda.plan import Target

_MMA = 6.5
_SHUFFLE_LATENCY = 30
_STAGE_LATENCY = 200
_PARTS_LATENCY = 70
_EXCHANGE_LATENCY = {"block": 50, "cluster": 250, "grid": 700}
_L2_LATENCY = 450
_L2_BYTES_PER_CYCLE = 32
#: Addresses, counters and the temporaries of the pointwise work.
_BASE_REGISTERS = 40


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
        words = max((schedule.words(len(product.weights)) for product in self._slots.operands), default=0)
        return _BASE_REGISTERS + held + words * (4 if schedule.half else schedule.rows + 2)

    def cycles(self, schedule: Schedule, steps: int, rows: int) -> float:
        kernel, residence = self._slots.kernel, iter(schedule.residence)
        step = sum(self._stage(stage, schedule, residence) for stage in kernel.stages)
        teams = width_of(kernel.group) * -(-rows // (schedule.rows * schedule.tiles))
        waves = -(-teams // resident_teams(schedule, self._target))
        words = sum(
            sum(r) * len(p.weights) for r, p in zip(schedule.residence, self._slots.operands, strict=True)
        )
        start = 2000 + words * schedule.threads * WORD_BYTES / _L2_BYTES_PER_CYCLE
        # Of two that are as quick, the one that leaves more of the GPU to others.
        return waves * (start + steps * step) * (1 + 1e-4 * teams * schedule.blocks / waves)

    def _stage(self, stage: Stage, schedule: Schedule, residence: Iterator[Residence]) -> float:
        if stage in self._slots.replicated:
            return schedule.tiles * 400 * -(-schedule.rows * WARP // schedule.threads)
        passes, warps = schedule.passes(width_of(stage.unit)), schedule.threads // WARP
        crowd = -(-warps // 4)
        issue = shared = memory = 0.0
        latency = _STAGE_LATENCY + _PARTS_LATENCY * (schedule.parts > 1 and bool(stage.products))
        for product in stage.products:
            operand, gates, place = self._slots.operands[product], len(product.weights), next(residence)
            rounds, words = schedule.rounds(operand), schedule.words(gates)
            if schedule.half:
                issue += crowd * rounds * words * _MMA
                shared += warps * rounds * 2 * schedule.cells
            else:
                shuffles = gates * (schedule.rows - schedule.cells + math.log2(schedule.sharers))
                issue += crowd * (rounds * schedule.rows * (4 * gates + 1) + 4 * shuffles)
                shared += warps * (rounds * schedule.rows * max(schedule.lanes / 8, 2) + shuffles)
                latency += _SHUFFLE_LATENCY * int(math.log2(schedule.lanes))
            shared += warps * place.shared * words * 4
            far = rounds - sum(place)
            memory += far * words * schedule.threads * WORD_BYTES / _L2_BYTES_PER_CYCLE + _L2_LATENCY * -(
                -far // 4
            )
        pointwise = -(-schedule.workers // (4 * WARP)) * (
            30 + schedule.cells * (20 + 2 * self._operations[stage])
        )
        tile = passes * (max(issue, shared) + 0.3 * min(issue, shared) + memory + pointwise + latency)
        if not (sent := self._slots.sent[stage]):
            return schedule.tiles * tile
        size = sum(
            passes * schedule.blocks * schedule.units * schedule.rows * i.dtype.itemsize for _, i in sent
        )
        if schedule.exchange == "grid":
            tile += _L2_LATENCY + size / _L2_BYTES_PER_CYCLE
        elif schedule.exchange == "cluster":
            tile += size / (32 if schedule.half else 12)
        return schedule.tiles * tile + max(
            _EXCHANGE_LATENCY[schedule.exchange] - (schedule.tiles - 1) * tile, 0
        )
