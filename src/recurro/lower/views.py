"""A tensor as a rule for its elements. Nothing is computed until a kernel asks for one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul

import numpy as np

from recurro.ir.dims import MAX_SIZE, Dim, Shape, product, total
from recurro.ir.dtype import Array, DType
from recurro.lower.offsets import Index, ravel, reindex
from recurro.lower.scalar import Buffer, Convert, Load, Number, Position, Scalar, choose
from recurro.ops import primitives as p
from recurro.ops.primitives.pointwise import widened
from recurro.ops.primitives.sources import without_repeats

#: A reshape that joins axes divides the index, and each division inside another doubles its expression.
_DEPTH_OF_A_DIVISION = 8


@dataclass(frozen=True, eq=False)
class View:
    """`at` gives an element. If it `computes`, asking twice does arithmetic twice.

    `depth` counts the views that it is built on, and `sources` are the nodes whose work is still in it.
    """

    dtype: DType
    shape: Shape
    at: Callable[[Index], Scalar]
    computes: bool = False
    depth: int = 0
    sources: frozenset[int] = frozenset()
    #: If it is a stored concatenation of one entry and the others, a view that reads those where they lie.
    unjoined: View | None = None

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def moved(self, shape: Sequence[Dim], origin: Callable[[Index], Sequence[Dim]]) -> View:
        """The view whose element i is this one's element origin(i)."""
        return derived(self.dtype, shape, lambda i: self.at(tuple(origin(i))), [self], computes=False)


@dataclass(frozen=True)
class Region:
    """Where the elements of a tensor lie."""

    buffer: Buffer
    shape: Shape
    offset: Callable[[Index], Dim]

    @staticmethod
    def dense(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> Region:
        """`order` lists the axes from the coarsest stride to the finest. Those left out have stride 0."""
        axes = range(len(shape)) if order is None else order
        return Region(buffer, shape, lambda i: ravel([i[n] for n in axes], [shape[n] for n in axes]))

    @staticmethod
    def strided(buffer: Buffer, shape: Shape, strides: Shape | None) -> Region:
        if strides is None:
            return Region.dense(buffer, shape)
        return Region(buffer, shape, lambda i: total(n * by for n, by in zip(i, strides, strict=True)))

    @staticmethod
    def scratch(dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> Region:
        sizes = [1, *(shape if order is None else (shape[n] for n in order))]
        width = next((size for size in reversed(sizes) if size != 1), 1)
        return Region.dense(Buffer(dtype, product(sizes), width=width), shape, order)

    @property
    def view(self) -> View:
        return View(self.buffer.dtype, self.shape, lambda i: Load(self.buffer, self.offset(i)))

    def part(self, starts: Sequence[Dim], shape: Shape) -> Region:
        return Region(
            self.buffer, shape, lambda i: self.offset(tuple(map(total, zip(i, starts, strict=True))))
        )


def derived(
    dtype: DType,
    shape: Sequence[Dim],
    at: Callable[[Index], Scalar],
    operands: Sequence[View],
    *,
    computes: bool = True,
) -> View:
    computes = computes or any(x.computes for x in operands)
    depth = 1 + max(x.depth for x in operands)
    return View(dtype, tuple(shape), at, computes, depth, frozenset().union(*(x.sources for x in operands)))


def number(value: float, dtype: DType) -> Number:
    """`value` as `dtype` holds it."""
    with np.errstate(over="ignore"):
        return Number(widened(np.asarray(value).astype(dtype.numpy)).item(), dtype.computed_as)


def converted(scalar: Scalar, dtype: DType) -> Scalar:
    """`scalar` in `dtype`, which it may be in already."""
    return scalar if scalar.dtype is dtype else Convert(scalar, dtype)


def filled(shape: Shape, value: float, dtype: DType) -> View:
    element = number(value, dtype)
    return View(dtype, shape, lambda _: element)


def constant(array: Array) -> View:
    dtype, stored = DType.of(array.dtype), without_repeats(array)
    if stored.size == 1:
        return filled(array.shape, widened(stored).item(), dtype)
    if dtype is DType.I64 and (progression := _progression(stored)) is not None:
        return View(dtype, array.shape, lambda i: Position(progression(i)))
    order = sorted((n for n in range(array.ndim) if stored.shape[n] > 1), key=lambda n: -array.strides[n])
    data = np.moveaxis(stored, order, range(len(order))).ravel()
    return Region.dense(Buffer(dtype, data.size, "constant", data=data), array.shape, order).view


def _progression(array: Array) -> Callable[[Index], Dim] | None:
    """The rule of integers that rise evenly along every axis. A gather by them is then a plain view."""
    if not 0 <= array.min() <= array.max() <= MAX_SIZE:
        return None
    differences = [np.diff(array, axis=n).ravel() for n in range(array.ndim)]
    if any(np.any(gaps != gaps[:1]) for gaps in differences):
        return None
    first, steps = int(array.flat[0]), [int(gaps[0]) if gaps.size else 0 for gaps in differences]
    return lambda i: first + total(n * step for n, step in zip(i, steps, strict=True))


def broadcast(x: View, shape: Shape) -> View:
    return x.moved(shape, lambda i: [0 if size == 1 else n for n, size in zip(i, x.shape, strict=True)])


def reshaped(x: View, shape: Shape) -> View:
    view = x.moved(shape, lambda i: reindex(i, shape, x.shape))
    divides = not set(accumulate(x.shape, mul, initial=1)) <= set(accumulate(shape, mul, initial=1))
    return replace(view, depth=view.depth + _DEPTH_OF_A_DIVISION * divides)


def transposed(x: View, order: Sequence[int]) -> View:
    return x.moved([x.shape[n] for n in order], lambda i: [i[order.index(n)] for n in range(len(order))])


def sliced(x: View, op: p.Slice) -> View:
    return x.moved(op.shape, lambda i: [a + n * by for n, a, by in zip(i, op.starts, op.steps, strict=True)])


def windows(x: View, op: p.Window, shape: Shape) -> View:
    rank = len(op.sizes)

    def origin(i: Index) -> Index:
        moving = zip(i[-2 * rank : -rank], op.strides, i[-rank:], op.dilations, strict=True)
        return (*i[: -2 * rank], *(n * stride + tap * dilation for n, stride, tap, dilation in moving))

    return x.moved(shape, origin)


def padded(x: View, op: p.Pad, shape: Shape) -> View:
    outside = number(op.value, x.dtype)

    def at(i: Index) -> Scalar:
        inner = tuple(n - start for n, start in zip(i, op.before, strict=True))
        return choose(within(inner, x.shape, op.before, op.after), x.at(inner), outside)

    return derived(x.dtype, shape, at, [x], computes=False)


def within(index: Sequence[Dim], shape: Shape, before: Shape, after: Shape) -> list[Dim]:
    """Dims that are negative where `index` lies in the padding around a tensor of `shape`."""
    low = (n for n, amount in zip(index, before, strict=True) if amount != 0)
    high = (size - 1 - n for n, size, amount in zip(index, shape, after, strict=True) if amount != 0)
    return [*low, *high]
