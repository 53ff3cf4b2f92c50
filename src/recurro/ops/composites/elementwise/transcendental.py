"""The trigonometric and hyperbolic ops, built from the scalar functions in forms that avoid cancellation."""

import math

from recurro.ops.array import where
from recurro.ops.builder import Tensor
from recurro.ops.composite import composite
from recurro.ops.composites.elementary import (
    atan,
    cos,
    exp,
    expm1,
    log,
    log1p,
    mirrored,
    sin,
    sqrt,
)
from recurro.ops.composites.precision import rounded_once

#: Above this, x * x + 1 rounds to x * x even in float64.
_HUGE = 2.0**28


@composite("tan", onnx="Tan")
@rounded_once
def tan(x: Tensor) -> Tensor:
    return sin(x) / cos(x)


@composite("asin", onnx="Asin")
@rounded_once
def asin(x: Tensor) -> Tensor:
    return atan(x / sqrt((1 - x) * (1 + x)))


@composite("acos", onnx="Acos")
@rounded_once
def acos(x: Tensor) -> Tensor:
    return 2 * atan(sqrt((1 - x) / (1 + x)))


@composite("sinh", onnx="Sinh")
@rounded_once
def sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine. It goes through the half angle, since exp(x) overflows before sinh(x) does."""
    return (expm1(x * 0.5) - expm1(x * -0.5)) * cosh(x * 0.5)


@composite("cosh", onnx="Cosh")
@rounded_once
def cosh(x: Tensor) -> Tensor:
    root = exp(mirrored(x) * 0.5)
    return root * 0.5 * root + 0.5 / root / root


@composite("asinh", onnx="Asinh")
@rounded_once
def asinh(x: Tensor) -> Tensor:
    # With log(a), the gradient at 0 would be lost.
    a = mirrored(x)
    # A square that overflowed would make the gradient NaN, even where it is not chosen.
    b = where(a > _HUGE, 0, a)
    size = where(a > _HUGE, log(a + 1) + math.log(2), log1p(b + b * b / (1 + sqrt(1 + b * b))))
    return where(x < 0, -size, size)


@composite("acosh", onnx="Acosh")
@rounded_once
def acosh(x: Tensor) -> Tensor:
    return where(x > _HUGE, log(x) + math.log(2), log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


@composite("atanh", onnx="Atanh")
@rounded_once
def atanh(x: Tensor) -> Tensor:
    return (log1p(x) - log1p(-x)) * 0.5
