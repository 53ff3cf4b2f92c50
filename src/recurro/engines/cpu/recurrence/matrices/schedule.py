"""Rewrites a recurrence with a matrix state as the nests that take one row through a step."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.recurrence.matrices.nests import can_nest, in_place, nests_of, rehomed
from recurro.engines.cpu.recurrence.matrices.streams import StepStream, streams_of
from recurro.engines.cpu.recurrence.matrices.tiling import NestSchedule, schedule_nest
from recurro.ir.dims import Dim, Symbol
from recurro.lower.kernels import Map, Recurrence, Store, Write, stored
from recurro.lower.offsets import calls_on, nominal, points
from recurro.lower.rewrite.axes import indices_in, without_divisions
from recurro.lower.scalar import (
    Apply,
    Buffer,
    Fold,
    Load,
    Position,
    Read,
    Rewriter,
    Scalar,
    Slot,
    extent,
    moving,
    position,
    walk,
)
from recurro.lower.views import number

#: A row of so many elements has work enough to hide its own latency. Smaller ones go in blocks.
_LEAST_ELEMENTS = 256


@dataclass(frozen=True)
class RowSchedule:
    """A row's schedule is the kernels that it runs: first, in each step, past its length, and last."""

    opening: Sequence[Map]
    step: Sequence[NestSchedule]
    #: What each nest of the step prefetches.
    streams: Sequence[Sequence[StepStream]]
    idle: Sequence[Map]
    closing: Sequence[Map]
    #: The buffers that each thread has for itself.
    own: Sequence[Buffer]
    #: Two buffers for each carry that is not updated in place, which change places after each step.
    swapped: Sequence[Buffer]
    #: An estimate of one core's time for all the rows.
    cycles: Dim


def has_matrix_state(kernel: Recurrence) -> bool:
    """Whether its rows are large matrices, which it sums or spreads vectors over, and share no weights."""
    units = [*(stage.unit for stage in kernel.stages), *(carry.unit for carry in kernel.carries)]
    scalars = [x for stage in kernel.stages for x in stage.scalars]
    return (
        not any(stage.products for stage in kernel.stages)
        and isinstance(points(units), int)
        and max(nominal(extent(carry.unit)) for carry in kernel.carries) >= _LEAST_ELEMENTS
        and (any(isinstance(x, Fold) for x in walk(scalars)) or bool(calls_on(indices_in(scalars), units)))
        and can_nest(scalars)
        and not any(store.indices for store in kernel.stores)
    )


def schedule_rows(kernel: Recurrence, target: Target) -> RowSchedule:
    row, once = _Row(kernel), extent(kernel.time) == 1 and kernel.lengths is None
    step = [row.map(stage.unit, (*stage.writes, *stage.stores)) for stage in kernel.stages]
    opening = [row.map(x.unit, [Write(x.current, position(x.unit), x.initial)]) for x in kernel.carries]
    closing = [row.map(carry.unit, carry.finals) for carry in kernel.carries if carry.finals]
    carries = {row.buffer(x.following): row.buffer(x.current) for x in kernel.carries}
    if once:  # The state is then read and written where it lies.
        step = [*opening, *step, *rehomed(closing, {old: new for new, old in carries.items()})]
        opening, closing, carries = [], [], {}
    results = {store.buffer for store in kernel.stores}
    nests = nests_of(step, {*results, *carries})
    own = [*carries.values(), *(x for nest in nests for x in stored(nest) if x not in results)]
    homes = in_place(nests, own, carries)
    timed = {kernel.time, *([kernel.packing.entry] if kernel.packing else [])}

    def is_fixed(load: Load) -> bool:
        return not once and load.buffer not in own and timed.isdisjoint(load.symbols)

    schedules = [schedule_nest(nest, target, is_fixed) for nest in rehomed(nests, homes)]
    packings = [packing for schedule in schedules for packing in schedule.packings]
    own += (buffer for packing in packings for buffer in stored(packing))
    idle = [
        row.map(stage.unit, [Store(x.buffer, x.offset, number(0, x.buffer.dtype))])
        for stage in kernel.stages
        for x in stage.stores
        if kernel.lengths is not None and kernel.packing is None
    ]
    cycles = math.ceil(sum(schedule.cost for schedule in schedules) / target.costs.instructions_per_cycle)
    return RowSchedule(
        [*opening, *packings],
        schedules,
        streams_of(schedules, timed),
        idle,
        closing,
        [x for x in dict.fromkeys(own) if x not in homes],
        [x for new, old in carries.items() if new not in homes for x in (old, new)],
        cycles * points((kernel.time, kernel.group, kernel.row)),
    )


class _Row:
    """Rewrites a recurrence's expressions for one row, whose slots lie in buffers, and which is running."""

    def __init__(self, kernel: Recurrence) -> None:
        self._buffers: dict[Slot, Buffer] = {}
        self._running = kernel.lengths and Apply("lt", (Position(position(kernel.time)), kernel.lengths))

    def buffer(self, slot: Slot) -> Buffer:
        return self._buffers.setdefault(slot, Buffer(slot.dtype, slot.width))

    def map(self, unit: Symbol, results: Iterable[Store | Write]) -> Map:
        stores = (Store(self.buffer(x.slot), x.unit, x.value) if isinstance(x, Write) else x for x in results)
        rewrite = Rewriter(replace=self._placed)
        return without_divisions(Map(moving(unit), tuple(store.rewritten(rewrite) for store in stores)))

    def _placed(self, x: Scalar) -> Scalar:
        if isinstance(x, Apply) and x.function == "select" and x.operands[0] is self._running:
            return x.operands[1]
        return Load(self.buffer(x.slot), x.unit) if isinstance(x, Read) else x
