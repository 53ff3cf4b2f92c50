"""Finds the runs of the sequences that a row's step touches, so that an earlier step can prefetch them.

Such a run is short, and far from that of the next step, so no processor foresees it.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from recurro.engines.cpu.recurrence.matrices.nests import open_loads
from recurro.engines.cpu.recurrence.matrices.tiling import NestSchedule
from recurro.ir.dims import Dim, Symbol, stride_of, substitute, symbols_of
from recurro.lower.kernels import Store
from recurro.lower.offsets import dense_order, nominal, points
from recurro.lower.scalar import Buffer, Load

#: How many steps ahead it prefetches, with the sign of the direction. The loops around the nests bind it.
LEAD = Symbol("lead", -8, 8)
#: So many elements can be asked for at once. A longer run is asked for as the nest goes through its own.
_LONGEST_BURST = 512


class StepStream(NamedTuple):
    """What to prefetch: a `burst` of so many elements from `offset` on, or with 0, one for each vector."""

    buffer: Buffer
    offset: Dim
    burst: int


def streams_of(schedules: Sequence[NestSchedule], times: Collection[Symbol]) -> list[list[StepStream]]:
    """Gives each run to the first nest that touches it."""
    found: dict[tuple[Buffer, Dim], tuple[NestSchedule, StepStream]] = {}
    for schedule in schedules:
        nest, vector = schedule.kernel, schedule.vector
        accesses: list[Load | Store] = [*open_loads(nest), *nest.stores]
        for x in (x for x in accesses if not symbols_of(x.offset).isdisjoint(times)):
            axes = [axis for axis in nest.axes if axis in symbols_of(x.offset)]
            later = substitute(x.offset, {time: time.dim + LEAD.dim for time in times})
            first, size = substitute(later, dict.fromkeys(axes, 0)), nominal(points(axes))
            if size <= _LONGEST_BURST and dense_order(later - first, axes) is not None:
                found.setdefault((x.buffer, first), (schedule, StepStream(x.buffer, first, size)))
            elif vector and len(axes) == len(nest.axes) and stride_of(later, vector) == 1:
                found.setdefault((x.buffer, first), (schedule, StepStream(x.buffer, later, 0)))
    return [[stream for owner, stream in found.values() if owner is schedule] for schedule in schedules]
