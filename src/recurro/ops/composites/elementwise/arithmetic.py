"""The elementwise arithmetic ops that take more than one scalar function."""

import functools
import math
import operator

import numpy as np

from recurro.ir.dtype import DType
from recurro.ops.array import cast, full, where
from recurro.ops.builder import Operand, Tensor, broadcast_to, common_shape, pointwise
from recurro.ops.composite import ELEMENTWISE, composite
from recurro.ops.composites.elementary import absolute, bitwise_and, equal, logical_xor, sqrt
from recurro.ops.composites.precision import rounded_once
from recurro.ops.primitives.sources import without_repeats

#: A float is raised to a whole power up to this by multiplying, which is within an ulp or two of `pow`.
MAX_MULTIPLIED = 4


@composite("sum", onnx="Sum", method=ELEMENTWISE)
@rounded_once
def add_all(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(operator.add, others, first)


@composite("mean", onnx="Mean", method=ELEMENTWISE)
@rounded_once
def mean_of_all(first: Tensor, *others: Tensor) -> Tensor:
    return add_all(first, *others) / (1 + len(others))


@composite("min", onnx="Min", method=ELEMENTWISE)
def least(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(functools.partial(pointwise, "min"), others, first)


@composite("max", onnx="Max", method=ELEMENTWISE)
def greatest(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(functools.partial(pointwise, "max"), others, first)


def clamp(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return pointwise("min", pointwise("max", x, low), high)


@composite("clip", onnx="Clip", method=ELEMENTWISE)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else greatest(x, low)
    return x if high is None else least(x, high)


@composite("reciprocal", onnx="Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@composite("sign", onnx="Sign")
def sign(x: Tensor) -> Tensor:
    return where(x > 0, 1, x if x.dtype.is_unsigned else where(x < 0, -1, x))


@composite("mod", onnx="Mod", method=ELEMENTWISE)
def mod(a: Tensor, b: Tensor, *, fmod: bool = False) -> Tensor:
    """The remainder with the sign of the divisor, or with `fmod`, of the dividend."""
    rest = pointwise("rem", a, b)
    if fmod or a.dtype.is_unsigned:
        return rest
    if a.dtype.is_integer and (_uniform(b) or 0) > 0:
        return where(rest < 0, rest + b, rest)
    moved = where(logical_xor(rest < 0, b < 0), rest + b, rest)
    zero = where(b < 0, -0.0, full(a.builder, (), 0, a.dtype))
    return where(equal(rest, 0), zero, moved)


@composite("pow", onnx="Pow", method=ELEMENTWISE)
def power(x: Tensor, exponent: Tensor) -> Tensor:
    """Raises `x` to a power. The result has the dtype of `x`, whatever that of the exponent."""
    x = broadcast_to(x, common_shape(x.guards, x.shape, exponent.shape))
    fixed = _uniform(exponent)
    if fixed is not None and (x.dtype.is_float or fixed in range(1, MAX_MULTIPLIED + 1)):
        return raised(x, fixed)
    if x.dtype.is_integer and exponent.dtype.is_integer:
        return _integer_power(x, exponent)
    dtype = DType.F64 if x.dtype.is_integer or exponent.dtype is DType.F64 else x.dtype.computed_as
    return cast(pointwise("pow", cast(x, dtype), cast(exponent, dtype)), x.dtype)


@rounded_once
def raised(x: Tensor, exponent: float) -> Tensor:
    """Raises `x` to a fixed power, by products and square roots where those will do."""
    if exponent in (-0.5, -1):
        return 1 / raised(x, -exponent)
    if exponent == 0.5:
        # Unlike a square root, the power of -0 is +0, and that of -inf is inf.
        return sqrt(where(equal(x, -math.inf), math.inf, x + 0.0))
    if exponent not in range(1, MAX_MULTIPLIED + 1):
        return pointwise("pow", x, exponent)
    if exponent == 1:
        return x
    half = raised(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _integer_power(x: Tensor, exponent: Tensor) -> Tensor:
    """Raises an integer to a power by squaring, since floats would round.

    Only -1, 0 and 1 have a power that fits beyond the 63rd, and there the exponent's parity is all that
    counts.
    """
    n = cast(exponent, DType.I64)
    bits = where(absolute(n) > 63, 62 + bitwise_and(n, 1), absolute(n))
    result, square = full(x.builder, (), 1, x.dtype), x
    for bit in range(6):
        result = where(bitwise_and(bits, 1 << bit) > 0, result * square, result)
        square = square * square
    return (
        result
        if exponent.dtype.is_unsigned
        else where(n < 0, 1 / result * cast(absolute(x) < 2, x.dtype), result)
    )


def _uniform(x: Tensor) -> float | None:
    """The number that fills `x`, if it is known to be one."""
    known = x.known
    if known is None or known.dtype == object or known.size == 0:
        return None
    stored = without_repeats(known)
    return float(stored.flat[0]) if np.all(stored == stored.flat[0]) else None
