"""Chooses how threads share a recurrence.

A thread group takes blocks of rows through all their steps, and its members share the units. Thread groups
never meet, but each reads all the weights. Members read only their part, which may then fit their caches, but
they must meet after every stage.
"""

from dataclasses import dataclass

from recurro.engines.cpu.contraction.matrix.products import cycles_per_weight
from recurro.engines.cpu.contraction.multipliers import stored_dtype
from recurro.engines.cpu.machine.target import Target
from recurro.ir.dtype import DType
from recurro.lower.kernels import Recurrence
from recurro.lower.offsets import nominal
from recurro.lower.recurrences.projections import needs_state
from recurro.lower.scalar import extent, walk
from recurro.lower.storage import storage_of

#: So many rows fill any tile.
_MANY_ROWS = 32


@dataclass(frozen=True)
class StepWork:
    """The work of one step of one row, from which its time is estimated.

    Weights are counted in elements: `recurrent` ones are read in every step, and those `ahead` once in a
    chunk.
    """

    recurrent: int
    ahead: int
    pointwise: int
    units: int
    stages: int
    #: The size of the weights that every step reads.
    recurrent_bytes: int
    #: The narrowest dtype among the products' operands.
    operand: DType

    @staticmethod
    def of(kernel: Recurrence) -> "StepWork":
        weights, held, operands = {True: 0, False: 0}, 0, [DType.F32]
        for stage in kernel.stages:
            for term in stage.products:
                each_step = needs_state(term) or extent(kernel.time) == 1
                count = nominal(extent(stage.unit) * extent(term.axes[0])) * len(term.weights)
                weights[each_step] += count
                held += each_step * count * storage_of(term.weights.values(), DType.F32).itemsize
                operands.append(stored_dtype(term.operand))
        widths = [nominal(extent(stage.unit)) for stage in kernel.stages]
        pointwise = sum(n * len(walk(stage.scalars)) for n, stage in zip(widths, kernel.stages, strict=True))
        operand = min(operands, key=lambda dtype: dtype.itemsize)
        return StepWork(weights[True], weights[False], pointwise, max(widths), len(widths), held, operand)

    def row_cycles(self, target: Target) -> int:
        """The time of one step of one row among many, if it never waits for weights."""
        pointwise = 2 * self.pointwise / (target.costs.fmas_per_cycle * target.lanes(DType.F32))
        return (
            int((self.recurrent + self.ahead) * self._per_weight(target, _MANY_ROWS) / _MANY_ROWS + pointwise)
            + 1
        )

    def _per_weight(self, target: Target, rows: int) -> float:
        """The cycles in which so many rows are multiplied by one weight."""
        per_cycle = target.costs.fmas_per_cycle * target.lanes(DType.F32) * (1 + self.operand.is_integer)
        return min(rows / per_cycle, cycles_per_weight(self.operand, rows, target))

    def cycles(self, target: Target, rows: int, members: int) -> float:
        """The time of one step of a block of `rows`, whose units are shared by `members`."""
        lanes = target.lanes(DType.F32)
        vectors = -(-self.units // lanes)
        share = -(-vectors // members) / vectors
        held = self.recurrent_bytes * share
        at_best = self.recurrent * share * rows * self._per_weight(target, _MANY_ROWS) / _MANY_ROWS
        multiplying = self.recurrent * share * self._per_weight(target, rows)
        waiting = max(held / target.read_rate(held), multiplying) - at_best
        meeting = self.stages * target.costs.meeting_cycles(members, rows * self.units)
        return rows * self.row_cycles(target) * share + waiting + meeting


@dataclass(frozen=True)
class ThreadGroups:
    """The thread groups of a recurrence: `groups` of them, with `members` threads in each."""

    groups: int
    members: int
    #: The least number of blocks that the rows of each direction are cut into.
    row_blocks: int
    #: An estimate of the time that they take for one step of all directions.
    cycles: float

    @property
    def total(self) -> int:
        return self.groups * self.members


def choose_thread_groups(
    work: StepWork, directions: int, rows: int, target: Target, threads: int, least_rows: int = 1
) -> ThreadGroups:
    """The quickest way to share a recurrence, without cutting its rows into blocks of under `least_rows`."""

    def timed(blocks: int, members: int) -> ThreadGroups:
        groups = min(threads // members, directions * blocks)
        turns = -(-directions * blocks // groups)
        return ThreadGroups(groups, members, blocks, turns * work.cycles(target, -(-rows // blocks), members))

    if target.choices.split == "rows":
        return timed(min(rows, -(-threads // directions)), 1)
    if target.choices.split == "units":
        return timed(1, threads)
    options = (
        timed(blocks, members)
        for members in range(1, threads + 1)
        for blocks in range(1, min(max(rows // least_rows, 1), threads // members) + 1)
    )
    return min(options, key=lambda x: x.cycles * (1 + target.costs.least_saving * x.groups * x.members))
