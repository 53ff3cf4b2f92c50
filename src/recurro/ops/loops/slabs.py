"""Recognises the indices of `y[t]` and `y[:, t]` in the body of a scan, however an exporter spells them."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from recurro.ir.dims import Dim, provably_nonnegative
from recurro.ir.dtype import Array, DType
from recurro.ir.graph import Node, Value
from recurro.ops import primitives as p
from recurro.ops.folding import known_value

#: An index is followed back through so many ops.
_DEEPEST = 24


class Slab(NamedTuple):
    """All of a tensor at one place of an axis, which is `first` and then moves by `stride` in each step."""

    axis: int
    first: Dim
    stride: Dim


class _Affine(NamedTuple):
    """Integers that grow evenly along each axis, and from step to step. An axis of size 1 has stride 0."""

    first: Dim
    strides: tuple[Dim, ...]
    per_step: Dim = 0

    @property
    def is_uniform(self) -> bool:
        return all(n == 0 for n in (*self.strides, self.per_step))


class SlabFinder:
    """`sequences` and `captures` have the outer values that the inputs of a scan's body stand for."""

    def __init__(self, sequences: Mapping[Value, Value], captures: Mapping[Value, Value], steps: Dim) -> None:
        self._sequences, self._captures, self._steps = sequences, captures, steps
        self._found: dict[Value, _Affine | None] = {}

    def slab(self, node: Node) -> Slab | None:
        """What a gather reads or a scatter writes, if that is a slab with its elements in their order."""
        x, start = node.operands[0], node.attributes["axis"]
        indices = node.operands[1 + (node.op == p.Scatter.name) :]
        shape, slabs = indices[0].shape, []
        long = iter([n for n, size in enumerate(shape) if size != 1])
        for axis, index in enumerate(indices, start):
            if (form := self._affine(index, _DEEPEST)) is None:
                return None
            if form.per_step != 0 and all(n == 0 for n in form.strides):
                slabs.append(Slab(axis, form.first, form.per_step))
            elif x.shape[axis] != 1:
                if (along := next(long, None)) is None or shape[along] != x.shape[axis]:
                    return None
                if form != _Affine(0, tuple(int(n == along) for n in range(len(shape)))):
                    return None
            elif form.first != 0 or not form.is_uniform:
                return None
        return slabs[0] if len(slabs) == 1 and next(long, None) is None else None

    def _affine(self, value: Value, depth: int) -> _Affine | None:
        if value not in self._found:
            self._found[value] = (
                self._derived(value, depth - 1) if depth and value.dtype is DType.I64 else None
            )
        return self._found[value]

    def _derived(self, value: Value, depth: int) -> _Affine | None:
        if value in self._captures:
            return self._affine(self._captures[value], depth)
        if value in self._sequences:
            whole = self._affine(self._sequences[value], depth)
            return whole and _Affine(whole.first, whole.strides[1:], whole.strides[0])
        if (known := known_value(value)) is not None:
            return _of_array(known)
        if (node := value.producer) is None:
            return None
        match op := p.primitive_of(node):
            case p.Iota(size):
                return _Affine(0, (int(size != 1),))
            case p.Slice() if (part := _whole_part(op, node.operands[0])) is not None:
                return self._affine(part, depth)
            case p.Pointwise("select"):
                test, _, index = node.operands
                return self._affine(index, depth) if self._is_never_below(test, depth) else None
            case p.Pointwise("add" | "mul"):
                a, b = (self._affine(x, depth) for x in node.operands)
                return a and b and (_sum if op.function == "add" else _product)(a, b)
            case p.Broadcast():
                return self._affine(node.operands[0], depth)
            case p.Reshape(shape) if form := self._affine(x := node.operands[0], depth):
                if [n for n in shape if n != 1] == [n for n in x.shape if n != 1]:
                    strides = (stride for stride, n in zip(form.strides, x.shape, strict=True) if n != 1)
                    return form._replace(strides=tuple(0 if n == 1 else next(strides) for n in shape))
            case p.Bounded(low, high) if form := self._affine(node.operands[0], depth):
                if self._is_at_least(form, value.shape, low):
                    negated = _product(form, _Affine(-1, (0,) * len(value.shape)))
                    return form if negated and self._is_at_least(negated, value.shape, -high) else None
        return None

    def _is_never_below(self, test: Value, depth: int) -> bool:
        """Whether it is a comparison that is always false, as that of an index with 0 may be."""
        node = test.producer
        if node is None or p.primitive_of(node) != p.Pointwise("lt"):
            return False
        form, limit = (self._affine(x, depth) for x in node.operands)
        return bool(form and limit and limit.is_uniform and self._is_at_least(form, test.shape, limit.first))

    def _is_at_least(self, form: _Affine, shape: Sequence[Dim], limit: Dim) -> bool:
        least = form.first
        for stride, size in zip((form.per_step, *form.strides), (self._steps, *shape), strict=True):
            if not isinstance(stride, int):
                return False
            least += min(stride, 0) * (size - 1)
        return provably_nonnegative(least - limit)


def _of_array(array: Array) -> _Affine | None:
    if array.size == 0:
        return None
    first = array.item(0)
    strides = [0 if n == 1 else array.take([1], axis).item(0) - first for axis, n in enumerate(array.shape)]
    is_even = all(np.all(np.diff(array, axis=axis) == stride) for axis, stride in enumerate(strides))
    return _Affine(first, tuple(strides)) if is_even else None


def _whole_part(op: p.Slice, x: Value) -> Value | None:
    """The part of a concatenation that a slice of it is."""
    node = x.producer
    if node is None or node.op != p.Concat.name or set(op.steps) != {1}:
        return None
    axis, parts = node.attributes["axis"], node.operands
    starts = accumulate((part.shape[axis] for part in parts), initial=0)
    return next(
        (y for y, n in zip(parts, starts, strict=False) if (n, y.shape) == (op.starts[axis], op.shape)), None
    )


def _sum(a: _Affine, b: _Affine) -> _Affine | None:
    strides = tuple(m + n for m, n in zip(a.strides, b.strides, strict=True))
    return _Affine(a.first + b.first, strides, a.per_step + b.per_step)


def _product(a: _Affine, b: _Affine) -> _Affine | None:
    if not (a.is_uniform or b.is_uniform):
        return None
    form, factor = (a, b.first) if b.is_uniform else (b, a.first)
    return _Affine(form.first * factor, tuple(n * factor for n in form.strides), form.per_step * factor)
