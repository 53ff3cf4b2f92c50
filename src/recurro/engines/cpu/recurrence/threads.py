"""Chooses how threads share a recurrence.

A crew takes blocks of rows through all their steps, and its members share the units. Crews never meet, but
each reads all the weights. Members read only their part, which may then fit their caches, but they must meet
after every stage.
"""

from dataclasses import dataclass

from recurro.engines.cpu.machine.target import Target
from recurro.ir.dtype import DType
from recurro.lower.kernels import Recurrence
from recurro.lower.offsets import nominal
from recurro.lower.recurrences.projections import needs_state
from recurro.lower.scalar import extent, walk
from recurro.lower.storage import storage_of


@dataclass(frozen=True)
class StepWork:
    """Of one row. Weights are counted in elements: those that every step reads, and those read per chunk."""

    recurrent: int
    ahead: int
    pointwise: int
    units: int
    stages: int
    #: Of the weights that every step reads.
    recurrent_bytes: int
    #: How many times as many products an instruction does as one of float32.
    density: int

    @staticmethod
    def of(kernel: Recurrence) -> "StepWork":
        weights, held, integers = {True: 0, False: 0}, 0, False
        for stage in kernel.stages:
            for term in stage.products:
                each_step = needs_state(term) or extent(kernel.time) == 1
                count = nominal(extent(stage.unit) * extent(term.axes[0])) * len(term.weights)
                weights[each_step] += count
                held += each_step * count * storage_of(term.weights.values(), DType.F32).itemsize
                integers |= term.operand.dtype.is_integer
        widths = [nominal(extent(stage.unit)) for stage in kernel.stages]
        pointwise = sum(n * len(walk(stage.scalars)) for n, stage in zip(widths, kernel.stages, strict=True))
        return StepWork(
            weights[True], weights[False], pointwise, max(widths), len(widths), held, 1 + integers
        )

    def row_cycles(self, target: Target) -> int:
        """With all the weights at hand."""
        products = (self.recurrent + self.ahead) // self.density
        return (products + 2 * self.pointwise) // (target.costs.fmas_per_cycle * target.lanes(DType.F32)) + 1

    def cycles(self, target: Target, rows: int, members: int) -> float:
        """Of one step of a block."""
        lanes = target.lanes(DType.F32)
        vectors = -(-self.units // lanes)
        share = -(-vectors // members) / vectors
        held = self.recurrent_bytes * share
        multiplying = rows * self.recurrent * share / (target.costs.fmas_per_cycle * lanes * self.density)
        waiting = max(0.0, held / target.read_rate(held) - multiplying)
        meeting = self.stages * target.costs.meeting_cycles(members, rows * self.units)
        return rows * self.row_cycles(target) * share + waiting + meeting


@dataclass(frozen=True)
class Crews:
    per_group: int
    count: int
    members: int
    #: An estimate of the time that they take for one step of all groups.
    cycles: float


def choose_crews(work: StepWork, groups: int, rows: int, target: Target, threads: int) -> Crews:
    def timed(per_group: int, members: int) -> Crews:
        count = min(threads // members, groups * per_group)
        turns = -(-groups * per_group // count)
        return Crews(per_group, count, members, turns * work.cycles(target, -(-rows // per_group), members))

    if target.choices.split == "rows":
        return timed(min(rows, -(-threads // groups)), 1)
    if target.choices.split == "units":
        return timed(1, threads)
    options = (
        timed(per_group, members)
        for members in range(1, threads + 1)
        for per_group in range(1, min(rows, threads // members) + 1)
    )
    saving = target.costs.least_saving
    return min(options, key=lambda crews: crews.cycles * (1 + saving * crews.count * crews.members))
