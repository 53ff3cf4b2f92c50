"""Picks the stages that a row's owners do for that row alone, such as an attention over its memory.

A row's own matrix gains nothing from a tile of rows, and a team that shared it would need an exchange for
each product and each reduction. Within one block those cost only a barrier.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from recurro.engines.cuda.context import typical
from recurro.engines.cuda.recurrence.schedule.row_stage import RowStage, folds_of, is_whole, matrices_of
from recurro.ir.dims import Symbol
from recurro.lower.kernels import Recurrence, Stage, Write
from recurro.lower.offsets import points
from recurro.lower.scalar import Read, Rewriter, Scalar, Slot, extent, position, walk
from recurro.lower.views import converted

#: The expressions of light stages are joined only while they are this shallow, and their folds this short.
_DEEPEST, _LONGEST = 40, 128


def with_row_stages(kernel: Recurrence) -> Recurrence:
    """The kernel with a `RowStage` for each fold of a matrix, each width that is not fixed, and the pointwise
    work that follows those."""
    stages = [part for stage in kernel.stages for part in _with_folds_apart(stage)]
    if not any(isinstance(stage, RowStage) for stage in stages):
        return kernel
    stages = _with_light_inlined(_with_followers(stages))
    shared = {carry.following for carry in kernel.carries}
    for stage in (stage for stage in stages if not isinstance(stage, RowStage)):
        shared |= _slots_read(stage) | {write.slot for write in stage.writes}
    return replace(kernel, stages=tuple(x for stage in stages for x in _with_whole_writes(stage, shared)))


def _with_folds_apart(stage: Stage) -> Iterator[Stage]:
    given: dict[Scalar, Scalar] = {}
    for fold in folds_of(replace(stage, products=()).scalars):
        if matrices_of(fold, stage.unit) or not isinstance(points(fold.axes), int):
            slot = Slot(fold.dtype, extent(stage.unit))
            given[fold] = Read(slot, position(stage.unit))
            yield RowStage(stage.unit, (), (Write(slot, position(stage.unit), fold),), ())
    stage = stage.rewritten(Rewriter(given=given)) if given else stage
    yield stage if isinstance(extent(stage.unit), int) else _by_row(stage)


def _with_followers(stages: Sequence[Stage]) -> list[Stage]:
    """Adds the stages with no product that read only what row stages wrote, or that lie between two."""
    wanted: set[Slot] = set()
    for stage in reversed(stages):
        is_passed_on = not stage.products and any(write.slot in wanted for write in stage.writes)
        if is_passed_on or isinstance(stage, RowStage):
            wanted |= _slots_read(stage)
    by_row: defaultdict[Slot, set[bool]] = defaultdict(set)
    result = []
    for stage in stages:
        near = [by_row[slot] == {True} for slot in _slots_read(stage)]
        if not stage.products and any(near) and (all(near) or any(w.slot in wanted for w in stage.writes)):
            stage = _by_row(stage)
        for write in stage.writes:
            by_row[write.slot].add(isinstance(stage, RowStage))
        result.append(stage)
    return result


def _with_light_inlined(stages: Sequence[Stage]) -> list[Stage]:
    """Lets each light stage compute for itself what it would read from earlier ones, which saves barriers.

    A softmax so becomes one stage, in which every warp finds the maximum and the sum.
    """
    light = [stage for stage in stages if isinstance(stage, RowStage) and stage.is_light]
    if any(typical(points(fold.axes)) > _LONGEST for stage in light for fold in stage.folds):
        return list(stages)
    known: dict[Slot, tuple[Symbol, Scalar]] = {}
    readers: dict[Slot, Symbol] = {}
    result = []
    for stage in stages:
        if stage in light:
            readers |= {slot: stage.unit for slot in _slots_read(stage) if extent(stage.unit) != 1}
            stage = stage.rewritten(Rewriter(replace=functools.partial(_inlined, known)))
            for write in (w for w in stage.writes if is_whole(stage, w) and w.value.depth <= _DEEPEST):
                known[write.slot] = stage.unit, converted(write.value, write.slot.dtype)
        result.append(stage)
    # What a stage of one unit stores is then left to its reader's, which has the value anyway.
    for n, stage in reversed(list(enumerate(result))):
        unit = next((readers[w.slot] for w in stage.writes if w.slot in readers and w.slot in known), None)
        if unit and extent(stage.unit) == 1 and stage.stores:
            result[n : n + 1] = replace(stage, stores=()), RowStage(unit, (), (), stage.stores)
    return result


def _inlined(known: Mapping[Slot, tuple[Symbol, Scalar]], x: Scalar) -> Scalar:
    if not isinstance(x, Read) or x.slot not in known:
        return x
    unit, value = known[x.slot]
    return Rewriter({unit: x.unit})(value)


def _with_whole_writes(stage: Stage, shared: set[Slot]) -> Iterator[Stage]:
    """A row stage can send the team only whole slots, so a stage of the team copies any part of one."""
    parts = [write for write in stage.writes if write.slot in shared and not is_whole(stage, write)]
    if not (parts and isinstance(stage, RowStage) and isinstance(extent(stage.unit), int)):
        yield stage
        return
    unit, writes, copies = position(stage.unit), [w for w in stage.writes if w not in parts], []
    for part in parts:
        value = converted(part.value, part.slot.dtype)
        equal = (w for w in writes if is_whole(stage, w) and converted(w.value, w.slot.dtype) is value)
        if (whole := next(equal, None)) is None:
            writes.append(whole := Write(Slot(part.slot.dtype, extent(stage.unit)), unit, part.value))
        copies.append(replace(part, value=Read(whole.slot, unit)))
    yield replace(stage, writes=tuple(writes))
    yield Stage(stage.unit, (), tuple(copies), ())


def _by_row(stage: Stage) -> RowStage:
    return RowStage(stage.unit, (), stage.writes, stage.stores)


def _slots_read(stage: Stage) -> set[Slot]:
    return {x.slot for x in walk(stage.scalars) if isinstance(x, Read)}
