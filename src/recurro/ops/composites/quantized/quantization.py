"""Ops that turn floats into small integers and back, and exact products of such integers."""

from collections.abc import Sequence

import numpy as np

from recurro.errors import ModelError, ShapeError
from recurro.ir.dims import ceil_divide
from recurro.ir.dtype import DType
from recurro.ops.array import axis_of, cast, narrow, reduce, repeat_each, unsqueeze, where
from recurro.ops.builder import Tensor, broadcast_to, pointwise, reshape
from recurro.ops.composite import OWN_DTYPE, Method, composite
from recurro.ops.composites.elementary import equal, round_to_even
from recurro.ops.composites.elementwise.arithmetic import clamp
from recurro.ops.composites.network.convolution import correlate, with_bias
from recurro.ops.composites.network.sliding import AutoPad, Ints
from recurro.ops.composites.precision import widen
from recurro.ops.composites.tensors.linear import dot
from recurro.ops.composites.tensors.patterns import along
from recurro.ops.primitives.views import replaced
from recurro.ops.scaled import centred, mark_scaled


def saturated(x: Tensor, dtype: DType) -> Tensor:
    """Casts whole floats to the nearest integers that `dtype` holds."""
    if not dtype.is_integer:
        raise ModelError(f"expected to quantize to integers, got dtype {dtype}")
    limits, held = np.iinfo(dtype.numpy), x.dtype.numpy.type
    top = held(limits.max)
    return cast(
        clamp(x, limits.min, float(top if int(top) <= limits.max else np.nextafter(top, held(0)))), dtype
    )


@composite("quantize", onnx="QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: bool = True,
) -> Tensor:
    """Gives round(x / scale) + zero_point, saturated.

    `saturate` applies only to 8-bit floats, which are not among our dtypes.
    """
    dtype = output_dtype or (DType.U8 if zero_point is None else zero_point.dtype)
    if zero_point is not None and zero_point.dtype is not dtype:
        raise ModelError(f"output_dtype is {dtype}, but the zero point has dtype {zero_point.dtype}")
    precision = precision or (scale.dtype if scale.dtype.is_float else DType.F64)
    a, b = (widen(cast(v, precision)) for v in (x, _spread(scale, x, axis, block_size)))
    y = round_to_even(widen(cast(a / b, precision)))
    if zero_point is not None:
        y = y + cast(_spread(zero_point, x, axis, block_size), y.dtype)
    return saturated(y, dtype)


@composite("dequantize", onnx="DequantizeLinear", method=OWN_DTYPE)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    zeros = None if zero_point is None else _spread(zero_point, x, axis, block_size)
    return dequantized(x, _spread(scale, x, axis, block_size), zeros, output_dtype)


def dequantized(
    codes: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: DType | None = None
) -> Tensor:
    """Gives (codes - zero_point) * scale, which broadcast. A product with the result uses the codes if it
    can.
    """
    y, scales = cast(codes, DType.I32), widen(scale)
    if zero_point is not None:
        y = y - cast(zero_point, DType.I32)
    y = cast(cast(y, scales.dtype) * scales, dtype or scale.dtype)
    if y.shape == codes.shape:
        mark_scaled(y, codes, scales, zero_point)
    return y


def fitted(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Quantizes to uint8 over a range that spans zero and the values along `axes`. Gives the codes, scale and
    zero point.
    """
    low = pointwise("min", reduce("min", x, axes), 0)
    high = pointwise("max", reduce("max", x, axes), 0)
    scale = where(equal(low, high), 1, (high - low) / 255)
    zero_point = saturated(round_to_even(-low / scale), DType.U8)
    rounded = round_to_even(widen(x / scale))
    return saturated(rounded + cast(zero_point, rounded.dtype), DType.U8), scale, zero_point


@composite(
    "dynamic_quantize", onnx="DynamicQuantizeLinear", method=Method(results=("y", "scale", "zero_point"))
)
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    codes, scale, zero_point = fitted(x, range(x.rank))
    return codes, reshape(scale, ()), reshape(zero_point, ())


@composite("matmul_integer", onnx="MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    by_row = None if a_zero_point is None else _per_row(a_zero_point)
    return dot(_centred(a, by_row), _centred(b, b_zero_point))


@composite("quantized_matmul", onnx="QLinearMatMul")
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    scale = widen(_per_row(a_scale)) * widen(_shared(b_scale)) / widen(_per_row(y_scale))
    return _requantized(matmul_integer(a, b, a_zero_point, b_zero_point), scale, _per_row(y_zero_point))


@composite("conv_integer", onnx="ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    x = _centred(x, None if x_zero_point is None else reshape(x_zero_point, ()))
    w = _centred(w, None if w_zero_point is None else _spread(w_zero_point, w, 0, 0))
    return correlate(x, w, auto_pad, dilations, group, kernel_shape, pads, strides)


@composite("quantized_conv", onnx="QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    x, w = _centred(x, reshape(x_zero_point, ())), _centred(w, _spread(w_zero_point, w, 0, 0))
    sums = correlate(x, w, auto_pad, dilations, group, kernel_shape, pads, strides)
    sums = with_bias(sums, bias, sums.dtype)
    scale = reshape(x_scale, ()) * _spread(w_scale, sums, 1, 0) / reshape(y_scale, ())
    return _requantized(sums, scale, reshape(y_zero_point, ()))


def _centred(x: Tensor, zero_point: Tensor | None) -> Tensor:
    if not x.dtype.is_integer:
        raise ModelError(f"expected integers to multiply, got dtype {x.dtype}")
    return centred(x, None if zero_point is None else broadcast_to(_shared(zero_point), x.shape))


def _requantized(sums: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return saturated(
        round_to_even(cast(sums, scale.dtype) * scale) + cast(zero_point, scale.dtype), zero_point.dtype
    )


def _shared(values: Tensor) -> Tensor:
    """Gives `values` as a scalar if it has one element, and else unchanged."""
    return reshape(values, ()) if values.guards.equal(values.type.size, 1) else values


def _per_row(values: Tensor) -> Tensor:
    values = _shared(values)
    return unsqueeze(values, 1) if values.rank == 1 else values


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Shapes scales or zero points to broadcast against `x`.

    There is one for the whole tensor, one for each index along `axis`, or one for each block along it.
    """
    values, guards = _shared(values), x.guards
    if values.rank == 0:
        return values
    axis = axis_of(axis, x.rank)
    length = x.shape[axis]
    blocks = ceil_divide(length, max(block_size, 1))
    expected = replaced(x.shape, axis, blocks) if block_size else (length,)
    if block_size < 0 or not guards.same_shape(values.shape, expected):
        shapes = f"{guards.show(expected)}, got {guards.show(values.shape)}"
        raise ShapeError(f"expected scales and zero points of shape {shapes}")
    if not block_size:
        return along(values, axis, x.rank)
    return narrow(repeat_each(values, axis, block_size), axis, 0, length)
