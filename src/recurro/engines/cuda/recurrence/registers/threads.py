"""Writes out a register scan's expressions for each of the points that one thread holds."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from recurro.engines.cuda.recurrence.registers.form import RegisterScan, Variable, where
from recurro.engines.cuda.recurrence.registers.schedule import ScanSchedule, Spread
from recurro.engines.cuda.scalars import guarded
from recurro.ir.dims import Dim, Symbol, ceil_divide, minimum, provably_nonnegative, symbols_of
from recurro.lower.kernels import Store
from recurro.lower.scalar import (
    Fold,
    Read,
    Rewriter,
    Scalar,
    combined,
    extent,
    new_axis,
    position,
    walk,
)
from recurro.lower.views import number
from recurro.ops.primitives.reductions import identity

#: For some axes, the number of a point among those that a thread holds.
Point = Mapping[Symbol, int]


@dataclass(frozen=True, eq=False)
class Across(Scalar):
    """`operand` combined over `count` threads whose numbers are `apart`. Each of them gets the result."""

    function: str
    count: int
    apart: int
    operand: Scalar


class ThreadPoints:
    """Puts the places of a thread's points in the place of the scan's axes.

    Past the end of an axis a thread repeats the last run, and stores what the owner of that run stores.
    """

    def __init__(self, scan: RegisterScan, schedule: ScanSchedule) -> None:
        self._scan, self._spreads = scan, dict(schedule.spreads)
        #: For each axis, the number of the thread's tile along it, and of the thread within that tile.
        self.tiles = {
            axis: new_axis(f"{axis.name}_tile", ceil_divide(extent(axis), x.held * x.lanes))
            for axis, x in schedule.spreads
        }
        self.lanes = {axis: new_axis(f"{axis.name}_lane", x.lanes) for axis, x in schedule.spreads}
        self._rewriters: dict[frozenset[tuple[Symbol, int]], tuple[Rewriter, dict[Scalar, Scalar]]] = {}

    def variables(self, variables: Iterable[Variable]) -> list[Variable]:
        return [
            Variable(
                Read(x.slot, self.index(x.unit, point)), self.at(initial, point), self.at(following, point)
            )
            for x, initial, following in variables
            for point in self._points(x.symbols)
        ]

    def stores(self, stores: Iterable[Store]) -> list[Store]:
        """A value that does not run along an axis is stored by the first thread of that axis."""
        result = []
        for store in stores:
            own = symbols_of(store.offset)
            others = (-self._run(axis, 0) for axis in self._spreads if axis not in own | self._scan.outer)
            guards = [x for x in others if x != 0]
            for point in self._points(own):
                self.at(store.value, point)
                result.append(guarded(store.rewritten(self._rewriter(point)[0]), *guards))
        return result

    def at(self, scalar: Scalar, point: Point) -> Scalar:
        rewrite, done = self._rewriter(point)
        for fold in walk([scalar]):
            if isinstance(fold, Fold) and self._scan.is_fold(fold) and fold not in done:
                done[fold] = self._fold(fold, {x: n for x, n in point.items() if x in fold.symbols})
        return rewrite(scalar)

    def index(self, dim: Dim, point: Point) -> Dim:
        return self._rewriter(point)[0].index(dim)

    def _fold(self, fold: Fold, outside: Point) -> Scalar:
        done = self._rewriter(outside)[1]
        if fold not in done:
            terms = [self._term(fold, {**outside, **point}) for point in self._points(fold.axes)]
            total, apart = combined(fold.function, terms), 1
            for axis, spread in self._spreads.items():
                if axis in fold.axes and spread.lanes > 1:
                    total = Across(fold.function, spread.lanes, apart, total)
                apart *= spread.lanes
            done[fold] = total
        return done[fold]

    def _term(self, fold: Fold, point: Point) -> Scalar:
        term, nothing = self.at(fold.body, point), number(identity(fold.function, fold.dtype), fold.dtype)
        for axis in fold.axes:
            left = extent(axis) // self._spreads[axis].run - 1 - self._run(axis, point[axis])
            if not provably_nonnegative(left):
                term = where(left, term, nothing)
        return term

    def _points(self, symbols: Collection[Symbol]) -> Iterator[Point]:
        axes = [axis for axis in self._spreads if axis in symbols]
        for point in itertools.product(*(range(self._spreads[axis].held) for axis in axes)):
            yield dict(zip(axes, point, strict=True))

    def _run(self, axis: Symbol, n: int) -> Dim:
        """The number along the axis of the run that holds the thread's point `n`."""
        x = self._spreads[axis]
        return (position(self.tiles[axis]) * x.repeats + n // x.run) * x.lanes + position(self.lanes[axis])

    def _place(self, axis: Symbol, spread: Spread, n: int) -> Dim:
        return minimum(self._run(axis, n), extent(axis) // spread.run - 1) * spread.run + n % spread.run

    def _rewriter(self, point: Point) -> tuple[Rewriter, dict[Scalar, Scalar]]:
        """The rewriter for a point, with what it has done. It takes the first point of any other axis."""
        if (key := frozenset((x, n) for x, n in point.items() if n)) not in self._rewriters:
            places = {axis: self._place(axis, x, point.get(axis, 0)) for axis, x in self._spreads.items()}
            done: dict[Scalar, Scalar] = {}
            self._rewriters[key] = Rewriter(places, given=done), done
        return self._rewriters[key]
