"""Interleaves small recurrences that do not depend on each other, and the directions of one.

A step of a small cell is one long chain of dependent instructions, which leaves the processor idle. Several
such chains in one loop take little longer than one.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.recurrence.threads import StepWork
from recurro.ir.dtype import DType
from recurro.lower.footprint import Footprint
from recurro.lower.kernels import Carry, Loop, Recurrence, Stage, Step, Write, sums_of
from recurro.lower.offsets import nominal
from recurro.lower.recurrences.ordering import brought_together
from recurro.lower.recurrences.projections import renumbered
from recurro.lower.scalar import Read, Rewriter, Slot, extent, new_axis, position

#: With more vectors of state than this, a step has enough independent work of its own.
_MOST_VECTORS = 2
_MOST_CHAINS = 4
#: Among how many steps the next recurrence to interleave is looked for.
_REACH = 32


def interleaved(steps: Sequence[Step], target: Target) -> list[Step]:
    """The steps, with small independent recurrences merged into one."""
    found = brought_together(steps, functools.partial(_joins, target), _REACH, past_recurrences=True)
    return [_in_one_loop(x, target) if isinstance(x, list) else _inside(x, target) for x in found]


def _inside(step: Step, target: Target) -> Step:
    return replace(step, steps=tuple(interleaved(step.steps, target))) if isinstance(step, Loop) else step


def _joins(target: Target, kernel: Recurrence, others: Sequence[Recurrence]) -> bool:
    """Whether `kernel` is small, and can share a loop with `others`."""
    steps, rows = extent(kernel.time), extent(kernel.row)
    vectors = -(-StepWork.of(kernel).units // target.lanes(DType.F32))
    return (
        isinstance(rows, int)
        and rows * vectors <= _MOST_VECTORS
        and steps != 1
        and kernel.packing is None
        and sum(len(x.reverse) for x in (kernel, *others)) <= _MOST_CHAINS
        and all((extent(x.time), extent(x.row)) == (steps, rows) for x in others)
        and not Footprint.of(*others).conflicts(Footprint.of(kernel))
    )


def _in_one_loop(kernels: Sequence[Recurrence], target: Target) -> Recurrence:
    """One recurrence that does every direction of all the `kernels` side by side."""
    first = kernels[0]
    chains = [_chain(kernel, group, first) for kernel in kernels for group in range(len(kernel.reverse))]
    if len(chains) == 1:
        return first
    levels = zip_longest(*(stages for _, stages in chains))
    return replace(
        first,
        group=new_axis("group", 1),
        reverse=(False,),
        carries=tuple(carry for carries, _ in chains for carry in carries),
        stages=tuple(stage for level in levels for stage in _joined(list(filter(None, level)), target)),
        sources=frozenset().union(*(kernel.sources for kernel in kernels)),
        lengths=None,
    )


def _chain(kernel: Recurrence, group: int, onto: Recurrence) -> tuple[list[Carry], list[Stage]]:
    """The carries and stages of one group, with slots of its own.

    They are in terms of the rows of `onto`, and of a time that runs forward.
    """
    own = functools.cache(lambda slot: Slot(slot.dtype, slot.width))
    time = onto.time.high - onto.time.dim if kernel.reverse[group] else onto.time.dim
    rewrite = Rewriter(
        {kernel.group: group, kernel.time: time, kernel.row: position(onto.row)},
        lambda x: Read(own(x.slot), x.unit) if isinstance(x, Read) else x,
    )
    carries = [
        Carry(
            own(c.current),
            own(c.following),
            c.unit,
            rewrite(c.initial),
            tuple(s.rewritten(rewrite) for s in c.finals),
        )
        for c in kernel.carries
    ]
    stages = (stage.rewritten(rewrite) for stage in kernel.stages)
    return carries, [
        replace(s, writes=tuple(Write(own(w.slot), w.unit, w.value) for w in s.writes)) for s in stages
    ]


def _joined(stages: Sequence[Stage], target: Target) -> Iterator[Stage]:
    """Merges stages of one width, as far as the registers hold their sums."""
    whole, *others = stages
    for stage in others:
        taken = 1 + max((x.number for x in sums_of(whole.scalars)), default=-1)
        room = target.registers // 2 // -(-nominal(extent(stage.unit)) // target.lanes(DType.F32))
        if extent(stage.unit) != extent(whole.unit) or taken + len(sums_of(stage.scalars)) > room:
            yield whole
            whole = stage
            continue
        stage = renumbered(stage.rewritten(Rewriter({stage.unit: position(whole.unit)})), 1, taken)
        whole = Stage(
            whole.unit,
            whole.products + stage.products,
            whole.writes + stage.writes,
            whole.stores + stage.stores,
        )
    yield whole
