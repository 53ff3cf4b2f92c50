"""Rewrites a recurrence without products as pointwise work and folds over one set of axes, with no slots."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from recurro.engines.cuda.context import typical
from recurro.engines.cuda.recurrence.registers.axes import Access, Digits, find_digits
from recurro.engines.cuda.recurrence.schedule.prefetch import unrounded
from recurro.engines.cuda.scalars import GuardedLoad, unconditional
from recurro.ir.dims import Dim, Symbol, provably_nonnegative, substitute
from recurro.ir.dtype import DType
from recurro.lower.kernels import Carry, Recurrence, Stage, Store, is_reversed
from recurro.lower.offsets import flat, points
from recurro.lower.rewrite.axes import indices_in
from recurro.lower.scalar import (
    Apply,
    Choose,
    Fold,
    Let,
    Load,
    Position,
    Read,
    Rewriter,
    Scalar,
    Slot,
    chooses_a_load,
    combined,
    extent,
    new_axis,
    position,
    walk,
)
from recurro.lower.views import converted, number

#: The most copies of a stage or of a fold's body, and the deepest expression that can still be walked.
_MOST_COPIES, _DEEPEST = 16, 120
#: How often a value may be computed again by the threads of axes that it does not run along.
_MOST_REPEATS = 8


class Variable(NamedTuple):
    """A part of the state. `value` stands for it in the step, and is indexed by the axes that it has."""

    value: Read
    initial: Scalar
    following: Scalar


@dataclass(frozen=True)
class RegisterScan:
    """At each point of `axes`, does the `stores` for each `step` from `begin` to `end`, then the `finals`.

    Points meet only in the `Fold`s over those axes. The range of steps may depend on the `outer` axes, and on
    the `given` symbols, whose values depend on no others.
    """

    axes: tuple[Symbol, ...]
    step: Symbol
    begin: Dim
    end: Dim
    variables: tuple[Variable, ...]
    stores: tuple[Store, ...]
    finals: tuple[Store, ...]
    outer: frozenset[Symbol] = frozenset()
    given: tuple[tuple[Symbol, Scalar], ...] = ()

    @property
    def scalars(self) -> list[Scalar]:
        """What each step computes."""
        return [*(x.following for x in self.variables), *(store.value for store in self.stores)]

    def is_fold(self, scalar: Scalar) -> bool:
        """Whether it is a fold along the scan's axes. Any other reads no state."""
        return isinstance(scalar, Fold) and not set(scalar.axes).isdisjoint(self.axes)


class _Misfit(Exception):
    """Says that a recurrence has no such form, as when one point needs an element that another computes."""


def register_scan(kernel: Recurrence) -> RegisterScan | None:
    """The recurrence in that form, if it has one. It must have no products."""
    try:
        kernel = _with_own_loops(kernel)
        return _Translator(kernel, _digits(kernel)).scan()
    except _Misfit:
        return None


def following_from(roots: Iterable[Scalar], is_source: Callable[[Scalar], bool]) -> set[Scalar]:
    """The expressions under `roots` that are sources, or have one under them."""
    found = set[Scalar]()
    for x in walk(roots):
        if is_source(x) or not found.isdisjoint(x.children):
            found.add(x)
    return found


def _reads_slots(scalar: Scalar) -> bool:
    return any(isinstance(x, Read) for x in walk([scalar]))


def _with_own_loops(kernel: Recurrence) -> Recurrence:
    """The kernel with a symbol of its own for each stage, carry, and fold that reads slots."""
    numbers = itertools.count()

    def fresh(loop: Symbol) -> Symbol:
        if not isinstance(extent(loop), int):
            raise _Misfit
        return new_axis(f"loop{next(numbers)}", extent(loop))

    def fold(x: Scalar) -> Scalar:
        if not isinstance(x, Fold) or not _reads_slots(x):
            return x
        axes = {axis: fresh(axis) for axis in x.axes}
        return Fold(x.function, tuple(axes.values()), Rewriter({a: b.dim for a, b in axes.items()})(x.body))

    def stage(old: Stage) -> Stage:
        unit = fresh(old.unit)
        return replace(old.rewritten(Rewriter({old.unit: position(unit)}, fold)), unit=unit)

    def carry(old: Carry) -> Carry:
        unit = fresh(old.unit)
        rewrite = Rewriter({old.unit: position(unit)})
        finals = tuple(store.rewritten(rewrite) for store in old.finals)
        return replace(old, unit=unit, initial=rewrite(old.initial), finals=finals)

    stages = tuple(stage(x) for x in kernel.stages if extent(x.unit) != 0)
    return replace(kernel, stages=stages, carries=tuple(map(carry, kernel.carries)))


def _digits(kernel: Recurrence) -> Digits:
    scalars, home = walk(kernel.scalars), {carry.following: carry.current for carry in kernel.carries}
    conditional = walk(child for x in scalars if isinstance(x, Choose | Let) for child in x.children)
    if any(isinstance(x, Fold) and _reads_slots(x) for x in conditional):
        raise _Misfit
    accesses: list[Access] = [(carry.current, position(carry.unit)) for carry in kernel.carries]
    accesses += ((home.get(x.slot, x.slot), x.unit) for stage in kernel.stages for x in stage.writes)
    accesses += ((home.get(x.slot, x.slot), x.unit) for x in scalars if isinstance(x, Read))
    nests = [[carry.unit] for carry in kernel.carries] + [[stage.unit] for stage in kernel.stages]
    folds = [x for x in scalars if isinstance(x, Fold) and _reads_slots(x)]
    loops = [*(unit for (unit,) in nests), *(axis for fold in folds for axis in fold.axes)]
    nests += ([*fold.axes, *(x for x in loops if x in fold.symbols)] for fold in folds)
    indices = [*indices_in(kernel.scalars), *(store.offset for store in kernel.stores)]
    return find_digits([[kernel.group, kernel.row, *nest] for nest in nests], accesses, indices)


class _Translator:
    """Goes through the stages in order, and puts each value that one writes in the place of its reads."""

    def __init__(self, kernel: Recurrence, digits: Digits) -> None:
        self._kernel, self._digits = kernel, digits
        self._rows = [*digits.axes(kernel.group), *digits.axes(kernel.row)]
        self._step, self._steps = new_axis("step", extent(kernel.time)), extent(kernel.time)
        self._places = {loop: digits.place(loop) for loop in digits.of_loop}
        self._given: dict[Symbol, Scalar] = {}
        if (packing := kernel.packing) and kernel.lengths:
            length = Symbol("length", 0, self._steps)
            rewrite, self._steps = Rewriter(self._places), length.dim
            self._given = {length: rewrite(kernel.lengths), packing.first: rewrite(packing.start)}
        step, backwards = position(self._step), is_reversed(kernel.reverse, self._places[kernel.group])
        self._places[kernel.time] = time = step + backwards * (self._steps - 1 - 2 * step)
        if packing:
            self._places[packing.entry] = packing.first.dim + time
        self._values: dict[tuple[Slot, Dim], Scalar] = {}

    def scan(self) -> RegisterScan:
        kernel, digits = self._kernel, self._digits
        starts, finals, stores = [], list[Store](), list[Store]()
        for carry in kernel.carries:
            own = [*self._rows, *digits.axes(carry.unit)]
            for rewrite in self._copies(carry.unit):
                unit = rewrite.index(position(carry.unit))
                value = Read(Slot(carry.current.dtype, 1), flat(own))
                self._values[carry.current, unit] = value
                starts.append((value, converted(rewrite(carry.initial), value.dtype), carry.following, unit))
                finals += (self._store(store, rewrite) for store in carry.finals)
        for stage in kernel.stages:
            for rewrite in self._copies(stage.unit):
                for x in (write.rewritten(rewrite) for write in stage.writes):
                    self._values[x.slot, x.unit] = converted(self._inlined(x.value), x.slot.dtype)
                stores += (self._store(store, rewrite) for store in stage.stores)
        variables = tuple(Variable(x, first, self._inlined(Read(slot, at))) for x, first, slot, at in starts)
        axes = tuple(dict.fromkeys(digits.axis_of.values()))
        outer = frozenset(self._rows if self._given else ())
        given = tuple(self._given.items())
        scan = RegisterScan(
            axes, self._step, 0, self._steps, variables, tuple(stores), tuple(finals), outer, given
        )
        widest = max(typical(points(x.symbols.union(self._rows) & {*axes})) for x in walk(scan.scalars))
        if typical(points(axes)) > _MOST_REPEATS * widest:
            raise _Misfit
        return scan

    def _copies(self, loop: Symbol) -> Iterator[Rewriter]:
        """For each point of the loop's unrolled digits, a rewriter to the scan's axes."""
        for point in _points_of(self._digits.unrolled(loop)):
            yield Rewriter({**self._places, loop: substitute(self._places[loop], point)}, self._fold)

    def _fold(self, x: Scalar) -> Scalar:
        if not isinstance(x, Fold) or not all(loop in self._places for loop in x.axes):
            return x
        unrolled = [digit for loop in x.axes for digit in self._digits.unrolled(loop)]
        body = combined(x.function, [Rewriter(point)(x.body) for point in _points_of(unrolled)])
        axes = tuple(axis for loop in x.axes for axis in self._digits.axes(loop))
        return Fold(x.function, axes, body) if axes else body

    def _store(self, store: Store, rewrite: Rewriter) -> Store:
        if store.indices:
            raise _Misfit
        value = unrounded(self._inlined(rewrite(store.value)), store.buffer.dtype)
        return Store(store.buffer, rewrite.index(store.offset), value)

    def _inlined(self, scalar: Scalar) -> Scalar:
        def value(x: Scalar) -> Scalar:
            if isinstance(x, Read) and (x.slot, x.unit) not in self._values:
                raise _Misfit
            return self._values[x.slot, x.unit] if isinstance(x, Read) else x

        choices = unconditional([scalar], chooses_a_load)
        given: dict[Scalar, Scalar] = {x: _without_branch(x) for x in choices if isinstance(x, Choose)}
        if (result := Rewriter(replace=value, given=given)(scalar)).depth > _DEEPEST:
            raise _Misfit
        return result


def where(condition: Dim, inside: Scalar, outside: Scalar) -> Scalar:
    """As `choose`, but it computes both sides and has no branch."""
    return Apply("select", (Apply("le", (number(0, DType.I64), Position(condition))), inside, outside))


def _without_branch(choice: Choose) -> Scalar:
    """A choice between loads, in a form in which they can be made steps ahead."""

    def guarded(guard: Dim, x: Scalar) -> Scalar:
        if isinstance(x, Load) and not _always_fits(x):
            return GuardedLoad(x.buffer, x.offset, (guard,))
        return x

    (condition,) = choice.conditions
    sides = zip((condition, -1 - condition), (choice.inside, choice.outside), strict=True)
    return where(condition, *(Rewriter(replace=partial(guarded, guard))(side) for guard, side in sides))


def _always_fits(load: Load) -> bool:
    return provably_nonnegative(load.offset) and provably_nonnegative(load.buffer.size - 1 - load.offset)


def _points_of(digits: Sequence[Symbol]) -> list[dict[Symbol, Dim]]:
    if typical(points(digits)) > _MOST_COPIES:
        raise _Misfit
    ranges = (range(typical(extent(digit))) for digit in digits)
    return [dict(zip(digits, point, strict=True)) for point in itertools.product(*ranges)]
