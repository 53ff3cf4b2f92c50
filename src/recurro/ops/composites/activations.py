"""The activation functions. Each gives NaN for NaN."""

import functools
import math
from typing import Literal

from recurro.ir.dtype import DType
from recurro.ops.array import cast, where
from recurro.ops.builder import Tensor, broadcast_to, pointwise
from recurro.ops.composite import ELEMENTWISE, composite
from recurro.ops.composites.elementary import absolute, erfc, exp, expm1, log1p, mirrored, sigmoid, tanh
from recurro.ops.composites.elementwise.arithmetic import clamp
from recurro.ops.composites.precision import rounded_once

#: The normal distribution's mass above x is t * P(t) * exp(-x^2 / 2), where t = 3 / (3 + x). This P, highest
#: power first, is a least-squares fit whose relative error is under 6e-8 for x from 0 to 14.
_NORMAL_TAIL = (
    *(-0.0234525417, 0.132697866, -0.277166429, 0.225076038, -0.057169759),
    *(0.121351325, 0.112096514, 0.13361407, 0.132952927),
)


@composite("relu", onnx="Relu")
def relu(x: Tensor) -> Tensor:
    return pointwise("max", x, 0)


@composite("leaky_relu", onnx="LeakyRelu")
@rounded_once
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return where(x < 0, x * alpha, x)


@composite("prelu", onnx="PRelu", method=ELEMENTWISE)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x < 0, x * broadcast_to(slope, x.shape), x)


@composite("thresholded_relu", onnx="ThresholdedRelu")
@rounded_once
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x <= alpha, 0, x)


@composite("elu", onnx="Elu")
@rounded_once
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, expm1(_negative_part(x)) * alpha, x)


@composite("selu", onnx="Selu")
@rounded_once
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@composite("celu", onnx="Celu")
@rounded_once
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, expm1(_negative_part(x) / alpha) * alpha, x)


@composite("hard_sigmoid", onnx="HardSigmoid")
@rounded_once
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clamp(x * alpha + beta, 0, 1)


@composite("hard_swish", onnx="HardSwish")
@rounded_once
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@composite("swish", onnx="Swish")
@rounded_once
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * sigmoid(x if alpha == 1 else x * alpha)


@composite("softsign", onnx="Softsign")
@rounded_once
def softsign(x: Tensor) -> Tensor:
    return x / (1 + absolute(x))


@composite("softplus", onnx="Softplus")
@rounded_once
def softplus(x: Tensor) -> Tensor:
    return relu(x) + log1p(exp(-absolute(x)))


@composite("mish", onnx="Mish")
@rounded_once
def mish(x: Tensor) -> Tensor:
    return x * tanh(softplus(x))


@composite("gelu", onnx="Gelu")
@rounded_once
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """The Gaussian error linear unit. It avoids 1 + erf and 1 + tanh, which would lose the negative tail of a
    float32.
    """
    if approximate == "tanh":
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    if x.dtype is DType.F64:
        return x * 0.5 * erfc(x * -math.sqrt(0.5))
    t = 3 / (3 + mirrored(x))
    tail = functools.reduce(lambda y, c: (y + c) * t, _NORMAL_TAIL[1:], _NORMAL_TAIL[0] * t) * exp(
        x * x * -0.5
    )
    return x * where(x < 0, tail, 1 - tail)


@composite("shrink", onnx="Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    v = cast(x, x.dtype.computed_as if x.dtype.is_float else DType.F64)
    return cast(where(absolute(v) <= lambd, 0, where(v < 0, v + bias, v - bias)), x.dtype)


def _negative_part(x: Tensor) -> Tensor:
    """Clamps the argument of an exponential. One that overflowed would make the gradient NaN, even where it
    is not chosen.
    """
    return pointwise("min", x, 0)
