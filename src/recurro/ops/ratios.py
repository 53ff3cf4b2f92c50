"""Follows the float arithmetic that exporters do on sizes, for as long as it is exact.

PyTorch writes `ceil(length / 2)` in floats, and tf2onnx compares its loop counters as floats. Where such a
computation comes back to integers, its result is a dim again.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import gcd, isfinite, lcm
from typing import Any

import numpy as np

from recurro.ir.dims import Dim, ceil_divide, terms_of
from recurro.ir.dtype import Array, DType
from recurro.ir.guards import Guards, UndecidedError
from recurro.ops import primitives as p

_LARGEST_EXACT = 1 << 24


@dataclass(frozen=True)
class Ratio:
    """A float's value. It is exact if the denominator is a power of two, and else a rounded quotient, which
    still lies between the same two integers."""

    numerator: Dim
    denominator: int

    @property
    def is_exact(self) -> bool:
        return self.denominator.bit_count() == 1


def fold_ratios(op: p.Primitive, operands: Sequence[Array], dtype: DType, guards: Guards) -> Array | None:
    """The op's result: ratios if `dtype` is a float, else dims. An operand holds numbers, dims or ratios."""
    if dtype not in (DType.F32, DType.F64, DType.I32, DType.I64, DType.BOOL) or op.is_symbolic:
        return None
    try:
        ratios = [np.asarray(np.frompyfunc(_ratio, 1, 1)(array), object) for array in operands]
        if isinstance(op, p.Broadcast | p.Reshape | p.Transpose | p.Slice | p.Concat) and dtype.is_float:
            return op.evaluate(*ratios)
        function = _function(op, dtype, guards)
        if function is None:
            return None
        return np.asarray(np.frompyfunc(function, len(ratios), 1)(*ratios), object)
    except UndecidedError:
        return None


def _ratio(element: Any) -> Ratio:
    if isinstance(element, Ratio):
        return element
    if isinstance(element, float) and not isfinite(element):
        raise UndecidedError(f"{element} is no ratio")
    return Ratio(*element.as_integer_ratio()) if isinstance(element, float) else Ratio(element, 1)


def _function(op: p.Primitive, dtype: DType, guards: Guards) -> Callable[..., Any] | None:
    def made(numerator: Dim, denominator: int, *operands: Ratio) -> Ratio:
        common = gcd(denominator, *(coefficient for _, coefficient in terms_of(numerator)))
        numerator, denominator = numerator // common, denominator // common
        fits = guards.at_least(_LARGEST_EXACT, numerator) and guards.at_least(numerator, -_LARGEST_EXACT)
        if not (fits and denominator <= _LARGEST_EXACT and all(x.is_exact for x in operands)):
            raise UndecidedError("the result may be rounded")
        return Ratio(numerator, denominator)

    def aligned(a: Ratio, b: Ratio) -> tuple[Dim, Dim, int]:
        if not (a.is_exact and b.is_exact):
            raise UndecidedError("an operand may be rounded")
        common = lcm(a.denominator, b.denominator)
        return a.numerator * (common // a.denominator), b.numerator * (common // b.denominator), common

    def combined(combine: Callable[[Dim, Dim], Dim], a: Ratio, b: Ratio) -> Ratio:
        left, right, common = aligned(a, b)
        return made(combine(left, right), common)

    def divide(a: Ratio, b: Ratio) -> Ratio:
        if not isinstance(b.numerator, int) or b.numerator == 0:
            raise UndecidedError("the divisor is symbolic, or 0")
        sign = 1 if b.numerator > 0 else -1
        return made(a.numerator * b.denominator * sign, a.denominator * b.numerator * sign, a, b)

    def truncate(a: Ratio) -> Dim:
        rounding = operator.floordiv if guards.at_least(a.numerator, 0) else ceil_divide
        return rounding(a.numerator, a.denominator)

    functions: Mapping[str, Callable[..., Any]] = {
        "add": lambda a, b: combined(operator.add, a, b),
        "sub": lambda a, b: combined(operator.sub, a, b),
        "max": lambda a, b: a if guards.at_least(*aligned(a, b)[:2]) else b,
        "min": lambda a, b: b if guards.at_least(*aligned(a, b)[:2]) else a,
        "mul": lambda a, b: made(a.numerator * b.numerator, a.denominator * b.denominator, a, b),
        "div": divide,
        "neg": lambda a: Ratio(-a.numerator, a.denominator),
        "floor": lambda a: Ratio(a.numerator // a.denominator, 1),
        "ceil": lambda a: Ratio(ceil_divide(a.numerator, a.denominator), 1),
        "eq": lambda a, b: guards.equal(*aligned(a, b)[:2]),
        "lt": lambda a, b: not guards.at_least(*aligned(a, b)[:2]),
        "le": lambda a, b: guards.at_least(*aligned(b, a)[:2]),
    }
    if isinstance(op, p.Cast) and dtype.is_float:
        return lambda a: made(a.numerator, a.denominator)
    if isinstance(op, p.Cast) and dtype.is_integer:
        return truncate
    is_of_floats = dtype.is_float or dtype is DType.BOOL
    return functions.get(op.function) if isinstance(op, p.Pointwise) and is_of_floats else None
