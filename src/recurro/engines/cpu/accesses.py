"""Writes the indexes, loads and stores of a vector of points, as cheaply as their strides allow."""

from __future__ import annotations

from recurro.engines.cpu.conversions import narrow, stored_as, widen
from recurro.engines.cpu.frame import Frame
from recurro.engines.cpu.indexes import Bindings, address_of, index_of
from recurro.engines.cpu.points import Point
from recurro.engines.cpu.writer import Index, Value
from recurro.ir.dims import Dim, Symbol, stride_of, symbols_of
from recurro.ir.dtype import DType

#: Up to this stride, whole vectors are loaded and shuffled. Beyond it, elements are loaded one by one.
SHUFFLED_STRIDE = 4


class Accesses:
    """`pointer` is always to element 0 of memory that holds `dtype`, and `offset` counts elements."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._code = frame, frame.code

    def index(self, dim: Dim, point: Point) -> Index:
        """Its value in the first lane."""
        return index_of(self._code, dim, self._bindings(point, every_lane=False))

    def indexes(self, dim: Dim, point: Point) -> Index:
        """Its value in every lane: a vector if it varies."""
        return index_of(self._code, dim, self._bindings(point, every_lane=True))

    def address(self, pointer: Value, dtype: DType, offset: Dim, point: Point) -> Value:
        """Of the first lane's element."""
        return address_of(self._code, pointer, dtype, offset, self._bindings(point, every_lane=False))

    def nonnegative(self, dim: Dim, point: Point) -> Value | bool:
        code, stride = self._code, self._stride(dim, point)
        if not isinstance(stride, int) or abs(stride) >= 1 << 24:
            return code.value(self.indexes(dim, point)) >= 0
        first = self.index(dim, point)
        if isinstance(first, int):
            holds = [first + stride * n >= 0 for n in range(point.lanes)]
            return holds[0] if len(set(holds)) == 1 else code.sequence(holds, DType.BOOL)
        if not stride:
            return first >= 0
        near = code.cast(code.maximum(code.minimum(first, 1 << 30), -1 << 30), DType.I32)
        return near >= code.sequence([-stride * n for n in range(point.lanes)], DType.I32)

    def load(self, pointer: Value, dtype: DType, offset: Dim, point: Point, fixed: bool, safe: bool) -> Value:
        """`fixed` is as for `Writer.load`. `safe` says that the offset is in bounds even where not chosen."""
        code, raw, lanes = self._code, stored_as(dtype), point.lanes
        stride, chosen = self._stride(offset, point), None if safe else point.chosen
        if stride == 0:
            mask = None if safe else any_chosen(point)
            return widen(code.load(self.address(pointer, dtype, offset, point), raw, 1, mask, fixed), dtype)
        mask = both(chosen, point.tail)
        if stride is None or (mask is not None and stride != 1):
            return widen(
                code.load(self._addresses(pointer, dtype, offset, point), raw, 1, mask, fixed), dtype
            )
        first = self.address(pointer, dtype, offset, point)
        if stride == 1:
            return widen(code.load(first, raw, lanes, mask, fixed), dtype)
        if isinstance(stride, int) and abs(stride) <= min(SHUFFLED_STRIDE, lanes // 2):
            return widen(self._shuffled(first, raw, stride, lanes, fixed), dtype)
        step = self.index(stride, point)
        singles = [
            code.load(code.at(first, step * n if n else 0, raw), raw, fixed=fixed) for n in range(lanes)
        ]
        return widen(code.vector(singles), dtype)

    def store(self, value: Value, pointer: Value, dtype: DType, offset: Dim, point: Point) -> None:
        code, stride = self._code, self._stride(offset, point)
        if stride == 0:
            code.store(narrow(code.lane(value, 0), dtype), self.address(pointer, dtype, offset, point))
            return
        raw = code.splat(narrow(value, dtype), point.lanes)
        if stride is None or (point.tail is not None and stride != 1):
            code.store(raw, self._addresses(pointer, dtype, offset, point), point.tail)
        elif stride == 1:
            code.store(raw, self.address(pointer, dtype, offset, point), point.tail)
        else:
            first, step = self.address(pointer, dtype, offset, point), self.index(stride, point)
            for n in range(point.lanes):
                code.store(code.lane(raw, n), code.at(first, step * n if n else 0, dtype))

    def _shuffled(self, first: Value, raw: DType, stride: int, lanes: int, fixed: bool) -> Value:
        """Loads the span from the lowest element to the highest, and nothing beyond it."""
        code, wanted = self._code, [stride * n for n in range(lanes)]
        result = None
        for start in range(min(wanted), max(wanted) + 1, lanes):
            start = min(start, max(wanted) + 1 - lanes)
            part = code.load(code.at(first, start, raw), raw, lanes, fixed=fixed)
            picks = [lanes + at - start if 0 <= at - start < lanes else n for n, at in enumerate(wanted)]
            result = code.shuffle(part if result is None else result, part, picks)
        assert result is not None
        return result

    def _addresses(self, pointer: Value, dtype: DType, offset: Dim, point: Point) -> Value:
        return address_of(self._code, pointer, dtype, offset, self._bindings(point, every_lane=True))

    def _stride(self, dim: Dim, point: Point) -> Dim | None:
        """From one lane to the next, or None if it is not regular."""
        varying = point.varying(symbols_of(dim))
        return 0 if not varying else stride_of(dim, varying[0]) if varying == [point.axis] else None

    def _bindings(self, point: Point, every_lane: bool) -> Bindings:
        def value(symbol: Symbol) -> Index:
            if (index := point.indices.get(symbol)) is None:
                return self._frame.size(symbol)
            if every_lane and symbol == point.axis:
                return self._code.sequence(range(point.lanes)) + index
            return index

        return value


def both(a: Value | None, b: Value | None) -> Value | None:
    """The lanes that are in two masks, where None is every lane."""
    return a if b is None else b if a is None else a & b


def any_chosen(point: Point) -> Value | None:
    """Whether some lane of `point` is chosen, or None if that is certain."""
    if point.chosen is None or point.chosen.lanes == 1:
        return point.chosen
    return point.chosen.code.any(point.chosen if point.tail is None else point.chosen & point.tail)
