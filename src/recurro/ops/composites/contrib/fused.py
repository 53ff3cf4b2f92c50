"""The fused ops that ONNX Runtime writes into a file that it has optimised. Each is built from its parts."""

from collections.abc import Mapping
from typing import Literal

from recurro.errors import ModelError, ShapeError
from recurro.ir.dtype import DType
from recurro.ops.array import axis_of, cast, move_axis
from recurro.ops.builder import Tensor, broadcast_to
from recurro.ops.composite import COMPOSITES, composite
from recurro.ops.composites.activations import gelu, swish
from recurro.ops.composites.elementary import sqrt
from recurro.ops.composites.elementwise.arithmetic import clamp
from recurro.ops.composites.network.convolution import correlate, with_bias
from recurro.ops.composites.network.normalization import layer_norm, rms_norm
from recurro.ops.composites.network.sliding import AutoPad, Ints
from recurro.ops.composites.precision import rounded_once, widen
from recurro.ops.composites.tensors.linear import dot, gemm
from recurro.ops.composites.tensors.reductions import mean

GemmActivation = Literal[
    "Elu",
    "HardSigmoid",
    "LeakyRelu",
    "ParametricSoftplus",
    "Relu",
    "ScaledTanh",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
    "ThresholdedRelu",
]
ConvActivation = Literal["Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh"]
_CONV_PARAMETERS = {"Clip": ("min", "max"), "HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",)}


@composite("fused_gemm", onnx="com.microsoft.FusedGemm", method=None)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: GemmActivation,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Tensor:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = gemm(a, b, c, alpha=alpha, beta=beta, trans_a=trans_a, trans_b=trans_b)
    return _activated(y, activation, {name: x for name, x in given.items() if x is not None})


@composite("fused_conv", onnx="com.microsoft.FusedConv", method=None)
def fused_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    z: Tensor | None = None,
    *,
    activation: ConvActivation | None = None,
    activation_params: tuple[float, ...] = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    """A convolution and an activation. `z` is added before the activation."""
    names = _CONV_PARAMETERS.get(activation or "", ())
    if len(activation_params) != len(names):
        raise ModelError(
            f"activation_params: expected {len(names)} for {activation}, got {len(activation_params)}"
        )
    y = with_bias(correlate(x, w, auto_pad, dilations, group, kernel_shape, pads, strides), bias, x.dtype)
    y = y if z is None else y + broadcast_to(z, y.shape)
    if activation == "Clip":
        return clamp(y, *activation_params)
    return _activated(y, activation, dict(zip(names, activation_params, strict=True))) if activation else y


@composite("fused_matmul", onnx="com.microsoft.FusedMatMul", method=None)
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    trans_batch_a: bool = False,
    trans_batch_b: bool = False,
) -> Tensor:
    """A scaled product of operands that may be transposed.

    With `trans_batch`, the rows of an operand are its first axis. A vector is not transposed.
    """
    if (trans_batch_a or trans_batch_b) and not a.rank == b.rank >= 3:
        shapes = f"{a.guards.show(a.shape)} and {a.guards.show(b.shape)}"
        raise ShapeError(f"transBatchA and transBatchB need operands of one rank, at least 3, got {shapes}")

    def turned(x: Tensor, batch: bool, matrix: bool) -> Tensor:
        x = move_axis(x, 0, -2) if batch else x
        return move_axis(x, -1, -2) if matrix and x.rank > 1 else x

    y = dot(turned(a, trans_batch_a, trans_a), turned(b, trans_batch_b, trans_b))
    return cast(y if alpha == 1 else y * alpha, a.dtype)


@composite("bias_gelu", onnx="com.microsoft.BiasGelu", method=None)
@rounded_once
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(_biased(x, bias))


@composite("fast_gelu", onnx="com.microsoft.FastGelu", method=None)
@rounded_once
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(_biased(x, bias), approximate="tanh")


@composite("erf_gelu", onnx="com.microsoft.Gelu", method=None)
def erf_gelu(x: Tensor) -> Tensor:
    return gelu(x)


@composite("quick_gelu", onnx="com.microsoft.QuickGelu", method=None)
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha=alpha)


@composite("simplified_layer_norm", onnx="SimplifiedLayerNormalization", method=None)
def simplified_layer_norm(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = DType.F32
) -> tuple[Tensor, Tensor]:
    """RMSNormalization, and the factor by which it scales each row."""
    v = widen(x)
    factor = 1 / sqrt(mean(v * v, range(axis_of(axis, x.rank), x.rank)) + epsilon)
    return rms_norm(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type), cast(factor, stash_type)


@composite("skip_layer_norm", onnx="com.microsoft.SkipLayerNormalization", method=None)
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    """LayerNormalization of x + skip + bias. It gives that op's results, and then the sum that it
    normalised.
    """
    total = _biased(_biased(widen(x), skip), bias)
    y, centre, factor = layer_norm(total, gamma, beta, epsilon=epsilon)
    return [cast(y, x.dtype), centre, factor, cast(total, x.dtype)]


@composite("skip_simplified_layer_norm", onnx="com.microsoft.SkipSimplifiedLayerNormalization", method=None)
def skip_simplified_layer_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> list[Tensor]:
    """RMSNormalization of x + skip + bias, with the results of SkipLayerNormalization. The mean among them is
    zero.
    """
    total = _biased(_biased(widen(x), skip), bias)
    y, factor = simplified_layer_norm(total, gamma, epsilon=epsilon)
    centre = broadcast_to(x.builder.constant(0, factor.dtype), factor.shape)
    return [cast(y, x.dtype), centre, factor, cast(total, x.dtype)]


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + broadcast_to(cast(bias, x.dtype), x.shape)


def _activated(x: Tensor, op: str, parameters: Mapping[str, float]) -> Tensor:
    (spec,) = (spec for spec in COMPOSITES.values() if spec.onnx == op)
    try:
        y: Tensor = spec.build(x, **spec.checked_attributes(parameters))
    except ModelError as error:
        raise ModelError(f"its activation {op}: {error}") from None
    return y
