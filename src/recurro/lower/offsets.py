"""Arithmetic on the index expressions that address flat buffers."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from recurro.ir.dims import (
    Dim,
    DimFunction,
    Shape,
    Symbol,
    evaluate,
    product,
    stride_of,
    symbols_of,
    terms_of,
    total,
)
from recurro.lower.scalar import extent, position

Index: TypeAlias = tuple[Dim, ...]

_NOMINAL_SIZE = 64


class _NominalSizes(dict[Symbol, int]):
    def __missing__(self, symbol: Symbol) -> int:
        # At 1, an axis's stride would tie with the next one's, and their order would be lost.
        return max(symbol.low, min(max(symbol.likely or _NOMINAL_SIZE, 2), evaluate(symbol.high, self)))


def nominal(dim: Dim) -> int:
    """A likely value of `dim`, for choices that affect only speed."""
    return dim if isinstance(dim, int) else evaluate(dim, _NominalSizes())


def expected(dim: Dim) -> int | None:
    """The value of a symbolic `dim` in calls like the first, or None if a symbol has no likely value."""
    sizes = {symbol: symbol.likely for symbol in symbols_of(dim) if symbol.likely}
    return evaluate(dim, sizes) if sizes and len(sizes) == len(symbols_of(dim)) else None


def step_along(offset: Dim, axis: Symbol) -> int:
    """How far `offset` is likely to move when `axis` goes from 0 to 1."""
    if axis not in symbols_of(offset):
        return 0
    return evaluate(offset, _NominalSizes({axis: 1})) - evaluate(offset, _NominalSizes({axis: 0}))


def is_multiple(dim: Dim, of: int) -> bool:
    """Whether that is plain from its terms."""
    return all(coefficient % of == 0 for _, coefficient in terms_of(dim))


def points(axes: Iterable[Symbol]) -> Dim:
    return product(map(extent, axes))


def ravel(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    offset: Dim = 0
    for place, size in zip(index, shape, strict=True):
        offset = offset * size + place
    return offset


def flat(axes: Sequence[Symbol]) -> Dim:
    """The number of a point of `axes`, counted in row-major order."""
    return ravel([position(axis) for axis in axes], [extent(axis) for axis in axes])


def unravel(offset: Dim, shape: Sequence[Dim]) -> Index:
    """The inverse of `ravel`, in a form whose divisions cancel when it is ravelled again."""
    index: list[Dim] = []
    coarser: Dim = 0
    for axis, size in enumerate(shape):
        quotient = coarser if size == 1 else offset // product(shape[axis + 1 :])
        index.append(quotient - coarser * size)
        coarser = quotient
    return tuple(index)


def reindex(index: Index, shape: Shape, source: Shape) -> Index:
    """The index in a tensor of shape `source` of the element at `index` in its reshape to `shape`."""
    result: list[Dim] = []
    start = end = 0
    for stop in range(1, len(source) + 1):
        run = source[len(result) : stop]
        while end < len(shape) and nominal(product(shape[start:end])) < nominal(product(run)):
            end += 1
        if product(shape[start:end]) == product(run):
            result += unravel(ravel(index[start:end], shape[start:end]), run)
            start = end
    return (*result, *unravel(ravel(index[start:], shape[start:]), source[len(result) :]))


def calls_on(dims: Iterable[Dim], axes: Iterable[Symbol]) -> list[DimFunction]:
    """The divisions, minima and maxima that keep `dims` from being affine in `axes`, inner ones first."""
    moving = frozenset(axes)
    found: dict[DimFunction, None] = {}
    for atom in (atom for dim in dims for monomial, _ in terms_of(dim) for atom in monomial):
        if isinstance(atom, DimFunction) and atom not in found and not moving.isdisjoint(atom.symbols):
            found |= dict.fromkeys([*calls_on((atom.left, atom.right), moving), atom])
    return list(found)


def strides(offset: Dim, axes: Sequence[Symbol]) -> list[Dim] | None:
    """The stride of `offset` along each axis, or None if it is not affine in them."""
    found = [stride_of(offset, axis) for axis in axes]
    affine = [stride for stride in found if stride is not None and symbols_of(stride).isdisjoint(axes)]
    return affine if len(affine) == len(axes) else None


def dense_order(offset: Dim, axes: Sequence[Symbol]) -> list[Symbol] | None:
    """The order of `axes` whose row-major position is `offset`, if there is one."""
    order = sorted(axes, key=lambda axis: -step_along(offset, axis))
    return order if offset == ravel([axis.dim for axis in order], [extent(axis) for axis in order]) else None


def locate(offset: Dim, order: Sequence[Symbol]) -> dict[Symbol, Dim]:
    """The point of the axes whose row-major position is `offset`."""
    return dict(zip(order, unravel(offset, [extent(axis) for axis in order]), strict=True))


def covers_once(offsets: Sequence[Dim], axes: Sequence[Symbol], size: Dim) -> bool:
    """Whether `offsets`, which lie below `size`, together take each such value once over all of `axes`."""
    first, *others = sorted(offsets, key=nominal)
    along = strides(first, axes)
    gap = others[0] - first if others else 0
    if along is None or not symbols_of(gap).isdisjoint(axes):
        return False
    if any(other != total((first, gap * n)) for n, other in enumerate(others, 1)):
        return False
    digits = [(s if nominal(s) > 0 else -s, extent(axis)) for s, axis in zip(along, axes, strict=True)]
    span: Dim = 1
    for stride, count in sorted([*digits, (gap, len(offsets))], key=lambda digit: nominal(digit[0])):
        if count != 1 and stride != span:
            return False
        span = span * count
    return span == size
