"""Splits a wide stage into one stage for each gate, where narrower stages read or write its parts.

A thread then has all the gates of its unit, so the values pass in registers and need no exchange.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from recurro.engines.cuda.recurrence.schedule.row_stage import RowStage
from recurro.engines.cuda.recurrence.schedule.slots import width_of
from recurro.ir.dims import Dim, Symbol, stride_of, substitute
from recurro.lower.kernels import Recurrence, Stage, Write
from recurro.lower.scalar import Fold, Read, Rewriter, Scalar, Slot, combined, extent, new_axis, walk

_MOST_GATES = 16


def in_gates(kernel: Recurrence) -> Recurrence:
    stages = kernel.stages
    for width in sorted(
        {width_of(stage.unit) for stage in stages if not isinstance(stage, RowStage)} - {0, 1}
    ):
        while (split := _Splitter(kernel, stages, width).stages()) != stages:
            stages = split
    return replace(kernel, stages=stages)


def copies(stage: Stage, unit: Symbol, places: Iterable[Dim]) -> list[Stage]:
    """Copies of a stage over the axis `unit`: one for each of `places`, which stands for its old unit."""
    return [replace(stage.rewritten(Rewriter({stage.unit: place})), unit=unit) for place in places]


class _Splitter:
    """Splits the stages and folds that run along a slot, if another of `width` units takes a gate of it."""

    def __init__(self, kernel: Recurrence, stages: tuple[Stage, ...], width: int) -> None:
        self._stages, self._width = stages, width
        self._home = {carry.current: carry.following for carry in kernel.carries}
        ours = [stage for stage in stages if not isinstance(stage, RowStage)]
        spans = [(stage.unit, _accesses(stage)) for stage in ours]
        folds = (x for stage in ours for x in walk(stage.scalars) if isinstance(x, Fold))
        spans += ((fold.axes[0], _reads([fold])) for fold in folds if is_plain_fold(fold))
        #: How far apart in each such slot the units of a gate are.
        self._strides = {
            slot: stride
            for axis, accesses in spans
            if extent(axis) == width
            for slot, stride in self._along(axis, accesses)
        }

    def stages(self) -> tuple[Stage, ...]:
        unit, result = new_axis("gate_unit", self._width), list[Stage]()
        for stage in self._stages:
            if isinstance(stage, RowStage):
                result.append(stage)
            elif places := self._places(stage.unit, _accesses(stage), unit):
                result += copies(stage, unit, places)
            elif any(self._fold(x) is not x for x in walk(stage.scalars)):
                result.append(stage.rewritten(Rewriter(replace=self._fold)))
            else:
                result.append(stage)
        return tuple(result)

    def _fold(self, fold: Scalar) -> Scalar:
        if not isinstance(fold, Fold) or not is_plain_fold(fold):
            return fold
        axis = new_axis("gate_term", self._width)
        places = self._places(fold.axes[0], _reads([fold]), axis)
        terms = [Rewriter({fold.axes[0]: place})(fold.body) for place in places]
        return Fold(fold.function, (axis,), combined(fold.function, terms)) if terms else fold

    def _places(self, wide: Symbol, accesses: list[Read | Write], unit: Symbol) -> list[Dim]:
        """Where along `wide` the `unit` of each gate is: gates lie one after another, or take turns."""
        gates, rest = divmod(width_of(wide), self._width)
        if not rest and 1 < gates <= _MOST_GATES:
            strides = [self._strides.get(slot) for slot, stride in self._along(wide, accesses) if stride == 1]
            if 1 in strides:
                return [gate * self._width + unit.dim for gate in range(gates)]
            if gates in strides:
                return [unit.dim * gates + gate for gate in range(gates)]
        return []

    def _along(self, axis: Symbol, accesses: list[Read | Write]) -> Iterator[tuple[Slot, int]]:
        for access in accesses:
            stride = stride_of(access.unit, axis)
            if isinstance(stride, int) and stride > 0 and isinstance(substitute(access.unit, {axis: 0}), int):
                yield self._home.get(access.slot, access.slot), stride


def is_plain_fold(fold: Scalar) -> bool:
    """Whether it is a reduction of floats along one axis of a fixed size, with no other inside it."""
    if not isinstance(fold, Fold) or len(fold.axes) != 1 or not isinstance(extent(fold.axes[0]), int):
        return False
    return fold.dtype.is_float and not any(isinstance(x, Fold) for x in walk([fold.body]))


def _reads(scalars: Iterable[Scalar]) -> list[Read | Write]:
    return [x for x in walk(scalars) if isinstance(x, Read)]


def _accesses(stage: Stage) -> list[Read | Write]:
    return [*stage.writes, *_reads(replace(stage, products=()).scalars)]
