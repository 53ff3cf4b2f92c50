"""Picks the stages that one block does for a whole row, as it does an attention over that row's memory.

A row's own matrix gains nothing from a tile of rows, and a team that shared it would need an exchange for
each product and each reduction. Within one block those cost only a barrier.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from recurro.engines.cuda.recurrence.schedule.row_work import folds_of, matrices_of
from recurro.engines.cuda.recurrence.schedule.slots import RowStage, is_whole
from recurro.lower.kernels import Recurrence, Stage, Write
from recurro.lower.offsets import points
from recurro.lower.scalar import Read, Rewriter, Scalar, Slot, extent, position, walk
from recurro.lower.views import converted


def with_row_stages(kernel: Recurrence) -> Recurrence:
    """The kernel with a `RowStage` for each fold of a matrix, each width that is not fixed, and the pointwise
    work that follows those."""
    stages = [part for stage in kernel.stages for part in _with_folds_apart(stage)]
    if not any(isinstance(stage, RowStage) for stage in stages):
        return kernel
    stages = _with_followers(stages)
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
