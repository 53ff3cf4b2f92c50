"""Writes the loops of a reduction (a `Fold`), with vectors along the kernel's axis or one of its own."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from recurro.engines.cpu.kernel.accesses import Accesses, any_chosen
from recurro.engines.cpu.kernel.costs import VectorCosts, weight
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.llvm.functions import across_lanes, apply
from recurro.engines.cpu.llvm.writer import LlvmValue, Writer
from recurro.ir.dims import Dim, Symbol, provably_nonnegative, symbols_of
from recurro.lower.scalar import Apply, Choose, Fold, Let, Number, Scalar, choose, extent
from recurro.ops.primitives.reductions import identity

#: Gives an expression's value at each of some points. A fold's body may be any expression, folds included.
Evaluate: TypeAlias = Callable[[Scalar, Sequence[Point]], list[LlvmValue]]

#: The last axis is unrolled if it is this short, and the copies of the body have no more than this weight.
_UNROLLED_EXTENT, _UNROLLED_WEIGHT = 9, 256
#: A body this light is bound by the latency of its accumulator, and so gets more of them.
_LIGHT = 8


def hoist_folds(
    evaluate: Evaluate, scalars: Iterable[Scalar], points: Sequence[Point], unbound: Collection[Symbol]
) -> None:
    """Works out now the folds that depend on none of the `unbound` axes, ahead of the loops over those.

    The writer does this by itself for every other expression.
    """
    pending, inner, seen = list(scalars), set(unbound), set()
    while pending:
        if (x := pending.pop()) in seen or isinstance(x, Choose):
            continue
        seen.add(x)
        if isinstance(x, Fold) and inner.isdisjoint(x.symbols):
            evaluate(x, points)
            continue
        inner.update(x.axes if isinstance(x, Fold) else [x.symbol] if isinstance(x, Let) else [])
        pending += x.children


def combine(
    evaluate: Evaluate, function: str, totals: Sequence[LlvmValue], term: Scalar, points: Sequence[Point]
) -> list[LlvmValue]:
    """Each point's total, with `term` added to it or otherwise combined. A product is not rounded first."""
    if function == "add" and isinstance(term, Apply) and term.function == "mul":
        columns = [evaluate(operand, points) for operand in term.operands]
        return [total.code.fma(a, b, total) for a, b, total in zip(*columns, totals, strict=True)]
    return [apply(function, *row) for row in zip(totals, evaluate(term, points), strict=True)]


class FoldWriter:
    """Writes one fold. `evaluate` writes its body."""

    def __init__(self, code: Writer, accesses: Accesses, evaluate: Evaluate, fold: Fold) -> None:
        self._code, self._accesses, self._evaluate, self._fold = code, accesses, evaluate, fold
        self._start = code.constant(identity(fold.function, fold.dtype), fold.dtype)

    def values(self, points: Sequence[Point]) -> list[LlvmValue]:
        """The fold's result at each point."""
        fold = self._fold
        if all(point.varies(fold) for point in points):
            hoist_folds(self._evaluate, [fold.body], points, fold.axes)
            return self._over(
                fold.axes, fold.body, points, [self._code.splat(self._start, p.lanes) for p in points]
            )
        places = [tuple(map(point.indices.get, fold.symbols)) for point in points]
        distinct = dict(zip(places, points, strict=True))
        results = {
            place: self.values([p])[0] if p.varies(fold) else self._single(p) for place, p in distinct.items()
        }
        return [results[place] for place in places]

    def _over(
        self,
        axes: Sequence[Symbol],
        body: Scalar,
        points: Sequence[Point],
        totals: list[LlvmValue],
        vector: Symbol | None = None,
    ) -> list[LlvmValue]:
        """Adds `body` at every value of `axes` to the totals, of which each point has one.

        If vectors run along the last axis, it is the `vector`, and one point has all the totals.
        """
        code = self._code
        needed, body = self._shared_conditions(body, axes, points)
        if needed is False:
            return totals
        if needed is not True:
            with code.when(needed, totals) as results:
                results[:] = self._over(axes, body, points, totals, vector)
            return results
        if not axes:
            return combine(self._evaluate, self._fold.function, totals, body, points)
        axis, *inner = axes
        if axis == vector:
            return self._along(axis, body, points[0], totals)
        count = self._accesses.index(extent(axis), points[0])
        short = isinstance(count, int) and count <= _UNROLLED_EXTENT and not inner
        if isinstance(count, int) and short and count * len(points) * weight([body]) <= _UNROLLED_WEIGHT:
            for n in range(count):
                totals = self._over(inner, body, [point.bind({axis: n}) for point in points], totals)
            return totals
        with code.loop(0, count, 1, totals, provably_nonnegative(axis.high)) as each:
            at_index = [point.bind({axis: each.index}) for point in points]
            each.values = self._over(inner, body, at_index, each.values, vector)
        return each.values

    def _shared_conditions(
        self, body: Scalar, unbound: Sequence[Symbol], points: Sequence[Point]
    ) -> tuple[LlvmValue | bool, Scalar]:
        """Takes out of `body` the tests for padding that one branch can make for many taps.

        A tap that lies in the padding adds nothing. The first result is the condition for not lying there, as
        far as it is the same for all the points and all the `unbound` axes. The second is the body without
        it.
        """
        match body:
            case Choose(_, _, Number(outside)) as padded if outside == self._start.number:
                factor = None
            case Apply("mul", (Choose(_, _, Number(0)) as padded, factor)) if self._fold.function == "add":
                pass
            case _:
                return True, body

        def is_shared(condition: Dim) -> bool:
            symbols = symbols_of(condition)
            places = {tuple(map(point.indices.get, symbols)) for point in points}
            return symbols.isdisjoint(unbound) and len(places) == 1 and not points[0].varying(symbols)

        shared = [condition for condition in padded.conditions if is_shared(condition)]
        rest = choose((c for c in padded.conditions if c not in shared), padded.inside, padded.outside)
        needed = self._accesses.all_nonnegative(shared, points[0])
        return needed, rest if factor is None else Apply("mul", (rest, factor))

    def _single(self, point: Point) -> LlvmValue:
        """Writes a fold with one result, with vectors along an axis of its own if that is cheaper."""
        fold, costs = self._fold, VectorCosts([self._fold], self._code.target)
        point = replace(point.bind({}), axis=None, lanes=1, tail=None, chosen=any_chosen(point))
        hoist_folds(self._evaluate, [fold.body], [point], fold.axes)
        axis, lanes = costs.fold_axis(fold)[0], costs.most
        if axis is None:
            return self._over(fold.axes, fold.body, [point], [self._start])[0]
        size, count = extent(axis), 4 if weight([fold.body]) <= _LIGHT else 2
        if isinstance(size, int):
            lanes = min(lanes, size)
            count = min(count, max(1, size // (2 * lanes)))
        axes = [*(other for other in fold.axes if other != axis), axis]
        totals = self._over(axes, fold.body, [point], [self._code.splat(self._start, lanes)] * count, axis)
        while len(totals) > 1:
            totals = [*totals[2:], apply(fold.function, *totals[:2])]
        return across_lanes(fold.function, totals[0])

    def _along(self, axis: Symbol, body: Scalar, point: Point, totals: list[LlvmValue]) -> list[LlvmValue]:
        """Adds `body` at every value of `axis`, a vector at a time, to some of `totals`."""
        code, lanes, size = self._code, totals[0].lanes, self._accesses.index(extent(axis), point)
        step = lanes * len(totals)

        def add(totals: Sequence[LlvmValue], *vectors: Point) -> list[LlvmValue]:
            return combine(self._evaluate, self._fold.function, totals, body, vectors)

        with code.loop(0, size - step + 1, step, totals) as each:
            each.values = add(
                each.values, *(point.along(axis, each.index + n, lanes) for n in range(0, step, lanes))
            )
        totals = list(each.values)
        if isinstance(size, int):
            # The last vector steps back to stay within the axis, and its first lanes are left out.
            for n, start in enumerate(range(size - size % step, size, lanes)):
                repeated = max(0, start + lanes - size)
                (more,) = add([totals[n]], point.along(axis, start - repeated, lanes))
                totals[n] = code.select(code.first_lanes(repeated, lanes), totals[n], more)
            return totals
        with code.loop(code.maximum(size, 0) & -step, size, lanes, totals[:1]) as each:
            tail = code.first_lanes(size - each.index, lanes)
            (more,) = add(each.values, point.along(axis, each.index, lanes, tail))
            each.values = [code.select(tail, more, each.values[0])]
        return [*each.values, *totals[1:]]
