"""Writes `Scalar` expressions for vectors of points.

    scalars = ScalarEmitter(frame)
    points = [row.along(unit, start + n * lanes, lanes) for n in range(vectors)]
    for point, total in zip(points, totals):
        point.known[the_sum] = total
    scalars.store(kernel.stores, points)

The points of one call advance together, an operation at a time, which hides latency. They must have the same
vector axis. A value that is the same in every lane comes back as a scalar: `code.splat` spreads it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from recurro.engines.cpu.kernel.accesses import Accesses, any_chosen, both, interleavings
from recurro.engines.cpu.kernel.folds import FoldWriter, combine
from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point, lanes_from
from recurro.engines.cpu.llvm.conversions import convert, quantized
from recurro.engines.cpu.llvm.functions import across_lanes, apply
from recurro.engines.cpu.llvm.writer import LlvmValue
from recurro.ir.dims import Symbol, provably_nonnegative
from recurro.lower.kernels import Store
from recurro.lower.quantizing import quantizing
from recurro.lower.scalar import Apply, Check, Choose, Convert, Fold, Let, Load, Number, Position, Scalar


class Skip(NamedTuple):
    """A skip says that the first `lanes` of each vector are not stored `when` a condition holds."""

    when: LlvmValue
    lanes: int


class ScalarEmitter:
    """Writes the values and the stores of expressions into a kernel's frame.

    With `fused`, a product that is added to something is not rounded first. In a fold it never is.
    """

    def __init__(self, frame: Frame, fused: bool = False) -> None:
        self.accesses = Accesses(frame)
        self._frame, self._code, self._fused = frame, frame.code, fused

    def values(self, scalar: Scalar, points: Sequence[Point]) -> list[LlvmValue]:
        """The value of `scalar` at each point. The point remembers it."""
        if missing := [p for p in points if (v := p.known.get(scalar)) is None or not v.scope.open]:
            for point, value in zip(missing, self._evaluate(scalar, missing), strict=True):
                point.known[scalar] = value
        return [point.known[scalar] for point in points]

    def store(self, stores: Sequence[Store], points: Sequence[Point], skip: Skip | None = None) -> None:
        """Works out every value, and then stores them all."""
        whole = all(point.tail is None for point in points)
        ready = []
        for group in interleavings(stores, points[0].axis if whole else None):
            places = points
            for symbol, index in group[0].indices:
                places = self._let(symbol, index, places)
            columns = [self.values(store.value, places) for store in group]
            ready += [(group, point, values) for point, *values in zip(places, *columns, strict=True)]

        def all_lanes() -> None:
            for group, point, values in ready:
                self.accesses.store(values, group[0].buffer, group[0].offset, point)

        def later_lanes(first: int) -> None:
            for group, point, values in ready:
                for store, x in zip(group, values, strict=True):
                    self.accesses.store(
                        [lanes_from(x, first)], store.buffer, store.offset, point.from_lane(first)
                    )

        if skip is None:
            all_lanes()
        else:
            self._code.either(skip.when, lambda: later_lanes(skip.lanes), all_lanes)

    def _evaluate(self, scalar: Scalar, points: Sequence[Point]) -> list[LlvmValue]:
        code, accesses = self._code, self.accesses
        match scalar:
            case Apply(function, operands):
                return self._apply(function, operands, points)
            case Load(buffer, offset):
                chosen = any(point.chosen is not None for point in points)
                safe = (
                    chosen and provably_nonnegative(offset) and provably_nonnegative(buffer.size - 1 - offset)
                )
                if safe:
                    self._frame.anchored.add(buffer)
                return [accesses.load(buffer, offset, p, None if safe else p.chosen) for p in points]
            case Number(number):
                return [code.constant(number, scalar.dtype)] * len(points)
            case Position(index):
                return [code.value(accesses.indexes(index, point)) for point in points]
            case Convert(_, dtype) if code.target.fuses_multiply_adds and (found := quantizing(scalar)):
                return [quantized(value, dtype, *found[1:]) for value in self.values(found.operand, points)]
            case Convert(operand, dtype):
                return [convert(value, dtype) for value in self.values(operand, points)]
            case Choose():
                return self._choose(scalar, points)
            case Let(symbol, index, body):
                return self.values(body, self._let(symbol, index, points))
            case Check(operand):
                return [
                    self._check(scalar, x, p)
                    for x, p in zip(self.values(operand, points), points, strict=True)
                ]
            case Fold():
                return FoldWriter(code, accesses, self.values, scalar).values(points)
        raise AssertionError(f"the value of a {type(scalar).__name__} must be given")

    def _apply(self, function: str, operands: tuple[Scalar, ...], points: Sequence[Point]) -> list[LlvmValue]:
        if self._fused and function == "add":
            for addend, other in (operands, operands[::-1]):
                if isinstance(other, Apply) and other.function == "mul":
                    return combine(self.values, "add", self.values(addend, points), other, points)
        columns = [self.values(operand, points) for operand in operands]
        if len(points) == 1:
            return [apply(function, *(column[0] for column in columns))]
        with self._code.interleaved():
            return [apply(function, *row) for row in zip(*columns, strict=True)]

    def _let(self, symbol: Symbol, index: Scalar, points: Sequence[Point]) -> list[Point]:
        # Where a point is not chosen its index may be anything, and loads rely on the symbol's bounds.
        return [
            point.bind(
                {symbol: x if point.chosen is None else self._code.select(point.chosen, x, symbol.low)}
            )
            for point, x in zip(points, self.values(index, points), strict=True)
        ]

    def _check(self, check: Check, x: LlvmValue, point: Point) -> LlvmValue:
        code = self._code
        low, high = (code.value(self.accesses.indexes(end, point)) for end in (check.low, check.high))
        wrong = (x < low) | (x > high)
        live = both(point.chosen, point.tail) if wrong.lanes > 1 else any_chosen(point)
        wrong = wrong if live is None else wrong & live
        with code.when(code.any(wrong)):
            first = across_lanes("min", code.select(wrong, code.sequence(range(wrong.lanes)), wrong.lanes))
            self._frame.fail(check.what, *(code.lane(number, first) for number in (x, low, high)))
        return code.maximum(code.minimum(x, high), low)

    def _choose(self, choice: Choose, points: Sequence[Point]) -> list[LlvmValue]:
        code = self._code
        masks = [self.accesses.all_nonnegative(choice.conditions, point) for point in points]
        match choice:
            case Choose(_, Load(buffer, offset), Number(0 as zero)) if math.copysign(1, zero) > 0:
                return [
                    self.accesses.load(buffer, offset, point, both(point.chosen, mask))
                    if isinstance(mask, LlvmValue)
                    else self.values(choice.inside if mask else choice.outside, [point])[0]
                    for point, mask in zip(points, masks, strict=True)
                ]
        if (
            isinstance(masks[0], LlvmValue)
            and masks[0].lanes == 1
            and all(mask is masks[0] for mask in masks)
        ):
            return code.either(
                masks[0],
                lambda: self._branch(choice, choice.inside, points),
                lambda: self._branch(choice, choice.outside, points),
            )
        inside = self._masked(choice.inside, points, masks)
        outside = self._masked(
            choice.outside, points, [~m if isinstance(m, LlvmValue) else not m for m in masks]
        )
        return [
            code.select(mask, inside[n], outside[n])
            if isinstance(mask, LlvmValue)
            else (inside if mask else outside)[n]
            for n, mask in enumerate(masks)
        ]

    def _branch(self, choice: Choose, side: Scalar, points: Sequence[Point]) -> list[LlvmValue]:
        values = self.values(side, [point.bind({}) for point in points])
        return [
            self._code.splat(x, p.lanes) if p.varies(choice) else x
            for x, p in zip(values, points, strict=True)
        ]

    def _masked(
        self, side: Scalar, points: Sequence[Point], masks: Sequence[LlvmValue | bool]
    ) -> dict[int, LlvmValue]:
        """The value of `side` at each point whose mask is not known to be empty, by the point's number."""
        places = {
            n: replace(point.bind({}), chosen=both(point.chosen, mask))
            if isinstance(mask, LlvmValue)
            else point
            for n, (point, mask) in enumerate(zip(points, masks, strict=True))
            if mask is not False
        }
        return dict(zip(places, self.values(side, list(places.values())), strict=True))
