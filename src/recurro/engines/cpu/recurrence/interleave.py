"""Interleaves small recurrences that do not depend on each other, and the directions of one.

A step of a small cell is one long chain of dependent instructions, which leaves the processor idle. Several
such strands in one loop take little longer than one.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from recurro.engines.cpu.machine.target import Target
from recurro.engines.cpu.recurrence.threads import StepWork
from recurro.ir.dtype import DType
from recurro.lower.kernels import Carry, Recurrence, Stage, Step, Write, loaded, stored, sums_of
from recurro.lower.offsets import nominal
from recurro.lower.scalar import Read, Rewriter, Scalar, Slot, Sum, extent, new_axis, position

#: With more vectors of state than this, a step has enough independent work of its own.
_MOST_VECTORS = 2
_MOST_STRANDS = 4
#: How far ahead a partner is looked for, which keeps the search linear.
_REACH = 32


def interleaved(steps: Sequence[Step], target: Target) -> list[Step]:
    done, waiting = [], list(reversed(steps))
    while waiting:
        step = waiting.pop()
        if not (isinstance(step, Recurrence) and _is_small(step, target)):
            done.append(step)
            continue
        partners, before, after = _partners(step, waiting[: -_REACH - 1 : -1], target)
        del waiting[len(waiting) - len(partners) - len(before) - len(after) :]
        waiting += reversed(after)
        done += (*interleaved(before, target), _woven([step, *partners], target))
    return done


def _is_small(kernel: Recurrence, target: Target) -> bool:
    rows, vectors = extent(kernel.row), -(-StepWork.of(kernel).units // target.lanes(DType.F32))
    fits = isinstance(rows, int) and rows * vectors <= _MOST_VECTORS
    return fits and extent(kernel.time) != 1 and len(kernel.reverse) <= _MOST_STRANDS


def _partners(
    first: Recurrence, later: Sequence[Step], target: Target
) -> tuple[list[Recurrence], list[Step], list[Step]]:
    """Those of the steps up to the last partner that join `first`, go before it, and must stay after it."""
    partners: list[Recurrence] = []
    before: list[Step] = []
    after: list[Step] = []
    found, strands = (0, 0), len(first.reverse)
    written, read = set(stored(first)), set(loaded(first))
    for step in later:
        if not (written.isdisjoint(loaded(step)) and (written | read).isdisjoint(stored(step))):
            after.append(step)
        elif (
            isinstance(step, Recurrence)
            and _is_small(step, target)
            and (extent(step.time), extent(step.row)) == (extent(first.time), extent(first.row))
            and strands + len(step.reverse) <= _MOST_STRANDS
        ):
            partners.append(step)
            found, strands = (len(before), len(after)), strands + len(step.reverse)
        else:
            before.append(step)
            continue
        written.update(stored(step))
        read.update(loaded(step))
    return partners, before[: found[0]], after[: found[1]]


def _woven(kernels: Sequence[Recurrence], target: Target) -> Recurrence:
    first = kernels[0]
    strands = [_strand(kernel, group, first) for kernel in kernels for group in range(len(kernel.reverse))]
    if len(strands) == 1:
        return first
    levels = zip_longest(*(stages for _, stages in strands))
    return replace(
        first,
        group=new_axis("group", 1),
        reverse=(False,),
        carries=tuple(carry for carries, _ in strands for carry in carries),
        stages=tuple(stage for level in levels for stage in _joined(list(filter(None, level)), target)),
        sources=frozenset().union(*(kernel.sources for kernel in kernels)),
        lengths=None,
    )


def _strand(kernel: Recurrence, group: int, onto: Recurrence) -> tuple[list[Carry], list[Stage]]:
    """One group, with slots of its own, in terms of the rows of `onto` and of a time that runs forward."""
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
    """Stages of one width become one, as far as the registers hold their sums."""
    whole, *others = stages
    for stage in others:
        taken = 1 + max((x.number for x in sums_of(whole.scalars)), default=-1)
        room = target.registers // 2 // -(-nominal(extent(stage.unit)) // target.lanes(DType.F32))
        if extent(stage.unit) != extent(whole.unit) or taken + len(sums_of(stage.scalars)) > room:
            yield whole
            whole = stage
            continue
        stage = stage.rewritten(
            Rewriter({stage.unit: position(whole.unit)}, functools.partial(_renumbered, taken))
        )
        products = (replace(t, weights={n + taken: w for n, w in t.weights.items()}) for t in stage.products)
        whole = Stage(
            whole.unit, (*whole.products, *products), whole.writes + stage.writes, whole.stores + stage.stores
        )
    yield whole


def _renumbered(offset: int, x: Scalar) -> Scalar:
    return Sum(x.number + offset, x.start) if isinstance(x, Sum) else x
