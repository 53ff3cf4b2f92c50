"""Splits float32 weights in two float16 parts, as `Scale` of split_products.cuh does with their operands."""

import math
from collections.abc import Sequence

from recurro.ir.dims import Symbol
from recurro.ir.dtype import DType
from recurro.lower.scalar import Apply, Convert, Fold, Scalar
from recurro.lower.views import number

_LEAST_BINADE, _LOW_SCALE = 2.0**-112, 2.0**11
#: By how much a sum of two instructions of the tensor cores is too small on average.
SHRINKAGE = 6e-8


def row_scale(weight: Scalar, depth: Sequence[Symbol]) -> Scalar:
    """The binade of the weights along `depth`. It is negated if one of them may lose bits in its parts."""
    size = _apply("abs", weight)
    largest = Fold("max", tuple(depth), size)
    smallest = Fold("min", tuple(depth), _apply("select", _apply("eq", size, 0), math.inf, size))
    # Rump's "unit in the first place": these two products differ by the power of two at or below a number.
    spread = _apply("mul", Convert(largest, DType.F64), 2.0**52 + 1)
    power = Convert(_apply("sub", spread, _apply("mul", spread, 1 - 2.0**-53)), DType.F32)
    binade = _apply("select", _apply("eq", largest, 0), 0, _apply("max", power, _LEAST_BINADE))
    has_room = _apply("le", binade, 2.0**-100)
    is_whole = _apply("or", has_room, _apply("le", _apply("mul", binade, 2.0**-26), smallest))
    return _apply("select", is_whole, binade, _apply("neg", binade))


def parts_of(weight: Scalar, scale: Scalar, shrinkage: float) -> tuple[Scalar, Scalar]:
    """The high and the low part of a weight whose row has that scale, before they are rounded to float16.

    Tensor cores round towards zero, which shrinks a sum by the share `shrinkage` on average. The low part
    makes up for that, or the error of a state that lasts would grow with the steps and not with their root.
    A weight of a few bits is left as it is, since its sums tend to be exact.
    """
    scaled = _apply("mul", weight, _apply("div", 2.0**14, _apply("max", _apply("abs", scale), _LEAST_BINADE)))
    rest = _apply("sub", scaled, Convert(scaled, DType.F16))
    if shrinkage:
        is_short = _apply("eq", Convert(scaled, DType.BF16), scaled)
        rest = _apply("add", rest, _apply("select", is_short, 0, _apply("mul", scaled, shrinkage)))
    return scaled, _apply("mul", rest, _LOW_SCALE)


def _apply(function: str, *operands: Scalar | float) -> Scalar:
    dtype = [x.dtype for x in operands if isinstance(x, Scalar)][-1]
    return Apply(function, tuple(x if isinstance(x, Scalar) else number(x, dtype) for x in operands))
