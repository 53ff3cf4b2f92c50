"""The pooling ops: reductions over a sliding window, or over all the axes after the channels."""

from dataclasses import replace

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import Shape, minimum, product
from recurro.ir.dtype import DType
from recurro.ops.array import bounded, cast, full, iota, reduce, scatter, transpose, where
from recurro.ops.builder import Tensor, pointwise, reshape
from recurro.ops.composite import Outputs, composite
from recurro.ops.composites.elementary import absolute, equal, logical_or
from recurro.ops.composites.elementwise.arithmetic import raised
from recurro.ops.composites.elementwise.logic import is_nan
from recurro.ops.composites.network.sliding import AutoPad, Ints, Sliding, sliding
from recurro.ops.composites.precision import rounded_once
from recurro.ops.composites.tensors.indexing import take
from recurro.ops.composites.tensors.patterns import along
from recurro.ops.composites.tensors.reductions import mean
from recurro.ops.primitives.reductions import Combiner, identity


@composite("max_pool", onnx="MaxPool")
def max_pool(
    x: Tensor,
    *,
    outputs: Outputs,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: bool = False,
    strides: Ints | None = None,
) -> list[Tensor]:
    """The greatest element of each window, and the flat index of its first occurrence."""
    window = sliding(x, kernel_shape, strides, dilations, pads, auto_pad).over(x.shape[2:], auto_pad)
    window = _rounded(window, ceil_mode, auto_pad)
    y = _pool("max", x, window)
    if outputs < 2:
        return [y]
    size, taps = x.type.size, range(-len(kernel_shape), 0)
    places = reshape(iota(x.builder, size), x.shape)
    values, nowhere = window.windows(x, identity("max", x.dtype)), identity("min", DType.I64)
    found = logical_or(equal(values, reshape(y, (*y.shape, *[1] * len(taps)))), is_nan(values))
    index = reduce("min", where(found, window.windows(places, nowhere), nowhere), taps, keep=False)
    if x.dtype.is_float:
        y = _first_found(values, found, window, x.shape[2:])
    if storage_order:
        by_columns = reshape(places, (*x.shape[:2], *x.shape[:1:-1]))
        index = take(reshape(transpose(by_columns, (0, 1, *range(x.rank - 1, 1, -1))), (size,)), [index], 0)
    return [y, index]


@composite("average_pool", onnx="AveragePool")
@rounded_once
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    """The mean of each window.

    ONNX's text does not say whether what `ceil_mode` adds is padding for `count_include_pad`. Exported models
    follow PyTorch, where it is not. PyTorch has no dilated pool, and in ONNX's test of one it is.
    """
    given = sliding(x, kernel_shape, strides, dilations, pads, auto_pad).over(x.shape[2:], auto_pad)
    window = _rounded(given, ceil_mode, auto_pad)
    if any(dilation > 1 for dilation in window.dilations):
        given = window
    count = x.builder.constant(1, x.dtype)
    for axis, size in enumerate(x.shape[2:]):
        line = window.along(axis)
        if count_include_pad:
            counted = minimum(given.after[axis], line.after[0])
            size, line = (
                size + line.before[0] + counted,
                replace(line, before=(0,), after=(line.after[0] - counted,)),
            )
        if line.before == line.after == (0,):
            count = count * line.sizes[0]
        else:
            count = count * along(_pool("add", full(x.builder, (size,), 1, x.dtype), line), 2 + axis, x.rank)
    return _pool("add", x, window) / count


@composite("lp_pool", onnx="LpPool")
@rounded_once
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    window = sliding(x, kernel_shape, strides, dilations, pads, auto_pad).over(x.shape[2:], auto_pad)
    return raised(_pool("add", _powers(x, p), _rounded(window, ceil_mode, auto_pad)), 1 / p)


@composite("global_max_pool", onnx="GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce("max", x, range(2, x.rank))


@composite("global_average_pool", onnx="GlobalAveragePool")
@rounded_once
def global_average_pool(x: Tensor) -> Tensor:
    return mean(x, range(2, x.rank))


@composite("global_lp_pool", onnx="GlobalLpPool")
@rounded_once
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return raised(reduce("add", _powers(x, p), range(2, x.rank)), 1 / p)


@composite("max_unpool", onnx="MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    w = sliding(x, kernel_shape, strides, None, pads, "NOTSET")
    axes = zip(x.shape[2:], w.strides, w.sizes, w.before, w.after, strict=True)
    shape = [*x.shape[:2], *((n - 1) * by + size - a - b for n, by, size, a, b in axes)]
    shape = shape if output_shape is None else output_shape.sizes("output_shape")
    if len(shape) != x.rank or not all(x.guards.at_least(size, 0) for size in shape):
        raise ShapeError(f"cannot unpool shape {x.guards.show(x.shape)} to {x.guards.show(shape)}")
    zeros = full(x.builder, (product(shape),), 0, x.dtype)
    return reshape(
        scatter(zeros, x, [bounded(indices, 0, product(shape) - 1, "indices")], 0, "indices"), shape
    )


def _first_found(values: Tensor, found: Tensor, window: Sliding, space: Shape) -> Tensor:
    """The first of each window's `values` that is `found`, which is the one that gets the gradient."""
    builder, count, taps = values.builder, product(window.sizes), range(-len(space), 0)
    if any(n != 0 for n in (*window.before, *window.after)):
        found = pointwise("and", found, window.windows(full(builder, space, True, DType.BOOL), False))
    numbers = reshape(cast(iota(builder, count), DType.I32), window.sizes)
    first = reduce("min", where(found, numbers, count), taps)
    return reduce("add", where(equal(numbers, first), values, 0), taps, keep=False)


def _pool(function: Combiner, x: Tensor, window: Sliding) -> Tensor:
    values = window.windows(x, identity(function, x.dtype))
    return reduce(function, values, range(-len(window.sizes), 0), keep=False)


def _rounded(window: Sliding, ceil_mode: bool, auto_pad: AutoPad) -> Sliding:
    """Turns `ceil_mode` into padding: enough for a last, partial window, unless that would start past the
    data.

    ONNX's sizes for `auto_pad` are the same in both modes.
    """
    if not ceil_mode or auto_pad != "NOTSET":
        return window
    axes = zip(window.after, window.strides, window.spans, strict=True)
    return replace(window, after=tuple(minimum(after + by - 1, span - 1) for after, by, span in axes))


def _powers(x: Tensor, p: int) -> Tensor:
    if p < 1:
        raise ModelError(f"p: expected at least 1, got {p}")
    return raised(absolute(x), p)
