"""Writes the indexes, loads and stores of a vector of points, as cheaply as their strides allow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from recurro.engines.cpu.kernel.frame import Frame
from recurro.engines.cpu.kernel.points import Point
from recurro.engines.cpu.llvm.conversions import narrow, stored_as, widen
from recurro.engines.cpu.llvm.indexes import Bindings, address_of, index_of
from recurro.engines.cpu.llvm.shuffles import interleave
from recurro.engines.cpu.llvm.writer import Index, LlvmValue
from recurro.ir.dims import Dim, Symbol, stride_of, symbols_of
from recurro.ir.dtype import DType
from recurro.lower.kernels import Store
from recurro.lower.scalar import Buffer

#: Up to this stride, whole vectors are loaded and shuffled. Beyond it, elements are loaded one by one.
SHUFFLED_STRIDE = 4


class Accesses:
    """Writes the indexes, loads and stores of one kernel's frame, at a point or a vector of points."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._code = frame, frame.code

    def index(self, dim: Dim, point: Point) -> Index:
        """The value of `dim` in the point's first lane."""
        return index_of(self._code, dim, self._bindings(point, every_lane=False))

    def indexes(self, dim: Dim, point: Point) -> Index:
        """The value of `dim` in every lane of the point, which is a vector if it varies."""
        return index_of(self._code, dim, self._bindings(point, every_lane=True))

    def address(self, pointer: LlvmValue, dtype: DType, offset: Dim, point: Point) -> LlvmValue:
        """The address of the first lane's element. `offset` counts elements."""
        return address_of(self._code, pointer, dtype, offset, self._bindings(point, every_lane=False))

    def all_nonnegative(self, dims: Iterable[Dim], point: Point) -> LlvmValue | bool:
        result: LlvmValue | bool = True
        for dim in dims:
            if (holds := self._nonnegative(dim, point)) is False:
                return False
            if holds is not True:
                result = result & holds if isinstance(result, LlvmValue) else holds
        return result

    def load(self, buffer: Buffer, offset: Dim, point: Point, mask: LlvmValue | None) -> LlvmValue:
        """Loads the elements at `offset`. Lanes outside `mask` are zero, and touch no memory.

        The mask is a scalar, or has the point's lanes.
        """
        return widen(self._load_raw(buffer, offset, point, mask), buffer.dtype)

    def store(self, values: Sequence[LlvmValue], buffer: Buffer, offset: Dim, point: Point) -> None:
        """Stores one value, or the values of one of the groups that `interleavings` finds."""
        code, dtype, pointer = self._code, buffer.dtype, self._frame.pointer(buffer)
        stride = self._stride(offset, point)
        if stride == 0:
            code.store(narrow(code.lane(values[0], 0), dtype), self.address(pointer, dtype, offset, point))
            return
        raw, *others = (code.splat(narrow(value, dtype), point.lanes) for value in values)
        if stride is None or (point.tail is not None and stride != 1):
            code.store(raw, self._addresses(pointer, dtype, offset, point), point.tail)
            return
        first = self.address(pointer, dtype, offset, point)
        if others or stride == 1:
            code.store(interleave([raw, *others]) if others else raw, first, point.tail)
        else:
            for n, each in enumerate(self._steps(first, dtype, stride, point)):
                code.store(code.lane(raw, n), each)

    def _load_raw(self, buffer: Buffer, offset: Dim, point: Point, mask: LlvmValue | None) -> LlvmValue:
        code, dtype, lanes = self._code, buffer.dtype, point.lanes
        pointer, raw = self._frame.pointer(buffer), stored_as(dtype)
        fixed = buffer not in self._frame.changing
        stride = self._stride(offset, point)
        if stride == 0:
            live = None if mask is None else _any_within(mask, point.tail)
            single = code.load(self.address(pointer, dtype, offset, point), raw, 1, live, fixed)
            return single if mask is None or mask.lanes == 1 else code.select(mask, single, 0)
        mask = both(mask, point.tail)
        if stride is None or (mask is not None and stride != 1):
            return code.load(self._addresses(pointer, dtype, offset, point), raw, 1, mask, fixed)
        first = self.address(pointer, dtype, offset, point)
        if stride == 1:
            return code.load(first, raw, lanes, mask, fixed)
        if isinstance(stride, int) and abs(stride) <= min(SHUFFLED_STRIDE, lanes // 2):
            return self._shuffled(first, raw, stride, lanes, fixed)
        return code.vector([code.load(x, raw, fixed=fixed) for x in self._steps(first, dtype, stride, point)])

    def _nonnegative(self, dim: Dim, point: Point) -> LlvmValue | bool:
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

    def _steps(self, first: LlvmValue, dtype: DType, stride: Dim, point: Point) -> list[LlvmValue]:
        step = self.index(stride, point)
        return [first, *(self._code.at(first, step * n, dtype) for n in range(1, point.lanes))]

    def _shuffled(self, first: LlvmValue, raw: DType, stride: int, lanes: int, fixed: bool) -> LlvmValue:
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

    def _addresses(self, pointer: LlvmValue, dtype: DType, offset: Dim, point: Point) -> LlvmValue:
        return address_of(self._code, pointer, dtype, offset, self._bindings(point, every_lane=True))

    def _stride(self, dim: Dim, point: Point) -> Dim | None:
        """How much `dim` grows from one lane to the next, or None if that is not regular."""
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


def both(a: LlvmValue | None, b: LlvmValue | None) -> LlvmValue | None:
    """The lanes that are in two masks, where None is every lane."""
    return a if b is None else b if a is None else a & b


def any_chosen(point: Point) -> LlvmValue | None:
    """Whether some lane of `point` is chosen, or None if that is certain."""
    return None if point.chosen is None else _any_within(point.chosen, point.tail)


def interleavings(stores: Sequence[Store], axis: Symbol | None) -> list[list[Store]]:
    """Sorts stores into groups whose elements take turns along `axis`, and so together leave no gaps."""
    if axis is None or len(stores) == 1:
        return [[store] for store in stores]
    places = {(store.buffer, store.offset): store for store in stores if not store.indices}
    groups, taken = [], set[int]()
    for store in places.values():
        stride = stride_of(store.offset, axis)
        if isinstance(stride, int) and 1 < stride <= SHUFFLED_STRIDE:
            keys = [(store.buffer, store.offset + n) for n in range(stride)]
            if all(key in places and id(places[key]) not in taken for key in keys):
                groups.append([places[key] for key in keys])
                taken.update(map(id, groups[-1]))
    return [*groups, *([store] for store in stores if id(store) not in taken)]


def _any_within(mask: LlvmValue, tail: LlvmValue | None) -> LlvmValue:
    return mask if mask.lanes == 1 else mask.code.any(mask if tail is None else mask & tail)
