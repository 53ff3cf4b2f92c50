"""The elementwise ops that compare, test floats, choose or shift bits."""

import math
from typing import Literal

from recurro.ir.dtype import DType
from recurro.ops.array import full, where
from recurro.ops.builder import Tensor, pointwise
from recurro.ops.composite import ELEMENTWISE, Method, composite
from recurro.ops.composites.elementary import absolute, equal, logical_not


@composite("greater", onnx="Greater", method=ELEMENTWISE)
def greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@composite("greater_or_equal", onnx="GreaterOrEqual", method=ELEMENTWISE)
def greater_or_equal(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@composite("where", onnx="Where", method=Method(elementwise=True, strides_like="a"))
def choose(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return where(condition, a, b)


@composite("is_nan", onnx="IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return logical_not(equal(x, x))


@composite("is_inf", onnx="IsInf")
def is_inf(x: Tensor, *, detect_negative: bool = True, detect_positive: bool = True) -> Tensor:
    if detect_negative and detect_positive:
        return equal(absolute(x), math.inf)
    if detect_negative or detect_positive:
        return equal(x, math.inf if detect_positive else -math.inf)
    return full(x.builder, x.shape, False, DType.BOOL)


@composite("bit_shift", onnx="BitShift", method=ELEMENTWISE)
def bit_shift(x: Tensor, count: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return pointwise("shl" if direction == "LEFT" else "shr", x, count)
