"""Recognises the rounding of a float to a byte, which the engines do without a slow division.

With fused multiply-adds, the remainder turns a product with the reciprocal into the rounded quotient.
"""

from typing import NamedTuple

from recurro.ir.dtype import DType
from recurro.lower.scalar import Apply, Convert, Number, Scalar

#: Between this and its inverse, a divisor's reciprocal and the remainders that matter are normal numbers.
_PLAIN_DIVISOR = 2.0**60


class Quantizing(NamedTuple):
    """It gives round(operand / scale) + point, kept from `low` to `high`."""

    operand: Scalar
    scale: float
    point: float
    low: float
    high: float


def quantizing(value: Convert) -> Quantizing | None:
    """None unless the value is a float32 that is quantized to a byte, by plain constants."""
    if value.type not in (DType.I8, DType.U8):
        return None
    match value.operand:
        case Apply("min", (Apply("max", (shifted, Number(low))), Number(high, DType.F32))):
            point: float = 0
        case _:
            return None
    match shifted:
        case Apply("add", (rounded, Number(point))):
            shifted = rounded
    match shifted:
        case Apply("round", (Apply("div", (operand, Number(scale))),)):
            are_bytes = all(x in range(-128, 256) for x in (point, low, high)) and 0 <= high - low < 256
            if are_bytes and 1 / _PLAIN_DIVISOR < scale < _PLAIN_DIVISOR:
                return Quantizing(operand, scale, point, low, high)
    return None
