"""The quantized ops of the domain com.microsoft, which ONNX Runtime's quantizer writes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from recurro.errors import ModelError, ShapeError
from recurro.ir.dtype import DType
from recurro.ops.array import cast, concat, iota, move_axis, transpose, unsqueeze, where
from recurro.ops.builder import Tensor, pointwise, reshape
from recurro.ops.composite import COMPOSITES, composite
from recurro.ops.composites.activations import leaky_relu
from recurro.ops.composites.network import pooling
from recurro.ops.composites.network.sliding import AutoPad, Ints
from recurro.ops.composites.network.softmax import softmax
from recurro.ops.composites.quantized.quantization import (
    dequantize,
    dequantized,
    dynamic_quantize,
    fitted,
    quantize,
)
from recurro.ops.composites.recurrent.onnx_layers import LayerOperands, lstm_of
from recurro.ops.composites.tensors.linear import dot, gemm


@composite("dynamic_quantized_lstm", onnx="com.microsoft.DynamicQuantizeLSTM", method=None)
def dynamic_quantized_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    w_scale: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    r_scale: Tensor | None = None,
    r_zero_point: Tensor | None = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    clip: float | None = None,
    activations: tuple[str, ...] = (),
    activation_alpha: tuple[float, ...] = (),
    activation_beta: tuple[float, ...] = (),
    input_forget: bool = False,
) -> list[Tensor]:
    """An LSTM on int8 weights, which quantizes its operands as it runs.

    Each row takes its scales from its own data: that of X from all its steps, that of h from each step. ONNX
    Runtime shares them among the rows of a batch, so its answer for a row depends on the others.
    """
    w, r = _layer_weights("W", w, w_scale, w_zero_point), _layer_weights("R", r, r_scale, r_zero_point)
    layer = LayerOperands.of(x, w, r, bias, 4, hidden_size, direction, 0)
    x = layer.x
    if (lengths := layer.lengths(sequence_lens)) is not None:
        times = reshape(iota(x.builder, x.shape[0]), (x.shape[0], 1, 1))
        x = where(times < reshape(lengths, (1, x.shape[1], 1)), x, 0)
    layer = replace(layer, x=dequantized(*fitted(x, [0, 2])), rounded=lambda h: dequantized(*fitted(h, [2])))
    gates = (activations, activation_alpha, activation_beta)
    return lstm_of(layer, sequence_lens, initial_h, initial_c, peepholes, clip, *gates, input_forget)


@composite("dynamic_quantized_matmul", onnx="com.microsoft.DynamicQuantizeMatMul", method=None)
def dynamic_quantized_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero_point: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero_point = dynamic_quantize(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero_point, b_zero_point, bias)


@composite("matmul_integer_to_float", onnx="com.microsoft.MatMulIntegerToFloat", method=None)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = dot(dequantized(a, a_scale, a_zero_point), dequantized(b, b_scale, b_zero_point))
    return cast(y if bias is None else y + cast(bias, y.dtype), a_scale.dtype)


@composite("quantized_gemm", onnx="com.microsoft.QGemm", method=None)
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    """Gemm on quantized operands. `c` is int32, and has the scale of the sums."""
    left = dequantize(a, a_scale, a_zero_point)
    right = dequantize(b, b_scale, b_zero_point, axis=0 if trans_b else 1)
    bias = None if c is None else cast(c, DType.F32) * (a_scale * b_scale)
    y = gemm(left, right, bias, alpha=alpha, beta=alpha, trans_a=trans_a, trans_b=trans_b)
    return y if y_scale is None else quantize(y, y_scale, y_zero_point)


@composite("runtime_quantize", onnx="com.microsoft.QuantizeLinear", method=None)
def runtime_quantize(x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1) -> Tensor:
    return quantize(x, scale, zero_point, axis=axis)


@composite("runtime_dequantize", onnx="com.microsoft.DequantizeLinear", method=None)
def runtime_dequantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1
) -> Tensor:
    return dequantize(x, scale, zero_point, axis=axis)


def _binary(name: str, onnx: str, function: str) -> None:
    @composite(name, onnx=f"com.microsoft.{onnx}", method=None)
    def build(
        a: Tensor,
        a_scale: Tensor,
        a_zero_point: Tensor | None = None,
        b: Tensor | None = None,
        b_scale: Tensor | None = None,
        b_zero_point: Tensor | None = None,
        y_scale: Tensor | None = None,
        y_zero_point: Tensor | None = None,
    ) -> Tensor:
        other = dequantize(_given(b, "B"), _given(b_scale, "B_scale"), b_zero_point)
        return _through(
            lambda x: pointwise(function, x, other), a, a_scale, a_zero_point, y_scale, y_zero_point
        )


_binary("quantized_add", "QLinearAdd", "add")
_binary("quantized_mul", "QLinearMul", "mul")


@composite("quantized_sigmoid", onnx="com.microsoft.QLinearSigmoid", method=None)
def quantized_sigmoid(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
) -> Tensor:
    return _through(lambda x: pointwise("sigmoid", x), x, x_scale, x_zero_point, y_scale, y_zero_point)


@composite("quantized_leaky_relu", onnx="com.microsoft.QLinearLeakyRelu", method=None)
def quantized_leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _through(lambda x: leaky_relu(x, alpha=alpha), x, x_scale, x_zero_point, y_scale, y_zero_point)


@composite("quantized_softmax", onnx="com.microsoft.QLinearSoftmax", method=None)
def quantized_softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    """Softmax between a quantized input and output. `opset` is that of the Softmax which it stands for."""
    function = softmax if opset >= 13 else COMPOSITES["flat_softmax"].build
    return _through(lambda x: function(x, axis=axis), x, x_scale, x_zero_point, y_scale, y_zero_point)


@composite("quantized_global_average_pool", onnx="com.microsoft.QLinearGlobalAveragePool", method=None)
def quantized_global_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    *,
    channels_last: bool = False,
) -> Tensor:
    pool = _by_channel(pooling.global_average_pool, channels_last)
    return _through(pool, x, x_scale, x_zero_point, y_scale, y_zero_point)


@composite("quantized_average_pool", onnx="com.microsoft.QLinearAveragePool", method=None)
def quantized_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    def pool(x: Tensor) -> Tensor:
        return pooling.average_pool(
            x,
            kernel_shape=kernel_shape,
            auto_pad=auto_pad,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            pads=pads,
            strides=strides,
        )

    return _through(_by_channel(pool, channels_last), x, x_scale, x_zero_point, y_scale, y_zero_point)


@composite("quantized_concat", onnx="com.microsoft.QLinearConcat", method=None)
def quantized_concat(y_scale: Tensor, y_zero_point: Tensor, *parts: Tensor, axis: int) -> Tensor:
    """Concat of quantized parts, each of which is followed by its scale and its zero point."""
    if not parts or len(parts) % 3:
        raise ModelError(f"expected a scale and a zero point after each part, got {len(parts)} inputs in all")
    floats = [dequantize(*parts[n : n + 3]) for n in range(0, len(parts), 3)]
    return quantize(concat(floats, axis), y_scale, y_zero_point)


@composite("quantized_where", onnx="com.microsoft.QLinearWhere", method=None)
def quantized_where(
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    z_scale: Tensor,
    z_zero_point: Tensor,
) -> Tensor:
    chosen = where(condition, dequantize(x, x_scale, x_zero_point), dequantize(y, y_scale, y_zero_point))
    return quantize(chosen, z_scale, z_zero_point)


def _through(
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor | None,
    y_zero_point: Tensor | None,
) -> Tensor:
    """Dequantizes `x`, applies `function`, and quantizes the result."""
    y = function(dequantize(x, x_scale, x_zero_point))
    return quantize(y, _given(y_scale, "Y_scale"), y_zero_point, output_dtype=x.dtype)


def _by_channel(pool: Callable[[Tensor], Tensor], channels_last: bool) -> Callable[[Tensor], Tensor]:
    return (lambda x: move_axis(pool(move_axis(x, -1, 1)), 1, -1)) if channels_last else pool


def _given(operand: Tensor | None, name: str) -> Tensor:
    """Checks a required input, which the signature must call optional because it follows an optional one."""
    if operand is None:
        raise ModelError(f"the input {name} is missing")
    return operand


def _layer_weights(name: Literal["W", "R"], w: Tensor, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    """Dequantizes an LSTM's weights. They are stored as [directions, inputs, 4 * hidden], the transpose of
    LSTM's.
    """
    if w.rank != 3:
        raise ShapeError(f"{name}: expected rank 3, got shape {w.guards.show(w.shape)}")
    groups, _, units = w.shape

    def spread(operand: Tensor | None, what: str) -> Tensor:
        values = _given(operand, f"{name}_{what}")
        if not any(w.guards.same_shape(values.shape, shape) for shape in ((groups,), (groups, units))):
            shapes = f"{w.guards.show((groups,))} or {w.guards.show((groups, units))}"
            raise ShapeError(f"{name}_{what}: expected shape {shapes}, got {w.guards.show(values.shape)}")
        return unsqueeze(values, 1) if values.rank == 2 else reshape(values, (groups, 1, 1))

    return transpose(dequantized(w, spread(scale, "scale"), spread(zero, "zero_point")), (0, 2, 1))
