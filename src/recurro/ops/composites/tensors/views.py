"""Ops that reshape, cut and join tensors."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import (
    Dim,
    Shape,
    ceil_divide,
    maximum,
    minimum,
    product,
    provably_nonnegative,
    substitute,
    symbols_of,
)
from recurro.ir.dtype import DType
from recurro.ir.guards import Guards, UndecidedError
from recurro.ops import array as a
from recurro.ops import primitives as p
from recurro.ops.builder import Tensor, broadcast_to, common_shape, pointwise, reshape
from recurro.ops.composite import Method, Outputs, composite
from recurro.ops.loops.room import assuming_some
from recurro.ops.measuring import (
    can_measure,
    expression,
    is_empty,
    is_measured,
    may_vanish,
    measure_once,
    unless_empty,
)
from recurro.ops.primitives.views import replaced

_LEAST_THRESHOLD, _MOST_THRESHOLD = 16, 1 << 16


@composite("reshape", onnx="Reshape")
def reshape_to(x: Tensor, shape: Tensor, *, allowzero: bool = False) -> Tensor:
    """Gives `x` another shape. A size of -1 is inferred, and one of 0 is the input's unless `allowzero`."""
    guards, asked = x.guards, shape.dims("shape")
    refusal = f"shape {guards.show(x.shape)} cannot be reshaped to {guards.show(asked)}"
    sizes, free, vanishing = list(asked), None, []
    for axis, size in enumerate(asked):
        if may_vanish(x.builder, size) and guards.at_least(size, 0):
            # A 0 would ask for the input's size. That is the same only if it is 0 too.
            if not (allowzero or (axis < x.rank and x.shape[axis] % size == 0)):
                vanishing.append(axis)
            continue
        if guards.at_least(size, 1) or (allowzero and guards.equal(size, 0)):
            continue
        if guards.equal(size, 0) and axis < x.rank:
            sizes[axis] = x.shape[axis]
        elif guards.equal(size, -1) and free is None:
            sizes[axis], free = 1, axis
        else:
            raise ShapeError(refusal)
    if free is not None:
        rest = product(sizes)
        if not is_empty(x.builder, rest):
            sizes[free] = _quotient(guards, x.type.size, rest)
        elif guards.equal(x.type.size, 0) and not allowzero:
            # An empty tensor keeps what its other axes had.
            sizes[free] = product(n for n in x.shape if n != 0) // product(n for n in sizes if n != 0)
        if not guards.equal(product(sizes), x.type.size):
            raise ShapeError(refusal)
    for axis in vanishing:
        what = f"size {axis} of the new shape"
        if axis >= x.rank or (free is None and _cannot_copy(x, tuple(sizes), axis)):
            x = unless_empty(x, sizes[axis], what)
        else:
            x = assuming_some(x, sizes[axis], f"{what} may be 0, which stands for the input's size")
    return reshape(x, sizes)


@composite("flatten", onnx="Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.rank else a.axis_of(axis, x.rank)
    return reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@composite("squeeze", onnx="Squeeze")
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = [] if axes is None else axes.ints("axes")
    if not chosen:
        return reshape(x, [size for size in x.shape if not x.guards.equal(size, 1)])
    for axis in sorted({a.axis_of(axis, x.rank) for axis in chosen}, reverse=True):
        x = a.squeeze(x, axis)
    return x


@composite("unsqueeze", onnx="Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    listed, shape = axes.ints("axes"), list(x.shape)
    for axis in sorted(_distinct(listed, x.rank + len(listed))):
        shape.insert(axis, 1)
    return reshape(x, shape)


@composite("transpose", onnx="Transpose")
def transpose(x: Tensor, *, perm: tuple[int, ...] | None = None) -> Tensor:
    return a.transpose(x, reversed(range(x.rank)) if perm is None else _distinct(perm, x.rank))


@composite("expand", onnx="Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return broadcast_to(x, common_shape(x.guards, x.shape, tuple(shape.sizes("shape"))))


@composite("tile", onnx="Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    counts = repeats.sizes("repeats")
    if len(counts) != x.rank:
        raise ShapeError(f"repeats: expected {x.rank} counts, got {len(counts)}")
    for axis, count in enumerate(counts):
        x = _repeat(x, axis, count)
    return x


@composite("concat", onnx="Concat")
def concat(first: Tensor, *others: Tensor, axis: int) -> Tensor:
    return a.concat([first, *others], axis)


@composite("split", onnx="Split", method=Method(results=...))
def split(
    x: Tensor, sizes: Tensor | None = None, *, outputs: Outputs, axis: int = 0, num_outputs: int | None = None
) -> list[Tensor]:
    """Splits `x` along `axis`.

    Without `sizes` the parts are equal, except that the last may be smaller if `num_outputs` is given.
    """
    parts = [] if sizes is None else sizes.sizes("split")
    if (len(parts) or num_outputs or outputs) != outputs:
        raise ModelError(f"it has {outputs} outputs for {len(parts) or num_outputs} parts")
    if not parts and num_outputs:
        whole = x.shape[a.axis_of(axis, x.rank)]
        size = ceil_divide(whole, outputs)
        parts = [*[size] * (outputs - 1), whole - size * (outputs - 1)]
    return a.split(x, parts or outputs, axis)


@composite("slice", onnx="Slice")
def strided_slice(
    x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    number = x.guards.fix(starts.type.size)
    chosen = _distinct(range(number) if axes is None else axes.ints("axes"), x.rank)
    strides = [1] * number if steps is None else steps.ints("steps")
    sizes = [x.shape[axis] for axis in chosen] if min(strides, default=0) > 0 else []
    firsts, lasts = _bounds(starts, sizes, "starts"), _bounds(ends, sizes, "ends")
    if not len(firsts) == len(lasts) == len(chosen) == len(strides) or 0 in strides:
        raise ShapeError("starts, ends, axes and steps must have one length, and no step may be 0")
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        size, guards = x.shape[axis], x.guards
        is_cut = not isinstance(size, int) and any(map(_is_threshold, (start, end)))
        if step > 0 and (is_cut or any(is_measured(x.builder, dim) for dim in (start, end, size))):
            x = _clamping_slice(x, axis, start, end, step)
            continue
        if step > 0:
            start, end = _clamp(guards, start, size, 0, size), _clamp(guards, end, size, 0, size)
        else:
            start, end = _clamp(guards, start, size, 0, size - 1), _clamp(guards, end, size, -1, size - 1)
        count = ceil_divide(end - start if step > 0 else start - end, abs(step))
        x = a.narrow(x, axis, start, count if guards.at_least(count, 0) else 0, step)
    return x


@composite("pad", onnx="Pad")
def pad(
    x: Tensor,
    pads: Tensor,
    constant_value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    """Pads the ends of axes. A negative amount removes elements, before any are added."""
    amounts = pads.dims("pads")
    chosen = _distinct(range(x.rank) if axes is None else axes.ints("axes"), x.rank)
    if len(amounts) != 2 * len(chosen):
        raise ShapeError(f"pads: expected {2 * len(chosen)} amounts, got {len(amounts)}")
    before: list[Dim] = [0] * x.rank
    after: list[Dim] = [0] * x.rank
    for axis, *ends in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        front, back = (0 if x.guards.at_least(amount, 0) else -amount for amount in ends)
        left, padded = x.shape[axis] - front - back, x.shape[axis] + ends[0] + ends[1]
        if x.guards.at_least(left, 0) or not x.guards.at_least(padded, 0):
            x, before[axis], after[axis] = a.narrow(x, axis, front, left), ends[0] + front, ends[1] + back
        else:
            x, before[axis] = a.narrow(x, axis, 0, 0), padded
    if mode != "constant":
        for axis in chosen:
            x = _extend(x, axis, before[axis], after[axis], mode)
        return x
    if constant_value is None or x.guards.equal(constant_value.type.size, 0):
        return a.pad(x, before, after)
    fill = reshape(constant_value, ())
    if fill.known is not None and fill.known.dtype != object:
        return a.pad(x, before, after, fill.known.item())
    inside = a.pad(a.full(x.builder, x.shape, True, DType.BOOL), before, after, False)
    return a.where(inside, a.pad(x, before, after), fill)


@composite("gather", onnx="Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if not indices.dtype.is_integer:
        raise ModelError(f"indices: expected integers, got dtype {indices.dtype}")
    axis = a.axis_of(axis, x.rank)
    try:
        run = _progression(indices, x.shape[axis])
    except UndecidedError:
        run = None
    if run is None:
        return a.gather(x, [indices], axis, "indices")
    start, step = run
    picked = a.narrow(x, axis, start, indices.type.size, step)
    return reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _cannot_copy(x: Tensor, shape: Shape, axis: int) -> bool:
    """Whether `x` is empty if the size at `axis` is 0, while a shape with its own size there never is."""
    copied = product(replaced(shape, axis, x.shape[axis]))
    return x.type.size % shape[axis] == 0 and provably_nonnegative(copied - 1)


def _quotient(guards: Guards, whole: Dim, part: Dim) -> Dim:
    """Divides one size by another.

    A symbol of `part` that `whole` lacks can only cancel one that it equals, so a guard ties the two.
    """
    own, others = sorted(symbols_of(whole) - symbols_of(part), key=str), symbols_of(part) - symbols_of(whole)
    for symbol in sorted(others, key=str):
        twin = next((s for s in own if guards.hint(s.dim) == guards.hint(symbol.dim)), None)
        if twin is not None and guards.equal(twin.dim, symbol.dim):
            part = substitute(part, {symbol: twin.dim})
            own.remove(twin)
    return whole // part


def _distinct(axes: Sequence[int], rank: int) -> list[int]:
    found = [a.axis_of(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ShapeError(f"the axes {list(axes)} name one axis twice")
    return found


def _clamp(guards: Guards, index: Dim, size: Dim, low: int, high: Dim) -> Dim:
    """Clamps a bound of a Slice, and counts it from the front. Guards choose the case, which keeps the dims
    simple.
    """
    if not guards.at_least(index, 0):
        index = index + size
    if not guards.at_least(index, low):
        index = low
    return index if guards.at_least(high, index) else high


def _bounds(given: Tensor, sizes: Sequence[Dim], what: str) -> list[Dim]:
    """The starts or the ends of a Slice. One that goes forwards has the `sizes` of its axes to bound them."""
    builder = given.builder
    is_bounded = given.shape == (len(sizes),) and given.dtype.is_integer and can_measure(builder)
    if not is_bounded or builder.resolve(given) is not None:
        return given.dims(what)
    found = []
    for n, size in enumerate(sizes):
        index = a.cast(reshape(a.narrow(given, 0, n, 1), ()), DType.I64)
        inside = pointwise("min", pointwise("max", a.where(index < 0, index + size, index), 0), size)
        found.append(measure_once(inside, size, (expression(builder, index.value), size)))
    return found


def _is_threshold(bound: Dim) -> bool:
    """Whether lengths lie on both sides of it. A lesser bound takes a fixed part, and a greater one all."""
    return isinstance(bound, int) and _LEAST_THRESHOLD <= abs(bound) <= _MOST_THRESHOLD


def _clamping_slice(x: Tensor, axis: int, start: Dim, end: Dim, step: int) -> Tensor:
    """Slices forwards with no guard to choose a case of the clamping, which is left to run time."""
    size = x.shape[axis]

    def clamped(index: Dim) -> Dim:
        return minimum(index, size) if x.guards.at_least(index, 0) else maximum(index + size, 0)

    first, ones = clamped(start), (1,) * x.rank
    count = maximum(ceil_divide(clamped(end) - first, step), 0)
    op = p.Slice(
        replaced((0,) * x.rank, axis, first),
        replaced(x.shape, axis, count),
        (*ones[:axis], step, *ones[axis + 1 :]),
    )
    return x if op.shape == x.shape else x.builder.emit(op, x)


def _repeat(x: Tensor, axis: int, count: Dim) -> Tensor:
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if count == 1 or size == 1:
        return broadcast_to(x, (*before, count * size, *after))
    copies = broadcast_to(a.unsqueeze(x, axis), (*before, count, size, *after))
    return reshape(copies, (*before, count * size, *after))


def _extend(x: Tensor, axis: int, before: Dim, after: Dim, mode: str) -> Tensor:
    """Pads one axis with elements of its own."""
    size, guards = x.shape[axis], x.guards
    if before == 0 and after == 0:
        return x
    if guards.equal(size, 0):
        raise ShapeError(f"axis {axis} of shape {guards.show(x.shape)} has no element to pad with")
    if mode == "edge" or guards.equal(size, 1):
        first, last = a.narrow(x, axis, 0, 1), a.narrow(x, axis, size - 1, 1)
        return a.concat([_repeat(first, axis, before), x, _repeat(last, axis, after)], axis)
    reach = size if mode == "wrap" else size - 1
    if guards.at_least(reach, before) and guards.at_least(reach, after):
        if mode == "wrap":
            return a.concat([a.narrow(x, axis, size - before, before), x, a.narrow(x, axis, 0, after)], axis)
        return a.concat(
            [a.narrow(x, axis, before, before, -1), x, a.narrow(x, axis, size - 2, after, -1)], axis
        )
    period = x if mode == "wrap" else a.concat([x, a.narrow(x, axis, size - 2, size - 2, -1)], axis)
    length = period.shape[axis]
    lead = ceil_divide(before, length)
    periods = _repeat(period, axis, lead + ceil_divide(size + after, length))
    return a.narrow(periods, axis, lead * length - before, before + size + after)


def _progression(indices: Tensor, size: Dim) -> tuple[Dim, int] | None:
    """The start and step of indices that are known, evenly spaced and in bounds."""
    known, guards = indices.known, indices.guards
    if known is None or (known.size > 1 and known.dtype == object) or known.size == 0:
        return None
    flat = known.reshape(-1) if known.dtype == object else known.reshape(-1).astype(np.int64)
    first, last = flat[[0, -1]].tolist()
    step = int(flat[1] - flat[0]) if len(flat) > 1 else 1
    if step == 0 or (len(flat) > 1 and (np.any(np.diff(flat) != step) or (first < 0) != (last < 0))):
        return None
    if not guards.at_least(first, 0):
        first, last = first + size, last + size
    inside = all(guards.at_least(end, 0) and guards.at_least(size - 1, end) for end in (first, last))
    return (first, step) if inside else None
