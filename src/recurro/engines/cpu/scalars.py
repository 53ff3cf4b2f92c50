"""Writes `Scalar` expressions for vectors of points.

    scalars = ScalarEmitter(frame)
    points = [row.along(unit, start + n * lanes, lanes) for n in range(vectors)]
    for point, total in zip(points, totals):
        point.known[the_sum] = total
    scalars.store(kernel.stores, points)

The points of one call advance together, an operation at a time, which hides latency. They must have the same
vector axis. A value that is the same in every lane comes back as a scalar: `code.splat` spreads it.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from recurro.engines.cpu.accesses import Accesses, any_chosen, both
from recurro.engines.cpu.conversions import convert
from recurro.engines.cpu.costs import fold_axis, outside_folds
from recurro.engines.cpu.frame import Frame
from recurro.engines.cpu.functions import across_lanes, apply
from recurro.engines.cpu.points import Point
from recurro.engines.cpu.writer import Value
from recurro.ir.dims import Symbol, provably_nonnegative
from recurro.ir.dtype import DType
from recurro.lower.kernels import Store, Write
from recurro.lower.scalar import (
    Apply,
    Buffer,
    Check,
    Choose,
    Convert,
    Fold,
    Let,
    Load,
    Number,
    Position,
    Read,
    Scalar,
    extent,
)
from recurro.ops.primitives.reductions import identity

#: A fold along its own axis keeps up to this many vectors of partial results, to hide the adder's latency.
_ACCUMULATORS = 4
#: A fold's axis is unrolled if that makes no more than this many copies of its body.
_UNROLLED_COPIES = 4


class ScalarEmitter:
    """`changing` lists the buffers that the kernel both stores to and loads. With `fused`, a product that is
    added to something is not rounded first; in a fold it never is."""

    def __init__(self, frame: Frame, changing: Collection[Buffer] = (), fused: bool = False) -> None:
        self.accesses = Accesses(frame)
        self._frame, self._code, self._changing, self._fused = frame, frame.code, changing, fused

    def value(self, scalar: Scalar, point: Point) -> Value:
        return self.values(scalar, [point])[0]

    def values(self, scalar: Scalar, points: Sequence[Point]) -> list[Value]:
        """Its value at each point, which the point then knows."""
        if missing := [p for p in points if (v := p.known.get(scalar)) is None or not v.scope.open]:
            for point, value in zip(missing, self._evaluate(scalar, missing), strict=True):
                point.known[scalar] = value
        return [point.known[scalar] for point in points]

    def store(self, stores: Iterable[Store | Write], points: Sequence[Point]) -> None:
        """Works out every value, and then stores them all."""
        ready = []
        for store in stores:
            places = points
            for symbol, index in store.indices if isinstance(store, Store) else ():
                places = self._let(symbol, index, places)
            ready.append((store, places, self.values(store.value, places)))
        for store, places, values in ready:
            for point, value in zip(places, values, strict=True):
                if isinstance(store, Store):
                    pointer = self._frame.pointer(store.buffer)
                    self.accesses.store(value, pointer, store.buffer.dtype, store.offset, point)
                else:
                    rounded = convert(value, store.slot.dtype)
                    self.accesses.store(rounded, point.slots[store.slot], rounded.dtype, store.unit, point)

    def hoist(self, scalars: Iterable[Scalar], points: Sequence[Point], unbound: Collection[Symbol]) -> None:
        """Works out now the folds that depend on none of the `unbound` axes, ahead of the loops over those.

        The writer does this by itself for everything else.
        """
        pending, inner, seen = list(scalars), set(unbound), set()
        while pending:
            if (x := pending.pop()) in seen or isinstance(x, Choose):
                continue
            seen.add(x)
            if isinstance(x, Fold) and inner.isdisjoint(x.symbols):
                self.values(x, points)
                continue
            inner.update(x.axes if isinstance(x, Fold) else [x.symbol] if isinstance(x, Let) else [])
            pending += x.children

    def _evaluate(self, scalar: Scalar, points: Sequence[Point]) -> list[Value]:
        code, accesses = self._code, self.accesses
        match scalar:
            case Apply(function, operands):
                return self._apply(function, operands, points)
            case Load(buffer, offset):
                pointer, fixed = self._frame.pointer(buffer), buffer not in self._changing
                safe = all(p.chosen is None for p in points) or (
                    provably_nonnegative(offset) and provably_nonnegative(buffer.size - 1 - offset)
                )
                return [accesses.load(pointer, buffer.dtype, offset, p, fixed, safe) for p in points]
            case Read(slot, unit):
                return [accesses.load(p.slots[slot], scalar.dtype, unit, p, False, False) for p in points]
            case Number(number):
                return [code.constant(number, scalar.dtype)] * len(points)
            case Position(index):
                return [code.value(accesses.indexes(index, point)) for point in points]
            case Convert(operand, dtype):
                return [convert(value, dtype) for value in self.values(operand, points)]
            case Choose():
                return self._choose(scalar, points)
            case Let(symbol, index, body):
                return self.values(body, self._let(symbol, index, points))
            case Check(operand):
                return [
                    self._check(scalar, *pair)
                    for pair in zip(self.values(operand, points), points, strict=True)
                ]
            case Fold():
                return self._fold(scalar, points)
        raise AssertionError(f"the value of a {type(scalar).__name__} must be given")

    def _apply(self, function: str, operands: tuple[Scalar, ...], points: Sequence[Point]) -> list[Value]:
        if self._fused and function == "add":
            for addend, other in (operands, operands[::-1]):
                if isinstance(other, Apply) and other.function == "mul":
                    return self._combine("add", self.values(addend, points), other, points)
        columns = [self.values(operand, points) for operand in operands]
        if len(points) == 1:
            return [apply(function, *(column[0] for column in columns))]
        with self._code.interleaved():
            return [apply(function, *row) for row in zip(*columns, strict=True)]

    def _combine(
        self, function: str, totals: Sequence[Value], term: Scalar, points: Sequence[Point]
    ) -> list[Value]:
        if function == "add" and isinstance(term, Apply) and term.function == "mul":
            factors = [self.values(operand, points) for operand in term.operands]
            return [self._code.fma(*row) for row in zip(*factors, totals, strict=True)]
        return [apply(function, *row) for row in zip(totals, self.values(term, points), strict=True)]

    def _let(self, symbol: Symbol, index: Scalar, points: Sequence[Point]) -> list[Point]:
        # Where a point is not chosen its index may be anything, and loads rely on the symbol's bounds.
        return [
            point.bind(
                {symbol: x if point.chosen is None else self._code.select(point.chosen, x, symbol.low)}
            )
            for point, x in zip(points, self.values(index, points), strict=True)
        ]

    def _check(self, check: Check, x: Value, point: Point) -> Value:
        code = self._code
        low, high = (code.value(self.accesses.indexes(end, point)) for end in (check.low, check.high))
        wrong = (x < low) | (x > high)
        live = both(point.chosen, point.tail) if wrong.lanes > 1 else any_chosen(point)
        wrong = wrong if live is None else wrong & live
        with code.when(code.any(wrong)):
            first = across_lanes("min", code.select(wrong, code.sequence(range(wrong.lanes)), wrong.lanes))
            self._frame.fail(check.what, *(code.lane(number, first) for number in (x, low, high)))
        return code.maximum(code.minimum(x, high), low)

    def _choose(self, choice: Choose, points: Sequence[Point]) -> list[Value]:
        code, masks = self._code, [self._holds(choice, point) for point in points]
        first = masks[0]
        # A branch skips the other side's work, but masks need no branch and let loads be scheduled freely.
        if isinstance(first, Value) and first.lanes == 1 and all(mask is first for mask in masks):
            lanes = [point.lanes if self._varies(choice, point) else 1 for point in points]

            def side(scalar: Scalar) -> list[Value]:
                return list(map(code.splat, self.values(scalar, [point.bind({}) for point in points]), lanes))

            return code.either(first, lambda: side(choice.inside), lambda: side(choice.outside))

        def masked(scalar: Scalar, wanted: bool) -> dict[int, Value]:
            places = {
                n: point
                if isinstance(mask, bool)
                else replace(point.bind({}), chosen=both(point.chosen, mask if wanted else ~mask))
                for n, (point, mask) in enumerate(zip(points, masks, strict=True))
                if mask is not (not wanted)
            }
            return dict(zip(places, self.values(scalar, list(places.values())), strict=True))

        inside, outside = masked(choice.inside, True), masked(choice.outside, False)
        return [
            code.select(mask, inside[n], outside[n])
            if isinstance(mask, Value)
            else (inside if mask else outside)[n]
            for n, mask in enumerate(masks)
        ]

    def _holds(self, choice: Choose, point: Point) -> Value | bool:
        result: Value | bool = True
        for condition in choice.conditions:
            if (holds := self.accesses.nonnegative(condition, point)) is False:
                return False
            if holds is not True:
                result = result & holds if isinstance(result, Value) else holds
        return result

    def _varies(self, scalar: Scalar, point: Point) -> bool:
        """Its symbols do not tell if it holds a value that the caller gave."""
        given = (point.known.get(x) for x in outside_folds([scalar]))
        return bool(point.varying(scalar.symbols)) or any(x is not None and x.lanes > 1 for x in given)

    def _fold(self, fold: Fold, points: Sequence[Point]) -> list[Value]:
        start = self._code.constant(identity(fold.function, fold.dtype), fold.dtype)
        if all(point.lanes > 1 and self._varies(fold, point) for point in points):
            self.hoist([fold.body], points, fold.axes)
            return self._over(fold, fold.axes, points, [self._code.splat(start, p.lanes) for p in points])
        places = [
            tuple(map(point.indices.get, fold.symbols)) + tuple(point.slots.values()) for point in points
        ]
        results = {
            place: self._fold_alone(fold, point, start)
            for place, point in dict(zip(places, points, strict=True)).items()
        }
        return [results[place] for place in places]

    def _over(
        self, fold: Fold, axes: Sequence[Symbol], points: Sequence[Point], totals: list[Value]
    ) -> list[Value]:
        """Adds the body at every value of `axes` to each point's total."""
        if not axes:
            return self._combine(fold.function, totals, fold.body, points)
        axis, *inner = axes
        count = self.accesses.index(extent(axis), points[0])
        if isinstance(count, int) and not inner and count * len(points) <= _UNROLLED_COPIES:
            for n in range(count):
                totals = self._over(fold, inner, [point.bind({axis: n}) for point in points], totals)
            return totals
        with self._code.loop(0, count, 1, totals, provably_nonnegative(axis.high)) as each:
            each.values = self._over(
                fold, inner, [point.bind({axis: each.index}) for point in points], each.values
            )
        return each.values

    def _fold_alone(self, fold: Fold, point: Point, start: Value) -> Value:
        """A fold with one result, which runs vectors along an axis of its own if that is cheaper."""
        if self._varies(fold, point):
            return self._over(fold, fold.axes, [point], [self._code.splat(start, point.lanes)])[0]
        code, lanes = (
            self._code,
            self._frame.target.lanes(DType.F64 if fold.dtype.itemsize == 8 else DType.F32),
        )
        point = replace(point.bind({}), axis=None, lanes=1, tail=None, chosen=any_chosen(point))
        self.hoist([fold.body], [point], fold.axes)
        axis, _ = fold_axis(fold, lanes)
        if axis is None:
            return self._over(fold, fold.axes, [point], [start])[0]
        size = extent(axis)
        lanes = min(lanes, size) if isinstance(size, int) else lanes
        count = (
            _accumulators(size // lanes, fold.body) if isinstance(size, int) else _accumulators(0, fold.body)
        )

        def around(outer: Sequence[Symbol], point: Point, totals: list[Value]) -> list[Value]:
            if not outer:
                return self._along(fold, axis, point, totals)
            passes = self.accesses.index(extent(outer[0]), point)
            with code.loop(0, passes, 1, totals, provably_nonnegative(outer[0].high)) as each:
                each.values = around(outer[1:], point.bind({outer[0]: each.index}), each.values)
            return each.values

        totals = around(
            [other for other in fold.axes if other != axis], point, [code.splat(start, lanes)] * count
        )
        while len(totals) > 1:
            totals = [*totals[2:], apply(fold.function, *totals[:2])]
        return across_lanes(fold.function, totals[0])

    def _along(self, fold: Fold, axis: Symbol, point: Point, totals: list[Value]) -> list[Value]:
        """Adds the body at every value of `axis`, a vector at a time, to some of `totals`."""
        code, lanes, size = self._code, totals[0].lanes, self.accesses.index(extent(axis), point)
        step = lanes * len(totals)
        with code.loop(0, size - step + 1, step, totals) as each:
            vectors = [point.along(axis, each.index + n * lanes, lanes) for n in range(len(totals))]
            each.values = self._combine(fold.function, each.values, fold.body, vectors)
        totals = each.values
        if isinstance(size, int):
            # The last vector steps back to stay within the axis, and its first lanes are left out.
            for n, start in enumerate(range(size - size % step, size, lanes)):
                repeated = max(0, start + lanes - size)
                vector = point.along(axis, start - repeated, lanes)
                (more,) = self._combine(fold.function, [totals[n]], fold.body, [vector])
                totals[n] = code.select(code.first_lanes(repeated, lanes), totals[n], more)
            return totals
        with code.loop(size & -step, size, lanes, totals[:1]) as each:
            tail = code.first_lanes(size - each.index, lanes)
            (more,) = self._combine(
                fold.function, each.values, fold.body, [point.along(axis, each.index, lanes, tail)]
            )
            each.values = [code.select(tail, more, each.values[0])]
        return [*each.values, *totals[1:]]


def _accumulators(vectors: int, body: Scalar) -> int:
    """A power of two. `vectors` is how many whole ones the axis has, or 0 if that is not known."""
    count = _ACCUMULATORS if sum(1 for _ in outside_folds([body])) <= 6 else _ACCUMULATORS // 2
    while count > 1 and 0 < vectors < 2 * count:
        count //= 2
    return count
