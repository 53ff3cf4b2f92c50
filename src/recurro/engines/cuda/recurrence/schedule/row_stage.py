"""The kind of stage that is computed row by row, and not spread over a team with a tile of rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from recurro.engines.cuda.scalars import unconditional
from recurro.ir.dims import Symbol
from recurro.lower.kernels import Stage, Write
from recurro.lower.scalar import Fold, Load, Scalar, extent, position, walk


@dataclass(frozen=True, eq=False)
class RowStage(Stage):
    """A stage that the owners of a row compute: as a rule one block. It has no products, and any width."""

    @cached_property
    def folds(self) -> list[Fold]:
        return [x for x in walk(self.scalars) if isinstance(x, Fold)]

    @cached_property
    def matrices(self) -> dict[Load, Fold]:
        """The loads of its matrices, each with its fold. Several owners divide the units of such a stage."""
        return {load: fold for fold in self.folds for load in matrices_of(fold, self.unit)}

    @cached_property
    def is_light(self) -> bool:
        """Whether its folds are the same for all its units, as those of a softmax are."""
        return all(self.unit not in fold.symbols for fold in self.folds)


def folds_of(scalars: Iterable[Scalar]) -> list[Fold]:
    """The outermost folds that are evaluated whenever `scalars` are."""
    return [x for x in unconditional(scalars, lambda x: isinstance(x, Fold)) if isinstance(x, Fold)]


def matrices_of(fold: Fold, unit: Symbol) -> list[Load]:
    """The fold's loads that take another element for each unit and each term."""
    loads = (x for x in walk([fold.body]) if isinstance(x, Load))
    return [x for x in loads if unit in x.symbols and not x.symbols.isdisjoint(fold.axes)]


def is_whole(stage: Stage, write: Write) -> bool:
    """Whether the write gives all of its slot, in order."""
    return write.unit == position(stage.unit) and write.slot.width == extent(stage.unit)
