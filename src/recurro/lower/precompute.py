"""Runs a map in NumPy at compile time. This is how constant weights are packed."""

import functools
import hashlib
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from recurro.ir.dims import Dim, DimFunction, Symbol, evaluate, stride_of, substitute, symbols_of, terms_of
from recurro.ir.dtype import Array
from recurro.lower.kernels import Map
from recurro.lower.offsets import nominal, strides
from recurro.lower.scalar import Apply, Choose, Convert, Fold, Load, Number, Position, Scalar, extent, walk
from recurro.ops.primitives import Cast, Pointwise
from recurro.ops.primitives.pointwise import widened
from recurro.ops.primitives.reductions import identity

#: The map is evaluated this many points at a time, which keeps its index arrays in the cache.
_POINTS = 1 << 17
#: A buffer over this many elements is left to run time, if it is also this many times what it is made from.
_MAX_ELEMENTS, _MAX_GROWTH = 1 << 26, 64
_FUNCTIONS = {"div": np.floor_divide, "min": np.minimum, "max": np.maximum}


def is_constant(scalars: Iterable[Scalar], axes: Iterable[Symbol]) -> bool:
    """Whether the expressions can be worked out now, at every point of `axes`."""
    found = walk(scalars)
    known = frozenset((*axes, *_folded_axes(found)))
    return all(isinstance(extent(axis), int) for axis in known) and all(
        x.symbols <= known
        and (x.buffer.data is not None if isinstance(x, Load) else True)
        and (
            isinstance(x, Load | Number | Position | Apply | Convert | Choose)
            or (isinstance(x, Fold) and x.function in ("min", "max"))
        )
        for x in found
    )


def precompute(kernel: Map, zeros: Callable[[int, np.dtype[Any]], Array] = np.zeros) -> Array | None:
    """The contents of the one buffer that `kernel` stores to, zero where it stores nothing, or None if they
    depend on the inputs or would take too much memory. `zeros` gives their memory."""
    (buffer,) = {store.buffer for store in kernel.stores}
    if not isinstance(buffer.size, int) or not is_constant(kernel.scalars, kernel.axes):
        return None
    scalars = walk(kernel.scalars)
    read = {x.buffer for x in scalars if isinstance(x, Load)}
    if buffer.size > max(_MAX_ELEMENTS, _MAX_GROWTH * sum(nominal(x.size) for x in read)):
        return None
    assert all(symbols_of(store.offset) <= set(kernel.axes) for store in kernel.stores)
    contents = zeros(buffer.size, buffer.dtype.numpy)
    for grid in _grids(kernel.axes, _folded_axes(scalars)):
        values: dict[Scalar, Any] = {}
        for scalar in scalars:
            values[scalar] = _value(scalar, grid, values)
        for store in kernel.stores:
            view, value = _strided(contents, store.offset, grid), values[store.value]
            if view is not None and np.broadcast(view, value).shape == view.shape:
                view[...] = value
            else:
                offsets, value = np.broadcast_arrays(_index(store.offset, grid), value)
                contents[offsets] = value
    return contents


def packing_name(kernel: Map) -> str | None:
    """Names what `precompute` would give, without running it. It is None unless all it loads has a digest."""
    numbers = {scalar: n for n, scalar in enumerate(walk(kernel.scalars))}
    if not all(x.buffer.digest for x in numbers if isinstance(x, Load)):
        return None
    scalars = [(type(x), _own_parts(x), [numbers[y] for y in x.children]) for x in numbers]
    stores = [(store.buffer, store.offset, numbers[store.value]) for store in kernel.stores]
    axes = [(axis.name, extent(axis)) for axis in kernel.axes]
    return hashlib.sha256(repr((axes, scalars, stores)).encode()).hexdigest()


def _own_parts(scalar: Scalar) -> object:
    if isinstance(scalar, Apply):
        return scalar.function
    return [part for part in scalar.parts if not isinstance(part, Scalar)]


def _folded_axes(scalars: Iterable[Scalar]) -> tuple[Symbol, ...]:
    return tuple(dict.fromkeys(axis for x in scalars if isinstance(x, Fold) for axis in x.axes))


def _grids(axes: tuple[Symbol, ...], folded: tuple[Symbol, ...]) -> Iterable[dict[Symbol, Array]]:
    """Pieces of the points of `axes`, each with all the points of `folded`."""
    ranges = [np.arange(_index(extent(axis), {})) for axis in (*axes, *folded)]
    if not axes:
        return [dict(zip(folded, np.ix_(*ranges), strict=True))]
    wanted = 1 + math.prod(map(len, ranges)) // _POINTS
    # The coarsest axis that is long enough is cut, so that each piece of the result lies together.
    cut = max(range(len(axes)), key=lambda n: min(len(ranges[n]), wanted))
    return (
        dict(zip((*axes, *folded), np.ix_(*ranges[:cut], piece, *ranges[cut + 1 :]), strict=True))
        for piece in np.array_split(ranges[cut], max(min(len(ranges[cut]), wanted), 1))
    )


def _index(dim: Dim, grid: Mapping[Symbol, Array]) -> Any:
    def factor(atom: Any) -> Any:
        if isinstance(atom, DimFunction):
            return _FUNCTIONS[atom.function](_index(atom.left, grid), _index(atom.right, grid))
        return grid[atom]

    return sum(functools.reduce(operator.mul, map(factor, monomial), c) for monomial, c in terms_of(dim))


def _strided(data: Array, offset: Dim, grid: Mapping[Symbol, Array]) -> Array | None:
    """The elements at `offset` as a view, if there is a stride along each axis and all are within `data`.

    Copying a view is several times faster than indexing by an array.
    """
    along = strides(offset, list(grid))
    if along is None or not (data.flags.c_contiguous and all(x.size for x in grid.values())):
        return None
    steps = list(map(nominal, along))
    shape = [points.size if step else 1 for points, step in zip(grid.values(), steps, strict=True)]
    first = evaluate(offset, {axis: points.item(0) for axis, points in grid.items()})
    spans = [step * (size - 1) for step, size in zip(steps, shape, strict=True)]
    if first + sum(x for x in spans if x < 0) < 0 or first + sum(x for x in spans if x > 0) >= data.size:
        return None
    return np.lib.stride_tricks.as_strided(data[first:], shape, [step * data.itemsize for step in steps])


def _by_rows(data: Array, offset: Dim, grid: Mapping[Symbol, Array]) -> Array | None:
    """The elements at `offset`, if only one axis has no stride, as where the last panel steps back."""
    uneven = [axis for axis in grid if stride_of(offset, axis) is None]
    if len(uneven) != 1 or not grid[axis := uneven[0]].size:
        return None
    rest = substitute(offset, {axis: 0})
    if symbols_of(offset - rest) != {axis}:
        return None
    starts = _index(offset - rest, grid).reshape(-1)
    low, high = int(starts.min()), int(starts.max())
    # A view needs only the first point of an axis, and their number.
    view = _strided(data, rest + axis.dim, {**grid, axis: np.broadcast_to(low, high + 1 - low)})
    return None if view is None else view[(*[slice(None)] * list(grid).index(axis), starts - low)]


def _value(scalar: Scalar, grid: Mapping[Symbol, Array], values: Mapping[Scalar, Any]) -> Any:
    match scalar:
        case Number(value):
            return np.asarray(value, scalar.dtype.numpy)
        case Position(index):
            return np.asarray(_index(index, grid), np.int64)
        case Load(buffer, offset):
            assert buffer.data is not None
            if (view := _strided(buffer.data, offset, grid)) is not None:
                return widened(view)
            if (rows := _by_rows(buffer.data, offset, grid)) is not None:
                return widened(rows)
            # Both sides of a Choose are evaluated here, and the one not chosen may be out of bounds.
            # `take` could clip, but it would copy the whole of an array that is not aligned.
            return widened(np.asarray(buffer.data[np.clip(_index(offset, grid), 0, buffer.data.size - 1)]))
        case Apply(function, operands):
            return Pointwise(function).evaluate(*(values[x] for x in operands))
        case Convert(operand, dtype):
            return widened(Cast(dtype).evaluate(values[operand]))
        case Fold(function, axes, body):
            terms = np.broadcast_arrays(values[body], *(grid[axis] for axis in axes))[0]
            along = tuple(list(grid).index(axis) for axis in axes)
            nothing = identity(function, scalar.dtype)
            return _FUNCTIONS[function].reduce(terms, along, keepdims=True, initial=nothing)
    assert isinstance(scalar, Choose)
    inside = functools.reduce(operator.and_, (_index(c, grid) >= 0 for c in scalar.conditions))
    return np.where(inside, values[scalar.inside], values[scalar.outside])
