"""Shares each reduction along the row among the threads that hold its terms, as a layer norm needs.

The team then exchanges one value for each warp, and not one for each unit. What follows from the result is
computed by every unit for itself.
"""

from dataclasses import replace

from recurro.engines.cuda.recurrence.rewrite.gates import copies, is_plain_fold
from recurro.engines.cuda.recurrence.schedule.row_stage import RowStage
from recurro.engines.cuda.recurrence.schedule.slots import Terms, width_of
from recurro.ir.dims import Dim, Symbol
from recurro.lower.kernels import Carry, Recurrence, Stage, Write
from recurro.lower.scalar import Fold, Read, Rewriter, Scalar, Slot, extent, new_axis, position, walk

#: A stage of up to this many units may hold a reduction for each gate or head.
_FEW_UNITS = 8


def with_shared_folds(kernel: Recurrence) -> Recurrence:
    """The kernel with each reduction split into a stage that writes its terms, and a fold of those.

    It is unchanged unless all its folds, and all that use their results, are of one width.
    """
    ours = [stage for stage in kernel.stages if not isinstance(stage, RowStage)]
    found = [x for stage in ours for x in walk(stage.scalars) if isinstance(x, Fold)]
    if not found or not all(map(is_plain_fold, found)) or len({extent(x.axes[0]) for x in found}) > 1:
        return kernel
    unit, stages, narrow = new_axis("sharing", extent(found[0].axes[0])), [], set()
    for stage in kernel.stages:
        if stage not in ours or stage.products or width_of(stage.unit) > min(_FEW_UNITS, width_of(unit) - 1):
            stages.append(stage)
        else:
            single = copies(stage, unit, range(width_of(stage.unit)))
            stages += single
            narrow.update(single)
    widened = {(w.slot, w.unit): Slot(w.slot.dtype, width_of(unit)) for s in narrow for w in s.writes}
    scalar_carries = [c for c in kernel.carries if all((c.following, n) in widened for n in _elements(c))]
    for carry in scalar_carries:
        widened |= {(carry.current, n): Slot(carry.current.dtype, width_of(unit)) for n in _elements(carry)}
    carries = [carry for carry in kernel.carries if carry not in scalar_carries]
    if not _can_widen(carries, stages, narrow, widened, width_of(unit)):
        return kernel

    def per_unit(stage: Stage) -> Stage:
        def read(x: Scalar) -> Scalar:
            is_narrow = isinstance(x, Read) and (slot := widened.get((x.slot, x.unit)))
            return Read(slot, position(stage.unit)) if is_narrow and slot else x

        return stage.rewritten(Rewriter(replace=read))

    result = []
    for stage in stages:
        if stage in narrow:
            given: dict[Scalar, Scalar] = {}
            for fold in (x for x in walk(stage.scalars) if isinstance(x, Fold)):
                terms, given[fold] = _in_terms(fold, unit)
                result.append(per_unit(terms))
            writes = tuple(Write(widened[w.slot, w.unit], position(unit), w.value) for w in stage.writes)
            stage = replace(stage, writes=writes).rewritten(Rewriter(given=given))
        result.append(per_unit(stage))
    carries += (_for_each_unit(carry, n, widened, unit) for carry in scalar_carries for n in _elements(carry))
    return replace(kernel, carries=tuple(carries), stages=tuple(result))


def _elements(carry: Carry) -> range:
    return range(width_of(carry.current))


def _for_each_unit(carry: Carry, n: int, widened: dict[tuple[Slot, Dim], Slot], unit: Symbol) -> Carry:
    """A carry in which every unit holds element `n` of a narrow one. All the units store the same final."""
    current = widened[carry.current, n]
    rewrite = Rewriter({carry.unit: n}, lambda x: Read(current, position(unit)) if isinstance(x, Read) else x)
    finals = tuple(store.rewritten(rewrite) for store in carry.finals)
    return Carry(current, widened[carry.following, n], unit, rewrite(carry.initial), finals)


def _in_terms(fold: Fold, unit: Symbol) -> tuple[Stage, Fold]:
    """Splits a fold into a stage that writes its terms, and the fold of what that stage writes."""
    slot, (axis,) = Terms(fold.dtype, width_of(unit), fold.function), fold.axes
    write = Write(slot, position(unit), Rewriter({axis: position(unit)})(fold.body))
    return Stage(unit, (), (write,), ()), Fold(fold.function, fold.axes, Read(slot, axis.dim))


def _can_widen(
    carries: list[Carry],
    stages: list[Stage],
    narrow: set[Stage],
    elements: dict[tuple[Slot, Dim], Slot],
    width: int,
) -> bool:
    """Whether the narrow stages' results are used only in ways that a copy for each unit can serve."""
    slots = {slot for slot, _ in elements}
    if any(carry.following in slots for carry in carries):
        return False
    for stage in stages:
        if any(isinstance(p.operand, Read) and p.operand.slot in slots for p in stage.products):
            return False
        if stage in narrow and any(store.indices for store in stage.stores):
            return False
        for x in walk(stage.scalars):
            is_foreign = isinstance(x, Read) and x.slot in slots
            if isinstance(x, Read) and (x.slot, x.unit) in elements:
                is_foreign = extent(stage.unit) != width
            if is_foreign or (
                isinstance(x, Fold) and stage not in narrow and not isinstance(stage, RowStage)
            ):
                return False
    return True
